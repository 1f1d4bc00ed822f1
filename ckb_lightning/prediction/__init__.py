"""The ``Predictor`` that every fit ends in. Nothing here needs Lightning."""
