"""Long tables, whose rows are the times of recordings."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ckb_lightning import InputError, PairedDataModule, Predictor
from ckb_lightning.core.errors import InputWarning
from ckb_lightning.readers import text_files
from ckb_lightning.reports.cards import make_card
from tests.helpers import ckb, column, quick_fit, rows
from tests.readers.helpers import all_rows, read_source

NAMES = {"series_column": "recording", "time_column": "t"}


def waves(count=12, steps=32):
    """Return signals (count, 2, steps) whose classes differ in frequency, and those classes."""
    rng = np.random.default_rng(count)
    is_fast = np.arange(count) % 2
    phases = (0.3 + 0.9 * is_fast)[:, None, None] * np.arange(steps)
    signals = np.sin(phases + rng.uniform(0, 6, (count, 2, 1))).round(3)
    return signals.astype(np.float32), np.where(is_fast, "fast", "slow")


def long_table(count=12, steps=32):
    """Return ``waves`` with a row for each time, at 50 rows a second."""
    signals, labels = waves(count, steps)
    table = pd.DataFrame(signals.transpose(0, 2, 1).reshape(-1, 2), columns=["ax", "ay"])
    return table.assign(
        recording=np.repeat(np.arange(count), steps),
        t=np.tile(np.arange(steps) / 50, count),
        label=np.repeat(labels, steps),
    )


def as_target(table):
    """Return a table's signals as a model of ``long_table`` takes them."""
    return all_rows(PairedDataModule(long_table(), table, **NAMES).domain("target"))


TABLE = long_table()
SIGNALS, LABELS = waves()
STAMPS = pd.Timestamp("2024-01-31 23:59:59.8") + pd.to_timedelta(TABLE.t, unit="s")


@pytest.mark.parametrize(
    "times",
    [
        TABLE.t,
        STAMPS,
        STAMPS.dt.strftime("%d/%m/%Y %H:%M:%S.%f"),
        pd.to_timedelta(TABLE.t, unit="s"),
        (TABLE.t * 50 / 30).round(3),
        np.tile(pd.date_range("2020-01-01", periods=32, freq="MS"), 12),
    ],
    ids=["seconds", "timestamps", "day first", "durations", "rounded", "months"],
)
def test_shuffled_rows_become_the_signals_that_they_were(times):
    table = TABLE.assign(t=times).sample(frac=1, random_state=0)
    table.to_csv("long.csv", index=False)
    for data in (table, "long.csv", table.set_index(["recording", "t"])):
        domain = read_source(data, **NAMES)
        np.testing.assert_array_equal(all_rows(domain), SIGNALS)
        assert domain.labels.tolist() == LABELS.tolist()
        assert domain.items == list(map(str, range(12)))


def test_blank_cells_skipped_rows_and_short_recordings_are_read_as_in_an_array():
    signals = SIGNALS.copy()
    signals[0, 0, [3, 4]] = signals[0, :, 9] = signals[11, :, 20:] = np.nan
    table = TABLE.copy()
    table.loc[[3, 4], "ax"] = np.nan, -999
    table = table.drop(index=9)[:-12]
    domain = read_source(table, missing_values=["-999"], **NAMES)
    np.testing.assert_array_equal(all_rows(domain), all_rows(read_source((signals, LABELS))))


def test_a_recording_has_one_label_id_group_and_weight():
    table = TABLE.assign(
        label=TABLE.label.where(TABLE.t == 0.1),
        name="r" + TABLE.recording.astype(str),
        person=TABLE.recording // 6,
        w=TABLE.recording + 1,
    )
    domain = read_source(table, id_column="name", group_column="person", weight_column="w", **NAMES)
    assert domain.labels.tolist() == LABELS.tolist()
    assert domain.items[:2] == ["r0", "r1"]
    assert domain.groups.tolist() == ["0"] * 6 + ["1"] * 6
    assert domain.weights.tolist() == list(range(1, 13))


def test_a_targets_channels_are_matched_by_name():
    np.testing.assert_array_equal(as_target(TABLE[["ay", "t", "ax", "recording"]]), SIGNALS)


@pytest.mark.parametrize("rate", [25, 60, 100])
def test_another_rate_is_brought_to_the_sources_step(rate):
    times = np.arange(rate + 1) / rate
    with pytest.warns(InputWarning, match="interpolated"):
        signals = as_target(pd.DataFrame({"recording": "a", "t": times, "ax": times, "ay": 0}))
    np.testing.assert_allclose(signals[0, 0], np.arange(51) / 50, atol=1e-6)


