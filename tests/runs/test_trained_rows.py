"""Target labels stay with their rows, and no score counts a row that was trained on."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ckb_lightning import PairedDataModule, Predictor, from_config, monitor
from ckb_lightning.advice.model_comparison import pair_predictions
from ckb_lightning.runs.serving import Serving
from tests.helpers import (
    PAPER,
    TINY_IMAGES,
    blobs,
    ckb,
    clusters,
    fit_args,
    fit_command,
    refusal,
    save,
    summary,
)
from tests.samples import SOURCE, TARGET

pytestmark = pytest.mark.slow


@pytest.fixture
def labelled_run():
    """Return a run that had the labels of its target's first nine rows. ``other.npz`` is new."""
    for name, (features, labels) in {
        "s": blobs(150),
        "t": blobs(90, 1),
        "other": blobs(61),
    }.items():
        order = slice(None, None, -1 if name == "other" else 1)
        np.savez(name, features=features[order], labels=labels[order])
    pd.DataFrame({"item": range(9), "label": blobs(90)[1][:9]}).to_csv("few.csv", index=False)
    return fit_command("s.npz", "t.npz", "--data.target_labels", "few.csv")


def test_a_configs_labels_are_not_matched_to_another_target(labelled_run, capsys):
    flags = "--config", labelled_run / "config.yaml", "--data.target", "other.npz"
    ckb("test", "--ckpt_path", labelled_run / "last.ckpt", *flags)
    assert "on 61 of 61 rows" in capsys.readouterr().out
    ckb("fit", *flags)
    assert "for another target" in capsys.readouterr().err
    assert not Predictor.load("runs/version_1/last.ckpt").trained_on


def test_a_model_that_starts_from_another_is_not_scored_on_what_that_learnt(labelled_run):
    run = from_config(init_from=labelled_run / "last.ckpt", target="t.npz", pictures=False)
    assert run.fit().summary["rows"]["scored"] == 81


def test_a_model_that_starts_from_another_is_not_validated_on_a_source_that_that_learnt(
    labelled_run,
):
    start = "--init_from", labelled_run / "last.ckpt", "--config", "method/ckb"
    for source, is_validated in (("s.npz", False), ("other.npz", True)):
        ckb("fit", *start, "--data.source", source, "--data.target", "t.npz", "--pictures=false")
        scores = summary(max(Path("runs").iterdir()))["scores"]
        assert ("val/source_accuracy" in scores) == is_validated


def test_a_finished_run_that_is_resumed_with_new_labels_learns_them(labelled_run):
    target_labels = dict(enumerate(blobs(90)[1][:20]))
    run = from_config(ckpt_path=labelled_run / "last.ckpt", data={"target_labels": target_labels})
    assert len(run.fit().model.predictor.trained_on) == 20


def test_labels_follow_their_rows_through_a_sort(capsys):
    files = save("s.csv", *SOURCE), save("t.csv", *TARGET)
    ckb("suggest", "--ckpt_path", fit_command(*files, *PAPER) / "last.ckpt", "--output", "few.csv")
    few = pd.read_csv("few.csv")
    few.assign(label=TARGET[1][few.item].numpy()).to_csv("few.csv", index=False)
    run = fit_command(*files, *PAPER, "--data.target_labels", "few.csv")
    table = pd.read_csv("t.csv", float_precision="round_trip")
    table.drop(few.item[0]).sort_values("x3").to_csv("t.csv", index=False)
    assert from_config(ckpt_path=run / "last.ckpt").test()["test/rows"] == 90
    data = PairedDataModule(*files, target_labels="few.csv")
    with pytest.warns(UserWarning, match=r"no longer has what few.csv labels in row\(s\) 2"):
        target_labels = data.matched_target_labels()
    assert len(target_labels.rows) == 29
    expected = pd.read_csv("t.csv").label[target_labels.rows]
    assert target_labels.labels[target_labels.rows].tolist() == expected.tolist()
    save("t.csv", *clusters([30] * 4, 7))
    assert "another target" in refusal(capsys, *fit_args(*files, "--data.target_labels", "few.csv"))


def test_labels_that_were_all_trained_on_are_no_test(capsys):
    np.save("bare.npy", TARGET[0])
    Path("few.csv").write_text("item,label\n0,0\n40,1\n")
    labels = "--data.target_labels", "few.csv"
    for target in ("bare.npy", save("t.npz", *TARGET)):
        run = fit_command(save("s.npz", *SOURCE), target, *PAPER, *labels)
        assert "trained on" in refusal(capsys, "test", "--ckpt_path", run / "last.ckpt", *labels)


@pytest.mark.parametrize("method", [(), PAPER], ids=["recommended", "paper"])
def test_no_later_score_counts_a_copy_of_the_source(method, capsys):
    run = fit_command(save("s.csv", *blobs(90)), save("t.csv", *blobs(80, 1)), *method)
    pd.concat(map(pd.read_csv, ["s.csv", "t.csv"])).to_csv("both.csv", index=False)
    capsys.readouterr()
    ckb("test", "--ckpt_path", run / "last.ckpt", "--data.target", "both.csv")
    assert "on 80 of 170 rows" in capsys.readouterr().out

    with pytest.warns(UserWarning, match="90 of the 170 rows"):
        (batch,) = monitor(run / "last.ckpt", "both.csv")["batches"]
    assert (batch["rows"], batch["labelled"]) == (170, 80)


