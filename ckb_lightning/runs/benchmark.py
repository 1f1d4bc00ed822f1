"""The command ``ckb benchmark``: a grid of independent fits that ends in one table.

Here a *task* is a pair of a source and a target, and a *job* is one fit: a task, a method, a seed,
and optionally a point in a grid of hyperparameters. The output folder looks like this::

    settings.json                 The settings that all the jobs share
    runs/TASK/METHOD/GRID/        A job's lock, its result.json, and its fit's version_N
    runs.csv, table.md            The results so far

A job that has succeeded is skipped. So the same command resumes a benchmark, and several processes
can share one output folder.

A *standard data set*, such as Office-31, has named domains and known tasks. The setting
``data.benchmark`` chooses one, and ``benchmark_name`` holds that choice. A *method* is a YAML
config that says how to adapt. The variable ``config`` is no such file, but the parsed command line.
"""

import itertools
import json
import os
import re
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from jsonargparse import Namespace
from tqdm.auto import tqdm

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.phrases import first_line
from ckb_lightning.data.benchmarks import check_domain_present, domain_name, get_benchmark
from ckb_lightning.runs.benchmark_settings import check_and_store_settings, shared_settings
from ckb_lightning.runs.config_files import CONFIG_FLAGS, config_indices
from ckb_lightning.runs.parser import build_parser, parse
from ckb_lightning.runs.results import FORMAT_VERSION, has_success, read_results, write_tables
from ckb_lightning.runs.run import Run
from ckb_lightning.runs.settings import resolve_run_settings
from ckb_lightning.storage.files import write_json
from ckb_lightning.storage.shipped_configs import find_config

#: The benchmark sets these for each job, so the user may not.
_RESERVED_SETTINGS = ("ckpt_path", "seed_everything", "trainer.default_root_dir")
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
#: The maximum length of each name in the path of a job's folder. A longer one loses its start.
_MAX_FOLDER_NAME_LENGTH = 200


@dataclass(frozen=True)
class Job:
    """One fit of a benchmark. Its fields are stored in its ``result.json``.

    Attributes:
        source: The source's path, a JSON list of several, or a standard data set's domain.
        target: The target's path, or a standard data set's domain.
        method: The name of a shipped method, such as ``"ckb"``, or the path of a config.
        alignment_weight: The weight λ of the alignment loss, or None to leave it as configured.
        epsilon: The CKB distance's regulariser ε, or None to leave it as configured.
        seed: The fit's seed.
    """

    source: str
    target: str
    method: str
    alignment_weight: float | None
    epsilon: float | None
    seed: int

    def folder(self, output: Path) -> Path:
        """Return the job's own folder within the benchmark's ``output`` folder."""
        task = f"{self.source}--{self.target}"
        grid_point = f"lambda={self.alignment_weight}_epsilon={self.epsilon}_seed={self.seed}"
        names = [_folder_name(text) for text in (task, self.method, grid_point)]
        return output.joinpath("runs", *names)


def run_benchmark(args: Sequence[str]) -> None:
    """Run the jobs that have not succeeded yet, and write and print the table of all results.

    Args:
        args: The command line after ``ckb benchmark``. Flags other than the benchmark's own go to
            each fit.

    Raises:
        InputError: If the settings are invalid or differ from those of the output folder's earlier
            jobs, or, once all jobs have been tried, if any of them failed.
    """
    parser = build_parser("benchmark")
    config = parse(parser, args).config
    shared = shared_settings(parser, args)  # Only what the user gave, by dotted keys.
    _refuse_unsupported_settings(args, shared)

    output = Path(config.output).expanduser()
    benchmark_name = shared.get("data.benchmark")
    jobs = _list_jobs(config, shared)
    # If an older release began this folder, further jobs must keep that release's defaults.
    former_defaults = check_and_store_settings(output, shared, parser)

    failure_count = 0
    progress = tqdm(jobs, unit="run")
    for job in progress:
        progress.set_description(f"{Path(job.source).stem} → {Path(job.target).stem}, {job.method}")
        folder = job.folder(output)
        result = _run_job_if_needed(job, folder, args, config, former_defaults)
        if result is None:  # The job has succeeded before, or another process is running it.
            continue
        if result["status"] != "ok":
            failure_count += 1
            progress.write(f"warning: {folder} failed: {result['error']}", file=sys.stderr)
        write_tables(output, benchmark_name)  # The files then show every result so far.

    # This call gives the table even if every job was skipped. With ``benchmark_name``, the table
    # also shows the CKB paper's figures for that data set.
    table = write_tables(output, benchmark_name)
    print(table)
    print(f"Wrote {output / 'runs.csv'} and {output / 'table.md'}")
    if failure_count:
        raise InputError(f"{failure_count} of {len(jobs)} runs failed. Run again to retry those.")


def _refuse_unsupported_settings(args: Sequence[str], shared: Mapping[str, object]) -> None:
    """Refuse the flags that the benchmark sets itself, and more than one device."""
    flags = {arg.partition("=")[0] for arg in args}
    for name in _RESERVED_SETTINGS:
        if f"--{name}" in flags:
            raise InputError(f"--{name} is set for each run. Use --seeds and --output.")

    devices = shared.get("trainer.devices", 1)
    if not re.fullmatch(_ONE_DEVICE_PATTERN, str(devices)):
        raise InputError(
            "Each run of a benchmark takes one device. To use several, start the command once for "
            "each with the same --output, as with CUDA_VISIBLE_DEVICES=0 and =1."
        )


# Listing the jobs


