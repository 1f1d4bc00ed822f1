"""Turns a labelled source and a target to predict into the batches that a model takes.

Start at ``pair.py``, whose ``DomainPair`` ties the other files together. ``module.py`` makes it a
``LightningDataModule``, and is the only file here that imports Lightning.
"""
