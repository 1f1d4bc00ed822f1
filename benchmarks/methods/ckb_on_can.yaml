# The paper's CKB, conditioned on CAN's clusters, in its class-aware batches.
model:
  losses:
    entropy:
      class_path: ckb_lightning.losses.EntropyTerm
      init_args: {weight: 0.05}
    ckb:
      class_path: ckb_lightning.losses.CKBTerm
      init_args: {weight: 1.0}
    can:
      class_path: ckb_lightning.losses.CANTerm
      init_args: {weight: 0.0}
