"""``ckb fit``, as users type it."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from ckb_lightning import CKBClassifier
from tests.helpers import PAPER, blobs, column, fit_args, fit_command, rows, summary
from tests.processes import ckb_in_fresh_process


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "extra_pictures", "logged"),
    [((), [], "val/score"), (PAPER, ["curves"], "train/ckb")],
)
def test_a_fit_is_quiet_and_leaves_its_files(vector_files, method, extra_pictures, logged):
    result = ckb_in_fresh_process(*fit_args(*vector_files, *method, "--pictures", "true", steps=40))
    assert (result.returncode, result.stderr) == (0, "")
    assert "runs/version_0/last.ckpt" in result.stdout
    assert "target accuracy" in result.stdout
    run = Path("runs/version_0")
    for name in ("domains", "class_shares", "confusion", *extra_pictures):
        assert np.array(Image.open(run / f"{name}.png")).std() > 10
    written = rows(run / "predictions.csv")
    assert list(written[0]) == ["item", "prediction", "confidence"]
    assert [row["item"] for row in written] == [str(number) for number in range(101)]
    true_labels = np.array(["ant", "bee", "cat"])[blobs(101)[1]]
    is_correct = true_labels == column(run / "predictions.csv")
    assert summary(run)["scores"]["test/accuracy"] == pytest.approx(is_correct.mean())
    assert {logged, "val/score"} <= rows(run / "metrics.csv")[0].keys()


@pytest.mark.parametrize(
    "flags",
    [
        ["--data.exclude_columns", "[patient,", "site]"],
        ["--data.exclude_columns", "patient", "--data.exclude_columns", "site"],
    ],
)
def test_flags_as_people_type_them(flags):
    features, labels = blobs(60)
    table = pd.DataFrame(features, columns=list("abcdef"))
    table.assign(patient=range(60), site="x", label=labels).to_csv("data.csv", index=False)
    flags = [*flags, *PAPER, "--model.bottleneck", 12, "--data.steps_per_epoch", 2]
    run = fit_command("data.csv", "data.csv", *flags, "--trainer.val_check_interval", 5, steps=11)
    model = CKBClassifier.load_from_checkpoint(run / "last.ckpt")
    assert (model.schema.columns, model.network.head.in_features) == (list("abcdef"), 12)
    assert [r["step"] for r in rows(run / "metrics.csv") if r["val/score"]] == ["4", "9", "11"]
