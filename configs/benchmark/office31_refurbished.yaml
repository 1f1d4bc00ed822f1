# Refurbished Office-31, as in the paper. Give its folder as --data.root.
model:
  batch_norm: mixed  # As in the authors' code.
  backbone: resnet50.tv_in1k
data:
  benchmark: office31_refurbished
  batch_size: 40
  image_size: 224
  val_fraction: 0.0
trainer:
  max_epochs: 150
  check_val_every_n_epoch: 10
