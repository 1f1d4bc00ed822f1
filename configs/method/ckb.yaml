# The paper's CKB, with target entropy.
model:
  losses:
    entropy:
      class_path: ckb_lightning.losses.EntropyTerm
      init_args: {weight: 0.05}
    ckb:
      class_path: ckb_lightning.losses.CKBTerm
      init_args: {weight: 1.0}
  self_training: null
