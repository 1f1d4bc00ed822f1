"""Aggregates of rows and of predictions, and the diagnosis that they give. It needs no model.

- ``tally`` and ``outcomes`` count a model's predictions, and score them against any labels.
- ``columns`` says which numbers of a row are watched for drift. ``reference_builder`` counts them
  over a fit's data, and ``reference`` holds the result. ``batch_summary`` counts them for new rows.
- ``drift`` compares two such counts, with the tests in ``changes`` and the rules in ``faults``.
- ``diagnoses`` joins that with the fit's ``estimates`` of its own quality, for the user.
"""
