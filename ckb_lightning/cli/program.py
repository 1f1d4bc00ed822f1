"""``ckb fit``, ``validate``, ``test`` and ``predict``, on LightningCLI."""

from typing import Any

from lightning.pytorch.cli import LightningCLI

from ckb_lightning import CKBClassifier, PairedDataModule
from ckb_lightning.cli.console import quieten_lightning, summary_text
from ckb_lightning.runs.parser import build_parser
from ckb_lightning.runs.run import Run
from ckb_lightning.runs.settings import resolve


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
        extras = ("output", "probabilities", "embeddings") if self.command == "predict" else ()
        result = getattr(self.run, self.command)(*(self.config[name] for name in extras))
        self.trainer, self.report = self.run.trainer, self.run.report
        if extras and self.trainer.is_global_zero:
            print(f"Wrote {result.count:,} predictions to {result.path}")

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
