"""The defaults that several entry points share: functions, estimators, modules and commands."""

#: The regulariser ε of the Conditional Kernel Bures distance, as in Luo and Ren (CVPR 2021).
DEFAULT_EPSILON = 1e-2
#: Images are resized to a square of this side, which ImageNet backbones are trained on.
DEFAULT_IMAGE_SIZE = 224
#: If a model may call rows "unknown", about this fraction of the rows that do belong to one of the
#: source's classes may be called so.
DEFAULT_FALSE_UNKNOWN_RATE = 0.1
#: How many rows are suggested for labelling.
DEFAULT_SUGGESTED_ROWS = 30
#: A test on labelled rows finds the confidence above which the predictions have this accuracy.
DEFAULT_WANTED_ACCURACY = 0.9
