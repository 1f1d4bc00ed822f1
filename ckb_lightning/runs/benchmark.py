"""The command ``ckb benchmark``: a grid of independent fits that ends in two tables.

Here a *task* is a pair of a source and a target, a *variant* is a method with its settings, and a
*job* is one fit: a task, a variant and a seed. ``results.py`` describes the files in the output
folder. A job that has succeeded is skipped. So the same command resumes a benchmark, and several
processes can share one output folder.

A *standard data set*, such as Office-31, has named domains and known tasks. The setting
``data.benchmark`` chooses one, and ``benchmark_name`` holds that choice. The variable ``config`` is
the parsed command line.
"""

import itertools
import json
import os
import re
import sys
import tempfile
import time
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from jsonargparse import Namespace
from tqdm.auto import tqdm

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.phrases import first_line, short_list
from ckb_lightning.data.benchmarks import check_domain_present, domain_name, get_benchmark
from ckb_lightning.runs import results
from ckb_lightning.runs.benchmark_plan import (
    Planner,
    for_task,
    refuse_reserved_flags,
)
from ckb_lightning.runs.benchmark_settings import check_and_store_settings, shared_settings
from ckb_lightning.runs.parser import build_parser, find_model_class, parse
from ckb_lightning.runs.result_tables import (
    DEFAULT_BASELINE,
    LABEL_FREE_SUFFIX,
    find_row,
    make_tables,
)
from ckb_lightning.runs.run import Run
from ckb_lightning.runs.settings import resolve_run_settings
from ckb_lightning.runs.variants import (
    PlannedVariant,
    Variant,
    labels_of,
    parse_grid,
    parse_variants,
)
from ckb_lightning.runs.version_1_results import agreeing_results
from ckb_lightning.storage.files import atomic_write, write_json

#: Each job's fit has these flags, unless the user's own override them.
_DEFAULT_JOB_FLAGS = (
    "--pictures=false",
    "--trainer.devices=1",
    "--trainer.enable_progress_bar=false",
)
#: The ways to ask a Trainer for one device: a count of 1, or one index as in ``[2]`` or ``2,``.
_ONE_DEVICE_PATTERN = r"1|\[\d+\]|\d+,"
#: One side of ``SOURCE:TARGET``. A colon may also follow the word demo, or a drive as in C:/data.
_DOMAIN_PATTERN = r"(?:demo:|[A-Za-z]:(?=[\\/]))?[^:]+"
#: The longest job type that Weights & Biases accepts.
_MAX_JOB_TYPE_LENGTH = 64


@dataclass(frozen=True)
class Job:
    """One fit of a benchmark.

    Attributes:
        task: The source and the target. Each is a path or a standard data set's domain, and the
            source may be a JSON list of several.
        planned: The variant, with its command line and the key of its settings.
        label: What the tables call the variant.
        seed: The fit's seed.
    """

    task: list[str]
    planned: PlannedVariant
    label: str
    seed: int

    @property
    def title(self) -> str:
        """A name for the job, such as "amazon → webcam, ckb, λ 0.1, seed 0"."""
        source, target = self.task
        return f"{Path(source).stem} → {Path(target).stem}, {self.label}, seed {self.seed}"


def run_benchmark(args: Sequence[str]) -> None:
    """Run the jobs that have not succeeded yet, and write and print the tables of all results.

    Args:
        args: The command line after ``ckb benchmark``. Flags other than the benchmark's own go to
            each fit.

    Raises:
        InputError: If the settings are invalid or differ from those of the output folder's earlier
            jobs, or, once all jobs have been tried, if any of them failed.
    """
    config = parse(build_parser("benchmark", find_model_class(args)), args).config
    shared = shared_settings(args)  # Only what the user gave, by dotted keys.
    refuse_reserved_flags(args)
    tasks = _list_tasks(config, shared)
    methods = parse_variants(config.methods)
    grid = parse_grid(config.vary or [], config.lambdas or [], config.epsilons or [])

    output = Path(config.output).expanduser()
    # If an older release began this folder, further jobs must keep that release's defaults.
    former_defaults = check_and_store_settings(output, shared)
    with tempfile.TemporaryDirectory() as copies_folder:
        planner = Planner(args, former_defaults, Path(copies_folder))
        planned = planner.plan_grid(methods, grid, tasks[0])
        for entry in planned:
            _check_one_device(entry.settings)
        earlier_results = results.read_results(output)
        labels = _label_rows(earlier_results, planned, config.baseline)
        if config.baseline is None and find_row(labels.values(), DEFAULT_BASELINE) is None:
            config.baseline = labels[planned[0].variant]
        _record_variants(output, planner, planned, earlier_results)
        jobs = _list_unfinished_jobs(output, planned, labels, tasks, config.seeds)
        _run_jobs(jobs, output, config, benchmark_name=shared.get("data.benchmark"))


