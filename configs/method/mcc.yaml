# Minimum class confusion (Jin et al., 2020). It assumes that the target has every class.
model:
  losses:
    mcc:
      class_path: ckb_lightning.losses.MCCTerm
      init_args: {weight: 1.0}
  self_training: null
