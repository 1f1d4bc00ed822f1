"""The commands that come after a fit: ``predict``, ``test``, ``suggest``, ``monitor``, ``export``.

Each loads a checkpoint's trained model, makes one call, and prints the result. All but ``export``
call a ``Serving``, which is that model together with the data to apply it to.

Lightning is slow to import. So it is imported only inside the functions that need it: to log, and
to predict on several devices or in another precision.
"""

from pathlib import Path

from jsonargparse import Namespace

from ckb_lightning.advice.guarantees import rows_needed
from ckb_lightning.cli import console, result_texts, serving_flags
from ckb_lightning.cli.serving_flags import CommandSettings
from ckb_lightning.core.errors import InputError
from ckb_lightning.export import export, export_original
from ckb_lightning.monitoring.report import has_alarm
from ckb_lightning.prediction.checkpoints import read_checkpoint
from ckb_lightning.prediction.predictor import Predictor
from ckb_lightning.reports import messages
from ckb_lightning.runs import options
from ckb_lightning.runs.decision_request import DecisionRequest
from ckb_lightning.runs.serving import Serving, WrittenPredictions, device_for
from ckb_lightning.runs.stored_data_settings import is_fit_on_one_table
from ckb_lightning.storage.files import check_not_input, unused_path

#: The exit status of ``ckb monitor --fail_on_drift`` after a drift or a fall. It differs from
#: the 2 of a mistake in the command.
_DRIFT_STATUS = 3
#: No Trainer is needed while each flag for devices, nodes and precision has one of these values.
_VALUES_NEEDING_NO_TRAINER = (None, 1, "1", "auto")


def run_command(command: str, args: list[str]) -> None:
    """Run ``ckb COMMAND ARGS`` for one of the commands that come after a fit."""
    settings = serving_flags.parse(command, args)
    # ``settings.data`` has only what the user gave. With no target, the fit's own is read.
    has_target = settings.data.get("target") is not None
    source = settings.data.get("source")
    if not has_target and (command == "monitor" or source):
        has_target = is_fit_on_one_table(read_checkpoint(settings.flags.ckpt_path), source)
    if command == "monitor" and not has_target:
        raise InputError("'ckb monitor' needs the new data. Give it as --data.target.")
    if source and not has_target:
        raise InputError(f"'ckb {command}' reads the target alone. Give it as --data.target.")

    commands = {
        "predict": _predict,
        "test": _test,
        "suggest": _suggest,
        "monitor": _monitor,
        "export": _export,
    }
    commands[command](settings)


def _predict(settings: CommandSettings) -> None:
    """Write the target's predictions to a CSV file."""
    flags = settings.flags
    if _needs_trainer(flags):
        _predict_with_trainer(settings)
        return
    serving = _load_serving(settings)
    written = serving.predict(
        flags.output, flags.probabilities, flags.embeddings, flags.interval, flags.heat_maps
    )
    _print_prediction_result(written, serving.predictor, flags.heat_maps)


def _needs_trainer(flags: Namespace) -> bool:
    """Return whether the flags ask for several or named devices, several nodes, or a precision."""
    values = [flags[key] for key in serving_flags.TRAINER_FLAGS]
    return any(value not in _VALUES_NEEDING_NO_TRAINER for value in values)


def _predict_with_trainer(settings: CommandSettings) -> None:
    """Predict through a ``Run``, whose Trainer handles devices and precision."""
    from ckb_lightning.runs.run import from_config

    console.quieten_lightning()
    flags = settings.flags
    if flags.output:  # It must not replace a config, and the run is not told of those.
        check_not_input(flags.output, *settings.config_files)

    model = {}
    if settings.backbone is not None:
        model["backbone"] = settings.backbone
    data = serving_flags.without_nulls(settings.data)
    # ``from_config`` would otherwise take the fit's devices and precision from the checkpoint.
    trainer_defaults = {"devices": 1, "num_nodes": 1, "precision": None}
    trainer = trainer_defaults | serving_flags.without_nulls(vars(flags.trainer))
    decision = {name: flags[name] for name in options.DECISION_FLAGS | options.WANTED_RATE_FLAGS}

    run = from_config(
        ckpt_path=flags.ckpt_path, model=model, data=data, trainer=trainer, **decision
    )
    written = run.predict(
        flags.output, flags.probabilities, flags.embeddings, flags.interval, flags.heat_maps
    )
    if run.trainer.is_global_zero:
        _print_prediction_result(written, run.model.predictor, flags.heat_maps)


