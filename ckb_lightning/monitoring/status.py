"""What is wrong now: the state of each monitored batch, and the status that the page leads with.

The *present* is the last batch that is large enough to judge. If the batches have no order in time,
it is the worst of those that the last call added. Labels often come late, so a fall in the last
labelled batch counts as present too.
"""

from collections.abc import Sequence
from typing import Literal, TypedDict, get_args

from ckb_lightning.core.phrases import short_list
from ckb_lightning.evaluation.costs import MIN_SCORED_ROWS, as_loss
from ckb_lightning.monitoring.entries import BatchEntry, issue_codes, main_score_name, title_of
from ckb_lightning.monitoring.falls import find_falls, is_costly
from ckb_lightning.monitoring.timeline import is_blank
from ckb_lightning.reports.summary import IssueEntry

#: The states of a batch, from the gravest. "at_risk" has drifted in a way that may cost accuracy,
#: and "moved" in a way that seems to cost nothing.
State = Literal["fallen", "damaged", "at_risk", "moved", "healthy", "too_small"]

#: The states in which nothing needs doing.
SOUND_STATES: tuple[State, ...] = ("moved", "healthy")

#: The issues that most often mean damage. New categories do so only in most of a column.
_DAMAGE_ISSUES = ("other_units", "swapped_columns", "wild_values", "new_gaps")
#: The issues that say that something may be wrong with a column.
_COLUMN_ISSUES = ("failed_rows", *_DAMAGE_ISSUES, "new_categories")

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
    "wait": "Wait for more rows, or make the batches larger, as with a longer --period.",
    "keep": "Keep using the model.",
}


class Status(TypedDict):
    """The present state of the model and its data.

    Attributes:
        state: That of the present batch.
        healthy: Whether nothing needs doing.
        since: The first batch of the unbroken run that has had this state, or None if the batches
            have no order in time.
        batches: The names of the batches in that run, or of this call's that have the state. The
            states "moved" and "healthy" count as one for that.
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
    """Return whether any of a batch's columns looks damaged, or many of its rows have failed."""
    return bool(_damaged_columns(batch)) or "failed_rows" in issue_codes(batch)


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


def judge_history(batches: Sequence[BatchEntry], is_in_time: bool) -> None:
    """Set in place what each batch's findings owe to the batches before it.

    That is the issue "score_fell", the entry "costly", and with them the "next_step".
    """
    dated = [batch for batch in batches if not (is_in_time and is_blank(batch))]
    falls = find_falls(dated, is_in_time)

    sound_batches: list[BatchEntry] = []
    for batch in batches:
        old_step = step_for(batch)
        batch["issues"] = [issue for issue in batch["issues"] if issue["code"] != "score_fell"]
        if batch["name"] in falls:
            batch["issues"].insert(0, IssueEntry(code="score_fell", message=falls[batch["name"]]))
        if "costly" in batch:  # An entry of release 0.3.0 gets no further keys.
            batch["costly"] = is_costly(batch, sound_batches) if batch["drift"] else False
        if batch["new"] or step_for(batch) != old_step:
            batch["next_step"] = STEP_SENTENCES[step_for(batch)]

        is_measured = batch["labelled"] >= MIN_SCORED_ROWS
        if is_in_time and is_measured and state_of(batch) in SOUND_STATES:
            sound_batches.append(batch)


def present_batches(batches: Sequence[BatchEntry], is_in_time: bool) -> list[BatchEntry]:
    """Return the batches that share the present state. The last is the present itself."""
    new_batches = [batch for batch in batches if batch["new"]]
    if not is_in_time or all(map(is_blank, new_batches)):
        gravest = min(map(state_of, new_batches), key=get_args(State).index)
        states = SOUND_STATES if gravest == "moved" else (gravest,)
        alike = [batch for batch in new_batches if state_of(batch) in states]
        return sorted(alike, key=_loss)

    candidates = _judged_batches(batches)
    labelled = [batch for batch in batches if batch["scores"] and not is_blank(batch)]
    if labelled and state_of(labelled[-1]) == "fallen":
        is_mended = is_damaged(labelled[-1]) and not is_damaged(candidates[-1])
        if not is_mended:  # No later batch has the labels to show that the fall is over.
            candidates = labelled

    present = candidates[-1]
    start = len(candidates) - 1
    while start and _has_same_trouble(candidates[start - 1], present):
        start -= 1
    return candidates[start:]


def describe_later_damage(batches: Sequence[BatchEntry], present: BatchEntry) -> list[str]:
    """Name any damage in the last of some batches in time, if an earlier fall is the present."""
    judged = _judged_batches(batches)
    if not judged or judged[-1] is present or is_damaged(present) or not is_damaged(judged[-1]):
        return []
    return [f"The data also looks damaged in {title_of(judged[-1])}.", *_describe_cause(judged[-1])]


def _judged_batches(batches: Sequence[BatchEntry]) -> list[BatchEntry]:
    """Return the batches that have a time and are large enough to judge, if any are."""
    dated = [batch for batch in batches if not is_blank(batch)]
    return [batch for batch in dated if state_of(batch) != "too_small"] or dated


def make_status(run: list[BatchEntry], is_in_time: bool, command: str | None) -> Status:
    """Describe the present, given the result of ``present_batches`` and the step's command."""
    present = run[-1]
    state = state_of(present)
    names = [batch["name"] for batch in run]

    of_one, of_run = _HEADLINES[state]
    if is_in_time and len(run) > 1:
        headline = of_run.format(title_of(run[0]))
    else:
        headline = of_one.format(short_list(map(title_of, reversed(run)), limit=3))

    return Status(
        state=state,
        healthy=state in SOUND_STATES,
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
        main_columns = set(_damaged_columns(present)[:1])
        return is_damaged(earlier) and main_columns <= set(_damaged_columns(earlier))
    if state in SOUND_STATES:
        return state_of(earlier) in SOUND_STATES
    return state_of(earlier) == state


def _damaged_columns(batch: BatchEntry) -> list[str]:
    if "damaged" in batch:
        return batch["damaged"]
    # An entry of release 0.3.0 says only that some of its columns are.
    return [] if issue_codes(batch).isdisjoint(_DAMAGE_ISSUES) else batch["columns"]


def _loss(batch: BatchEntry) -> float:
    """Return a number that is higher for a worse batch, by its labels or else by its estimate."""
    scores = batch["scores"] or batch["estimate"] or {}
    score_name = main_score_name(scores)
    return as_loss(scores.get(score_name, 1), score_name)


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
        return "The inputs differ from before. The unusual rows may show a new class or a fault."
    if not batch["columns"]:
        return "The predictions have moved, though no single column has."
    names = short_list((f"'{name}'" for name in batch["columns"]), limit=3)
    return f"The data has moved in {names}."
