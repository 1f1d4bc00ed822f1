# The default of "ckb fit". Where no backbone learns, it adapts once, as AdaptiveClassifier and
# AdaptiveRegressor do. Otherwise it teaches the network by self-training, with the settings below.
model:
  losses: {}
  self_training:
    class_path: ckb_lightning.SelfTraining
  warmup: 0.2
  batch_norm: target
  augmentation: auto
  schedule: decay
