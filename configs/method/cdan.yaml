# Conditional adversarial training with entropy weights (Long et al., 2018).
model:
  losses:
    cdan:
      class_path: ckb_lightning.losses.CDANTerm
      init_args: {weight: 1.0}
  self_training: null