def _run_jobs(
    jobs: Sequence[Job], output: Path, config: Namespace, benchmark_name: str | None
) -> None:
    """Try every job, and write and print the tables. Then raise an error if any has failed."""
    failure_count = 0
    progress = tqdm(jobs, unit="run", disable=not jobs)
    for job in progress:
        progress.set_description(job.title)
        result = _run_job_if_free(job, output, config)
        if result is None:  # Another process is running the job, or has done so meanwhile.
            continue
        if result["status"] != "ok":
            failure_count += 1
            progress.write(f"warning: {job.title} failed: {result['error']}", file=sys.stderr)
        _write_tables(output, benchmark_name, config.baseline)  # They show every result so far.

    # This call gives the tables even if every job was skipped.
    print(_write_tables(output, benchmark_name, config.baseline))
    print(f"Wrote runs.csv, table.md and table.tex in {output}")
    if failure_count:
        raise InputError(f"{failure_count} of {len(jobs)} runs failed. Run again to retry those.")


def _check_one_device(settings: Mapping[str, object]) -> None:
    devices = settings.get("trainer.devices", 1)
    if not re.fullmatch(_ONE_DEVICE_PATTERN, str(devices)):
        raise InputError(
            "Each run of a benchmark takes one device. To use several, start the command once for "
            "each with the same --output, as with CUDA_VISIBLE_DEVICES=0 and =1."
        )


def _write_tables(output: Path, benchmark_name: str | None, baseline: str | None) -> str:
    """Write ``runs.csv``, ``table.md`` and ``table.tex``, and return the Markdown."""
    all_results = results.read_results(output)
    results.write_csv(output, all_results)

    tables = make_tables(all_results, benchmark_name, baseline)
    markdown = "\n".join(table.as_markdown() for table in tables) or "No run has a score yet.\n"
    latex = "\n".join(table.as_latex() for table in tables)
    for name, text in (("table.md", markdown), ("table.tex", latex)):
        with atomic_write(output / name) as path:
            path.write_text(text, encoding="utf-8")
    return markdown


# Listing the jobs


def _label_rows(
    earlier_results: Sequence[results.Result],
    planned: Sequence[PlannedVariant],
    baseline: str | None,
) -> dict[Variant, str]:
    """Return the label of each row that the table will have.

    Raises:
        InputError: If none of them is the ``baseline``.
    """
    earlier_variants = [result.variant for result in earlier_results]
    labels = labels_of([*(entry.variant for entry in planned), *earlier_variants])
    # A method's row of label-free choices is there whenever its other rows are.
    if baseline and not find_row(labels.values(), baseline.removesuffix(LABEL_FREE_SUFFIX)):
        names = short_list([f"'{label}'" for label in labels.values()])
        raise InputError(f"There is no row '{baseline}' for --baseline. Name one of {names}.")
    return labels


def _record_variants(
    output: Path,
    planner: Planner,
    planned: Sequence[PlannedVariant],
    earlier_results: Sequence[results.Result],
) -> None:
    """Make the planned settings the current ones.

    An edited method also outdates its rows with varied values that this command does not ask for.
    """
    results.note_edited_variants(output)
    flags_of_method = {entry.variant.without_varied: entry.variant.flags for entry in planned}
    other_rows = {result.variant for result in earlier_results}
    other_rows -= {entry.variant for entry in planned}

    entries = list(planned)
    for row in other_rows:
        if row.without_varied not in flags_of_method:
            continue
        variant = replace(row, flags=flags_of_method[row.without_varied])
        try:
            entries.append(planner.plan(variant))
        except InputError:  # The method no longer has that row's varied setting.
            undefined = PlannedVariant(row, args=[], settings={}, key="", files={})
            results.record_variant(output, undefined, agreeing=[])

    for entry in entries:
        agreeing = agreeing_results(entry, earlier_results)  # They are an older release's.
        results.record_variant(output, entry, agreeing)


def _list_unfinished_jobs(
    output: Path,
    planned: Sequence[PlannedVariant],
    labels: Mapping[Variant, str],
    tasks: Sequence[list[str]],
    seeds: Sequence[int],
) -> list[Job]:
    """Return the jobs that have not succeeded with their present settings, seed by seed."""
    finished = set()
    for result in results.read_results(output):
        if result.is_current and result.has_succeeded:
            entries = result.entries
            finished.add((result.variant, entries["source"], entries["target"], entries["seed"]))

    jobs = []
    for seed, entry, task in itertools.product(dict.fromkeys(seeds), planned, tasks):
        if (entry.variant, *task, seed) not in finished:
            jobs.append(Job(task, entry, labels[entry.variant], seed))
    return jobs


