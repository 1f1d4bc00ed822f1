"""The positive class, its scores, and thresholds."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from ckb_lightning import CKBClassifier
from ckb_lightning.advice.thresholds import threshold_for_rate
from tests.helpers import ckb, column, fit_args, fit_command, quick_fit, refusal, summary
from tests.samples import rare_outcome


@given(st.integers(0, 999), st.floats(0.05, 0.95))
def test_thresholds_agree_with_scikit_learns_curves(seed, wanted):
    rng = np.random.default_rng(seed)
    probabilities = np.append(rng.random(60).round(1) * 0.9, [0.0, 1.0])
    true_labels = np.append(rng.random(60) < probabilities[:60], [False, True])
    alarms, recalls, _ = metrics.roc_curve(true_labels, probabilities, drop_intermediate=False)
    precisions, reached, _ = metrics.precision_recall_curve(true_labels, probabilities)
    for rate, expected in {
        "recall": recalls[recalls >= wanted].min(),
        "false_alarm_rate": recalls[alarms <= wanted].max(),
        "precision": reached[precisions >= wanted].max(),
    }.items():
        threshold = threshold_for_rate(probabilities, true_labels.astype(float), rate, wanted)
        flagged = probabilities >= threshold
        assert flagged[true_labels].mean() == pytest.approx(expected)


def write_tables():
    """Write ``s.csv`` and ``t.csv``, in which few rows are "ill", and return the second."""
    for name, seed in (("s.csv", 0), ("t.csv", 1)):
        inputs, labels, _ = rare_outcome(6000, seed)
        kinds = np.random.default_rng(seed).choice(["Zürich", "ÉVRY", "McAllen", ""], 6000)
        table = inputs.assign(town=kinds, label=np.where(labels, "ill", "well"))
        table.assign(x0=table.x0 + (table.town == "ÉVRY")).to_csv(name, index=False)
    return pd.read_csv("t.csv")


@pytest.mark.slow
def test_a_wanted_recall_reaches_the_summary_predictions_and_exports(capsys):
    target = write_tables()
    run = fit_command("s.csv", "t.csv", "--wanted_recall", 0.8, "--probabilities", "true")
    run_summary = summary(run)
    written = pd.read_csv(run / "predictions.csv")
    is_ill = target.label == "ill"
    flagged = written.prediction == "ill"
    assert run_summary["positive_class"] == "ill"
    assert not run_summary["issues"]
    assert (flagged == (written.probability_ill >= run_summary["threshold"])).all()
    assert flagged[is_ill].mean() == pytest.approx(0.8, abs=0.08)
    accuracy = (flagged == is_ill).mean()
    assert run_summary["estimate"]["accuracy"] == pytest.approx(accuracy, abs=0.04)
    expected = {
        "test/auroc": metrics.roc_auc_score(is_ill, written.probability_ill),
        "test/average_precision": metrics.average_precision_score(is_ill, written.probability_ill),
        "test/recall": metrics.recall_score(is_ill, flagged),
        "test/precision": metrics.precision_score(is_ill, flagged),
        "test/false_alarm_rate": flagged[~is_ill].mean(),
        "test/commonest_class_accuracy": 1 - is_ill.mean(),
    }
    scores = {name: run_summary["scores"][name] for name in expected}
    assert scores == pytest.approx(expected, abs=1e-4)

    path = "--ckpt_path", run / "last.ckpt"
    capsys.readouterr()
    ckb("test", *path)
    printed = capsys.readouterr().out
    assert "always the commonest class" in printed
    assert all(f"{value:.1%}" in printed for value in expected.values())
    ckb("predict", *path, "--output", "same.csv")
    assert column("same.csv") == list(written.prediction)
    ckb("predict", *path, "--output", "few.csv", "--wanted_false_alarm_rate", 0.05)
    fewer = np.array(column("few.csv")) == "ill"
    assert fewer[~is_ill].mean() == pytest.approx(0.05, abs=0.02)

    ckb("export", *path, "--output", "out")
    description = json.loads(Path("out/model.json").read_text())
    assert description["positive_class"] == "ill"
    assert description["threshold"] == run_summary["threshold"]
    feed = {name: target[name].to_numpy() for name in target if name.startswith("x")}
    feed["town"] = target.town.fillna("").to_numpy(object)
    probabilities, classes = onnxruntime.InferenceSession("out/model.onnx").run(None, feed)
    np.testing.assert_allclose(probabilities[:, 0], written.probability_ill, atol=1e-4)
    assert [description["classes"][number] for number in classes] == list(written.prediction)
    model = CKBClassifier.load_from_checkpoint(run / "last.ckpt")
    assert model.predict(target).predictions == list(written.prediction)
    encoded = torch.randn(3, len(description["columns"]))
    program = torch.export.load("out/model.pt2").module()
    torch.testing.assert_close(program(encoded)[0], model(encoded).softmax(1))

    ckb("fit", *path, "--trainer.max_steps", 8, "--pictures", "false")
    assert summary(Path("runs/version_1"))["threshold"] == pytest.approx(run_summary["threshold"])


def test_images_and_other_methods_take_a_positive_class_and_a_threshold(images):
    flags = "--config", "method/source_only", "--positive_class", "RED", "--data.val_fraction", 0.3
    run = fit_command(images / "source", images / "target", *flags, "--wanted_recall", 0.9)
    run_summary = summary(run)
    assert run_summary["positive_class"] == "red"
    assert 0 < run_summary["threshold"] < 1
    assert {"test/auroc", "test/recall", "val/source_auroc"} <= run_summary["scores"].keys()


def test_the_estimate_is_of_the_model_that_class_weights_give():
    source, labels, _ = rare_outcome(2000, 0)
    target, true_labels, _ = rare_outcome(1000, 1)
    run = quick_fit((source, labels), (target, true_labels), model={"class_weights": "balanced"})
    run_summary = run.summary
    assert run_summary["scores"]["test/recall"] > 0.55
    accuracy = run_summary["scores"]["test/accuracy"]
    assert run_summary["estimate"]["accuracy"] == pytest.approx(accuracy, abs=0.05)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--positive_class", "sick"], "No class is called 'sick'. Choose one of ill, well"),
        (["--wanted_recall", 80], "Give a share"),
        (["--wanted_recall", 0.8, "--threshold", 0.1], "each set the threshold"),
    ],
)
def test_a_decision_that_cannot_be_made_is_refused_before_training(capsys, flags, message):
    write_tables()
    assert message in refusal(capsys, *fit_args("s.csv", "t.csv", *flags))
    assert not list(Path().glob("runs/*/last.ckpt"))
