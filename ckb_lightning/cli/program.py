"""``ckb fit``, ``validate``, ``test``, ``predict`` and ``suggest``, on LightningCLI."""

from pathlib import Path
from typing import Any

from lightning import Callback
from lightning.pytorch.cli import LightningCLI

from ckb_lightning import CKBClassifier, PairedDataModule
from ckb_lightning.advice.checking import rows_needed
from ckb_lightning.cli.console import quieten_lightning, suggest_text, summary_text, test_text
from ckb_lightning.networks.embedding import FrozenBackbone
from ckb_lightning.readers.overview import lines
from ckb_lightning.runs.folders import unused_path
from ckb_lightning.runs.parser import build_parser
from ckb_lightning.runs.run import Run
from ckb_lightning.runs.settings import resolve

_OPTIONS = {
    "predict": ("output", "probabilities", "embeddings", "interval"),
    "test": ("wanted_accuracy",),
    "suggest": ("count", "output", "random"),
}


def run(args: list[str]) -> None:
    done = Program(args).run
    if done.summary:
        print(summary_text(done.summary, done.folder, done.checkpoints()))


class Program(LightningCLI):
    """Parses ``args``, which start with the command, and runs it."""

    def __init__(self, args: list[str]) -> None:
        quieten_lightning()
        self.command = args[0]
        super().__init__(CKBClassifier, PairedDataModule, args=args[1:], run=False)
        options = {name: self.config[name] for name in _OPTIONS.get(self.command, ())}
        if self.command == "suggest":
            name = "check.csv" if options["random"] else "suggested.csv"
            options["output"] = options["output"] or unused_path(Path(name))
        result = getattr(self.run, self.command)(**options)
        self.trainer, self.report = self.run.trainer, self.run.report
        if not self.trainer.is_global_zero:
            return
        if self.command == "predict":
            print(f"Wrote {result.count:,} predictions to {result.path}")
        elif self.command == "suggest":
            print(
                suggest_text(len(result), options["output"], options["random"], self.model.schema)
            )
        elif self.command == "test":
            wanted = options["wanted_accuracy"]
            print(test_text(result, wanted, rows_needed(wanted)))

    def setup_parser(self, *_: Any, **__: Any) -> None:
        self.parser = build_parser(self.command)

    def parse_arguments(self, parser: Any, args: Any) -> None:
        self.settings = resolve(self.command, args, parser)
        self.config = self.settings.config

    def _parse_ckpt_path(self) -> None:
        """Lightning's own would override the flags, and import classes that the file names."""

    def instantiate_classes(self) -> None:
        self.run = Run(self.settings)
        self.model, self.datamodule = self.run.model, self.run.data
        self.run.callbacks.append(_Overview())


class _Overview(Callback):
    def on_train_start(self, trainer: Any, model: Any) -> None:
        frozen = FrozenBackbone(model.network)
        if trainer.is_global_zero and model.network.takes_embeddings and frozen.streamlines:
            print(f"The images are embedded in {frozen.precision} (--model.embedding_precision)")

    def on_fit_start(self, trainer: Any, model: Any) -> None:
        if trainer.is_global_zero:
            found = trainer.datamodule.overview()
            roles = [role for role in ("source", "target") if role in found]
            print(
                *(line for role in roles for line in lines(role, found[role])), sep="\n", flush=True
            )
            if (count := trainer.world_size) > 1:
                rows = count * trainer.datamodule.batch_size
                print(
                    f"Training on {count} devices (--trainer.devices), {rows} rows a domain a step"
                )
