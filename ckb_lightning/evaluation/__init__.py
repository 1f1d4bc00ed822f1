"""Sums over a model's inputs and predictions, and what they say about its accuracy and its data.

The code here is given the model's outputs, or a function for them, and never the model. *Drift* is
a change in the data's distribution.

- ``tally`` and ``outcomes`` count a model's predictions, and score them against any labels.
- ``columns`` says which numbers of a row are watched for drift. ``reference_builder`` counts them
  over a fit's data, and ``reference`` holds the result. ``batch_summary`` counts them for new rows.
- ``drift`` compares two such counts, with the tests in ``changes`` and the rules in ``faults``.
- ``diagnoses`` joins that with the fit's ``estimates`` of its own quality, for the user.
"""