def test_times_in_another_unit_are_refused():
    with pytest.raises(InputError, match=r"recording '0'.*every 20,.*one unit"):
        as_target(TABLE.assign(t=TABLE.t * 1000))


def changed(name, value):
    """Return ``TABLE`` with one cell of the recording 1 replaced."""
    return TABLE.assign(**{name: TABLE[name].astype(object).mask(TABLE.index == 40, value)})


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (changed("t", 0.0), "recording '1' has the time 0.0 twice in the column 't'"),
        (changed("t", None), "row 40, column 't': the value is missing"),
        (changed("t", 99.0), "recording '1'.*gap"),
        (changed("recording", None), "row 40, column 'recording'"),
        (changed("label", "slow"), "recording '1', the column 'label' changes"),
        (changed("ax", "loose"), "row 40, column 'ax'.*exclude_columns"),
        (TABLE.assign(person=TABLE.recording // 3), "'person'.*group_column"),
        (TABLE.assign(recording=TABLE.index), "only one row"),
        ((TABLE.drop(columns="label"), LABELS), "go in a column"),
        ((SIGNALS, LABELS), "is no table"),
    ],
)
def test_a_faulty_long_table_is_refused(table, message):
    with pytest.raises(InputError, match=message):
        read_source(table, **NAMES)


def test_both_columns_have_to_be_named():
    with pytest.raises(InputError, match="needs both"):
        read_source(TABLE, series_column="recording")


@pytest.mark.parametrize("times", [TABLE.t, STAMPS.astype(str)])
def test_a_long_table_is_not_read_as_unrelated_rows(times):
    table = TABLE.assign(t=times).sample(frac=1, random_state=0)
    for data in (table, (table.drop(columns="label"), table.label)):
        with pytest.raises(InputError, match="'recording' as series_column and 't' as time_column"):
            read_source(data)
    assert len(read_source(table, group_column="recording")) == len(table)


@pytest.mark.parametrize(
    "table",
    [
        long_table(count=40, steps=10),
        TABLE.assign(label=np.resize(["a", "b", "b"], len(TABLE))),
        TABLE.drop(columns="t").assign(row=TABLE.index),
    ],
    ids=["visits", "panel", "no times"],
)
def test_other_tables_with_several_rows_for_a_person_are_read_as_rows(table):
    assert len(read_source(table, allow_leakage=True)) == len(table)


def test_one_long_table_from_fit_to_monitor(monkeypatch):
    table = long_table(count=60).sample(frac=1, random_state=0)
    table.assign(label=table.label.where(table.recording < 36)).to_csv("all.csv", index=False)
    run = quick_fit("all.csv", None, data=NAMES)
    signals, labels = waves(count=60)
    assert run.settings["model"]["backbone"] == "rocket"
    assert column(run.folder / "predictions.csv", "item") == list(map(str, range(36, 60)))
    assert column(run.folder / "predictions.csv") == labels[36:].tolist()
    assert "lines" in make_card(run.data.domain("target"), 0)

    checkpoint = run.folder / "last.ckpt"
    predictor = Predictor.load(checkpoint)
    assert predictor.predict(table.drop(columns="label")).predictions == labels.tolist()
    assert predictor.predict(signals).predictions == labels.tolist()

    monkeypatch.setattr(text_files, "PIECE_BYTES", 2000)
    table.assign(site=table.recording // 30).to_csv("new.csv", index=False)
    flags = "--ckpt_path", checkpoint, "--data.target", "new.csv"
    ckb("predict", *flags, "--data.exclude_columns", "site", "--output", "out.csv")
    assert len(rows("out.csv")) == 60
    ckb("monitor", *flags, "--by", "site", "--output", "monitor")
    batches = json.loads(Path("monitor/monitor.json").read_text())["batches"]
    assert [batch["labelled"] for batch in batches] == [0, 24]  # The model learnt the other 36.


def test_dates_with_no_separators_are_not_taken_for_numbers():
    days = pd.date_range("2024-01-15", periods=32).strftime("%Y%m%d").astype(int)
    with pytest.raises(InputError, match=r"'t' .* dates such as 20240115"):
        as_target(TABLE.assign(t=np.tile(days, 12)))
