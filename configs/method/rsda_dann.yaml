# Robust Spherical Domain Adaptation on DANN, RSDA-DANN (Gu, Sun and Xu, 2020).
model:
  losses:
    dann:
      class_path: ckb_lightning.losses.SphericalDANNTerm
      init_args: {weight: 1.0}
    robust:
      class_path: ckb_lightning.losses.RobustLabelTerm
      init_args: {weight: 1.0, start: 0.4}
    entropy:
      class_path: ckb_lightning.losses.FeatureEntropyTerm
      init_args: {weight: 1.0, start: 0.4}
  self_training: null
