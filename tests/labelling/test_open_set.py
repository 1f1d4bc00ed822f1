"""Targets that have classes which the source lacks."""

import numpy as np
import onnxruntime
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch.nn.functional import one_hot
from torch.utils.data import DataLoader, TensorDataset

from ckb_lightning import AdaptiveClassifier, CKBClassifier, PairedDataModule, from_config
from ckb_lightning.labelling import Problem
from ckb_lightning.labelling.novelty import score_novelty
from ckb_lightning.losses import MMDTerm
from tests.helpers import (
    RECOMMENDED,
    ckb,
    clusters,
    column,
    fit_args,
    fit_command,
    fitted,
    messages,
    refusal,
    save,
    small_model,
    summary,
    trainer,
)

NAMES = np.array(["ant", "bee", "cat", "dog", "eel"])
RECIPE = "--config", "method/recommended"


def files(names=NAMES):
    """Write a source of three classes and a target of five, and return the files' names."""
    xs, ys = clusters([40] * 3, 0)
    xt, yt = clusters([30] * 5, 1, offset=0.3)
    return save("s.npz", xs, names[ys]), save("t.npz", xt, names[yt])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "counts", [[40] * 6, [40] * 4 + [15], [20] * 4 + [150], [40] * 4, [150, 10, 10], [100]]
)
def test_only_new_classes_are_strange(counts, seed):
    xs, ys = clusters([50] * 4, seed)
    xt, yt = clusters(counts, seed + 9, offset=0.5)
    is_novel = score_novelty(Problem(xs, one_hot(ys).float(), xt), 0.1).is_novel
    assert (is_novel == (yt >= 4)).float().mean() > 0.95


@pytest.mark.slow
def test_unknown_rows_from_fit_to_export():
    run = fit_command(*files(), "--config", "open_set", "--pictures", "true", steps=100)
    expected = [*np.repeat(NAMES[:3], 30), *["unknown"] * 60]
    assert column(run / "predictions.csv") == expected
    run_summary = summary(run)
    assert run_summary["scores"]["test/h_score"] == 1
    assert run_summary["unknown"] == pytest.approx(0.4)
    assert run_summary["estimate"] is None
    assert "with open_set" in run_summary["verdict"][1]
    assert 'id="strange"' in (run / "report.html").read_text()
    model = CKBClassifier.load_from_checkpoint(run / "last.ckpt")
    assert model.predict("t.npz").predictions == expected
    ckb("export", "--ckpt_path", run / "last.ckpt", "--output", "m.onnx")
    inputs = {"inputs": np.load("t.npz")["features"]}
    best = onnxruntime.InferenceSession("m.onnx").run(None, inputs)[0].argmax(1)
    assert [model.classes[index] for index in best] == expected
    checked = {"target_labels": {0: "ant", 100: "dog", 140: "eel", 40: "dog"}}
    scores = from_config(ckpt_path=run / "last.ckpt", data=checked).test()
    assert scores["test/accuracy"] == 0.75
    again = fit_command("s.npz", "t.npz", "--ckpt_path", run / "last.ckpt", steps=102)
    assert column(again / "predictions.csv") == expected


def test_a_source_class_named_unknown_keeps_its_name():
    names = np.array(["ant", "unknown", "cat", "dog", "eel"])
    run = fit_command(*files(names), "--config", "open_set", steps=100)
    predictions = column(run / "predictions.csv")
    assert set(predictions[30:60]) == {"unknown"}
    assert set(predictions[90:]) == {"unknown (no source class)"}


@pytest.mark.slow
def test_a_group_is_reported_and_can_be_named(capsys):
    source, target = files()
    first = summary(fit_command(source, target, *RECIPE, steps=30))
    assert set(first["strange"]["items"]) == set(map(str, range(90, 150)))
    assert any("fits no class" in warning for warning in messages(first))
    with open("labels.csv", "w") as file:
        file.write("item,label\n90,dog\n91,dog\n120,new:eel\n")
    run = fit_command(source, target, *RECIPE, "--data.target_labels", "labels.csv", steps=100)
    assert summary(run)["scores"]["test/accuracy"] > 0.95
    assert "strange" not in summary(run)
    fresh = small_model(**RECOMMENDED, batch_norm="target")
    scores = trainer().test(fresh, PairedDataModule(source, target), run / "last.ckpt", False)
    assert scores[0]["test/accuracy"] > 0.95
    assert fresh.classes == list(NAMES)
    for slips in ("90,dog\n", "0,cats\n1,cats\n"):
        with open("labels.csv", "w") as file:
            file.write(f"item,label\n{slips}")
        args = fit_args(source, target, "--data.target_labels", "labels.csv")
        assert "write 'new:" in refusal(capsys, *args)


@pytest.mark.slow
def test_unknown_rows_stay_out_of_the_alignment_with_own_loaders():
    sizes = []

    class Counting(MMDTerm):
        def forward(self, source, target):
            sizes.append(len(target.features))
            return super().forward(source, target)

    xs, ys = clusters([40] * 3, 0)
    xt, yt = clusters([30] * 5, 1)
    method = RECOMMENDED | {"losses": {"mmd": Counting()}}
    model = small_model(num_classes=3, open_set=True, **method)
    loaders = {"source": DataLoader(TensorDataset(xs, ys), 120), "target": DataLoader(xt, 150)}
    fitted(model, loaders, 60)
    assert set(sizes) == {90}
    assert torch.equal(model.predict(xt).probabilities.argmax(1), yt.clamp_max(3))


def test_what_cannot_find_unknown_rows_is_refused(capsys):
    for config, cause in (("method/ckb", "needs method/recommended"), ("regression", "no classes")):
        args = fit_args(*files(np.arange(5)), "--config", config, "--config", "open_set")
        assert cause in refusal(capsys, *args)


@pytest.mark.slow
def test_the_rate_of_false_unknowns_is_the_users_and_the_score_ranks_the_rows():
    xs, ys = clusters([60] * 4, 0, spread=1.2)
    xt, yt = clusters([60] * 6, 1, 1, spread=1.2)
    new = yt.numpy() >= 4
    shares = []
    for rate in (0.02, 0.5):
        model = AdaptiveClassifier(
            open_set=True, false_unknown_rate=rate, steps=100, random_state=0
        )
        is_unknown = model.fit(xs, ys, X_target=xt).predict(xt) == -1
        assert np.array_equal(is_unknown, model.unknown_score(xt) > 0)
        assert roc_auc_score(new, model.unknown_score(xt)) > 0.85
        assert is_unknown[~new].mean() < 2 * rate
        shares.append(is_unknown[new].mean())
    assert shares[1] > max(shares[0], 0.7)
