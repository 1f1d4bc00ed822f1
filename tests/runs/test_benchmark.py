"""``ckb benchmark``, which runs tasks, methods and seeds and tabulates them."""

import contextlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import wandb
import yaml

from ckb_lightning.runs.benchmark import _split_task
from ckb_lightning.runs.run import Run
from ckb_lightning.runs.user_classes import own_files_of
from tests.helpers import blobs, ckb, forget_module, refusal, rows


@pytest.mark.slow
def test_benchmark_survives_a_failure_and_resumes(vectors, capsys):
    shutil.copy(vectors / "source.npz", "a.npz")
    shutil.copy(vectors / "target.npz", "b.npz")
    args = ["benchmark", "--tasks", "a.npz:c.npz", "a.npz:b.npz", "--methods", "ckb"]
    args += ["--seeds", 0, "--lambdas", 0.1, 1, "--trainer.max_steps", 8, "--output", "out"]
    assert "2 of 4 runs failed" in refusal(capsys, *args)
    assert sorted(row["status"] for row in rows("out/runs.csv")) == ["failed"] * 2 + ["ok"] * 2
    np.savez("c.npz", features=blobs(40)[0])
    ckb(*args)
    assert [row["status"] for row in rows("out/runs.csv")] == ["ok"] * 4
    assert len(list(Path("out").rglob("summary.json"))) == 4
    assert "ckb, label-free choice" in Path("out/table.md").read_text()
    assert "other settings (model.lr)" in refusal(capsys, *args, "--model.lr", 0.1)


@pytest.mark.slow
def test_an_interrupted_run_continues_and_wandb_groups_runs(vectors, monkeypatch):
    groups, finish = [], wandb.Run.finish

    def interrupt_once(run, **options):
        groups.append(run.group)
        finish(run, **options)
        if len(groups) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(wandb.Run, "finish", interrupt_once)
    data = "--data.source", vectors / "source.npz", "--data.target", vectors / "target.npz"
    args = "benchmark", *data, "--methods", "mcc", "--seeds", 0, "--trainer.max_steps", 8
    for expected in ([], ["ok"]):
        with pytest.raises(SystemExit) if not expected else contextlib.nullcontext():
            ckb(*args, "--config", "wandb", "--output", "study")
        results = [json.loads(path.read_text()) for path in Path().rglob("result.json")]
        assert [result["status"] for result in results] == expected
    assert groups == ["study", "study"]


def test_a_benchmark_takes_one_device_and_drive_letters(capsys):
    assert "one device" in refusal(capsys, "benchmark", "--tasks", "a:b", "--trainer.devices", 2)
    for names in (
        ["C:/a", "D:\\b"],
        ["a", "w"],
        ["demo:mnist", "demo:uci"],
        ["a.npz", "/b"],
        ["a", "/b"],
    ):
        assert _split_task(":".join(names)) == names


def test_a_benchmark_does_not_mix_runs_with_and_without_labels(cluster_files, capsys):
    args = "benchmark", "--tasks", ":".join(cluster_files), "--methods", "source_only", "--seeds", 0
    ckb(*args, "--trainer.max_steps", 2)
    Path("few.csv").write_text("item,label\n0,0\n")
    changed = "--trainer.max_steps", 2, "--data.target_labels", "few.csv"
    assert "other settings (data.target_labels)" in refusal(capsys, *args, *changed)


MMD_METHOD = """
model:
  losses:
    mmd: {class_path: %s, init_args: {weight: %s}}
"""
TERM_CODE = """
from ckb_lightning.losses import LossTerm

class MeanTerm(LossTerm):
    def forward(self, source, target):
        return %s * (source.scores.mean(0) - target.scores.mean(0)).square().sum()
"""


def benchmark_args(files, *methods, seeds=(0,)):
    tasks = "--tasks", ":".join(files)
    short = "--trainer.max_steps", 6, "--data.batch_size", 16, "--trainer.limit_val_batches", 2
    return "benchmark", *tasks, *short, "--output", "out", "--seeds", *seeds, "--methods", *methods


def table_labels():
    """Return the first cell of each row of the table of scores."""
    scores_table = Path("out/table.md").read_text("utf-8").split("\n\n")[0]
    return [line.split(" | ")[0].removeprefix("| ") for line in scores_table.splitlines()[2:]]


def saved_settings():
    return [yaml.safe_load(path.read_text()) for path in sorted(Path("out").rglob("config.yaml"))]


def current_scores():
    return [row["val/bnm"] for row in rows("out/runs.csv") if row["current"] == "True"]


