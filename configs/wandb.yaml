# Log to Weights & Biases. Set WANDB_MODE=offline to work without an account.
trainer:
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
    init_args:
      project: ckb-lightning
