# Target entropy alone.
model:
  losses:
    entropy:
      class_path: ckb_lightning.losses.EntropyTerm
      init_args: {weight: 0.05}
  self_training: null
