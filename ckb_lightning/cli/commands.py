"""Each command turns its flags into one call of ``runs``, and prints the result."""

from dataclasses import asdict, replace
from pathlib import Path

from ckb_lightning.advice import messages
from ckb_lightning.advice.checking import rows_needed
from ckb_lightning.cli import console
from ckb_lightning.cli.opening import Opening
from ckb_lightning.errors import InputError
from ckb_lightning.export import export
from ckb_lightning.files import check_not_input, write_json
from ckb_lightning.modules import load_model
from ckb_lightning.readers.domain import ReadOptions
from ckb_lightning.runs.benchmark import run_benchmark
from ckb_lightning.runs.compare import compare_files
from ckb_lightning.runs.deciding import Deciding
from ckb_lightning.runs.folders import unused_path
from ckb_lightning.runs.parser import OPTIONS, build_parser, parse
from ckb_lightning.runs.run import Run
from ckb_lightning.runs.settings import resolve

_COMPARISON_VERSION = 1


def run_command(command: str, args: list[str]) -> Run | None:
    console.quieten_lightning()
    if command in (others := {"benchmark": run_benchmark, "export": _export, "compare": _compare}):
        others[command](args)
        return None
    settings = resolve(command, args)
    run, options = Run(settings), {name: settings.config[name] for name in OPTIONS.get(command, ())}
    run.callbacks.append(Opening())
    if command == "suggest":
        name = "check.csv" if options["random"] else "suggested.csv"
        options["output"] = options["output"] or unused_path(Path(name))
    if command == "monitor":
        options["output"] = Path(options["output"] or unused_path(Path("monitor")))
    fails = options.pop("fail_on_drift", False)
    result = getattr(run, command)(**options)
    if not run.trainer.is_global_zero:
        return run
    if command == "fit":
        print(console.summary_text(run.summary, run.folder, run.checkpoints()))
    elif command == "predict":
        print(f"Wrote {result.count:,} predictions to {result.path}")
        if options["heat_maps"]:
            print(f"Wrote their heat maps to {options['heat_maps']}")
        if (threshold := run.model.threshold) is not None:
            name = run.model.schema.outputs[run.model.positive]  # type: ignore[union-attr,index]
            print(f"'{name}' is predicted from a probability of {threshold:.6g}")
    elif command == "suggest":
        then = "'ckb test', or else to 'ckb fit'," if options["random"] else "'ckb fit'"
        then = "'ckb test --against'" if options["against"] else then
        print(console.suggest_text(len(result), options["output"], then, run.model.schema))
    elif command == "test":
        wanted = options["wanted_accuracy"]
        if "test/rows" in result:
            print(console.test_text(result, wanted, rows_needed(wanted), run.model))
        if "against" in result:
            print(*messages.change(result["against"]), sep="\n")
    elif command == "monitor":
        print(console.monitor_text(result, options["output"]))
        if fails and any(batch["drift"] and batch["new"] for batch in result["batches"]):
            raise SystemExit(3)
    return run


def _export(args: list[str]) -> None:
    parser = build_parser("export")
    options = parser.instantiate(parse(parser, args).config)
    if not options.ckpt_path:
        raise InputError("'ckb export' needs a trained model. Add --ckpt_path with a last.ckpt.")
    output = options.output or Path(options.ckpt_path).parent / "export"
    check_not_input(output, options.ckpt_path)
    model = load_model(options.ckpt_path, options.model.backbone)
    Deciding(options).apply(model)
    for path in export(model, output):
        print(f"Wrote {path}")


def _compare(args: list[str]) -> None:
    options = parse(build_parser("compare"), args).config
    data = vars(options.data)
    if not (isinstance(data["source"], str) and data["target"]):
        raise InputError("'ckb compare' needs one --data.source and one --data.target.")
    if options.ckpt_path and options.model.backbone:
        raise InputError("Features come from --model.backbone or from --ckpt_path. Give one.")
    if not 0 < options.epsilon < float("inf") or min(options.permutations, options.test_size) < 2:
        raise InputError("--epsilon must be above 0, and --permutations and --test_size 2 or more.")
    if options.output:
        check_not_input(options.output, data["source"], data["target"], options.ckpt_path)
    size = data["image_size"] or 224
    reading = [  # Neither side needs labels.
        replace(ReadOptions.of(data, side), is_source=False, image_shape=(3, size, size))
        for side in ("source", "target")
    ]
    settings = {name: data[name] for name in ("task", "image_size", "skip_unreadable")}
    settings |= {
        n: options[n] for n in ("ckpt_path", "epsilon", "permutations", "test_size", "seed")
    }
    paths = [data["source"], data["target"]]
    results, counts, basis = compare_files(
        paths, reading, backbone=options.model.backbone, **settings
    )
    print(console.comparison_text(results, counts, basis))
    if options.output:
        found = {name: asdict(result) for name, result in results.items()}
        write_json(options.output, {"format_version": _COMPARISON_VERSION} | found)
