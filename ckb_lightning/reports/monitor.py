"""``ckb monitor``: its inputs, and its files."""

import json
import os
from itertools import chain, count
from pathlib import Path
from typing import Any, get_args

from ckb_lightning.core.errors import InputError, listing, noting
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.prediction.predictor import Predictor
from ckb_lightning.reports import messages
from ckb_lightning.reports.cards import render
from ckb_lightning.reports.charts import charts
from ckb_lightning.reports.monitored_batches import Period, batch_order, watch
from ckb_lightning.storage.files import StrPath, check_not_input, write_json

MONITOR_VERSION = 1


def monitor_data(
    predictor: Predictor,
    data: DomainPair,
    by: str | None,
    period: Period | None,
    output: StrPath | None,
    append: bool,
) -> dict[str, Any]:
    """Return the content of ``monitor.json``, and write it and its page to any ``output``."""
    if not isinstance(by, str | None):
        raise InputError("by is the name of one column. To split by several, join them into one.")
    if period not in (None, *get_args(Period)):
        raise InputError(f"period is '{period}'. Choose one of {', '.join(get_args(Period))}.")
    predictor.new_summary()  # It raises at once if there is nothing to compare with.
    folder = None if output is None else Path(output).expanduser()
    if folder is not None and folder.is_file():
        raise InputError(f"{folder} is a file. Give --output a folder.")
    predictor.attach(data)
    earlier = _earlier(folder / "monitor.json", append, data.schema.outputs) if folder else []
    name = Path(data.target).name if isinstance(data.target, str | os.PathLike) else "new data"
    with noting(warnings := list[str]()):
        batches = _joined(earlier, watch(predictor, data, name, by, period))
    if by:
        batches.sort(key=lambda batch: batch_order(batch["name"]))
    fresh = [batch for batch in batches if batch["new"]]
    missed = [x for x in batches if any(i["code"] == "estimate_missed" for i in x["issues"])]
    verdict = [f"{sum(x['drift'] for x in batches)} of {len(batches)} batch(es) have drifted."]
    if missed:
        verdict.append(
            f"The labels contradict the estimate in {listing(x['name'] for x in missed)}."
        )
    if not any(x["estimate"] for x in batches):
        verdict.append(messages.no_estimate("the fit had none, or the columns look damaged"))
    found: dict[str, Any] = {
        "format_version": MONITOR_VERSION,
        "outputs": data.schema.outputs,
        "verdict": verdict,
        "attention": max(reversed(fresh), key=_urgency)["name"],
        "issues": [{"code": "data_warning", "message": message} for message in warnings],
        "batches": [{k: v for k, v in batch.items() if k != "cards"} for batch in batches],
    }
    if folder is not None:
        check_not_input(folder / "monitor.json", data.settings["target"])
        write_json(folder / "monitor.json", found)
        shown = data.schema.outputs[predictor.positive or 0]
        drawn = charts(batches, shown, predictor.is_classifier)
        render(
            "monitor.html",
            folder / "monitor.html",
            **found | {"batches": batches},
            name=name,
            charts=drawn,
        )
    return found


def _urgency(batch: dict[str, Any]) -> tuple[bool, bool, bool, float]:
    codes = {issue["code"] for issue in batch["issues"]}
    accuracy = (batch["scores"] or batch["estimate"] or {}).get("accuracy", 1)
    return "estimate_missed" in codes, bool(codes & messages.DAMAGE), batch["drift"], -accuracy


def _earlier(path: Path, append: bool, outputs: list[str]) -> list[dict[str, Any]]:
    """The batches to keep. A history that was built up is never replaced."""
    if not path.exists():
        return []
    try:
        stored = json.loads(path.read_text("utf-8"))
        known, batches = stored["format_version"] <= MONITOR_VERSION, stored["batches"]
        same, is_history = stored["outputs"] == outputs, not all(x["new"] for x in batches)
    except (ValueError, KeyError, TypeError):
        known = False
    if not known:
        raise InputError(f"{path} is damaged, or is not from this release. Give another --output.")
    if is_history and not append:
        raise InputError(
            f"{path} holds several calls' batches. Add --append, or give another --output."
        )
    if append and not same:
        raise InputError(
            f"{path} is for a model that predicts something else. Give another --output."
        )
    return batches if append else []


def _joined(earlier: list[dict[str, Any]], later: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The same rows under the same name replace a batch. Other rows get a number after the name."""
    found = {batch["name"]: batch | {"new": False} for batch in earlier}
    for batch in later:
        names = chain([batch["name"]], (f"{batch['name']} ({n})" for n in count(2)))
        name = next(
            name
            for name in names
            if all(
                found.get(name, batch)[key] == batch[key]
                for key in ("rows", "predicted", "estimate")
            )
        )
        found[name] = batch | {"name": name, "new": True}
    return list(found.values())