@pytest.mark.slow
def test_an_edited_method_runs_again_and_its_earlier_results_come_back(blob_files):
    def run_with(weight, comment=""):
        method = MMD_METHOD % ("ckb_lightning.losses.MMDTerm", weight)
        Path("mine.yaml").write_text(method + comment)
        ckb(*benchmark_args(blob_files, "mine.yaml"))
        return current_scores()

    first, second = run_with(0.1), run_with(1000)
    assert len(second) == 1
    assert second != first
    assert "earlier settings" in Path("out/table.md").read_text("utf-8")
    assert run_with(0.1, "# A comment changes nothing.") == first
    assert len(saved_settings()) == 2


@pytest.mark.slow
def test_a_file_that_a_term_imports_is_part_of_the_key(blob_files):
    Path("mine.yaml").write_text(MMD_METHOD % ("my_terms.MeanTerm", 1))
    Path("my_terms.py").write_text("from my_factors import FACTOR\n" + TERM_CODE % "FACTOR")
    scores = []
    for factor in (0.001, 1000):
        Path("my_factors.py").write_text(f"FACTOR = {factor}")
        forget_module("my_terms")
        forget_module("my_factors")
        ckb(*benchmark_args(blob_files, "mine.yaml"))
        scores.append(current_scores())
    assert scores[0] != scores[1]


@pytest.mark.slow
def test_a_term_in_the_working_folder_is_found_and_its_code_is_part_of_the_key(blob_files):
    Path("mine.yaml").write_text(MMD_METHOD % ("my_terms.MeanTerm", 1))
    scores = []
    for factor, comment in [(0.001, ""), (1000, ""), (1000, "# A comment.")]:
        Path("my_terms.py").write_text(TERM_CODE % factor + comment)
        forget_module("my_terms")
        ckb(*benchmark_args(blob_files, "mine.yaml"))
        scores.append(current_scores())
    assert scores[0] != scores[1] == scores[2]
    assert len(saved_settings()) == 2


@pytest.mark.slow
def test_two_methods_whose_files_have_one_name_get_a_row_each(blob_files):
    Path("ours").mkdir()
    Path("ours/ckb.yaml").write_text(MMD_METHOD % ("ckb_lightning.losses.MMDTerm", 1))
    ckb(*benchmark_args(blob_files, "ckb", "method/ckb", "ours/ckb.yaml"))
    assert table_labels() == ["ckb", "ours/ckb.yaml"]


@pytest.mark.slow
def test_a_varied_setting_multiplies_only_the_methods_that_use_it(blob_files):
    methods = "source_only", "entropy", "mmd", "recommended"
    ckb(*benchmark_args(blob_files, *methods), "--lambdas", 10, 2)
    varied = ["mmd, λ 2", "mmd, λ 10", "mmd, label-free choice"]
    assert table_labels() == ["source_only", "entropy", *varied, "recommended"]
    assert len(saved_settings()) == 5


@pytest.mark.slow
def test_variants_and_varied_settings_reach_their_fits(blob_files):
    variant = "soft & slow=ckb --model.hard_labels false --optimizer.lr 1e-5"
    weight = "model.losses.ckb.init_args.weight"
    args = benchmark_args(blob_files, "ckb", variant)
    ckb(*args, "--vary", "model.lr=0.1,0.01", "--vary", f"{weight}=3", "--baseline", "soft & slow")

    models = [settings["model"] for settings in saved_settings()]
    found = {(model["lr"], model["hard_labels"]) for model in models}
    assert found == {(0.1, True), (0.01, True), (1e-5, False)}
    assert [model["losses"]["ckb"]["init_args"]["weight"] for model in models] == [3] * 3
    assert sorted(row["model.lr"] for row in rows("out/runs.csv")) == ["", "0.01", "0.1"]
    assert r"minus soft \& slow, ckb.weight 3" in Path("out/table.tex").read_text()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["rate.yaml"], "names no method"),
        (["source_only", "--lambdas", 1, 2], "has no effect on any"),
        (["ckb", "--vary", "model.rate=1,2"], "no setting 'model.rate'"),
        (["ckb", "--vary", "model.lr=fast"], "model.lr"),
        (["ckb", "--vary", "model.lr"], "does not vary a setting"),
        (["ckb", "--vary", "seed_everything=1,2"], "Use --seeds"),
        (["ckb", "--vary", "data.target=a,b"], "--tasks"),
        (["ckb", "--lambdas", 1, "--vary", "model.alignment_weight=2"], "varied twice"),
        (["ckb --model.lr 0.1"], "is no variant"),
        (["a=ckb", "a=mcc"], "Two variants are called 'a'"),
        (["ckb", "--baseline", "mcc"], "no row 'mcc'"),
        (["missing.yaml"], "absent_module.Term cannot be imported"),
    ],
)
def test_a_mistake_is_refused_before_any_fit(blob_files, capsys, flags, cause):
    Path("rate.yaml").write_text("model: {lr: 0.1}")
    Path("missing.yaml").write_text(MMD_METHOD % ("absent_module.Term", 1))
    assert cause in refusal(capsys, *benchmark_args(blob_files, *flags))
    assert not Path("out/runs").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("deleted", "fit_count"), [("", 1), ("weight: 3", 2), ("lr: 0.5", 2)])
