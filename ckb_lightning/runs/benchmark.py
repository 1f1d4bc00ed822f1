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

from filelock import FileLock, Timeout
from tqdm.auto import tqdm

from ckb_lightning.data.benchmarks import check_present, domain_name, get_benchmark
from ckb_lightning.errors import InputError, first_line, listing
from ckb_lightning.files import StrPath, write_json
from ckb_lightning.runs.configs import find_config
from ckb_lightning.runs.request import Request, flags
from ckb_lightning.runs.results import FORMAT_VERSION, read_results, write_tables
from ckb_lightning.runs.run import Run
from ckb_lightning.runs.settings import resolve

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


@dataclass
class Benchmark:
    """Tasks x methods x seeds. The fields are the flags of ``ckb benchmark``.

    ``args`` are the flags that go to each fit.
    """

    tasks: Sequence[str] | None = None
    methods: Sequence[str] = ("source_only", "ckb", "ckb_mmd")
    seeds: Sequence[int] = (0, 1, 2)
    lambdas: Sequence[float | None] = (None,)
    epsilons: Sequence[float | None] = (None,)
    output: StrPath = "runs/benchmark"
    keep_checkpoints: bool = False
    args: Sequence[str] = ()

    def run(self) -> None:
        """Fit what is still missing, and write and print the table."""
        _run(self, list(self.args))


def _run(options: Benchmark, shared: list[str]) -> None:
    given, output = Request.read(shared).given, Path(options.output).expanduser()
    if clash := [name for name, _ in flags(shared) if name[2:] in _OWN]:
        raise InputError(f"{listing(clash)} is set for each run. Use --seeds and --output.")
    if not re.fullmatch(r"1|\[\d+\]|\d+,", str(given.get("trainer.devices", 1))):
        raise InputError(
            "Each run of a benchmark takes one device. To use several, start the command once for "
            "each with the same --output, as with CUDA_VISIBLE_DEVICES=0 and =1."
        )
    jobs = _jobs(options, given)
    _check_settings(output, given)
    failed = []
    for job in (bar := tqdm(jobs, unit="run")):
        bar.set_description(f"{Path(job.source).stem} → {Path(job.target).stem}, {job.method}")
        folder = job.folder(output)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(folder / "lock", timeout=0):
                if any(result["status"] == "ok" for result in read_results(folder)):
                    continue
                result = _attempt(job, folder, shared, options)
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


def _jobs(options: Benchmark, given: dict[str, Any]) -> list[Job]:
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
    grid = itertools.product(options.seeds, options.methods, options.lambdas, options.epsilons)
    return [Job(s, t, method, w, e, seed) for seed, method, w, e in grid for s, t in tasks]


def _split_task(task: str) -> list[str]:
    """A colon also follows the word demo, and a drive letter as in C:/data."""
    found = re.fullmatch(":".join(2 * [r"((?:demo:|[A-Za-z]:(?=[\\/]))?[^:]+)"]), task)
    return list(found.groups()) if found else []


def _method_config(method: str) -> Path:
    named = method if os.path.isfile(method) else f"method/{method.removeprefix('method/')}"
    return find_config(named)


def _check_settings(output: Path, given: dict[str, Any]) -> None:
    """Runs with other settings must not mix into one table."""
    harmless = ("data.source", "data.target", "data.num_workers", "data.download", "pictures")
    settings = {k: str(v) for k, v in given.items() if not k.startswith((*harmless, "trainer.log"))}
    path = output / "settings.json"
    if any(result["status"] == "ok" for result in read_results(output)) and path.is_file():
        saved = json.loads(path.read_text())["settings"]
        if changed := [key for key in saved | settings if saved.get(key) != settings.get(key)]:
            raise InputError(
                f"{output} holds runs with other settings ({listing(changed)}). Restore them to "
                "resume, or choose another --output."
            )
    write_json(path, {"format_version": FORMAT_VERSION, "settings": settings})


def _attempt(job: Job, folder: Path, shared: list[str], options: Benchmark) -> dict[str, Any]:
    """One fit. An interrupted one continues from its checkpoint."""
    pairs = list(flags(shared))
    configs = [pair for pair in pairs if pair[0] == "--config"]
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
    ordered = [
        ("--pictures", "false"),
        ("--trainer.devices", "1"),
        ("--trainer.enable_progress_bar", "false"),
        *configs,
        ("--config", _method_config(job.method)),
        *(pair for pair in pairs if pair not in configs and own.get(pair[0][2:]) is None),
        *((f"--{name}", value) for name, value in own.items() if value is not None),
    ]
    args = [flag if value is None else f"{flag}={value}" for flag, value in ordered]
    if "WandbLogger" in str(Request.read(args).given.get("trainer.logger")):
        name = f"{Path(job.source).stem}-{Path(job.target).stem} {job.method} {folder.name}"
        tags = {"group": Path(options.output).resolve().name, "job_type": job.method}
        args += [f"--trainer.logger.dict_kwargs.{key}={value}" for key, value in tags.items()]
        args.append(f"--trainer.logger.init_args.name={name}")
    result: dict[str, Any] = {"format_version": FORMAT_VERSION, **asdict(job)}
    start = time.perf_counter()
    try:
        scores = Run(resolve("fit", args)).fit().summary["scores"]
        result |= {"status": "ok", "error": "", **scores}
    except Exception as error:  # One failure must not cost the other runs.
        cause = str(error) if isinstance(error, InputError) else repr(first_line(error))
        return result | {"status": "failed", "error": cause}
    if not options.keep_checkpoints:
        for path in folder.glob("*/last.ckpt"):
            path.unlink()
    return result | {"seconds": round(time.perf_counter() - start, 1)}
