"""``ckb monitor``, what a fit says has moved, and one model against another."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy.stats import binomtest

from ckb_lightning import AdaptiveClassifier, CKBClassifier, from_config, monitor
from ckb_lightning.core.errors import InputWarning
from ckb_lightning.readers import sheets, text_files
from tests.helpers import ckb, fit_command, refusal, rows, summary, write_images
from tests.monitoring.helpers import codes


def table(count, seed, share=0.5):
    """Return rows of which about ``share`` are "ill". Each seed has the next 90 days."""
    rng = np.random.default_rng(seed)
    ill = rng.random(count) < share
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(90 * seed + rng.integers(0, 90, count), "D")
    return pd.DataFrame(
        {
            "idle": rng.normal(50, 5, count).round(3),
            "grams": (1000 + 400 * ill + rng.normal(0, 150, count)).round(2),
            "celsius": (20 + 3 * ill + rng.normal(0, 3, count)).round(2),
            "city": rng.choice(["Oslo", "Köln", 'a "b",\nc'], count),
            "day": days,
            "label": np.where(ill, "ill", "well"),
        }
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Return the folder of a default fit to two tables that do not differ."""
    folder = tmp_path_factory.mktemp("monitored")
    for name, seed in (("s", 0), ("t", 1)):
        table(1000, seed).to_csv(folder / f"{name}.csv", index=False)
    return fit_command(folder / "s.csv", folder / "t.csv", root=folder, steps=30)


@pytest.fixture(scope="module")
def model(run):
    """Return the model of ``run``."""
    return CKBClassifier.load_from_checkpoint(run / "last.ckpt")


@pytest.mark.slow
def test_later_rows_from_the_same_place_have_not_drifted(run, model):
    assert summary(run)["shift"] == {"kind": "none", "columns": {}}
    (issue,) = summary(run)["issues"]
    assert "does not use how early or late 'day' is" in issue["message"]
    new = table(3000, 2)
    batches = monitor(model, new, by="day")["batches"]
    counts = new.day.dt.strftime("%Y-%m").value_counts().sort_index()
    assert {x["name"]: x["rows"] for x in batches} == counts.to_dict()
    for batch in batches:
        assert not batch["drift"]
        assert not batch["columns"]
        assert batch["estimate"]["low"] < batch["scores"]["accuracy"] < batch["estimate"]["high"]
    later = monitor(model, table(500, 40))["batches"][0]  # Ten years on, the date sways nothing.
    assert later["scores"]["accuracy"] > 0.88
    # The column that makes the batches is no drift.
    assert not any(x["drift"] for x in monitor(model, new, by="city")["batches"])


@pytest.mark.parametrize(
    ("change", "code", "first"),
    [
        (lambda x: x.assign(grams=x.grams / 1000, idle=x.idle + 9), "other_units", "grams"),
        (lambda x: x.assign(celsius=x.celsius + 273.15), "other_units", "celsius"),
        (lambda x: x.assign(grams=np.nan), "new_gaps", "grams"),
        (lambda x: x.assign(city=x.city.replace("Oslo", "Rome")), "new_categories", "city"),
        (lambda x: x.assign(grams=x.idle, idle=x.grams), "swapped_columns", "grams"),
    ],
)
@pytest.mark.filterwarnings("ignore::ckb_lightning.core.errors.InputWarning")
def test_a_damaged_column_is_named(model, change, code, first):
    (batch,) = monitor(model, change(table(300, 3)))["batches"]
    assert batch["drift"]
    assert batch["columns"][0] == first
    assert codes(batch)[:2] == ["drift", code]
    assert first in batch["issues"][1]["message"]
    assert batch["estimate"]["low"] <= batch["scores"]["accuracy"]


def test_class_shares_are_told_from_moved_classes(model):
    skewed = table(1000, 4, share=0.9)
    moved = table(1000, 4)
    moved["celsius"] += 3
    batches = [monitor(model, x)["batches"][0] for x in (skewed, moved)]
    assert [x["shift"] for x in batches] == ["class_shares", "inputs"]


