data:
  batch_size: 16
  val_fraction: null
  num_workers: null
  image_size: null
  id_column: null
  group_column: null
  weight_column: null
  series_column: null
  time_column: null
  allow_leakage: false
  decimal: null
  text_column: null
  encoding: null
  delimiter: null
  header: null
  dayfirst: null
  sheet: null
  target_sheet: null
  filter_column: null
  filter_values: null
  first_label: null
  channels_last: null
  skip_unreadable: false
  steps_per_epoch: 100
  seed: 0
  task: null
  benchmark: null
  download: false
  source: source.csv
  target: target.csv
  label_column: null
  exclude_columns: null
  categorical_columns: null
  numeric_columns: null
  missing_values: null
  target_labels: null
  image_root: null
  target_image_root: null
  root: null
ckpt_path: null
model_class: null
positive_class: null
threshold: null
wanted_recall: null
wanted_precision: null
wanted_false_alarm_rate: null
probabilities: false
log_report: false
seed_everything: 0
init_from: null
adapt: true
pictures: false
save_every_n_steps: null
format_version: 2
model:
  num_classes: null
  backbone: none
  pretrained: true
  freeze_backbone: false
  in_features: null
  bottleneck:
  - 16
  layer_order: norm_first
  batch_norm: target
  losses:
    dann:
      class_path: ckb_lightning.losses.SphericalDANNTerm
      init_args:
        weight: 1.0
        start: null
    mstn:
      class_path: ckb_lightning.losses.MSTNTerm
      init_args:
        weight: 1.0
        start: null
    robust:
      class_path: ckb_lightning.losses.RobustLabelTerm
      init_args:
        weight: 1.0
        start: 0.4
        period: 0.1
    entropy:
      class_path: ckb_lightning.losses.FeatureEntropyTerm
      init_args:
        weight: 1.0
        start: 0.4
  alignment_weight: 1.0
  epsilon: 0.01
  feature_kernel: null
  label_kernel: null
  hard_labels: true
  class_weights: null
  warmup: 0.2
  flip: null
  augmentation: none
  optimizer: adam
  lr: 0.01
  backbone_lr_scale: null
  head_lr_scale: 1.0
  weight_decay: null
  schedule: decay
  embedding_precision: auto
  open_set: false
  unfreeze: 0.0
  false_unknown_rate: 0.1
  self_training: null
  schedule_interval: null
trainer:
  accelerator: cpu
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: null
  logger: null
  callbacks:
  - class_path: lightning.pytorch.callbacks.ModelCheckpoint
    init_args:
      dirpath: null
      filename: middle
      monitor: null
      verbose: false
      save_last: null
      save_top_k: 1
      save_on_exception: false
      save_weights_only: false
      mode: min
      auto_insert_metric_name: true
      every_n_train_steps: 27
      train_time_interval: null
      every_n_epochs: null
      save_on_train_epoch_end: null
      enable_version_counter: true
  fast_dev_run: false
  max_epochs: null
  min_epochs: null
  max_steps: 40
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: 0
  log_every_n_steps: 10
  enable_checkpointing: null
  enable_progress_bar: false
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: runs
  enable_autolog_hparams: true
  model_registry: null
