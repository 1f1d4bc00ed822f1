# The Contrastive Adaptation Network (Kang et al., 2019).
model:
  losses:
    can:
      class_path: ckb_lightning.losses.CANTerm
      init_args: {weight: 0.3}
  self_training: null