def test_the_batch_that_needs_attention_need_not_be_the_last(model):
    flipped = table(300, 4).assign(site="a", label=lambda x: x.label[::-1].to_numpy())
    report = monitor(model, pd.concat([flipped, table(300, 5).assign(site="b")]), by="site")
    assert report["attention"] == "a"
    assert "contradict the estimate in a" in report["verdict"][1]
    long_ago = flipped.assign(day=pd.Timestamp(0)).drop(columns="site")
    assert monitor(model, long_ago)["batches"][0]["columns"] == ["day"]


def test_predicting_names_a_column_in_other_units(run, model, capsys):
    new = table(100, 5).assign(grams=lambda x: x.grams / 1000)
    with pytest.warns(InputWarning, match="other units.*'grams'"):
        model.predict(new)
    new.to_csv("new.csv", index=False)
    ckb("predict", "--ckpt_path", run / "last.ckpt", "--data.target", "new.csv")
    assert "'grams' (about 1/" in capsys.readouterr().err


@pytest.mark.parametrize("form", ["csv", "csv.gz", "european", "utf-16", "parquet"])
def test_a_file_in_pieces_gives_what_the_whole_does(model, monkeypatch, form):
    new = table(400, 6).assign(idle=lambda x: x.idle.mask(x.index % 7 == 0))
    expected = monitor(model, new, by="day", period="quarter")["batches"]
    monkeypatch.setattr(text_files, "PIECE_BYTES", 4000)
    monkeypatch.setattr(sheets, "_PIECE_CELLS", 600)
    saving = {"european": {"sep": ";", "decimal": ",", "encoding": "cp1252"}}
    saving["utf-16"] = {"sep": "\t", "encoding": "utf-16"}
    name = "new.csv" if form in saving else f"new.{form}"
    if form == "parquet":
        new.to_parquet(name)
    else:
        new.to_csv(name, **saving.get(form, {}))
    batches = monitor(model, name, by="day", period="quarter")["batches"]
    for first, second in zip(batches, expected, strict=True):
        assert first["scores"] == pytest.approx(second["scores"])
        for key in ("name", "rows", "columns"):
            assert first[key] == second[key]


def test_a_bad_cell_in_a_later_piece_is_named_by_its_row(model, monkeypatch):
    monkeypatch.setattr(text_files, "PIECE_BYTES", 4000)
    new = table(400, 6).assign(city="Oslo").astype({"grams": object})
    new.loc[350, "grams"] = "heavy"
    new.to_csv("new.csv", index=False)
    with pytest.raises(ValueError, match="row 352, column 'grams'"):
        monitor(model, "new.csv")


def test_the_command_writes_its_files_and_can_fail_on_drift(run, capsys):
    table(200, 7).to_csv("june.csv", index=False)
    table(200, 8).assign(celsius=lambda x: x.celsius + 5).to_csv("july.csv", index=False)
    args = "monitor", "--ckpt_path", run / "last.ckpt", "--output", "m"
    args += "--append", "--fail_on_drift"
    with pytest.raises(SystemExit, match="3"):
        ckb(*args, "--data.target", "july.csv")
    ckb(*args, "--data.target", "june.csv")
    batches = json.loads(Path("m/monitor.json").read_text())["batches"]
    assert [(x["name"], x["drift"], x["columns"]) for x in batches] == [
        ("june.csv", False, []),
        ("july.csv", True, ["celsius"]),
    ]
    table(150, 9).to_csv("june.csv", index=False)
    for _ in range(2):
        ckb(*args, "--data.target", "june.csv")
    batches = json.loads(Path("m/monitor.json").read_text())["batches"]
    assert [x["name"] for x in batches] == ["june.csv", "july.csv", "june.csv (2)"]
    assert "Add --append" in refusal(capsys, *args[:5], "--data.target", "june.csv")
    assert "july.csv" in Path("m/monitor.html").read_text()
    assert "--data.target" in refusal(capsys, *args)
    args += "--data.target", "june.csv"
    assert "did you mean 'day'" in refusal(capsys, *args, "--by", "days")
    assert "not a date" in refusal(capsys, *args, "--by", "city", "--period", "day")


