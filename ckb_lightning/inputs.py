"""The released name of ``readers``."""

import pkgutil
import sys
from importlib import import_module

from ckb_lightning import readers

for _name in (module.name for module in pkgutil.iter_modules(readers.__path__)):
    sys.modules[f"{__name__}.{_name}"] = import_module(f"{readers.__name__}.{_name}")
sys.modules[__name__] = readers
