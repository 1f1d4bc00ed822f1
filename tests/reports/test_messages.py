"""The sentences that describe scores and comparisons."""

import pytest

from ckb_lightning.reports.messages import describe_comparison, describe_measured_scores


@pytest.mark.parametrize(
    ("false_alarm_rate", "expected"),
    [(0.0, "no row predicted as it"), (0.1, "a recall of 0% and a precision of 0%")],
)
def test_false_alarms_count_as_rows_predicted_as_the_rare_class(false_alarm_rate, expected):
    scores = {"accuracy": 0.8, "commonest_class_accuracy": 0.9, "auroc": 0.5}
    scores |= {"recall": 0.0, "precision": 0.0, "false_alarm_rate": false_alarm_rate}
    assert expected in " ".join(describe_measured_scores(scores, 100, "fraud"))


def test_the_second_model_has_one_name_in_every_sentence():
    comparison = {"rows": 100, "changed": 40, "score": "accuracy", "labelled": 30}
    comparison |= {"difference": -0.2, "low": -0.3, "high": -0.1}
    text = " ".join(describe_comparison(comparison, other="earlier"))
    assert "The earlier is better." in text
    assert "other" not in text
