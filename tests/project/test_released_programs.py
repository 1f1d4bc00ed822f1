"""Programs that follow a release's manual keep working. Never edit the files in ``released``."""

import ast
import inspect
import json
from dataclasses import dataclass, field
from fnmatch import fnmatch
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import matplotlib
import pytest

from tests import surface
from tests.examples import (
    examples,
    page_parameter,
    restored_lightning_log_level,
    run_examples,
    write_inputs,
)
from tests.helpers import RELEASED, ROOT

PINNED = {x.parent.name: json.loads(x.read_text()) for x in RELEASED.glob("*/surface.json")}
SERVING = ("predict", "test", "suggest", "monitor")


@dataclass
class Break:
    """Something that a release documented, and that has gone.

    Attributes:
        gain: What users gain by it.
        step: Words of its upgrade step in the changelog.
        names: Names of the reference, and their arguments as ``Name.argument``.
        flags: Patterns for ``command --flag``.
        edits: The upgrade step, as replacements in the released examples.
    """

    gain: str
    step: str
    names: tuple = ()
    flags: tuple = ()
    edits: dict = field(default_factory=dict)


BREAKS = [
    Break(
        gain="A term sees only what it is meant to use.",
        step="Read `DomainOutput.clean`",
        names=("DomainOutput.clean",),
    ),
    Break(
        gain="No field is left that is never set or never read.",
        step="`Context.target_size`, `Context.seed` or `Context.voters`",
        names=(
            "DomainOutput.class_weights",
            "Context.target_size",
            "Context.seed",
            "Context.voters",
        ),
    ),
    Break(
        gain="The name says what the field holds.",
        step="Read `leave_one_out_predictions`",
        names=("Labelling.foretold",),
    ),
    Break(
        gain="A classifier's number of classes has one name.",
        step="Pass `num_classes`",
        names=("CKBClassifier.num_outputs",),
        flags=("* --model.num_outputs",),
    ),
    Break(
        gain="Every term under losses is added to the loss.",
        step="`self_training=SelfTraining()` in place of",
        names=("NeighbourTerm",),
        edits={
            "from ckb_lightning.losses import CKBTerm, MCCTerm, NeighbourTerm": (
                "from ckb_lightning import AdaptiveClassifier, SelfTraining\n"
                "from ckb_lightning.labelling import default_panel"
            ),
            "class WithNearest(NeighbourTerm):\n    def panel(self, steps):\n"
            "        return super().panel(steps) |": "learners = default_panel(steps=4) |",
            'losses = {"neighbours": WithNearest(), "mcc": MCCTerm(), "ckb": CKBTerm()}': "",
            '{"losses": losses}': '{"self_training": SelfTraining(AdaptiveClassifier(learners))}',
        },
    ),
    Break(
        gain="Each issue is listed once, with its code.",
        step="`summary.json` has no `warnings`",
        edits={'run.summary["warnings"]': '[x["message"] for x in run.summary["issues"]]'},
    ),
    Break(
        gain="The default fit learns from every row, and is scored on them all.",
        step="its held-out scores come from cross-validation",
        edits={"on 280 rows": "on 2,803 rows"},
    ),
    Break(
        gain="Their help can be read, and they start without Lightning.",
        step="have only the flags that mean something to them",
        flags=(
            *(
                f"{command} --{flag}"
                for command in SERVING
                for flag in (
                    *("model*", "trainer*", "init_from", "pictures", "save_every_n_steps"),
                    *("seed_everything", "format_version", "print_config", "data.task"),
                    *("data.allow_leakage", "data.categorical_columns", "data.download"),
                    *("data.image_size", "data.seed", "data.steps_per_epoch", "data.val_fraction"),
                )
            ),
            *(
                f"{command} --{flag}"
                for command in ("test", "suggest", "monitor")
                for flag in ("probabilities", "data.batch_size", "data.num_workers")
            ),
            *("suggest --positive_class", "suggest --threshold", "suggest --wanted_*"),
            *("suggest --data.source", "monitor --data.source", "monitor --wanted_*"),
            *("monitor --data.benchmark", "monitor --data.root", "monitor --data.text_column"),
            *("monitor --data.target_image_root", "monitor --data.target_sheet"),
            "monitor --data.skip_unreadable",
        ),
    ),
]


GONE_NAMES = {name for declared in BREAKS for name in declared.names}
GONE_FLAGS = [pattern for declared in BREAKS for pattern in declared.flags]


def code_of(page):
    """Return the set of a page's ``sh`` and ``python`` blocks."""
    return {block for block in examples(page) if block[0] != "output"}


#: A page whose code the manual still has is run there.
CURRENT = {x for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")) for x in code_of(page)}
PAGES = [page for page in sorted(RELEASED.glob("*/examples/*")) if not code_of(page) <= CURRENT]


@pytest.mark.parametrize("declared", BREAKS, ids=attrgetter("step"))
def test_each_break_has_its_step_in_the_changelog(declared):
    assert declared.step in (ROOT / "CHANGELOG.md").read_text("utf-8")


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", list(map(page_parameter, PAGES)), ids=lambda page: f"{page.parts[-3]}-{page.name}"
)
def test_examples_still_run(page, vectors, images, monkeypatch):
    matplotlib.use("agg")
    write_inputs(vectors, images)
    text = page.read_text("utf-8")
    for declared in BREAKS:
        for old, new in declared.edits.items():
            text = text.replace(old, new)
    upgraded = Path("upgraded.md")
    upgraded.write_text(text, "utf-8")
    with restored_lightning_log_level():
        assert run_examples(upgraded, monkeypatch)


@pytest.mark.parametrize("release", ["0.2.0", "0.3.0", "0.4.0"])
def test_every_name_in_the_reference_takes_its_arguments(release):
    for place, signature in PINNED[release]["reference"].items():
        module, name = place.split(":")
        if name in GONE_NAMES:
            continue
        module = "ckb_lightning.runs.run" if name.startswith("Run") else module
        module = "ckb_lightning.prediction.predictions" if name == "Predictions" else module
        value = attrgetter(name)(import_module(module))
        if signature is None or "*args" in signature:
            continue
        old = ast.parse(f"def f{signature.replace('<factory>', '0')}: pass").body[0].args
        positional, keywords = (
            [x.arg for x in arguments if f"{name}.{x.arg}" not in GONE_NAMES]
            for arguments in (old.args, old.kwonlyargs)
        )
        now = inspect.signature(value).parameters
        assert [x for x in now if x != "self"][: len(positional)] == positional, name
        if not any(x.kind == x.VAR_KEYWORD for x in now.values()):
            assert set(keywords) <= now.keys(), name


@pytest.mark.parametrize(
    "command", sorted({x for release in PINNED.values() for x in release["flags"]})
)
def test_no_flag_is_gone_undeclared(command):
    pinned = {flag for release in PINNED.values() for flag in release["flags"].get(command, ())}
    gone = pinned - set(surface.flags(*command.split()))
    assert not [x for x in gone if not any(fnmatch(f"{command} {x}", y) for y in GONE_FLAGS)]


def test_no_config_is_gone():
    pinned = {name for release in PINNED.values() for name in release["configs"]}
    assert pinned <= set(surface.configs())
