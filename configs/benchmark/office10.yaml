# Office-Caltech10, as in the paper. Give its folder as --data.root.
model:
  batch_norm: mixed  # As in the authors' code.
  backbone: alexnet
data:
  benchmark: office10
  batch_size: 128
  image_size: 227
  val_fraction: 0.0
trainer:
  max_epochs: 150
  check_val_every_n_epoch: 10
