seed_everything: 0
ckpt_path: null
init_from: null
pictures: false
save_every_n_steps: null
format_version: 1
model:
  num_classes: null
  backbone: none
  pretrained: true
  freeze_backbone: false
  in_features: null
  bottleneck:
  - 8
  layer_order: norm_first
  batch_norm: target
  losses:
    ckb:
      class_path: ckb_lightning.losses.CKBTerm
      init_args:
        weight: 1.0
        start: null
        solver: exact
    mcc:
      class_path: ckb_lightning.losses.MCCTerm
      init_args:
        weight: 1.0
        start: null
        temperature: 2.5
    neighbours:
      class_path: ckb_lightning.losses.NeighbourTerm
      init_args:
        weight: 1.0
        start: null
  alignment_weight: 1.0
  epsilon: 0.01
  feature_kernel: null
  label_kernel: null
  hard_labels: true
  class_weights: null
  warmup: 0.2
  flip: null
  augmentation: strong
  optimizer: adam
  lr: 0.02
  backbone_lr_scale: null
  head_lr_scale: 1.0
  weight_decay: null
  schedule: decay
  embedding_precision: auto
  open_set: true
  num_outputs: null
data:
  batch_size: 30
  val_fraction: 0.1
  num_workers: 0
  image_size: null
  label_column: null
  exclude_columns: null
  decimal: null
  text_column: null
  categorical_columns: null
  missing_values: null
  encoding: null
  delimiter: null
  header: null
  dayfirst: null
  sheet: null
  target_sheet: null
  first_label: null
  channels_last: false
  skip_unreadable: false
  steps_per_epoch: 20
  seed: 0
  task: null
  benchmark: null
  download: false
  source:
  - /tmp/release/a.csv
  - /tmp/release/b.csv
  target: /tmp/release/target.csv
  target_labels: null
  image_root: null
  target_image_root: null
  root: null
trainer:
  accelerator: auto
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: null
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: null
  min_epochs: null
  max_steps: 60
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
  enable_progress_bar: null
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