def test_a_result_of_version_1_counts_if_its_method_is_unedited(blob_files, deleted, fit_count):
    method = MMD_METHOD % ("ckb_lightning.losses.MMDTerm", 3) + "  lr: 0.5\n"
    Path("mine.yaml").write_text(method)
    ckb(*benchmark_args(blob_files, "mine.yaml"))
    (path,) = Path("out").rglob("result.json")
    result = json.loads(path.read_text())
    for newer_entry in ("key", "variant", "varied"):
        del result[newer_entry]
    path.write_text(json.dumps(result | {"format_version": 1}))
    shutil.rmtree("out/variants")

    Path("mine.yaml").write_text(method.replace(deleted, ""))
    ckb(*benchmark_args(blob_files, "mine.yaml"))
    assert len(saved_settings()) == fit_count
    assert len(current_scores()) == 1


@pytest.mark.slow
def test_an_edit_while_a_benchmark_runs_does_not_reach_its_later_fits(blob_files, monkeypatch):
    Path("mine.yaml").write_text(MMD_METHOD % ("ckb_lightning.losses.MMDTerm", 1))
    fit = Run.fit

    def fit_and_edit(run):
        Path("mine.yaml").write_text(MMD_METHOD % ("ckb_lightning.losses.MMDTerm", 50))
        return fit(run)

    monkeypatch.setattr(Run, "fit", fit_and_edit)
    ckb(*benchmark_args(blob_files, "mine.yaml", seeds=(0, 1)))
    terms = [settings["model"]["losses"]["mmd"] for settings in saved_settings()]
    assert [term["init_args"]["weight"] for term in terms] == [1, 1]


@pytest.mark.slow
def test_an_edit_outdates_every_row_of_its_method_and_a_null_is_an_edit(blob_files):
    method = MMD_METHOD % ("ckb_lightning.losses.MMDTerm", 1)
    Path("mine.yaml").write_text(method)
    ckb(*benchmark_args(blob_files, "mine.yaml"), "--lambdas", 1, 2)
    Path("mine.yaml").write_text(method + "  lr: null\n")
    ckb(*benchmark_args(blob_files, "mine.yaml"), "--lambdas", 2)
    assert table_labels() == ["mine, λ 2"]
    assert len(saved_settings()) == 3


@pytest.mark.slow
def test_an_edited_method_leaves_the_table_of_a_command_that_does_not_name_it(blob_files):
    Path("mine.yaml").write_text(MMD_METHOD % ("ckb_lightning.losses.MMDTerm", 1))
    ckb(*benchmark_args(blob_files, "mine.yaml", "entropy"))
    assert "minus mine" in Path("out/table.md").read_text("utf-8")
    for weight, labels in [(2, ["entropy"]), (1, ["entropy", "mine"])]:
        Path("mine.yaml").write_text(MMD_METHOD % ("ckb_lightning.losses.MMDTerm", weight))
        ckb(*benchmark_args(blob_files, "entropy"))
        assert table_labels() == labels


@pytest.mark.slow
def test_a_variant_that_only_repeats_the_preset_is_pointed_out(blob_files, capsys):
    ckb(*benchmark_args(blob_files, "entropy", "hard=entropy --model.hard_labels true"))
    assert "'entropy' and 'hard' have the same settings" in capsys.readouterr().err


@pytest.mark.slow
def test_a_bug_in_a_term_leaves_its_traceback(blob_files, capsys):
    Path("mine.yaml").write_text(MMD_METHOD % ("my_terms.MeanTerm", 1))
    Path("my_terms.py").write_text(TERM_CODE % "source.typo")
    forget_module("my_terms")
    assert "AttributeError" in refusal(capsys, *benchmark_args(blob_files, "mine.yaml"))
    (trace,) = Path("out").rglob("traceback.txt")
    assert "my_terms.py" in trace.read_text()


def test_imports_count_wherever_they_stand_and_however_they_are_written():
    Path("early.py").write_text("import numpy")
    Path("late.py").write_text("")
    Path("my_terms.py").write_text(
        "try:\n    from . import early\nexcept ImportError:\n    import early\n"
        "class Term:\n    def forward(self):\n        import late\n"
    )
    forget_module("my_terms")
    names = {path.name for path in own_files_of("my_terms.Term")}
    assert names == {"my_terms.py", "early.py", "late.py"}
