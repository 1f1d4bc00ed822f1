# The target's batch statistics alone, as in AdaBN (Li et al., 2018). The term has no weight: it is
# only there so that the target passes through the network.
model:
  losses:
    entropy:
      class_path: ckb_lightning.losses.EntropyTerm
      init_args: {weight: 0.0}
  batch_norm: target
  self_training: null
