"""The ``Predictor``, which is the model that every fit ends in. Nothing here imports Lightning.

Start at ``predictor.py``. The other files each do one of its jobs, or build a ``Predictor``:

- ``inputs``, ``batching`` and ``forward_pass`` take a user's data to the network's scores, which
  are logits, or in regression values.
- ``decision`` and ``predictions`` turn scores into the result that the user gets.
- ``summaries`` sums up data by the model's outputs, so that drift can be found.
- ``checkpoints``, ``subclasses`` and ``pickles`` read and write stored models.
- ``one_pass_fit`` fits a ``Predictor`` by the package's default method, with no Trainer.
"""
