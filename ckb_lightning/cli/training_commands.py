"""The commands that need Lightning's Trainer: ``fit``, ``validate`` and ``benchmark``.

A ``Run`` is a model, its data and a Trainer, all made from the command line's settings.
"""

from ckb_lightning.cli import console, data_summary, result_texts
from ckb_lightning.runs import folders
from ckb_lightning.runs.benchmark import run_benchmark
from ckb_lightning.runs.run import Run
from ckb_lightning.runs.settings import resolve_run_settings


def run_command(command: str, args: list[str]) -> Run | None:
    """Run ``ckb COMMAND ARGS``, and return its ``Run``. A benchmark has many, and returns None."""
    console.quieten_lightning()
    if command == "benchmark":
        run_benchmark(args)
        return None

    run = Run(resolve_run_settings(command, args))
    if command == "validate":
        run.validate()  # Lightning prints the scores.
    else:
        _fit_and_print(run)
    return run


def _fit_and_print(run: Run) -> None:
    """Fit a run, and print what it read, how long it will take, and its result."""
    run.on_start = data_summary.print_data_summary  # The run calls it once the data has been read.
    run.callbacks.append(data_summary.TimeForecast())
    run.fit()
    # Of several processes, only the first prints. In a fit with no training loop the Trainer never
    # sets up the ranks, so ``is_first_process``, which does not depend on that, is asked as well.
    if run.trainer.is_global_zero and folders.is_first_process():
        print(result_texts.format_fit_result(run.summary, run.folder, run.checkpoints()))
