"""The columns that say which rows belong together, and how much each counts."""

import numpy as np
import pandas as pd
import pytest
import torch

from ckb_lightning import (
    AdaptiveClassifier,
    AdaptiveRegressor,
    CKBClassifier,
    PairedDataModule,
    Predictor,
)
from ckb_lightning.core.row_weights import count_copies
from ckb_lightning.labelling.adaptation import adapt
from ckb_lightning.self_training import teacher_model
from tests.helpers import (
    PAPER,
    RECOMMENDED,
    ckb,
    fit_args,
    fit_command,
    fitted,
    refusal,
    small_model,
    summary,
)
from tests.labelling.test_regression import prices
from tests.labelling.test_related_rows import visits


def write_visits(name, seed):
    table, labels, people = visits(60, seed)
    table = table.assign(patient=[f"{name}{number}" for number in people], label=labels)
    table.to_csv(f"{name}.csv", index=False)
    return f"{name}.csv"


def test_the_held_out_rows_share_no_group_with_the_training_rows():
    data = PairedDataModule(write_visits("s", 0), write_visits("t", 1), group_column="patient")
    people = pd.read_csv("s.csv").patient
    trained, held_out = (set(people[data.split(name).indices]) for name in ("train", "val"))
    assert len(held_out) == 6
    assert not trained & held_out
    assert not [name for name in data.schema.columns if "patient" in name]


def test_a_groups_rows_widen_the_measured_interval_and_later_files_need_no_groups(capsys):
    files = write_visits("s", 0), write_visits("t", 1)
    widths = []
    for flag in ("--data.exclude_columns", "--data.group_column"):
        run = fit_command(*files, flag, "patient")
        capsys.readouterr()
        ckb("test", "--ckpt_path", run / "last.ckpt")
        low, high = capsys.readouterr().out.split("95% interval")[1].split()[0:3:2]
        widths.append(float(high.strip("%")) - float(low.strip("%")))
    assert widths[1] > 2 * widths[0]

    later = pd.read_csv("t.csv").drop(columns=["patient", "label"])
    assert len(Predictor.load(run / "last.ckpt").predict(later).items) == len(later)


def contradictory_rows():
    """Return rows of which every other has the wrong label, and a weight that is 0 for those."""
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 2)), columns=["a", "b"])
    is_wrong = table.index % 2 == 1
    return table.assign(label=(table.a > 0) ^ is_wrong, w=np.where(is_wrong, 0.05, 1.3))


@pytest.mark.parametrize("method", [(), PAPER], ids=["recommended", "paper"])
def test_rows_count_by_their_weights(method):
    table = contradictory_rows()
    table.to_csv("s.csv", index=False)
    target = table[["a", "b"]] + 0.01
    target.assign(label=target.a > 0).to_csv("t.csv", index=False)
    run = fit_command("s.csv", "t.csv", *method, "--data.weight_column", "w", steps=80)
    assert summary(run)["scores"]["test/accuracy"] > 0.88
    assert Predictor.load(run / "last.ckpt").schema.columns == ["a", "b"]


