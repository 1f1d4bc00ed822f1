# The paper's other optimiser: Nesterov SGD, with its rates and schedule.
model:
  optimizer: sgd
  lr: 0.001
  head_lr_scale: 10.0
  weight_decay: 0.001
  schedule: inverse
