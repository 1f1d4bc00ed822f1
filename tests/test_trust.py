"""What a run says of itself without labels, and what a random sample of labels proves."""

import re

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import binom
from sklearn.datasets import load_iris, load_wine

from ckb_lightning import AdaptiveClassifier, CKBClassifier, CKBRegressor, from_config
from ckb_lightning.advice import accept_above, accuracy_interval
from ckb_lightning.export import export
from ckb_lightning.labelling.diagnosis import (
    estimate_accuracy,
    expected_accuracy,
    inverse_temperature,
)
from tests.helpers import ckb, clusters, column, fit_command, messages, refusal, rows, save, summary

RECIPE = "--config", "method/recommended"


@pytest.mark.parametrize("seed", range(3))
def test_sharpness_reaches_the_wanted_confidence(seed):
    logits = 2 * torch.randn(200, 5, generator=torch.Generator().manual_seed(seed))
    for wanted in (0.4, 0.6, 0.9):
        found = (inverse_temperature(logits, wanted) * logits).softmax(1).amax(1).mean()
        assert found == pytest.approx(wanted, abs=0.005)


def test_judging_counts_changes_and_marks_down_other_predictions():
    consensus = torch.tensor([[0.8, 0.2]]).expand(100, 2)
    unadapted = (torch.arange(100) < 30).long()
    own, other = (
        estimate_accuracy(consensus, unadapted),
        estimate_accuracy(consensus, unadapted, torch.ones(100).long()),
    )
    assert (own.changed, other.changed) == pytest.approx((0.3, 0.7))
    assert own.accuracy == pytest.approx(expected_accuracy(consensus), abs=0.005)
    assert other.accuracy == pytest.approx(1 - own.accuracy) and other.gain < 0 < own.gain
    assert other.suggests_negative_transfer and not own.suggests_negative_transfer


@pytest.mark.parametrize("spread", [1, 4])
@pytest.mark.accuracy
def test_confidence_is_the_chance_of_being_right_in_every_output(spread):
    source, target, new = (clusters([150] * 4, n, 0.5 * (n > 0), spread) for n in range(3))
    flags = *RECIPE, "--data.batch_size", 64
    run = fit_command(save("s.npz", *source), save("t.npz", *target), *flags, steps=200)
    found, truth = summary(run), summary(run)["scores"]["test/accuracy"]
    assert found["estimate"]["low"] <= truth <= found["estimate"]["high"]
    assert found["confidence_is_calibrated"] and "no guarantee" in found["verdict"][1]
    confidence = np.array(column(run / "predictions.csv", "confidence"), float)
    assert confidence.mean() == pytest.approx(found["estimate"]["accuracy"], abs=0.02)
    model = CKBClassifier.load_from_checkpoint(run / "last.ckpt")
    fresh = model.predict(new[0]).probabilities
    right = (fresh.argmax(1) == new[1]).float().mean()
    assert fresh.amax(1).mean() == pytest.approx(float(right), abs=0.1)
    program = torch.export.load(export(model, "model.pt2")[0]).module()
    np.testing.assert_allclose(program(target[0]).amax(1), confidence, atol=1e-4)


@pytest.mark.accuracy
def test_another_method_gets_an_estimate_and_owns_up_to_its_confidence(capsys):
    source, target = clusters([60] * 10, 0), clusters([60] * 3, 1)
    flags = "--config", "method/ckb_mmd", "--model.alignment_weight", 30
    found = summary(fit_command(save("s.npz", *source), save("t.npz", *target), *flags, steps=150))
    assert found["estimate"]["low"] <= found["scores"]["test/accuracy"] <= found["estimate"]["high"]
    printed = capsys.readouterr().out
    assert found["changed"] == pytest.approx(1 - found["scores"]["test/accuracy"], abs=0.02)
    assert not found["confidence_is_calibrated"]
    assert "may have done harm" in printed and "not calibrated" in printed


