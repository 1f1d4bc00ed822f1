# Deep CORAL (Sun and Saenko, 2016). Its value is tiny on tanh features, hence the weight.
model:
  losses:
    coral:
      class_path: ckb_lightning.losses.CORALTerm
      init_args: {weight: 100.0}
