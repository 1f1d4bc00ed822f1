# The paper's CKB+MMD, which is also the default of CKBClassifier. It assumes equal class shares.
model:
  losses:
    entropy:
      class_path: ckb_lightning.losses.EntropyTerm
      init_args: {weight: 0.05}
    ckb:
      class_path: ckb_lightning.losses.CKBTerm
      init_args: {weight: 1.0}
    label_mmd:
      class_path: ckb_lightning.losses.LabelMMDTerm
      init_args: {weight: 1.0}
  self_training: null
