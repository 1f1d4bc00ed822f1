"""The files that a fit leaves behind: predictions, JSON, pictures and pages.

The package ``advice`` makes the judgements, and this one presents them. The entry points are
``fit.write_report`` and ``prediction_file.PredictionFile``.
"""