def test_a_backbone_that_another_method_adapted_gives_no_estimate(image_run):
    assert (
        summary(image_run)["estimate"] is None and "no estimate" in summary(image_run)["verdict"][1]
    )


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.accuracy
def test_the_estimate_on_noise_is_chance(seed):
    source, target = np.random.default_rng(seed).normal(size=(2, 200, 100))
    model = AdaptiveClassifier(steps=60, random_state=0)
    found = model.fit(source, np.arange(200) % 2, X_target=target + 0.5).diagnosis_
    assert found.estimate.accuracy <= 0.51 and [x.code for x in found.issues] == ["no_signal"]


def test_labels_that_belie_the_estimate_come_first():
    inputs, labels = clusters([50] * 4, 1)
    files = save("s.npz", *clusters([50] * 4, 0)), save("t.npz", inputs, (labels + 1) % 4)
    found = summary(fit_command(*files, steps=40))
    assert found["verdict"][0].startswith("By 200 labels, 0.0%") and found["estimate"]["low"] > 0.8
    assert [x["code"] for x in found["issues"]] == ["estimate_missed"]
    assert not found["confidence_is_calibrated"]


def test_copied_rows_are_not_scored_and_a_new_class_counts_as_wrong(capsys):
    source, new = clusters([50] * 3, 0), clusters([25] * 4, 1)
    target = (torch.cat([x[::3], y]) for x, y in zip(source, new, strict=True))
    flags = "--config", "method/source_only", "--trainer.limit_val_batches", 0
    run = fit_command(save("s.npz", *source), save("t.npz", *target), *flags, steps=40)
    found = summary(run)
    assert found["rows"]["scored"] == 100 and found["scores"]["test/accuracy"] == 0.75
    assert sum("in the source too" in x or "count as wrong" in x for x in messages(found)) == 2
    ckb("test", "--ckpt_path", run / "last.ckpt")
    assert "75.0% on 100 of 150 rows" in capsys.readouterr().out


def test_rows_that_repeat_by_chance_are_scored():
    rng = np.random.default_rng(0)
    tables = rng.integers(0, 3, (2, 300, 4))
    files = (
        save(f"{n}.csv", x, (x.sum(1) + rng.normal(size=300) > 4) * 1) for n, x in enumerate(tables)
    )
    assert summary(fit_command(*files, "--config", "method/source_only"))["rows"]["scored"] == 300


def test_a_score_says_how_many_rows_it_covers(capsys):
    inputs, labels = clusters([50] * 4, 1)
    few = np.where(np.arange(200) % 10, np.nan, labels)
    fit_command(save("s.csv", *clusters([50] * 4, 0)), save("t.csv", inputs, few))
    assert "on 20 of 200 rows" in capsys.readouterr().out


@pytest.mark.parametrize("count", [5, 30, 200])
def test_the_accuracys_interval_covers(count):
    ends = np.array([accuracy_interval(right, count) for right in range(count + 1)])
    for truth in np.linspace(0.01, 0.99, 50):
        covered = (ends[:, 0] <= truth) & (truth <= ends[:, 1])
        assert binom.pmf(np.flatnonzero(covered), count, truth).sum() >= 0.95
    assert np.ptp(ends, axis=1).max() < 2.2 / count**0.5


@pytest.mark.parametrize(("worst", "useful"), [(0.5, True), (None, False)])
def test_a_threshold_rarely_promises_too_much(worst, useful):
    rng, confidence = np.random.default_rng(0), np.linspace(0, 1, 5000)
    chance = np.full(5000, 0.89) if worst is None else np.minimum(worst + confidence, 0.99)
    found = []
    for _ in range(300):
        sample = rng.choice(5000, 300)
        right = rng.random(300) < chance[sample]
        found.append(accept_above(confidence, confidence[sample], right, 0.9))
    given = [threshold for threshold in found if threshold is not None]
    assert sum(chance[confidence >= x].mean() < 0.9 for x in given) <= 0.05 * 300
    assert (len(given) > 270) == useful