def _list_jobs(config: Namespace, shared: Mapping[str, Any]) -> list[Job]:
    """Return every job, seed by seed, after checking that the methods and tasks are valid.

    Args:
        config: The parsed command line, with its defaults.
        shared: The settings that the user gave for every fit, by keys such as ``data.source``.
    """
    tasks = _list_tasks(config, shared)
    benchmark_name = shared.get("data.benchmark")
    if benchmark_name:
        tasks = _resolve_domain_names(tasks, benchmark_name, shared.get("data.root"))
    for method in config.methods:
        _method_config(method)  # An unknown method is refused before any job runs.

    # With no grid, a single None leaves the setting as it is configured.
    weights = config.lambdas or [None]
    epsilons = config.epsilons or [None]
    grid = itertools.product(config.seeds, config.methods, weights, epsilons)
    jobs = []
    for seed, method, weight, epsilon in grid:
        for source, target in tasks:
            jobs.append(Job(source, target, method, weight, epsilon, seed))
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


def _method_config(method: str) -> Path:
    """Return the config of a method that is given as a file, as ``ckb`` or as ``method/ckb``."""
    if os.path.isfile(method):
        return find_config(method)
    return find_config(f"method/{method.removeprefix('method/')}")


def _folder_name(text: str) -> str:
    """Turn any text, such as a path, into the name of one folder."""
    name = re.sub(r"[^\w.=-]+", "_", text)
    return name[-_MAX_FOLDER_NAME_LENGTH:]


# Running one job


def _run_job_if_needed(
    job: Job,
    folder: Path,
    args: Sequence[str],
    config: Namespace,
    former_defaults: Mapping[str, str],
) -> dict[str, Any] | None:
    """Run a job, and write its ``result.json``.

    Args:
        job: The fit to run.
        folder: The job's own folder.
        args: The benchmark's command line.
        config: That command line as parsed, with its defaults.
        former_defaults: Defaults of an older release, which the output folder's first jobs had.

    Returns:
        The result, or None if the job has succeeded before or another process is running it.
    """
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / "lock", timeout=0):
            if has_success(folder):  # Its result.json has the status "ok".
                return None
            job_settings = _job_settings(job, folder, config)
            fit_args = _fit_args(args, job.method, job_settings, former_defaults)
            result = _fit_and_score(job, folder, fit_args, config.keep_checkpoints)
            write_json(folder / "result.json", result)
    except Timeout:  # Another process holds the lock.
        return None
    return result


def _job_settings(job: Job, folder: Path, config: Namespace) -> dict[str, object]:
    """Return the settings in which a job's fit differs from the others. None means unchanged."""
    settings: dict[str, object] = {
        "data.source": job.source,
        "data.target": job.target,
        "model.alignment_weight": job.alignment_weight,
        "model.epsilon": job.epsilon,
        "seed_everything": job.seed,
        "trainer.default_root_dir": folder,
    }

    # An interrupted job has a checkpoint but no result, and continues. A failed one starts afresh.
    checkpoints = sorted(folder.glob("*/last.ckpt"), key=os.path.getmtime)
    if checkpoints and not read_results(folder):
        settings["ckpt_path"] = checkpoints[-1]

    # Name and group the job in Weights & Biases. The setting may describe one logger or a list of
    # them, so its text is searched.
    if "WandbLogger" in str(config.trainer.logger):
        task = f"{Path(job.source).stem}-{Path(job.target).stem}"
        settings["trainer.logger.init_args.name"] = f"{task} {job.method} {folder.name}"
        settings["trainer.logger.dict_kwargs.group"] = Path(config.output).resolve().name
        settings["trainer.logger.dict_kwargs.job_type"] = job.method
    return settings


def _fit_args(
    args: Sequence[str],
    method: str,
    job_settings: Mapping[str, object],
    former_defaults: Mapping[str, str],
) -> list[str]:
    """Return the command line of a job's fit, in which later arguments override earlier ones.

    The method's config goes after the user's configs, and before the user's flags.
    """
    indices_of_configs = config_indices(args)  # Of each NAME after -c, and of each --config=NAME.
    user_configs = []
    user_flags = []
    for index, arg in enumerate(args):
        if index in indices_of_configs:
            user_configs.append(arg.removeprefix("--config="))
        elif arg not in CONFIG_FLAGS:  # The bare -c or --config before a name is dropped.
            user_flags.append(arg)

    fit_args = list(_DEFAULT_JOB_FLAGS)
    fit_args += [f"--{key}={value}" for key, value in former_defaults.items()]
    fit_args += [f"--config={name}" for name in user_configs]
    fit_args.append(f"--config={_method_config(method)}")
    fit_args += user_flags
    # null clears the user's source and target. Otherwise the job's source would be added to the
    # user's, and its target would be refused as a second one.
    fit_args += ["--data.source=null", "--data.target=null"]
    fit_args += [f"--{key}={value}" for key, value in job_settings.items() if value is not None]
    return fit_args


def _fit_and_score(
    job: Job, folder: Path, fit_args: list[str], keep_checkpoints: bool
) -> dict[str, Any]:
    """Run a job's fit, and return the content of its ``result.json``, which may be a failure."""
    result: dict[str, Any] = {"format_version": FORMAT_VERSION, **asdict(job)}
    start = time.perf_counter()
    try:
        # The parser is the benchmark's, as ``fit_args`` still has flags such as --seeds.
        settings = resolve_run_settings("benchmark", fit_args)
        scores = Run(settings).fit().summary["scores"]
    except InputError as error:
        return result | {"status": "failed", "error": str(error)}
    except Exception as error:  # One failure must not cost the other jobs.
        # The error is stored as the first line of its message, which ``repr`` puts in quotes.
        return result | {"status": "failed", "error": repr(first_line(error))}

    if not keep_checkpoints:
        for path in folder.glob("*/last.ckpt"):
            path.unlink()
    seconds = round(time.perf_counter() - start, 1)
    return result | {"status": "ok", "error": "", **scores, "seconds": seconds}
