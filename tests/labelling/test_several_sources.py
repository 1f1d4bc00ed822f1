"""How much each of several sources is used."""

import numpy as np
import pytest
import torch

from ckb_lightning import CKBClassifier
from ckb_lightning.labelling import default_panel, label
from tests.helpers import PAPER, ckb, clusters, fit_args, fit_command, refusal, save, summary

NAMES = np.array(["ant", "bee", "cat", "dog"])


@pytest.mark.slow
def test_sources_may_lack_classes_and_a_shuffled_one_is_not_used(capsys):
    for name, counts, offset in (("a", [30, 30, 30, 0], -1), ("b", [0, 30, 30, 30], 2)):
        inputs, labels = clusters(counts, ord(name), offset)
        save(f"{name}.npz", inputs, NAMES[labels])
    inputs, labels = clusters([30] * 4, 2)
    save("c.npz", inputs, NAMES[labels[torch.randperm(120)]])
    inputs, labels = clusters([25] * 4, 3, 0.5)
    args = "--config", "method/recommended", "--data.source", "c.npz", "--pictures", "true"
    run = fit_command("[a.npz,b.npz]", save("t.npz", inputs, NAMES[labels]), *args, steps=80)
    run_summary = summary(run)
    assert run_summary["scores"]["test/accuracy"] > 0.95
    assert run_summary["estimate"]["accuracy"] > 0.7
    a, b, c = run_summary["sources"].values()
    assert c == 0
    assert a + b == pytest.approx(1)
    assert min(a, b) > 0.2
    assert "c.npz 0%" in capsys.readouterr().out
    assert "c.npz was not used" in str(run_summary["issues"])
    ckb("validate", "--ckpt_path", run / "last.ckpt")

    run = fit_command("[a.npz,b.npz,c.npz]", "t.npz", *PAPER, steps=40)
    model = CKBClassifier.load_from_checkpoint(run / "last.ckpt")
    state = model.state_dict()
    first = model.network.bottleneck[0]
    for name, suffix in (("a", "source"), ("b", "source_2"), ("c", "source_3")):
        mean = first(torch.from_numpy(np.load(f"{name}.npz")["features"])).mean(0)
        others = [v for k, v in state.items() if "running_mean_source" in k]
        nearest = min(others, key=lambda kept, mean=mean: float((kept - mean.detach()).norm()))
        assert torch.equal(nearest, state[f"network.bottleneck.1.running_mean_{suffix}"])
    ckb("validate", "--ckpt_path", run / "last.ckpt")
    assert "given twice" in refusal(capsys, *fit_args("[a.npz,./a.npz]", "t.npz"))


@pytest.mark.parametrize("classes", [True, False])
@pytest.mark.accuracy
def test_a_source_whose_labels_mean_otherwise_is_outvoted(classes):
    parts = [clusters([30] * 4, seed, 0.1 * seed) for seed in range(4)]
    parts[1] = parts[1][0], 3 - parts[1][1]
    inputs, labels = map(torch.cat, zip(*parts[:3], strict=True))
    panel = default_panel(classes, steps=30)
    origins = torch.arange(3).repeat_interleave(120)
    if not classes:
        labels = labels.float()
    labelling = label(inputs, labels, parts[3][0], panel, origins=origins)
    predictions = labelling.labels.argmax(1) if classes else labelling.labels[:, 0].round()
    assert labelling.usage[1] == 0
    assert (predictions == parts[3][1]).float().mean() > 0.9