def _print_prediction_result(
    written: WrittenPredictions, predictor: Predictor, heat_map_folder: str | None
) -> None:
    """Print what was written, and the threshold of the positive class if there is one."""
    print(f"Wrote {written.count:,} predictions to {written.path}")
    if heat_map_folder:
        print(f"Wrote their heat maps to {heat_map_folder}")

    threshold = predictor.decision.threshold
    if threshold is not None and predictor.positive_index is not None:
        class_name = predictor.classes[predictor.positive_index]
        print(f"'{class_name}' is predicted from a probability of {threshold:.6g}")


def _test(settings: CommandSettings) -> None:
    """Score the model on labelled rows, or compare it with another, and log the scores."""
    serving = _load_serving(settings)
    wanted_accuracy = settings.flags.wanted_accuracy
    result = serving.test(wanted_accuracy, settings.flags.against)

    has_scores = "test/rows" in result  # With --against, there may be only the comparison.
    if has_scores:
        min_rows = rows_needed(wanted_accuracy)  # The fewest that can prove that accuracy.
        print(result_texts.format_test_result(result, wanted_accuracy, min_rows, serving.predictor))
    if "against" in result:
        print(*messages.describe_comparison(result["against"]), sep="\n")

    if settings.logger:
        from ckb_lightning.runs.loggers import build_loggers, log_test

        log_test(build_loggers(settings.logger), result)


def _suggest(settings: CommandSettings) -> None:
    """Write a CSV file of target rows for someone to label, and say what to do with it."""
    flags = settings.flags
    serving = _load_serving(settings)
    # A random sample is for checking the model, and suggested rows are for training it.
    default_name = "check.csv" if flags.random else "suggested.csv"
    output = flags.output or unused_path(Path(default_name))  # It numbers a name that is taken.
    items = serving.suggest(flags.count, output, flags.random, flags.against)

    if flags.against:
        next_commands = "'ckb test --against'"
    elif flags.random:
        next_commands = "'ckb test', or else to 'ckb fit',"
    else:
        next_commands = "'ckb fit'"
    schema = serving.predictor.schema
    print(result_texts.format_suggest_result(len(items), output, next_commands, schema))
    if serving.data.domain("test").items is None:
        print(result_texts.ITEMS_COUNT_FROM_ZERO)


def _monitor(settings: CommandSettings) -> None:
    """Check new data for drift, write and log the findings, and fail on drift if asked to."""
    flags = settings.flags
    output = Path(flags.output or unused_path(Path("monitor")))
    result = _load_serving(settings).monitor(flags.by, flags.period, output, flags.append)
    print(result_texts.format_monitor_result(result, output))

    if settings.logger:
        from ckb_lightning.runs.loggers import build_loggers, log_monitoring

        log_monitoring(build_loggers(settings.logger), result, output, flags.log_report)

    if flags.fail_on_drift and has_alarm(result):
        raise SystemExit(_DRIFT_STATUS)


def _export(settings: CommandSettings) -> None:
    """Write the model as ONNX or a torch.export program, by default beside its checkpoint."""
    flags = settings.flags
    if flags.original:
        _export_original(settings)
        return
    output = flags.output or Path(flags.ckpt_path).parent / "export"
    check_not_input(output, flags.ckpt_path, *settings.config_files)

    predictor = Predictor.load(flags.ckpt_path, settings.backbone)
    decision = DecisionRequest.from_settings(vars(flags))
    decision.apply(predictor)  # It sets any positive class and threshold that were given.
    for path in export(predictor, output):  # A folder gets both formats.
        print(f"Wrote {path}")


def _export_original(settings: CommandSettings) -> None:
    """Write the model as the timm model, Hugging Face model or own module that it began as."""
    flags = settings.flags
    output = flags.output or unused_path(Path(flags.ckpt_path).parent / "original")
    serving = Serving.from_checkpoint_file(flags.ckpt_path, settings.data, settings.backbone)
    DecisionRequest.from_settings(vars(flags)).apply(serving.predictor)

    image_root = settings.data.get("image_root")
    reading = serving_flags.without_nulls({"image_root": image_root})
    for path in export_original(serving.predictor, output, serving.data.target, **reading):
        print(f"Wrote {path}")


def _load_serving(settings: CommandSettings) -> Serving:
    """Load the checkpoint onto the requested device, together with the data to apply it to."""
    flags = settings.flags
    decision = DecisionRequest.from_settings(vars(flags))
    device = device_for(flags.trainer.accelerator)

    serving = Serving.from_checkpoint_file(flags.ckpt_path, settings.data, settings.backbone)
    serving.predictor.to(device)
    serving.decision = decision  # It is the positive class and threshold that the flags ask for.
    # No output may replace these files.
    serving.protected_files = [*serving.protected_files, *settings.config_files]
    return serving
