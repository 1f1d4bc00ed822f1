"""The settings of a run, as a parser."""

import re
from collections.abc import Iterable

from lightning import Trainer
from lightning.pytorch.cli import LightningArgumentParser

from ckb_lightning.data import PairedDataModule
from ckb_lightning.errors import InputError, suggestion
from ckb_lightning.modules import CKBClassifier
from ckb_lightning.runs.request import CONFIG_VERSION, GROUPS

_PATHS = {
    "source": "The labelled data: a folder, list, table or feature file, or several as [A,B,C].",
    "target": "The data to adapt to, or to predict.",
    "target_labels": "A CSV file of item,label for some target rows: to fit on, or to test on.",
    "image_root": "The folder that holds the images of a list file on this computer.",
    "target_image_root": "The same for the target's list, if it is another.",
    "root": "The benchmark's folder.",
}
_MEANT = {"seed": "seed_everything", "learning_rate": "model.lr", "ckpt": "ckpt_path"}
_MEANT |= {"checkpoint": "ckpt_path", "epochs": "trainer.max_epochs"}


def build_parser(command: str) -> LightningArgumentParser:
    """The three main classes are left for ``Run`` to build, as a checkpoint may supply them."""
    parser = LightningArgumentParser(
        prog=f"ckb {command}", description="", exit_on_error=False, allow_abbrev=False
    )
    add, text = parser.add_argument, str | None
    add("-c", "--config", action="config", help="A YAML file, or a shipped config's name.")
    add("--seed_everything", type=bool | int, default=0, help="A seed, or true to draw one.")
    add("--ckpt_path", type=text, help="The checkpoint to use, or to resume.")
    add("--init_from", type=text, help="A checkpoint whose network a new fit starts from.")
    if command == "predict":
        add("--output", type=text, help="The CSV file. By default a new name.")
        for name in ("probabilities", "embeddings"):
            add(f"--{name}", type=bool, default=False, help=f"Add the {name}.")
        add("--interval", type=float | None, help="In regression, add a range with this coverage.")
    if command == "test":
        add("--wanted_accuracy", type=float, default=0.9, help="Find the confidence that has it.")
    if command == "suggest":
        add("--count", type=int, default=30, help="How many rows.")
        add("--output", type=text, help="The CSV file. By default a new name.")
        add("--random", type=bool, default=False, help="Draw a plain sample, to check a model on.")
    # Every command takes these, so that any of them can read a run's config.yaml.
    add("--pictures", type=bool, default=True, help="Draw them after a fit, and write report.html.")
    add("--save_every_n_steps", type=int | None, help="Besides every epoch.")
    add("--format_version", type=int, default=CONFIG_VERSION, help="Of the config.")
    for name, cls in zip(GROUPS, (CKBClassifier, PairedDataModule, Trainer), strict=True):
        skip = set(_PATHS) if name == "data" else None
        parser.add_class_arguments(cls, name, skip=skip, instantiate=False, fail_untyped=False)
    for name, purpose in _PATHS.items():  # As plain text, or the parser would open them.
        add(f"--data.{name}", type=list[str] | text if name == "source" else text, help=purpose)
    quiet = {"num_sanity_val_steps": 0, "enable_model_summary": False, "log_every_n_steps": 10}
    parser.set_defaults({f"trainer.{name}": value for name, value in quiet.items()})
    return parser


def check_known(keys: Iterable[str], parser: LightningArgumentParser) -> None:
    known = [action.dest for action in parser._actions if action.dest not in GROUPS]
    for key in keys:
        if not any(f"{key}.".startswith(f"{name}.") for name in known):
            close = [name for name in known if name.endswith(f".{key}")]
            close = [_MEANT[last]] if (last := key.rpartition(".")[2]) in _MEANT else close
            hint = f" (did you mean '{close[0]}'?)" if close else suggestion(key, known)
            raise InputError(f"There is no setting '{key}'{hint}. --help lists them all.")


def plain_complaint(error: Exception) -> InputError:
    """The parser's complaint in a few lines."""
    lines = [line.strip(" -") for line in str(error).splitlines() if line.strip()]
    noise = ("Does not validate", "Subtypes:", "Errors:", "Expected a <class 'None", "Given value")
    text = " ".join(line for line in lines if not line.startswith(noise))
    text = re.sub(r"\s+", " ", re.sub(r"<class '([\w.]+)'>", r"\1", text))
    text = re.sub(
        r"Expected a (collections.abc.Sequence|list)", "Expected a list, as in [16,8].", text
    )
    return InputError(f"{text[:500].replace('Parser key ', '')}. Correct it; --help describes it.")
