# Self-training, and the default of "ckb fit". After the warm-up, AdaptiveClassifier or
# AdaptiveRegressor is fitted to the embeddings, and gives the target its pseudo-labels.
model:
  warmup: 0.2
  batch_norm: target
  augmentation: auto
  schedule: decay
  losses:
    # The loss against those pseudo-labels.
    neighbours:
      class_path: ckb_lightning.losses.NeighbourTerm
      init_args: {weight: 1.0}
    # These two are not added to the loss. Each trains one network of the estimator's ensemble.
    mcc:
      class_path: ckb_lightning.losses.MCCTerm
      init_args: {weight: 1.0}
    ckb:
      class_path: ckb_lightning.losses.CKBTerm
      init_args: {weight: 1.0}
