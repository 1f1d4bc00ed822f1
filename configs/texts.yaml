# Settings for texts. A fit with --data.text_column uses them without being asked.
model:
  backbone: intfloat/e5-small-v2
  freeze_backbone: true
  bottleneck: [256]
  hard_labels: true
  warmup: 0.2
  lr: 0.001
  head_lr_scale: 1.0
  schedule: decay
data:
  batch_size: 128
  steps_per_epoch: 100
trainer:
  max_steps: 400
