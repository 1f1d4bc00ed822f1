alignment_weight: 1.0
augmentation: none
backbone: none
backbone_lr_scale: null
batch_norm: mixed
batch_size: 16
benchmark: null
bottleneck:
- 8
decimal: null
download: false
epsilon: 0.01
exclude_columns: null
feature_kernel: null
flip: null
freeze_backbone: false
hard_labels: true
head_lr_scale: 1.0
image_root: null
image_size: null
in_features: null
label_column: null
label_kernel: null
layer_order: norm_first
losses:
  ckb:
    class_path: ckb_lightning.losses.CKBTerm
    init_args:
      solver: exact
      start: null
      weight: 1.0
  entropy:
    class_path: ckb_lightning.losses.EntropyTerm
    init_args:
      start: null
      weight: 0.05
lr: 0.001
num_outputs: null
num_workers: 0
optimizer: adam
pretrained: true
root: null
schedule: decay
seed: 0
skip_unreadable: false
source: /tmp/release/source.npz
steps_per_epoch: 100
target: /tmp/release/target.npz
task: null
val_fraction: 0.1
warmup: 0.2
weight_decay: null
