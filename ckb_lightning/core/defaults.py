"""The defaults that several entry points share: functions, estimators, modules and commands."""

#: The regulariser ε of the Conditional Kernel Bures distance, as in Luo and Ren (CVPR 2021).
DEFAULT_EPSILON = 1e-2
#: Images are resized to a square of this side, which ImageNet backbones are trained on.
DEFAULT_IMAGE_SIZE = 224
#: A model may have an output "unknown", for rows that fit no class. About this fraction of the rows
#: that do belong to a class of the source may get it by mistake.
DEFAULT_FALSE_UNKNOWN_RATE = 0.1
#: How many rows are suggested for labelling.
DEFAULT_SUGGESTED_ROWS = 30
#: A test on labelled rows finds the confidence above which the predictions have this accuracy.
DEFAULT_WANTED_ACCURACY = 0.9
#: These arguments of an optimiser are the model's own settings of the same names.
RATE_SETTINGS = ("lr", "weight_decay")
#: What a scheduler that waits for a plateau watches, unless it has a ``monitor`` of its own.
DEFAULT_PLATEAU_MONITOR = "val/loss"
#: The label of a mask's pixels that belong to no class, which are called void.
DEFAULT_IGNORE_INDEX = 255
