"""What is wrong now: the state of each monitored batch, and the status that the page leads with.

The *present* is the last batch that is large enough to judge. If the batches have no order in time,
it is the worst of those that the last call added. Labels often come late, so a fall in the last
labelled batch counts as present too.
"""

from collections.abc import Sequence
from typing import Literal, TypedDict, get_args

from ckb_lightning.core.phrases import short_list
from ckb_lightning.evaluation.costs import MIN_SCORED_ROWS
from ckb_lightning.monitoring.entries import BatchEntry, issue_codes
from ckb_lightning.readers.batch_names import BLANK_BATCH

#: The states of a batch, from the gravest. "at_risk" has drifted in a way that may cost accuracy,
#: and "moved" in a way that seems to cost nothing.
State = Literal["fallen", "damaged", "at_risk", "moved", "healthy", "too_small"]

#: The issues that say that a column is damaged, from the most telling.
_DAMAGE_ISSUES = ("other_units", "swapped_columns", "wild_values", "new_gaps")
#: The issues that say that something may be wrong with a column.
_COLUMN_ISSUES = (*_DAMAGE_ISSUES, "new_categories")

#: Each state's headline for one batch, and for a run of them.
_HEADLINES: dict[State, tuple[str, str]] = {
    "fallen": ("The model does worse in {}.", "The model has done worse since {}."),
    "damaged": ("The data looks damaged in {}.", "The data has looked damaged since {}."),
    "at_risk": ("The model is at risk in {}.", "The model has been at risk since {}."),
    "moved": ("The model looks healthy in {}.", "The model has looked healthy since {}."),
    "healthy": ("The model looks healthy in {}.", "The model has looked healthy since {}."),
    "too_small": ("There are too few rows to judge {}.", "There have been too few rows since {}."),
}

#: What to do about a batch. A command for it may follow.
Step = Literal["mend", "refit", "label", "wait", "keep"]

STEP_SENTENCES: dict[Step, str] = {
    "mend": "Mend the columns that are named, and check the data again. Do not train on it.",
    "refit": "Fit the model again, with the labels of these rows.",
    "label": "Label a random sample of these rows, to learn how well the model does on them.",
    "wait": "Wait for more rows.",
    "keep": "Keep using the model.",
}


class Status(TypedDict):
    """The present state of the model and its data.

    Attributes:
        state: That of the present batch.
        healthy: Whether nothing needs doing.
        since: The first batch of the unbroken run that has had this state, or None if the batches
            have no order in time.
        batches: The names of the batches in that run, or of this call's that have the state.
        headline: The state in a sentence.
        cause: Sentences on the evidence, and on the likeliest cause.
        next_step: A sentence that says what to do.
        command: A shell command for that, or None if there is none, as for data in memory.
    """

    state: State
    healthy: bool
    since: str | None
    batches: list[str]
    headline: str
    cause: list[str]
    next_step: str
    command: str | None


def state_of(batch: BatchEntry) -> State:
    """Return the gravest state that applies to a batch."""
    if "score_fell" in issue_codes(batch):
        return "fallen"
    if is_damaged(batch):
        return "damaged"
    if batch["drift"]:
        is_at_risk = batch.get("costly")
        if is_at_risk is None:  # There are too few labels, so the inputs decide.
            is_at_risk = batch.get("risky", True)
        return "at_risk" if is_at_risk else "moved"
    if "small_batch" in issue_codes(batch):
        return "too_small"
    return "healthy"


def is_damaged(batch: BatchEntry) -> bool:
    return bool(_damaged_columns(batch))


def step_for(batch: BatchEntry) -> Step:
    """Return what to do about a batch. Rows with a doubtful column are never offered for a fit."""
    state = state_of(batch)
    has_doubtful_column = not issue_codes(batch).isdisjoint(_COLUMN_ISSUES)
    if is_damaged(batch):
        return "mend"
    if state == "fallen" or (state == "at_risk" and batch["labelled"] >= MIN_SCORED_ROWS):
        return "mend" if has_doubtful_column else "refit"
    if state == "at_risk":
        return "label"
    if state == "too_small":
        return "wait"
    return "keep"