@pytest.mark.accuracy
def test_a_regression_gets_intervals_that_cover(capsys, vector_run):
    inputs = torch.randn(2, 400, 4)
    values = 50 + 10 * (inputs.sum(2) + torch.randn(2, 400))
    files = (
        save(name, x, y) for name, x, y in zip(("s.csv", "t.csv"), inputs, values, strict=True)
    )
    path = fit_command(*files, "--config", "regression", *RECIPE, steps=150) / "last.ckpt"
    pd.DataFrame({"item": range(99), "label": values[1, :99].numpy()}).to_csv(
        "check.csv", index=False
    )
    # The panel allows for a shift, of which there is none here.
    for extra, most in ((("--data.target_labels", "check.csv"), 0.9), ((), 0.97)):
        ckb("predict", "--ckpt_path", path, "--interval", 0.8, "--output", "p.csv", *extra)
        found = pd.read_csv("p.csv")
        assert 0.7 < pd.Series(values[1].numpy()).between(found.low, found.high).mean() < most
    assert list(rows("p.csv")[0]) == ["item", "prediction", "low", "high"]
    low = CKBRegressor.load_from_checkpoint(path).predict("t.csv", interval=0.8).low
    np.testing.assert_allclose(low[:, 0], found.low, atol=1e-3)
    assert "between 0 and 1" in refusal(capsys, "predict", "--ckpt_path", path, "--interval", 90)
    classifier = "--ckpt_path", vector_run / "last.ckpt", "--interval", 0.9
    assert "Only a regression" in refusal(capsys, "predict", *classifier)


def test_a_fit_that_does_not_adapt_says_what_the_labels_taught_it():
    random = np.random.default_rng(0)
    source, target = random.normal(size=(2, 600, 3)).astype("float32")
    known, truth = (
        (x[:, 0] + random.logistic(size=600) > cut).astype(int)
        for x, cut in ((source, 2.5), (target, 0.5))
    )
    run = from_config(
        source=(source, known),
        target=target,
        data={"target_labels": dict(enumerate(truth[:150]))},
        trainer={"max_steps": 30},
        pictures=False,
    ).fit()
    (said,) = [line for line in run.summary["verdict"] if "your 150 labels" in line]
    now, before = (int(x) / 100 for x in re.findall(r"(\d+)%", said))
    assert "'1'" in said and (now, before) == pytest.approx((truth.mean(), known.mean()), abs=0.07)


@pytest.mark.parametrize("load", [load_iris, load_wine])
@pytest.mark.parametrize("lacks_one", [True, False])
def test_a_new_class_in_a_narrow_table_is_noticed(load, lacks_one):
    rows, labels = load(return_X_y=True, as_frame=True)
    rows = rows.iloc[:, [0, 6, 9, 12]] if load is load_wine else rows
    source = (rows.index % 2 == 0) & (labels >= lacks_one)
    pair, target = (rows[source], labels[source]), rows[1::2]
    run = from_config(source=pair, target=target, trainer={"max_steps": 30}, pictures=False).fit()
    model = AdaptiveClassifier(steps=30, random_state=0).fit(*pair, X_target=target)
    for issues in (run.summary["issues"], map(vars, model.diagnosis_.issues)):
        assert ("new_class" in [issue["code"] for issue in issues]) == lacks_one
    if lacks_one:
        run = from_config(
            "open_set", source=pair, target=target, trainer={"max_steps": 100}, pictures=False
        )
        said = np.array(run.fit().model.predict(target).predictions)
        assert ((said == "unknown") == (labels[1::2] == 0)).mean() > 0.8


def test_a_second_round_of_suggestions_keeps_the_first_rounds_labels():
    (inputs, truth), source = clusters([40] * 3, 1, 1), save("s.npz", *clusters([40] * 3, 0))
    np.savez("t.npz", features=inputs)
    run = fit_command(source, "t.npz")
    for count in (5, 10):
        file = run / "labels.csv"
        ckb("suggest", "--ckpt_path", run / "last.ckpt", "--count", 5, "--output", file)
        table = pd.read_csv(file)
        table.loc[:4, "label"] = truth.numpy()[table["item"][:5]]
        table.to_csv(file, index=False)
        run = fit_command(source, "t.npz", "--data.target_labels", file)
        assert summary(run)["rows"]["labelled"] == count
