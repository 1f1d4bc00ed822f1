"""A failed write loses nothing, and a damaged file is refused."""

from pathlib import Path

import pytest
import torch

from ckb_lightning.storage.files import atomic_write
from tests.helpers import refusal


def test_a_failed_write_keeps_the_old_file():
    Path("file").write_text("old")
    with pytest.raises(ZeroDivisionError), atomic_write("file") as temporary:
        temporary.write_text(f"half {1 / 0}")
    assert [path.read_text() for path in Path().iterdir()] == ["old"]


def test_a_checkpoint_with_zeroed_bytes_is_refused(vector_run, capsys):
    content = (vector_run / "last.ckpt").read_bytes()
    state = torch.load(vector_run / "last.ckpt")["state_dict"]
    weights = state["network.head.weight"].numpy().tobytes()
    Path("bad.ckpt").write_bytes(content.replace(weights, bytes(len(weights))))
    assert "checksum" in refusal(capsys, "predict", "--ckpt_path", "bad.ckpt")
