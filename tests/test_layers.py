"""Imports run one way, and what is optional stays optional."""

import ast
import graphlib
import re
import subprocess
import sys

import pytest

from tests.helpers import ROOT, refusal

BASE = {
    "errors",
    "files",
    "schema",
    "randomness",
    "distributed",
    "tensors",
    "migrate",
    "shipped",
    "robust",
    "spheres",
    "table_graph",
    "__version__",
}
PICTURE = re.findall(r"^(\w+) +─► (.*)", (ROOT / "CONTRIBUTING.md").read_text("utf-8"), re.M)
ALLOWED = {layer: set(used.split(", ")) for layer, used in PICTURE}


def test_imports_run_one_way():
    graphlib.TopologicalSorter(ALLOWED).prepare()  # It raises on a cycle.
    for path in (ROOT / "ckb_lightning").rglob("*.py"):
        layer = path.relative_to(ROOT / "ckb_lightning").parts[0].removesuffix(".py")
        if layer in ("cli", "__init__", "__main__"):
            continue
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("ckb_lightning"):
                used = {*node.module.split(".")[1:2]} or {alias.name for alias in node.names}
                assert used <= ALLOWED.get(layer, set()) | BASE | {layer}, path


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("from ckb_lightning import CKBLoss, functional", {"lightning", "timm", "wandb"}),
        ("from ckb_lightning import AdaptiveClassifier", {"lightning", "timm", "wandb"}),
        ("from ckb_lightning.cli import main; main(['--help'])", {"torch", "numpy"}),
    ],
)
def test_light_imports_stay_light(code, absent):
    program = f"import sys; {code}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()[-1]
    assert not absent & set(loaded.split())


def test_missing_extras_are_named(monkeypatch, capsys, vector_run, images):
    for name in ("mlxtend.data", "onnxscript", "pyarrow.parquet", "transformers"):
        monkeypatch.setitem(sys.modules, name, None)
    open("table.parquet", "w").close()
    folders = "--data.source", images / "source", "--data.target", images / "target"
    for extra, args in {
        "demo": ["fit", "--config", "quickstart"],
        "export": ["export", "--ckpt_path", vector_run / "last.ckpt", "--output", "out"],
        "formats": ["fit", "--data.source", "table.parquet"],
        "huggingface": ["fit", *folders, "--model.backbone", "facebook/dinov2-small"],
    }.items():
        assert f"'{extra}' extra" in refusal(capsys, *args)
