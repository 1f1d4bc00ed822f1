# MNIST and USPS: train on both training sets, and score the target's test set.
# Give torchvision's folder as --data.root. The paper leaves the settings below open.
model:
  batch_norm: mixed  # As in the authors' code.
  backbone: lenet
  bottleneck: [256]
  augmentation: strong
  warmup: 0.1
  lr: 0.001
  head_lr_scale: 1.0
  weight_decay: 0.0005
  schedule: decay
data:
  benchmark: digits
  batch_size: 64
  val_fraction: 0.0
  steps_per_epoch: 500
trainer:
  max_steps: 3000
