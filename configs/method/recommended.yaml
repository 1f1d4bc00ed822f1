# The recipe to start with. It has no per-task settings.
model:
  warmup: 0.2
  batch_norm: target
  augmentation: strong
  schedule: decay
  losses:
    neighbours:
      class_path: ckb_lightning.losses.NeighbourTerm
      init_args: {weight: 1.0}
    mcc:
      class_path: ckb_lightning.losses.MCCTerm
      init_args: {weight: 1.0}
    ckb:
      class_path: ckb_lightning.losses.CKBTerm
      init_args: {weight: 1.0}
