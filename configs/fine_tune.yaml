# Trains the head on a fixed backbone, and then the backbone too, at a low rate.
model:
  freeze_backbone: false
  unfreeze: 0.25
  bottleneck: [256]
  hard_labels: true
  warmup: 0.2
  lr: 0.001
  head_lr_scale: 1.0
  schedule: decay
data:
  batch_size: 32
  steps_per_epoch: 200
trainer:
  max_steps: 600
