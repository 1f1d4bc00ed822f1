"""The work behind the ``ckb`` command, which the package ``cli`` calls and prints the results of.

A *run* is a model, its data and a Trainer, all made from one set of settings.

- ``settings.py`` merges flags, configs and a checkpoint into those settings.
- ``run.py`` builds a run from them, and fits it.
- ``serving.py`` has the commands that come after a fit, which import no Lightning.
- ``benchmark.py`` runs a grid of fits, and ``file_comparison.py`` compares two data sets.
"""
