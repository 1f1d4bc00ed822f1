# Class-wise MMD in place of CKB.
model:
  losses:
    entropy:
      class_path: ckb_lightning.losses.EntropyTerm
      init_args: {weight: 0.05}
    classwise_mmd:
      class_path: ckb_lightning.losses.ClasswiseMMDTerm
      init_args: {weight: 1.0}
  self_training: null