def test_a_checkpoint_with_no_reference_uses_the_fits_files(run, capsys):
    stored = torch.load(run / "last.ckpt")
    stored["ckb"]["reference"] = None
    torch.save(stored, "early.ckpt")
    new = table(200, 9)
    assert monitor("early.ckpt", new)["batches"] == monitor(run / "last.ckpt", new)["batches"]
    new.to_csv("new.csv", index=False)
    stored["datamodule_hyper_parameters"]["target"] = "new.csv"
    torch.save(stored, "early.ckpt")
    args = "monitor", "--ckpt_path", "early.ckpt", "--data.target", "new.csv"
    assert "holds no summary" in refusal(capsys, *args)


@pytest.mark.slow
def test_images_that_are_unlike_the_source_are_shown(tmp_path):
    for name, seed in (("s", 0), ("t", 1), ("same", 2), ("new", 3)):
        write_images(tmp_path / name, 15, seed)
    for path in (tmp_path / "new").glob("*/*_1*.png"):
        Image.new("RGB", (20, 20), "white").save(path)
    flags = "--config", "method/source_only", "--trainer.limit_val_batches", 0
    path = fit_command("s", "t", *flags, steps=20) / "last.ckpt"
    same, new = (monitor(path, name, output="m")["batches"][0] for name in ("same", "new"))
    assert not same["drift"]
    assert new["drift"]
    assert same["labelled"] == 45
    assert all("_1" in item for item in new["unusual"])
    assert Path("m/monitor.html").read_text().count("data:image/jpeg") == 6


def test_a_regression_is_monitored():
    source, target, new = (table(300, n).drop(columns=["label", "day"]) for n in range(3))
    data = {"source": source, "target": target, "label_column": "grams"}
    run = from_config("regression", data=data, trainer={"max_steps": 20}, pictures=False).fit()
    (batch,) = monitor(run.folder / "last.ckpt", new, output="m")["batches"]
    predictions = run.model.predict(new, label_columns=["grams"]).predictions
    error = np.abs(predictions.numpy()[:, 0] - new.grams).mean()
    assert batch["scores"]["mae"] == pytest.approx(error)
    assert not batch["drift"]
    assert 0.7 < batch["estimate"]["mae"] / error < 1.3
    (wrong,) = monitor(run.folder / "last.ckpt", new.assign(grams=3 * new.grams))["batches"]
    assert codes(wrong) == ["score_fell", "estimate_missed"]


@pytest.mark.slow
def test_a_refitted_model_is_compared_with_the_old_one(run, model, capsys):
    source, new = (table(600, n).assign(grams=lambda x: x.grams + 400) for n in (10, 11))
    source.to_csv("s.csv", index=False)
    new.to_csv("t.csv", index=False)
    new.drop(columns="label").to_csv("bare.csv", index=False)
    second = fit_command("s.csv", "t.csv", "--init_from", run / "last.ckpt", steps=30)
    ours = pd.read_csv(second / "predictions.csv").prediction
    theirs = np.array(model.predict(new).predictions)
    wins = ((ours == new.label) & (ours != theirs)).sum()
    changed = (ours != theirs).sum()
    ends = (2 * np.array(binomtest(wins, changed).proportion_ci()) - 1) * changed / 600
    comparison = summary(second)["previous"]
    assert comparison["changed"] == changed
    assert [comparison["low"], comparison["high"]] == pytest.approx(ends)
    gain = np.mean(ours == new.label) - np.mean(theirs == new.label)
    assert comparison["difference"] == pytest.approx(gain)

    both = "--ckpt_path", second / "last.ckpt", "--against", run / "last.ckpt"
    both += "--data.target", "bare.csv"
    ckb("test", *both)
    assert f"{changed} of 600 predictions differ" in capsys.readouterr().out
    ckb("suggest", *both, "--output", "ask.csv")
    asked = [int(row["item"]) for row in rows("ask.csv")]
    assert len(asked) == 30
    assert (ours != theirs)[asked].all()
    pd.read_csv("ask.csv").assign(label=new.label[asked].to_numpy()).to_csv("ask.csv", index=False)
    ckb("test", *both, "--data.target_labels", "ask.csv")
    assert "This model is better" in capsys.readouterr().out

    table(600, 12).to_csv("as_before.csv", index=False)
    third = fit_command(
        "s.csv", "as_before.csv", "--init_from", run / "last.ckpt", "--adapt", "false"
    )
    assert "Keep using the earlier model" in summary(third)["next_step"]


