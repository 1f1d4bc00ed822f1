# Domain-adversarial training (Ganin et al., 2016).
model:
  losses:
    dann:
      class_path: ckb_lightning.losses.DANNTerm
      init_args: {weight: 1.0}
  self_training: null