def test_a_whole_weight_equals_that_many_copies():
    table = contradictory_rows()
    inputs, weights = table[["a", "b"]], np.where(table.w > 1, 3, 1)
    weighted = AdaptiveClassifier(random_state=0).fit(inputs, table.label, weights)
    copies = table.loc[table.index.repeat(weights)].reset_index(drop=True)
    repeated = AdaptiveClassifier(random_state=0).fit(copies[["a", "b"]], copies.label)
    np.testing.assert_allclose(weighted.predict_proba(inputs), repeated.predict_proba(inputs), 1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_copies_are_within_one_of_each_rows_share(seed):
    weights = np.random.default_rng(seed).lognormal(size=500)
    copies = count_copies(weights)
    assert abs(copies - weights / weights.sum() * copies.sum()).max() < 1


@pytest.mark.parametrize("cell", [-1, "", "heavy"])
def test_a_bad_weight_is_refused(cell, capsys):
    table = contradictory_rows().astype({"w": object})
    table.to_csv("t.csv", index=False)
    table.loc[7, "w"] = cell
    table.to_csv("s.csv", index=False)
    message = refusal(capsys, *fit_args("s.csv", "t.csv", "--data.weight_column", "w"))
    assert "row 9, column 'w'" in message


def test_a_heavy_rows_copies_do_not_make_noise_look_learnable():
    rng = np.random.default_rng(0)
    inputs, target = rng.normal(size=(2, 1000, 8))
    labels = np.arange(1000) < 20
    model = AdaptiveClassifier(random_state=0)
    model.fit(inputs, labels, np.where(labels, 49, 1), X_target=target)
    assert model.predictor_.estimates.source_scores["auroc"] < 0.75


def test_weights_that_are_also_a_column_leave_it_an_input():
    table = pd.DataFrame(np.random.default_rng(0).uniform(1, 2, (200, 2)), columns=["a", "years"])
    model = AdaptiveClassifier(random_state=0).fit(table, table.years + table.a > 3, table.years)
    assert model.feature_importances_[1] > 0.3


def test_a_heavy_rows_label_is_not_stored_as_the_origin_of_the_logarithm():
    inputs, labels = prices(300, 0)
    weights = np.where(labels == labels.min(), 9, 1)
    predictor = AdaptiveRegressor(random_state=0).fit(inputs, labels, weights).predictor_
    (mean,), (std,) = predictor.schema.label_mean, predictor.schema.label_std
    origin = predictor.network.calibration.stack.offset.item() * std + mean
    assert origin < 0
    assert not np.isclose(labels, -origin, rtol=1e-3).any()


def test_groups_that_leave_nothing_to_hold_out_get_a_warning():
    table, labels, _ = visits(30, 0)
    with pytest.warns(UserWarning, match="too few groups"):
        AdaptiveClassifier().fit(table, labels, groups=labels)


def test_the_teacher_under_a_trainer_holds_groups_out_too(monkeypatch):
    sources = []

    def recording_adapt(source, *args):
        sources.append(source)
        return adapt(source, *args)

    monkeypatch.setattr(teacher_model, "adapt", recording_adapt)
    data = PairedDataModule(write_visits("s", 0), write_visits("t", 1), group_column="patient")
    fitted(small_model(**RECOMMENDED), data)
    vectors, _, _, groups, _ = sources[0]
    assert len(set(groups)) == 54
    assert pd.DataFrame(vectors).groupby(groups).std().max(axis=None) < 0.2


def test_the_class_counts_follow_the_weights():
    table = pd.DataFrame({"x": np.linspace(0, 1, 60), "label": ["a"] * 40 + ["b"] * 20})
    data = PairedDataModule(table.assign(w=[1] * 40 + [4] * 20), table[["x"]], weight_column="w")
    assert data.schema.counts == [40, 80]
    without_b = table.assign(w=[1] * 40 + [0] * 20)
    with pytest.raises(ValueError, match="leave only one class, 'a'"):
        PairedDataModule(without_b, table[["x"]], weight_column="w").setup()


def patients(seed):
    """Return ten rows of each of 60 patients, whose id alone tells their label in one table."""
    rng = np.random.default_rng(seed)
    ids = np.repeat(rng.choice(100_000, 60, replace=False), 10)
    table = pd.DataFrame({"patient_id": ids, "a": rng.normal(size=600), "b": rng.normal(size=600)})
    return table, np.repeat(rng.random(60) < 0.5, 10)


@pytest.mark.parametrize("as_text", [False, True])
def test_a_repeated_id_that_the_target_lacks_names_the_groups(as_text):
    (source, labels), (target, _) = patients(0), patients(1)
    labels[::10] = ~labels[::10]  # An id that decides every label would be refused as a leak.
    if as_text:
        source, target = (
            x.assign(patient_id=x.patient_id.map("p{}".format)) for x in (source, target)
        )
    with pytest.warns(UserWarning, match="'patient_id' is not an input"):
        model = AdaptiveClassifier(random_state=0).fit(source, labels, X_target=target)
    assert model.predictor_.schema.columns == ["a", "b"]
    assert model.diagnosis_.estimate.accuracy < 0.65
    assert len(model.predict(target)) == 600


def test_a_repeated_id_stays_an_input_if_the_target_has_it_or_a_setting_names_it():
    (source, labels), (target, _) = patients(0), patients(1)
    same_ids = PairedDataModule((source, labels), target.assign(patient_id=source.patient_id))
    named = PairedDataModule((source, labels), target, numeric_columns="patient_id")
    assert same_ids.schema.columns == named.schema.columns == ["patient_id", "a", "b"]


@pytest.mark.accuracy
def test_a_few_heavy_rows_leave_the_trees_fine():
    inputs, fresh = np.random.default_rng(0).normal(size=(2, 1500, 4))
    weights = np.where(np.arange(1500) < 4, 100, 1)
    model = AdaptiveClassifier(random_state=0).fit(inputs, inputs[:, 0] * inputs[:, 1] > 0, weights)
    assert model.score(fresh, fresh[:, 0] * fresh[:, 1] > 0) > 0.95


def test_a_trained_classifier_keeps_a_repeated_id_among_its_inputs():
    (source, labels), (target, _) = patients(0), patients(1)
    model = CKBClassifier.from_classifier(torch.nn.Sequential(torch.nn.Linear(3, 2)), ["0", "1"])
    fitted(model, PairedDataModule((source, labels.astype(int)), target))
    assert model.schema.columns == ["patient_id", "a", "b"]
