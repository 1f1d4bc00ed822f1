# The paper's CKB, on the rows whose pseudo-labels RSDA's mixture accepts.
model:
  losses:
    entropy:
      class_path: ckb_lightning.losses.EntropyTerm
      init_args: {weight: 0.05}
    ckb:
      class_path: ckb_lightning.losses.CKBTerm
      init_args: {weight: 1.0}
    robust:
      class_path: ckb_lightning.losses.RobustLabelTerm
      init_args: {weight: 0.0}
