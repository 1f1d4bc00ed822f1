"""The defaults that several entry points share: functions, estimators, modules and commands."""

#: The regulariser ε of the CKB distance, as in the paper.
DEFAULT_EPSILON = 1e-2
#: Images are resized to a square of this side, which ImageNet backbones are trained on.
DEFAULT_IMAGE_SIZE = 224
#: With an open set of classes, about this fraction of the known rows may be called unknown.
DEFAULT_FALSE_UNKNOWN_RATE = 0.1
#: How many rows are suggested for labelling.
DEFAULT_SUGGESTED_ROWS = 30
#: A test finds the confidence above which the predictions have this accuracy.
DEFAULT_WANTED_ACCURACY = 0.9
