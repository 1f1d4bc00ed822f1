"""``monitor.html``: one file that opens offline, and leads with what is wrong now."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ckb_lightning.labelling.diagnosis import MIN_TARGET_ROWS
from ckb_lightning.monitoring.charts import make_charts
from ckb_lightning.monitoring.entries import BatchEntry, title_of
from ckb_lightning.monitoring.status import SOUND_STATES, Status, state_of
from ckb_lightning.monitoring.timeline import is_in_time
from ckb_lightning.prediction.predictor import Predictor
from ckb_lightning.reports.cards import Card
from ckb_lightning.reports.rendering import render_page

_STATE_NAMES: dict[str, str] = {
    "fallen": "Worse",
    "damaged": "Damaged",
    "at_risk": "At risk",
    "moved": "Moved",
    "healthy": "Healthy",
    "too_small": "Too few rows",
    "unconfirmed": "No labels yet",
}


def write_page(
    path: Path,
    predictor: Predictor,
    data_name: str,
    report: Mapping[str, Any],
    cards: Mapping[str, list[Card]],
) -> None:
    """Write the page.

    Args:
        path: The HTML file.
        predictor: The model that was monitored.
        data_name: The name of the last call's data.
        report: The content of ``monitor.json``.
        cards: The most unusual rows of each of the last call's batches, by its name.
    """
    batches = report["batches"]
    # The page follows the predictions of the class to find, or else of the first output.
    output_name = predictor.classes[predictor.positive_index or 0]
    is_rare = predictor.rare_class is not None
    render_page(
        template_name="monitor.html",
        path=path,
        name=data_name,
        report=report,
        is_in_time=all(map(is_in_time, batches)),
        states=_shown_states(batches, report["status"]),
        state_names=_STATE_NAMES,
        cards=cards,
        title_of=title_of,
        min_rows=MIN_TARGET_ROWS,
        charts=make_charts(batches, output_name, is_rare, predictor.schema.task),
    )


def _shown_states(batches: list[BatchEntry], status: Status) -> list[str]:
    """Return each batch's state. After a fall that stands, none is shown as if it had recovered."""
    states: list[str] = [state_of(batch) for batch in batches]
    if status["state"] == "fallen" and status["since"] is not None:
        present = [batch["name"] for batch in batches].index(status["batches"][-1])
        for index in range(present + 1, len(batches)):
            if states[index] in SOUND_STATES and not batches[index]["scores"]:
                states[index] = "unconfirmed"
    return states
