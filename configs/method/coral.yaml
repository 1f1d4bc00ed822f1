# Deep CORAL (Sun and Saenko, 2016).
model:
  losses:
    coral:
      class_path: ckb_lightning.losses.CORALTerm
      init_args: {weight: 1.0}
  self_training: null
