"""The commands that come after a fit. Each makes one call of a ``Serving``, and prints the result.

Lightning is imported only to log, and to predict on several devices or in another precision.
"""

from pathlib import Path
from typing import Any

from ckb_lightning.advice.guarantees import rows_needed
from ckb_lightning.cli import console, serving_flags
from ckb_lightning.cli.serving_flags import Settings
from ckb_lightning.core.errors import InputError
from ckb_lightning.export import export
from ckb_lightning.prediction.predictor import Predictor
from ckb_lightning.reports import messages
from ckb_lightning.runs import options
from ckb_lightning.runs.decision_request import DecisionRequest
from ckb_lightning.runs.serving import Serving, WrittenPredictions, device_for
from ckb_lightning.storage.files import check_not_input, unused_path


def run_command(command: str, args: list[str]) -> None:
    settings = serving_flags.parse(command, args)
    has_target = settings.data.get("target") is not None
    if command == "monitor" and not has_target:
        raise InputError("'ckb monitor' needs the new data. Give it as --data.target.")
    if settings.data.get("source") and not has_target:
        raise InputError(f"'ckb {command}' reads the target alone. Give it as --data.target.")
    commands = {
        "predict": _predict,
        "test": _test,
        "suggest": _suggest,
        "monitor": _monitor,
        "export": _export,
    }
    commands[command](settings)


def _open(settings: Settings) -> Serving:
    flags = settings.flags
    decision, device = DecisionRequest.of(vars(flags)), device_for(flags.trainer.accelerator)
    serving = Serving.open(flags.ckpt_path, settings.data, settings.backbone)
    serving.predictor.to(device)
    serving.decision = decision
    serving.inputs = [*serving.inputs, *settings.files]
    return serving


def _predict(settings: Settings) -> None:
    flags = settings.flags
    arguments = flags.output, flags.probabilities, flags.embeddings, flags.interval, flags.heat_maps
    of_trainer = (flags[name] for name in serving_flags.TRAINER_FLAGS)
    if all(value in (None, 1, "1", "auto") for value in of_trainer):
        serving = _open(settings)
        predictor, written = serving.predictor, serving.predict(*arguments)
    elif (result := _predict_with_trainer(settings, arguments)) is not None:
        predictor, written = result
    else:
        return
    print(f"Wrote {written.count:,} predictions to {written.path}")
    if flags.heat_maps:
        print(f"Wrote their heat maps to {flags.heat_maps}")
    if predictor.decision.threshold is not None and predictor.positive is not None:
        name, threshold = predictor.classes[predictor.positive], predictor.decision.threshold
        print(f"'{name}' is predicted from a probability of {threshold:.6g}")


def _predict_with_trainer(
    settings: Settings, arguments: tuple[Any, ...]
) -> tuple[Predictor, WrittenPredictions] | None:
    """Return the model and what it wrote, on the first process alone."""
    from ckb_lightning.runs.run import from_config

    console.quieten_lightning()
    flags = settings.flags
    if flags.output:
        check_not_input(flags.output, *settings.files)
    run = from_config(
        ckpt_path=flags.ckpt_path,
        model={} if settings.backbone is None else {"backbone": settings.backbone},
        data={name: value for name, value in settings.data.items() if value is not None},
        trainer={"devices": 1, "num_nodes": 1, "precision": None}
        | {name: value for name, value in vars(flags.trainer).items() if value is not None},
        **{name: flags[name] for name in (*options.DECISION, *options.WANTED_RATES)},
    )
    written = run.predict(*arguments)
    return (run.model.predictor, written) if run.trainer.is_global_zero else None


def _test(settings: Settings) -> None:
    serving, wanted = _open(settings), settings.flags.wanted_accuracy
    result = serving.test(wanted, settings.flags.against)
    if "test/rows" in result:
        print(console.test_text(result, wanted, rows_needed(wanted), serving.predictor))
    if "against" in result:
        print(*messages.change(result["against"]), sep="\n")
    if settings.logger:
        from ckb_lightning.runs import loggers

        loggers.log_test(loggers.build_loggers(settings.logger), result)


def _suggest(settings: Settings) -> None:
    flags, serving = settings.flags, _open(settings)
    output = flags.output or unused_path(Path("check.csv" if flags.random else "suggested.csv"))
    items = serving.suggest(flags.count, output, flags.random, flags.against)
    next_commands = "'ckb fit'"
    if flags.against:
        next_commands = "'ckb test --against'"
    elif flags.random:
        next_commands = "'ckb test', or else to 'ckb fit',"
    print(console.suggest_text(len(items), output, next_commands, serving.predictor.schema))


def _monitor(settings: Settings) -> None:
    flags = settings.flags
    output = Path(flags.output or unused_path(Path("monitor")))
    result = _open(settings).monitor(flags.by, flags.period, output, flags.append)
    print(console.monitor_text(result, output))
    if settings.logger:
        from ckb_lightning.runs import loggers

        built = loggers.build_loggers(settings.logger)
        loggers.log_monitoring(built, result, output, flags.log_report)
    if flags.fail_on_drift and any(x["drift"] and x["new"] for x in result["batches"]):
        raise SystemExit(3)


def _export(settings: Settings) -> None:
    flags = settings.flags
    output = flags.output or Path(flags.ckpt_path).parent / "export"
    check_not_input(output, flags.ckpt_path, *settings.files)
    predictor = Predictor.load(flags.ckpt_path, settings.backbone)
    DecisionRequest.of(vars(flags)).apply(predictor)
    for path in export(predictor, output):
        print(f"Wrote {path}")
