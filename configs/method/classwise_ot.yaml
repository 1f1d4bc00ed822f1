# Class-wise optimal transport in place of CKB.
model:
  losses:
    entropy:
      class_path: ckb_lightning.losses.EntropyTerm
      init_args: {weight: 0.05}
    classwise_ot:
      class_path: ckb_lightning.losses.ClasswiseOTTerm
      init_args: {weight: 1.0}
  self_training: null
