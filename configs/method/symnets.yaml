# Domain-Symmetric Networks (Zhang et al., 2019).
model:
  losses:
    symnets:
      class_path: ckb_lightning.losses.SymNetsTerm
      init_args: {weight: 1.0}
  self_training: null