def test_no_later_score_counts_a_renamed_image_of_the_source(images):
    run = fit_command(images / "source", images / "target", *PAPER, *TINY_IMAGES)
    shutil.copytree(images / "target", "later")
    for number, path in enumerate(sorted((images / "source/red").iterdir())[:3]):
        shutil.copy(path, f"later/red/copy_{number}{path.suffix}")
    n_new_images = len(list(images.glob("target/*/*")))
    later = from_config(ckpt_path=run / "last.ckpt", target="later")
    assert later.test()["test/rows"] == n_new_images


def test_rows_that_joined_the_source_after_the_fit_are_still_scored():
    run = fit_command(save("s.csv", *blobs(90)), save("t.csv", *blobs(80, 1)))
    pd.concat(map(pd.read_csv, ["s.csv", "t.csv"])).to_csv("s.csv", index=False)
    assert monitor(run / "last.ckpt", "t.csv")["batches"][0]["labelled"] == 80


def test_two_models_are_not_compared_on_the_source_of_either():
    target = save("t.csv", *blobs(80, 1))
    old = fit_command(save("old.csv", *blobs(70, 3)), target)
    new = fit_command(save("new.csv", *blobs(90)), target)
    pd.concat(map(pd.read_csv, ["old.csv", "new.csv", target])).to_csv("all.csv", index=False)
    serving = Serving.from_checkpoint_file(new / "last.ckpt", {"target": "all.csv"})
    serving.test()
    pair = pair_predictions(serving.predictor, Predictor.load(old / "last.ckpt"), serving.data)
    assert pair.rows[pair.is_unseen].tolist() == list(range(160, 240))


def test_a_filled_in_copy_of_one_table_scores_only_the_rows_that_were_blank(capsys):
    filled = pd.concat(map(pd.read_csv, [save("s.csv", *blobs(90)), save("t.csv", *blobs(80, 1))]))
    filled.to_csv("filled.csv", index=False)
    filled.assign(label=filled.label.mask(np.arange(170) >= 90)).to_csv("all.csv", index=False)
    ckb("fit", "--data.source", "all.csv", "--trainer.default_root_dir", "one")
    checkpoint = next(Path("one").rglob("last.ckpt"))
    test = "test", "--ckpt_path", checkpoint, "--data.target", "filled.csv"
    capsys.readouterr()
    ckb(*test)
    assert "on 80 of 170 rows" in capsys.readouterr().out

    Path("all.csv").unlink()
    ckb(*test)
    assert "its rows cannot be recognised" in "".join(capsys.readouterr())


@pytest.mark.parametrize("oversampled", [slice(0), slice(40), slice(None)], ids=str)
def test_copies_are_found_though_the_source_was_oversampled(oversampled):
    source, new = (pd.read_csv(save("rows.csv", *blobs(80, shift))).round(2) for shift in (0, 1))
    pd.concat([source, source[oversampled]]).to_csv("s.csv", index=False)
    pd.concat([source[:30], new]).to_csv("t.csv", index=False)
    assert summary(fit_command("s.csv", "t.csv"))["rows"]["scored"] == 80


def test_an_image_whose_label_was_learnt_is_not_scored_after_it_has_moved(images):
    shutil.copytree(images / "target", "sorted")
    Path("flat").mkdir()
    for number, path in enumerate(sorted(images.glob("target/*/*"))):
        shutil.copy(path, f"flat/{number}{path.suffix}")
    items = sorted(path.name for path in Path("flat").iterdir())[:2]
    pd.DataFrame({"item": items, "label": "blue"}).to_csv("few.csv", index=False)

    flags = *PAPER, *TINY_IMAGES, "--data.target_labels", "few.csv"
    run = fit_command(images / "source", "flat", *flags)
    scores = from_config(ckpt_path=run / "last.ckpt", target="sorted").test()
    assert scores["test/rows"] == len(list(Path("flat").iterdir())) - 2


def test_a_reading_that_is_common_in_both_domains_is_no_copy():
    for name, shift in (("s.csv", 0), ("t.csv", 1)):
        features, labels = blobs(100, shift)
        features[:20] = 0
        save(name, features, labels)
    assert summary(fit_command("s.csv", "t.csv"))["rows"]["scored"] == 100


def test_labels_by_id_find_their_rows_in_a_command_that_lacks_the_column_of_ids():
    for name, shift in (("s.csv", 0), ("t.csv", 1)):
        table = pd.read_csv(save(name, *blobs(90, shift)))
        table.assign(id=table.index + 1).to_csv(name, index=False)
    checkpoint = fit_command("s.csv", "t.csv") / "last.ckpt"
    ckb("suggest", "--ckpt_path", checkpoint, "--data.id_column", "id", "--output", "few.csv")
    few = pd.read_csv("few.csv")
    few.assign(label=0).to_csv("few.csv", index=False)

    for naming in ({}, {"id_column": "id"}):
        data = PairedDataModule("s.csv", "t.csv", target_labels="few.csv", **naming)
        assert sorted(data.matched_target_labels().rows) == sorted(few["item"] - 1)
