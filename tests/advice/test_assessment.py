"""What a fit concludes about its own model, without the target's labels."""

import numpy as np
import pytest
from sklearn.datasets import load_iris, load_wine

from ckb_lightning import AdaptiveClassifier, from_config
from ckb_lightning.advice.assessment import check_source_decline
from ckb_lightning.labelling.estimate import Estimate
from tests.helpers import blobs, clusters, fit_command, quiet_run, save, summary


def test_a_source_score_that_falls_is_an_issue():
    falls, stays = ({"val/source_accuracy": [[0, 0.9], [1, last]]} for last in (0.7, 0.89))
    assert "fell from 90.0% to 70.0%" in check_source_decline(falls, 100)[0].message
    assert not check_source_decline(stays, 100)


@pytest.mark.accuracy
def test_another_method_gets_an_estimate_and_owns_up_to_its_confidence(capsys):
    source = clusters([60] * 10, 0)
    target = clusters([60] * 3, 1)
    flags = "--config", "method/ckb_mmd", "--model.alignment_weight", 30
    run = fit_command(save("s.npz", *source), save("t.npz", *target), *flags, steps=150)
    run_summary = summary(run)
    estimate = run_summary["estimate"]
    accuracy = run_summary["scores"]["test/accuracy"]
    assert estimate["low"] <= accuracy <= estimate["high"]
    printed = capsys.readouterr().out
    assert run_summary["changed"] == pytest.approx(1 - accuracy, abs=0.02)
    assert not run_summary["confidence_is_calibrated"]
    assert "may have done harm" in printed
    assert "not calibrated" in printed


@pytest.mark.slow
def test_a_backbone_that_another_method_adapted_gives_no_estimate(image_run):
    assert summary(image_run)["estimate"] is None
    assert "no estimate" in summary(image_run)["verdict"][1]


@pytest.mark.slow
@pytest.mark.parametrize("load", [load_iris, load_wine])
@pytest.mark.parametrize("lacks_one", [True, False])
def test_a_new_class_in_a_narrow_table_is_noticed(load, lacks_one):
    rows, labels = load(return_X_y=True, as_frame=True)
    rows = rows.iloc[:, [0, 6, 9, 12]] if load is load_wine else rows
    source = (rows.index % 2 == 0) & (labels >= lacks_one)
    pair = (rows[source], labels[source])
    target = rows[1::2]
    run = from_config(source=pair, target=target, trainer={"max_steps": 30}, pictures=False).fit()
    model = AdaptiveClassifier(steps=30, random_state=0).fit(*pair, X_target=target)
    for issues in (run.summary["issues"], map(vars, model.diagnosis_.issues)):
        assert ("new_class" in [issue["code"] for issue in issues]) == lacks_one
    if lacks_one:
        run = from_config(
            "open_set", source=pair, target=target, trainer={"max_steps": 100}, pictures=False
        )
        predictions = np.array(run.fit().model.predict(target).predictions)
        assert ((predictions == "unknown") == (labels[1::2] == 0)).mean() > 0.8


@pytest.mark.slow
@pytest.mark.parametrize("has_labels", [True, False])
def test_labels_that_show_a_gain_outrank_an_estimate_of_harm(has_labels, monkeypatch):
    monkeypatch.setattr(Estimate, "suggests_negative_transfer", True)
    inputs, labels = blobs(150, 3)
    target = (inputs, labels) if has_labels else inputs
    settings = {"source": blobs(200), "target": target, "trainer": {"max_steps": 30}}
    summary = quiet_run("method/ckb", **settings).fit().summary
    codes = [issue["code"] for issue in summary["issues"]]
    assert ("negative_transfer" in codes) is not has_labels
