"""Imports run one way, and what is optional stays optional."""

import ast
import functools
import graphlib
import re
import subprocess
import sys

import pytest

from tests.helpers import ROOT, refusal

PACKAGE = ROOT / "ckb_lightning"
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


ARCHITECTURE = (ROOT / "CONTRIBUTING.md").read_text("utf-8").partition("| Package | Job |")[2]
LAYERS = re.findall(r"^\| `(\w+)` \|", ARCHITECTURE.partition("###")[0], re.M)


@functools.cache
def imports_of(module):
    """Return the modules that one imports, also within a function or for annotations alone."""
    imported = set()
    for node in ast.walk(ast.parse(FILES[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            imported.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                imported.add(submodule if submodule in FILES else node.module)
    return imported


def height(module):
    """Return the index of a module's package in the table of layers."""
    return LAYERS.index(module.split(".")[1])


MODULES = FILES.keys() - {"ckb_lightning", "ckb_lightning.__main__"}


def test_no_import_is_circular():
    graph = {module: imports_of(module) & MODULES for module in MODULES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == MODULES


def test_a_package_imports_only_those_below_it():
    for module in MODULES:
        for used in imports_of(module) & MODULES:
            assert height(used) <= height(module), f"{module} imports {used}"


def test_what_lies_below_self_training_imports_no_lightning():
    lower = {module for module in MODULES if height(module) < LAYERS.index("self_training")}
    users = {x for x in lower if any(y.partition(".")[0] == "lightning" for y in imports_of(x))}
    assert users == {"ckb_lightning.data.module", "ckb_lightning.core.run_length"}


@pytest.mark.slow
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