def present_batches(batches: Sequence[BatchEntry], is_in_time: bool) -> list[BatchEntry]:
    """Return the batches that share the present state. The last is the present itself."""
    if not is_in_time:
        new_batches = [batch for batch in batches if batch["new"]]
        gravest = min(map(state_of, new_batches), key=get_args(State).index)
        states = ("moved", "healthy") if gravest == "moved" else (gravest,)
        alike = [batch for batch in new_batches if state_of(batch) in states]
        return sorted(alike, key=_loss)

    dated = [batch for batch in batches if batch["name"] != BLANK_BATCH] or list(batches)
    judged = [batch for batch in dated if state_of(batch) != "too_small"] or dated
    labelled = [batch for batch in dated if batch["scores"]]
    if labelled and state_of(labelled[-1]) == "fallen":
        is_mended = is_damaged(labelled[-1]) and not is_damaged(judged[-1])
        if not is_mended:
            judged = labelled

    present = judged[-1]
    start = len(judged) - 1
    while start and _has_same_trouble(judged[start - 1], present):
        start -= 1
    return judged[start:]


def make_status(run: list[BatchEntry], is_in_time: bool, command: str | None) -> Status:
    """Describe the present, given the result of ``present_batches`` and the step's command."""
    present = run[-1]
    state = state_of(present)
    names = [batch["name"] for batch in run]

    of_one, of_run = _HEADLINES[state]
    if is_in_time and len(run) > 1:
        headline = of_run.format(names[0])
    else:
        headline = of_one.format(short_list(reversed(names), limit=3))

    return Status(
        state=state,
        healthy=state in ("healthy", "moved"),
        since=names[0] if is_in_time else None,
        batches=names,
        headline=headline,
        cause=_describe_cause(present),
        next_step=STEP_SENTENCES[step_for(present)],
        command=command,
    )


def _has_same_trouble(earlier: BatchEntry, present: BatchEntry) -> bool:
    """Return whether a batch has the present's state, and for damage its main column too."""
    state = state_of(present)
    if state == "damaged":
        return _damaged_columns(present)[0] in _damaged_columns(earlier)
    if state in ("healthy", "moved"):
        return state_of(earlier) in ("healthy", "moved")
    return state_of(earlier) == state


def _damaged_columns(batch: BatchEntry) -> list[str]:
    if "damaged" in batch:
        return batch["damaged"]
    # An entry of release 0.3.0 says only that some of its columns are.
    return [] if issue_codes(batch).isdisjoint(_DAMAGE_ISSUES) else batch["columns"]


def _loss(batch: BatchEntry) -> float:
    """Return a number that is higher for a worse batch, by its labels or else by its estimate."""
    scores = batch["scores"] or batch["estimate"] or {}
    return scores.get("mae", -scores.get("accuracy", 0))


def _describe_cause(batch: BatchEntry) -> list[str]:
    """Say what shows a batch's state, and what most likely lies behind it."""
    state = state_of(batch)
    message_of = {issue["code"]: issue["message"] for issue in batch["issues"]}
    faults = [message_of[code] for code in _COLUMN_ISSUES if code in message_of]

    lines = []
    if state == "fallen":
        lines.append(message_of["score_fell"])
    if is_damaged(batch):
        return lines + faults
    if state == "too_small":
        return [message_of["small_batch"]]

    if state == "fallen" and not batch.get("risky", batch["drift"]):
        lines.append(
            "Nothing in the inputs explains that. So their link with the label has probably "
            "changed, or the labels are now given in another way."
        )
    elif batch["drift"]:
        lines += [_describe_move(batch), *faults]
    else:
        lines.append("The new rows look like those that the model was adapted to.")

    if state == "at_risk" and batch.get("costly"):
        lines.append("The labels do not show that the model does as well as before.")
    elif state == "at_risk":
        lines.append("The model may do worse on such rows.")
    if state == "moved" and batch["labelled"] >= MIN_SCORED_ROWS:
        lines.append("By the labels, that has cost the model little or nothing.")
    elif state == "moved":
        lines.append("The model knows such rows, and is expected to do about as well on them.")
    if state != "fallen" and not batch["scores"]:
        lines.append(
            "These rows have no labels, and only labels can show a change in their meaning."
        )
    return lines


def _describe_move(batch: BatchEntry) -> str:
    if batch["shift"] == "class_shares":
        return "The classes have other shares than before, and each still looks as it did."
    if batch["unusual"] and not batch["columns"]:
        return (
            "The inputs differ from before. Look for a new class or a fault among the unusual rows."
        )
    if not batch["columns"]:
        return "The predictions have moved, though no single column has."
    names = short_list((f"'{name}'" for name in batch["columns"]), limit=3)
    return f"The data has moved in {names}."
