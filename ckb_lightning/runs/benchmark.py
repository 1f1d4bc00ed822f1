"""Independent fits that end in one table."""

import itertools
import json
import os
import re
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout
from jsonargparse import Namespace
from tqdm.auto import tqdm

from ckb_lightning.core.errors import InputError, first_line, listing
from ckb_lightning.data.benchmarks import check_present, domain_name, get_benchmark
from ckb_lightning.runs.options import GROUPS, config_places
from ckb_lightning.runs.parser import BENCHMARK_FLAGS, build_parser, parse
from ckb_lightning.runs.results import FORMAT_VERSION, read_results, write_tables
from ckb_lightning.runs.run import Run
from ckb_lightning.runs.settings import resolve
from ckb_lightning.storage import migrations
from ckb_lightning.storage.files import write_json
from ckb_lightning.storage.shipped_configs import find_config

# Settings that the benchmark sets for each run.
_OWN = ("ckpt_path", "seed_everything", "trainer.default_root_dir")


@dataclass(frozen=True)
class Job:
    source: str
    target: str
    method: str
    alignment_weight: float | None
    epsilon: float | None
    seed: int

    def folder(self, output: Path) -> Path:
        grid = f"lambda={self.alignment_weight}_epsilon={self.epsilon}_seed={self.seed}"
        names = f"{self.source}--{self.target}", self.method, grid
        return output.joinpath("runs", *(re.sub(r"[^\w.=-]+", "_", n)[-200:] for n in names))


def run_benchmark(args: Sequence[str]) -> None:
    """Fit what is still missing, and write and print the table. Other flags go to each fit."""
    parser = build_parser("benchmark")
    options, flags = parse(parser, args).config, parse(parser, args, defaults=False).config
    given, output = _shared_settings(parser, flags), Path(options.output).expanduser()
    if clash := [name for name in _OWN if any(x.partition("=")[0] == f"--{name}" for x in args)]:
        raise InputError(f"--{clash[0]} is set for each run. Use --seeds and --output.")
    if not re.fullmatch(r"1|\[\d+\]|\d+,", str(given.get("trainer.devices", 1))):
        raise InputError(
            "Each run of a benchmark takes one device. To use several, start the command once for "
            "each with the same --output, as with CUDA_VISIBLE_DEVICES=0 and =1."
        )
    jobs = _jobs(options, given)
    defaults = _check_settings(output, given, parser)
    failed = []
    for job in (bar := tqdm(jobs, unit="run")):
        bar.set_description(f"{Path(job.source).stem} → {Path(job.target).stem}, {job.method}")
        folder = job.folder(output)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(folder / "lock", timeout=0):
                if any(result["status"] == "ok" for result in read_results(folder)):
                    continue
                result = _attempt(job, folder, args, options, defaults)
                write_json(folder / "result.json", result)
        except Timeout:  # Another process that shares the output folder is running it.
            continue
        if result["status"] != "ok":
            failed.append(job)
            bar.write(f"warning: {folder} failed: {result['error']}", file=sys.stderr)
        write_tables(output, given.get("data.benchmark"))
    print(write_tables(output, given.get("data.benchmark")))
    print(f"Wrote {output / 'runs.csv'} and {output / 'table.md'}")
    if failed:
        raise InputError(f"{len(failed)} of {len(jobs)} runs failed. Run again to retry those.")


def _jobs(options: Namespace, given: dict[str, Any]) -> list[Job]:
    name = given.get("data.benchmark")
    if options.tasks:
        tasks = [_split_task(task) for task in options.tasks]
    elif given.get("data.source") and given.get("data.target"):
        source = given["data.source"]
        tasks = [[json.dumps(source) if isinstance(source, list) else source, given["data.target"]]]
    else:
        tasks = list(map(list, get_benchmark(name).tasks)) if name else []
    if not tasks or any(len(task) != 2 for task in tasks):
        raise InputError(
            "Name the tasks as --tasks SOURCE:TARGET, or choose a benchmark with a config such as "
            "--config benchmark/office31."
        )
    if name:
        tasks = [[domain_name(name, domain) for domain in task] for task in tasks]
        for domain in {domain for task in tasks for domain in task}:
            check_present(name, given.get("data.root"), domain)
    for method in options.methods:
        _method_config(method)
    grid = itertools.product(
        options.seeds, options.methods, options.lambdas or [None], options.epsilons or [None]
    )
    return [Job(s, t, method, w, e, seed) for seed, method, w, e in grid for s, t in tasks]


