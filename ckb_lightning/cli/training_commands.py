"""The commands that take a Trainer's settings: ``fit``, ``validate`` and ``benchmark``."""

from ckb_lightning.cli import console, data_summary
from ckb_lightning.runs import folders
from ckb_lightning.runs.benchmark import run_benchmark
from ckb_lightning.runs.run import Run
from ckb_lightning.runs.settings import resolve


def run_command(command: str, args: list[str]) -> Run | None:
    console.quieten_lightning()
    if command == "benchmark":
        run_benchmark(args)
        return None
    run = Run(resolve(command, args))
    if command == "validate":
        run.validate()
        return run
    run.on_start = data_summary.print_opening
    run.callbacks.append(data_summary.TimeForecast())
    run.fit()
    if run.trainer.is_global_zero and folders.is_first_process():
        print(console.summary_text(run.summary, run.folder, run.checkpoints()))
    return run
