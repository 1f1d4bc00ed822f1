# The variant in the authors' code: batch norm after the activation, and a bandwidth per block.
model:
  batch_norm: mixed  # As in the authors' code.
  layer_order: activation_first
  feature_kernel:
    class_path: ckb_lightning.GaussianKernel
    init_args: {bandwidth: per_block}
  label_kernel:
    class_path: ckb_lightning.GaussianKernel
    init_args: {bandwidth: per_block}
