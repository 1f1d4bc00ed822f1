# No adaptation: the target never passes through the network in training.
model:
  losses: {}
  self_training: null
