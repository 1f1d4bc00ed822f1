# Also keep best.ckpt, the epoch with the highest label-free score.
trainer:
  callbacks+:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {monitor: val/score, mode: max, filename: best}
