"""The files that a fit and a monitoring leave behind: predictions, JSON, pictures and pages.

The package ``advice`` makes the judgements, and this one presents them. The entry points are
``fit.write_report``, ``monitor.monitor_data`` and ``prediction_file.PredictionFile``.
"""
