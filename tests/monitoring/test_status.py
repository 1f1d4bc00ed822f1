"""What a monitoring says is wrong now, and the command that it gives for that."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ckb_lightning import AdaptiveRegressor, monitor
from tests.helpers import ckb, fit_command, summary
from tests.monitoring.helpers import (
    codes,
    customers,
    in_cents,
    inputs,
    mended_and_live_faults,
    paste,
    predictor,
    year,
)

pytestmark = pytest.mark.filterwarnings("ignore::ckb_lightning.core.errors.InputWarning")


def by_month(table):
    return monitor(predictor(), table, by="day")


def status_of_files(checkpoint, table, *flags):
    table.to_csv("new year's.csv", index=False)
    data = "--data.target", "new year's.csv", "--by", "day", "--output", "m"
    ckb("monitor", "--ckpt_path", checkpoint, *data, *flags)
    return json.loads(Path("m/monitor.json").read_text())["status"]


def test_a_live_fault_goes_before_one_that_was_mended():
    report = by_month(year(mended_and_live_faults))
    status = report["status"]
    assert (status["since"], status["healthy"]) == ("2024-09", False)
    assert report["attention"] == "2024-12"
    assert "'income' (about 100 times its usual size in 40% of rows)" in status["cause"][-1]
    assert "age" not in str(status).replace("damage", "")
    assert "Do not train on it" in status["next_step"]


def test_a_fault_that_was_mended_leaves_the_model_healthy():
    status = by_month(year(lambda t, month: in_cents(t) if month == 3 else t))["status"]
    assert (status["healthy"], status["since"]) == (True, "2024-04")


def test_damage_never_raises_the_estimate():
    rows = inputs(customers(500, 3))
    sound, damaged = (predictor().diagnose(x).estimate for x in (rows, in_cents(rows)))
    assert damaged.accuracy < sound.accuracy


def test_a_fall_in_the_true_score_is_the_gravest_issue():
    report = by_month(year(flipped_from=10))
    assert (report["status"]["state"], report["status"]["since"]) == ("fallen", "2024-10")
    assert "fell from 80% to 68%" in report["status"]["cause"][0]
    assert [codes(batch)[0] == "score_fell" for batch in report["batches"]] == [0] * 9 + [1] * 3


def test_a_fall_stands_while_the_latest_labels_are_still_to_come():
    table = year(flipped_from=8)
    status = by_month(table.assign(label=table.label.mask(table.day >= "2024-11")))["status"]
    assert (status["state"], status["batches"]) == ("fallen", ["2024-08", "2024-09", "2024-10"])


def test_damage_after_the_last_labels_is_named_beside_their_fall():
    table = year(lambda t, month: in_cents(t) if month == 12 else t, flipped_from=8)
    status = by_month(table.assign(label=table.label.mask(table.day >= "2024-11")))["status"]
    assert status["state"] == "fallen"
    assert "also looks damaged in 2024-12" in " ".join(status["cause"])


def test_a_loss_that_is_too_uncertain_for_a_fall_is_still_a_risk():
    table = pd.concat([customers(110, 3, month=1), customers(110, 5, month=7, flipped=0.25)])
    first, second = by_month(table.drop(columns="value"))["batches"]
    assert first["scores"]["accuracy"] - second["scores"]["accuracy"] > 0.1
    assert (first["costly"], second["costly"]) == (False, True)


def test_a_fall_that_is_over_is_history():
    table = pd.concat([year(flipped_from=5)[:2800], year()[2800:]])
    report = by_month(table)
    assert (report["status"]["healthy"], report["status"]["since"]) == (True, "2024-08")
    assert sum("score_fell" in codes(batch) for batch in report["batches"]) == 3


def test_a_fall_is_found_in_a_run_of_small_samples():
    table = year(flipped_from=7)
    status = by_month(table.assign(label=table.label.where(table.index % 4 == 0)))["status"]
    assert status["state"] == "fallen"


def test_seasons_drift_and_cost_nothing():
    report = by_month(year(labels=False))
    assert all(batch["drift"] for batch in report["batches"])
    assert report["status"]["state"] == "moved"
    assert report["status"]["next_step"] == "Keep using the model."


def test_rows_of_a_new_kind_are_a_risk_and_no_damage():
    rows = inputs(customers(500, 3))
    status = monitor(predictor(), rows.assign(income=2.5 * rows.income))["status"]
    assert status["state"] == "at_risk"
    assert status["command"] is None  # The rows are in no file.


def test_a_month_that_has_just_begun_is_not_the_present():
    table = year(mended_and_live_faults, labels=False)
    begun = inputs(customers(3, 0, month=1)).assign(day=pd.Timestamp("2025-01-01"))
    assert by_month(pd.concat([table, begun]))["attention"] == "2024-12"


def test_a_moved_column_has_its_shares_before_and_after():
    rows = in_cents(inputs(customers(500, 3)))
    ((histogram,),) = [batch["histograms"] for batch in monitor(predictor(), rows)["batches"]]
    top = histogram["bins"][-1]
    edge = float(top["name"].removeprefix("over ").replace(",", ""))
    assert histogram["column"] == "income"
    assert top["after"] == pytest.approx((rows.income > edge).mean(), abs=0.003)
    assert top["before"] == pytest.approx((customers(2000, 1).income > edge).mean(), abs=0.003)
    assert sum(part["after"] for part in histogram["bins"]) == pytest.approx(1, abs=0.01)


def test_a_regressions_estimate_follows_its_inputs():
    table = customers(3000, 2).drop(columns="label")
    table["band"] = np.where(table.income > 36_000, "rich", "poor")
    poor, rich = monitor(predictor("value"), table, by="band")["batches"]
    assert rich["estimate"]["mae"] > 1.5 * poor["estimate"]["mae"]
    for batch in (poor, rich):
        assert batch["estimate"]["mae"] == pytest.approx(batch["scores"]["mae"], rel=0.2)

    rows = table[table.band == "rich"]
    errors = predictor("value").predict(rows).predictions.numpy()[:, 0] - rows.value
    assert rich["scores"]["bias"] == pytest.approx(errors.mean(), abs=0.01)
    median = customers(2000, 0).value.median()
    assert rich["scores"]["median_mae"] == pytest.approx(abs(rows.value - median).mean(), rel=0.02)


def test_a_regression_expects_no_shift_of_rows_that_are_like_its_source_again():
    source, target, later = (customers(1000, seed).drop(columns="day") for seed in range(3))
    target = inputs(target).assign(temperature=target.temperature.clip(lower=15), region="north")
    unshifted = inputs(customers(150, 4).drop(columns="day"))
    model = AdaptiveRegressor(random_state=0, steps=30)
    model.fit(inputs(source), source.value, X_target=pd.concat([target[:850], unshifted]))
    error = abs(model.predict(inputs(later)) - later.value).mean()
    assert model.diagnosis_.expected["mae"] > 1.3 * error
    assert model.diagnose(inputs(later)).expected["mae"] == pytest.approx(error, rel=0.15)


@pytest.mark.parametrize("change", [in_cents, lambda rows: rows.assign(age=rows.age + 45)])
def test_a_regression_has_no_estimate_for_damaged_or_novel_inputs(change):
    (batch,) = monitor(predictor("value"), change(inputs(customers(500, 3))))["batches"]
    assert batch["estimate"] is None


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("customers")
    for seed in (0, 1):
        customers(1000, seed).drop(columns="value").to_csv(folder / f"{seed}.csv", index=False)
    return fit_command(folder / "0.csv", folder / "1.csv", root=folder, steps=30) / "last.ckpt"


def test_the_command_after_a_fall_fits_on_the_fallen_months_alone(checkpoint):
    status = status_of_files(checkpoint, year(flipped_from=10))
    paste(status["command"] + " --pictures false")
    (folder,) = Path().rglob("version_*")
    rows = summary(folder)["rows"]
    assert (rows["target"], rows["labelled"], rows["scored"]) == (1200, 960, 240)
    assert pd.read_csv(folder / "predictions.csv").item.min() == 3600


def test_the_command_of_a_monthly_job_names_only_what_its_file_still_holds(checkpoint):
    table = year(flipped_from=11)
    status_of_files(checkpoint, table[:4400], "--append")
    status = status_of_files(checkpoint, table[4400:], "--append")
    assert status["since"] == "2024-11"
    paste(status["command"] + " --pictures false")
    assert summary(next(Path().rglob("version_*")))["rows"]["target"] == 400


def test_the_command_after_damage_checks_the_mended_file(checkpoint):
    status = status_of_files(checkpoint, year(mended_and_live_faults, flipped_from=9))
    assert status["state"] == "fallen"
    year().to_csv("new year's.csv", index=False)
    paste(status["command"])
    report = json.loads(Path("m/monitor.json").read_text())
    assert len(report["batches"]) == 12
    assert (report["status"]["healthy"], report["status"]["since"]) == (True, "2024-01")


def test_the_command_for_a_risk_draws_a_sample_whose_labels_score_those_months(checkpoint):
    table = year(lambda t, month: t.assign(income=t.income * (2.5 if month > 10 else 1)))
    paste(status_of_files(checkpoint, inputs(table))["command"])
    sample = pd.read_csv("m/labels.csv")
    assert len(sample) == 100
    assert sample.item.min() >= 4000

    sample.assign(label=table.label[sample.item].to_numpy()).to_csv("m/labels.csv", index=False)
    status_of_files(checkpoint, inputs(table), "--append", "--data.target_labels", "m/labels.csv")
    batches = json.loads(Path("m/monitor.json").read_text())["batches"]
    assert sum(batch["labelled"] for batch in batches[-2:]) == 100


def test_a_fall_fails_the_call_though_the_inputs_are_the_same(checkpoint):
    customers(1000, 5, flipped=0.3).drop(columns="value").to_csv("later.csv", index=False)
    with pytest.raises(SystemExit, match="3"):
        ckb("monitor", "--ckpt_path", checkpoint, "--data.target", "later.csv", "--fail_on_drift")
    assert not json.loads(Path("monitor/monitor.json").read_text())["batches"][0]["drift"]


def test_no_escape_code_reaches_the_terminal(checkpoint, capsys):
    inputs(customers(60, 2)).assign(region="\x1b[2Jnorth").to_csv("later.csv", index=False)
    ckb("monitor", "--ckpt_path", checkpoint, "--data.target", "later.csv", "--by", "region")
    printed = "".join(capsys.readouterr())
    assert "\\x1b[2Jnorth" in printed
    assert "\x1b" not in printed
