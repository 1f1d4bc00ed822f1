"""The model that did not adapt, which every gain is measured against, and the columns' part."""

import numpy as np
import pandas as pd
import pytest
from sklearn.inspection import permutation_importance

from ckb_lightning import AdaptiveClassifier
from tests.helpers import PAPER, TINY_IMAGES, ckb, clusters, fit_command, save, summary
from tests.labelling.test_regression import prices


@pytest.fixture
def moved_files():
    return save("s.npz", *clusters([40] * 4, 0)), save("t.npz", *clusters([30] * 4, 1, offset=4))


@pytest.mark.parametrize("method", [(), PAPER], ids=["recommended", "paper"])
def test_the_switch_delivers_the_baseline_of_the_gain(moved_files, method, capsys):
    run = fit_command(*moved_files, *method, steps=60)
    adapted = summary(run)
    assert "not adapted" in capsys.readouterr().out
    score = adapted["unadapted"]["score"]
    assert score < 0.8
    assert adapted["scores"]["test/gain"] == pytest.approx(
        adapted["scores"]["test/accuracy"] - score
    )
    assert adapted["unadapted"]["estimate"] == pytest.approx(score, abs=0.15)

    assert adapted["commands"]["unadapted"].endswith("--adapt false")
    ckb("fit", "--config", run / "config.yaml", "--adapt", "false")
    unadapted = summary(run.parent / "version_1")
    assert unadapted["scores"]["test/accuracy"] == pytest.approx(score)
    assert unadapted["adaptation"] == 0


def test_the_estimator_has_the_same_switch(moved_files):
    source, target = map(np.load, moved_files)
    model = AdaptiveClassifier(adapt=False, random_state=0)
    model.fit(source["features"], source["labels"], X_target=target["features"])
    expected = summary(fit_command(*moved_files, steps=60))["unadapted"]["score"]
    assert model.score(target["features"], target["labels"]) == pytest.approx(expected)


def test_a_backbone_that_learns_names_the_switch_in_place_of_a_gain(image_run):
    run_summary = summary(image_run)
    assert "test/gain" not in run_summary["scores"]
    assert not {"changed", "estimated_gain"} & run_summary.keys()
    assert any("--adapt false" in sentence for sentence in run_summary["verdict"])


@pytest.mark.parametrize(("method", "mirrors"), [((), False), (PAPER, True)])
def test_the_switch_keeps_the_methods_augmentation(images, method, mirrors, monkeypatch):
    flips = set()

    def recording_augment(inputs, strong, flip):
        flips.add(flip)
        return inputs

    monkeypatch.setattr("ckb_lightning.modules.module.augment", recording_augment)
    fit_command(images / "source", images / "target", *TINY_IMAGES, *method, "--adapt", "false")
    assert flips == {mirrors}


def test_a_regression_gives_its_error_beside_the_medians(capsys):
    source, target = prices(400, 0), prices(300, 1)
    run = fit_command(save("s.npz", *source), save("t.npz", *target), "--config", "regression")
    expected = abs(target[1] - np.median(source[1])).mean()
    assert summary(run)["scores"]["test/median_mae"] == pytest.approx(expected, rel=0.01)
    assert summary(run)["estimated_median_mae"] == pytest.approx(expected, rel=0.2)
    assert "Always predicting the source's median" in capsys.readouterr().out


def customers(seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(500, 3)), columns=["<b>noise", "income", "age"])
    table["town"] = rng.choice(["Ayr", "Bude", "Cork"], 500)
    return table, 3 * table.income + 0.6 * table.age + 3 * (table.town == "Ayr") > 1


def test_importances_rank_the_columns_as_scikit_learn_does():
    target, labels = customers(1)
    model = AdaptiveClassifier(random_state=0).fit(*customers(0), X_target=target)
    reference = permutation_importance(model, target, labels, random_state=0).importances_mean
    assert model.feature_importances_.argsort().tolist() == reference.argsort().tolist()
    assert model.feature_importances_.sum() == pytest.approx(1)


def test_importances_are_in_the_summary_and_the_report():
    for name, seed in [("s.csv", 0), ("t.csv", 1)]:
        table, labels = customers(seed)
        table.assign(label=labels).to_csv(name, index=False)
    run = fit_command("s.csv", "t.csv", "--pictures", "true")
    assert list(summary(run)["importances"]) == ["income", "town", "age", "<b>noise"]
    section = (run / "report.html").read_text().split("The columns that matter")[1]
    assert "&lt;b&gt;noise" in section.split("</table>")[0]