def _list_tasks(config: Namespace, shared: Mapping[str, Any]) -> list[list[str]]:
    """Return each ``[source, target]``: from ``--tasks``, the data's flags, or a standard set."""
    source = shared.get("data.source")
    target = shared.get("data.target")
    benchmark_name = shared.get("data.benchmark")

    tasks = []
    if config.tasks:
        tasks = [_split_task(task) for task in config.tasks]
    elif source and target:
        # Several sources make one task. As JSON, they fit in one flag: --data.source=["A", "B"].
        if isinstance(source, list):
            source = json.dumps(source)
        tasks = [[source, target]]
    elif benchmark_name:
        tasks = [list(task) for task in get_benchmark(benchmark_name).tasks]

    if not tasks or any(len(task) != 2 for task in tasks):
        raise InputError(
            "Name the tasks as --tasks SOURCE:TARGET, or choose a benchmark with a config such as "
            "--config benchmark/office31."
        )
    if benchmark_name:
        return _resolve_domain_names(tasks, benchmark_name, shared.get("data.root"))
    return tasks


def _split_task(task: str) -> list[str]:
    """Split ``SOURCE:TARGET`` into its two names. Text of any other form gives an empty list.

    Example:
        >>> _split_task("demo:mnist:C:/data/usps")
        ['demo:mnist', 'C:/data/usps']
    """
    match = re.fullmatch(f"({_DOMAIN_PATTERN}):({_DOMAIN_PATTERN})", task)
    if match is None:
        return []
    return list(match.groups())


def _resolve_domain_names(
    tasks: list[list[str]], benchmark_name: str, root: str | None
) -> list[list[str]]:
    """Spell out the tasks' domains, as "amazon" for "A", and check that ``root`` holds them."""
    resolved_tasks = []
    domains = set()
    for task in tasks:
        names = [domain_name(benchmark_name, domain) for domain in task]
        resolved_tasks.append(names)
        domains.update(names)

    for domain in domains:
        check_domain_present(benchmark_name, root, domain)
    return resolved_tasks


# Running one job


def _run_job_if_free(job: Job, output: Path, config: Namespace) -> dict[str, Any] | None:
    """Run a job, and write its ``result.json``.

    Returns:
        The result, or None if another process is running the job or has succeeded at it.
    """
    variant, key = job.planned.variant, job.planned.key
    folder = results.job_folder(output, variant, key, job.task, job.seed)
    folder.mkdir(parents=True, exist_ok=True)
    result_path = folder / "result.json"
    try:
        with FileLock(folder / "lock", timeout=0):
            if result_path.is_file() and results.read_result(folder).has_succeeded:
                return None
            fit_args = [*_DEFAULT_JOB_FLAGS, *for_task(job.planned.args, job.task)]
            fit_args += _job_flags(job, folder, config)

            result = results.result_header(variant, key, job.task, job.seed)
            result |= _fit_and_score(fit_args, folder)
            write_json(result_path, result)
    except Timeout:  # Another process holds the lock.
        return None

    if result["status"] == "ok" and not config.keep_checkpoints:
        for path in folder.glob("*/last.ckpt"):
            path.unlink()
    return result


def _job_flags(job: Job, folder: Path, config: Namespace) -> list[str]:
    """Return the flags for a job's seed, its folder, any checkpoint, and its name in W&B."""
    settings: dict[str, object] = {"seed_everything": job.seed, "trainer.default_root_dir": folder}

    # An interrupted job has a checkpoint but no result, and continues. A failed one starts afresh.
    checkpoints = sorted(folder.glob("*/last.ckpt"), key=os.path.getmtime)
    if checkpoints and not (folder / "result.json").is_file():
        settings["ckpt_path"] = checkpoints[-1]

    # The setting may describe one logger or a list of them, so its text is searched.
    if "WandbLogger" in str(config.trainer.logger):
        settings["trainer.logger.init_args.name"] = job.title
        settings["trainer.logger.dict_kwargs.group"] = Path(config.output).resolve().name
        settings["trainer.logger.dict_kwargs.job_type"] = job.label[:_MAX_JOB_TYPE_LENGTH]
    return [f"--{key}={value}" for key, value in settings.items()]


def _fit_and_score(fit_args: list[str], folder: Path) -> dict[str, Any]:
    """Run a fit, and return its "status", its "error", and if it succeeds its scores and time."""
    start = time.perf_counter()
    try:
        # The parser is the benchmark's, as ``fit_args`` still has flags such as --seeds.
        settings = resolve_run_settings("benchmark", fit_args)
        scores = Run(settings).fit().summary["scores"]
    except InputError as error:
        return {"status": "failed", "error": str(error)}
    except Exception as error:  # One failure must not cost the other jobs.
        trace_path = folder / "traceback.txt"
        trace_path.write_text(traceback.format_exc(), encoding="utf-8")
        message = f"{type(error).__name__}: {first_line(error)} (see {trace_path})"
        return {"status": "failed", "error": message}

    seconds = round(time.perf_counter() - start, 1)
    return {"status": "ok", "error": "", **scores, "seconds": seconds}