def test_a_column_called_none_is_watched_like_any_other():
    source, target, later = (table(400, 0).rename(columns={"idle": "None"}) for _ in range(3))
    inputs = ["None", "grams"]
    estimator = AdaptiveClassifier(random_state=0)
    estimator.fit(source[inputs], source.label, X_target=target[inputs])

    later["None"] += 100
    (batch,) = monitor(estimator, later[inputs])["batches"]
    assert "None" in batch["columns"]


def test_a_call_with_many_batches_has_the_false_alarms_of_one(model):
    """The batches are small, and their rows come in pairs, which is too few to be noticed."""
    rows = table(6000, 3).drop(columns="label")
    rows = rows.iloc[np.arange(12_000) // 2].assign(shop=np.arange(12_000) // 38)
    predictor = model.predictor
    singly = [
        predictor.diagnose(batch.drop(columns="shop")).shift for _, batch in rows.groupby("shop")
    ]
    together = monitor(model, rows, by="shop")["batches"]
    assert sum(batch["drift"] for batch in together) < (len(singly) - singly.count("none")) / 3


def test_predicting_names_a_code_for_gaps_and_a_column_of_many_new_categories():
    rows = table(1500, 0).drop(columns="day")
    rows["city"] = [f"shop {row % 100}" for row in range(1500)]
    labels = rows.pop("label")
    classifier = AdaptiveClassifier(steps=20)
    classifier.fit(rows[:1000], labels[:1000], X_target=rows[1000:])
    predictor = classifier.predictor_
    with pytest.warns(InputWarning, match=r"never learnt: 'city' \(100%"):
        predictor.predict(rows.assign(city="new " + rows.city))
    with pytest.warns(InputWarning, match="'grams' .a code such as -9999 in 2%"):
        predictor.predict(rows.assign(grams=rows.grams.mask(rows.index % 50 == 0, -9999)))


@pytest.mark.parametrize("setting", ["group_column", "exclude_columns", None])
@pytest.mark.filterwarnings("ignore::ckb_lightning.core.errors.InputWarning")
def test_a_column_of_customers_keeps_their_rows_from_raising_alarms(model, setting):
    """The rows are shuffled and noisy, so that only the column shows the customers."""
    rng = np.random.default_rng(0)
    visits = table(400, 3).assign(customer=np.arange(400), shop=np.arange(400) // 20)
    visits = visits.loc[visits.index.repeat(10)].sample(frac=1, random_state=0)
    visits = visits.assign(city=rng.permutation(visits.city), day=rng.permutation(visits.day))
    for name in ("idle", "grams", "celsius"):
        visits[name] = visits[name] + 0.3 * visits[name].std() * rng.normal(size=4000)

    def count_alarms(rows, **reading):
        return sum(x["drift"] for x in monitor(model, rows, by="shop", **reading)["batches"])

    assert count_alarms(visits.drop(columns="customer")) > 3
    assert count_alarms(visits, **({setting: "customer"} if setting else {})) == 0