def _split_task(task: str) -> list[str]:
    """A colon also follows the word demo, and a drive letter as in C:/data."""
    found = re.fullmatch(":".join(2 * [r"((?:demo:|[A-Za-z]:(?=[\\/]))?[^:]+)"]), task)
    return list(found.groups()) if found else []


def _method_config(method: str) -> Path:
    named = method if os.path.isfile(method) else f"method/{method.removeprefix('method/')}"
    return find_config(named)


def _shared_settings(parser: Any, flags: Namespace) -> dict[str, Any]:
    """Those that were given for every fit, as plain data, by keys such as ``model.lr``."""
    settings = yaml.safe_load(parser.dump(flags, skip_validation=True)) or {}
    own = {*BENCHMARK_FLAGS, *GROUPS}
    flat = {f"{group}.{k}": x for group in GROUPS for k, x in settings.get(group, {}).items()}
    return {key: x for key, x in settings.items() if key not in own} | flat


def _check_settings(output: Path, given: dict[str, Any], parser: Any) -> dict[str, str]:
    """Refuse to mix runs with other settings into one table.

    Returns:
        The settings that the folder's first runs had by default, and that further runs must have.
    """
    harmless = {"data.source", "data.target", "data.num_workers", "data.download", "pictures"}
    harmless |= {"trainer.logger", "trainer.log_every_n_steps", "format_version"}
    settings = {key: value for key, value in given.items() if key not in harmless}
    path, defaults = output / "settings.json", {}
    if any(result["status"] == "ok" for result in read_results(output)) and path.is_file():
        stored = json.loads(path.read_text())
        if stored["format_version"] > migrations.BENCHMARK_SETTINGS_VERSION:
            raise InputError(f"{path} is from a later release. Upgrade ckb-lightning.")
        defaults, flags = migrations.benchmark_defaults(stored), migrations.benchmark_flags(stored)
        then = defaults | _shared_settings(parser, parse(parser, flags, defaults=False).config)
        now = defaults | settings
        differing = [key for key in then | now if then.get(key) != now.get(key)]
        if changed := [key for key in differing if key not in harmless]:
            raise InputError(
                f"{output} holds runs with other settings ({listing(changed)}). Restore them to "
                "resume, or choose another --output."
            )
    version = migrations.BENCHMARK_SETTINGS_VERSION
    write_json(path, {"format_version": version, "settings": settings, "defaults": defaults})
    return defaults


def _attempt(
    job: Job, folder: Path, args: Sequence[str], options: Namespace, defaults: dict[str, str]
) -> dict[str, Any]:
    """Run one fit, and return its result. An interrupted one continues from its checkpoint."""
    # The method goes after the configs, and before the flags.
    places = config_places(args)
    configs = [args[place].removeprefix("--config=") for place in places]
    flags = [
        x for place, x in enumerate(args) if place not in places and x not in ("-c", "--config")
    ]
    own = {
        "data.source": job.source,
        "data.target": job.target,
        "model.alignment_weight": job.alignment_weight,
        "model.epsilon": job.epsilon,
        "seed_everything": job.seed,
        "trainer.default_root_dir": folder,
    }
    saved = sorted(folder.glob("*/last.ckpt"), key=os.path.getmtime)
    if saved and not read_results(folder):
        own["ckpt_path"] = saved[-1]
    if "WandbLogger" in str(options.trainer.logger):
        own["trainer.logger.init_args.name"] = (
            f"{Path(job.source).stem}-{Path(job.target).stem} {job.method} {folder.name}"
        )
        own["trainer.logger.dict_kwargs.group"] = Path(options.output).resolve().name
        own["trainer.logger.dict_kwargs.job_type"] = job.method
    args = [
        *("--pictures=false", "--trainer.devices=1", "--trainer.enable_progress_bar=false"),
        *(f"--{name}={value}" for name, value in defaults.items()),
        *(f"--config={name}" for name in (*configs, _method_config(job.method))),
        *flags,
        *("--data.source=null", "--data.target=null"),
        *(f"--{name}={value}" for name, value in own.items() if value is not None),
    ]
    result: dict[str, Any] = {"format_version": FORMAT_VERSION, **asdict(job)}
    start = time.perf_counter()
    try:
        scores = Run(resolve("benchmark", args)).fit().summary["scores"]
        result |= {"status": "ok", "error": "", **scores}
    except Exception as error:  # One failure must not cost the other runs.
        cause = str(error) if isinstance(error, InputError) else repr(first_line(error))
        return result | {"status": "failed", "error": cause}
    if not options.keep_checkpoints:
        for path in folder.glob("*/last.ckpt"):
            path.unlink()
    return result | {"seconds": round(time.perf_counter() - start, 1)}
