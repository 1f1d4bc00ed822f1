# The paper's ablation: Bures in place of CKB.
model:
  losses:
    entropy:
      class_path: ckb_lightning.losses.EntropyTerm
      init_args: {weight: 0.05}
    bures:
      class_path: ckb_lightning.losses.BuresTerm
      init_args: {weight: 1.0}
  self_training: null
