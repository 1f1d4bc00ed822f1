"""A fit's ``report.html``: one file that opens offline, and in which the user can label rows.

This module gathers the variables of ``templates/report.html``. A *card* shows one row of the
target, and a *question* is a card with a field for its label. The page's script keeps the answers
in the browser, and offers them as a CSV file for the next fit's ``target_labels``, which are the
target labels that a fit trains on. *Earlier* labels are those that this fit was given.

*Suggested* rows are those whose labels should improve the model most, and *novel* rows fit no class
of the source. *Doubtful* rows have the lowest confidence, and *unusual* ones lie furthest from the
source's classes.

The domain "target" holds the rows that the fit adapted to, and "test" those that it predicted. They
are the same rows, unless a benchmark has a separate test set.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np

from ckb_lightning.advice.heat_maps import heat_maps
from ckb_lightning.advice.notable_rows import (
    choose_rows_to_label,
    least_confident_rows,
    most_unusual_rows,
)
from ckb_lightning.advice.review import FitReview
from ckb_lightning.core.errors import InputError
from ckb_lightning.core.phrases import format_amount
from ckb_lightning.core.schema import Schema
from ckb_lightning.data.cache import digest
from ckb_lightning.data.pair import DomainPair
from ckb_lightning.evaluation.histograms import Histogram, make_histograms
from ckb_lightning.prediction.predictor import Predictor
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.fingerprints import fingerprints, row_digests
from ckb_lightning.reports.cards import Card, make_card
from ckb_lightning.reports.findings import Findings
from ckb_lightning.reports.heat_map_files import to_picture
from ckb_lightning.reports.label_file import (
    label_cells,
    label_file_header,
    label_file_lines,
    spell_class,
)
from ckb_lightning.reports.pictures import SavedPicture
from ckb_lightning.reports.rendering import image_uri, render_page, thumbnail_uri
from ckb_lightning.reports.summary import Summary
from ckb_lightning.storage.csv_files import escape_formula

#: The page shows at most this many of the labels that the fit was given, for the user to correct.
_MAX_EARLIER_LABELS = 200
#: The keys 1 to 9 can choose this many classes.
_MAX_HOTKEYS = 9
#: The pictures in the page's order, with their titles and captions.
_PICTURE_TEXTS = {
    "class_shares": (
        "The classes' shares",
        "This is how common each class is in the source's labels, and in the predictions.",
    ),
    "predicted_values": (
        "The predicted values",
        "The predictions are shown beside the source's labels, and against any of the target's.",
    ),
    "domains": (
        "The source and the target",
        "Each dot is a row, and rows that the model sees as alike lie close together.",
    ),
    "confusion": (
        "Confusion, by the target's own labels",
        "Each line is a true class, and shows what its rows were predicted as.",
    ),
    "curves": ("Training", "These are the losses and the scores over the steps of training."),
}


class Picture(NamedTuple):
    """A picture on the page. Its ``panels`` are data URIs, which wrap in a narrow window."""

    title: str
    caption: str
    panels: list[str]


class Question(Card):
    """A card whose row the user can label.

    Attributes:
        storage_key: The name under which the browser keeps the answer. It is a digest of the row
            and of the model's classes, so a later report of the same row finds the answer again.
            It also covers any ``answer``, which a stale one in the browser must not override.
        csv_item: The row's name, as the downloaded CSV file spells it. An apostrophe goes before
            a name that a spreadsheet would run as a formula.
        fingerprint: A short digest by which a label finds its row after a sort. It is "" if the
            rows are neither texts nor held in memory.
        chosen: How the row was chosen: "random", "suggested" if it was picked for being hard or for
            fitting no class, or "" if it had a label already.
        answer: The label that the row had already: a class's name, or each of its values.
    """

    storage_key: str
    csv_item: str
    fingerprint: str
    chosen: str
    answer: NotRequired[list[str]]


class ScriptState(TypedDict):
    """What ``templates/labelling.js`` needs to know, beside the questions.

    Attributes:
        classes: Each class's name, with its spelling in a CSV file. A regression has none.
        has_hotkeys: Whether the digits choose classes. That needs under ten classes, of which none
            starts with a digit.
        headers: The column names of the file to download.
        rest: The file's lines for the earlier labels that the page does not show. With these, the
            download is all that the next fit needs.
    """

    classes: list[list[str]]
    has_hotkeys: bool
    headers: list[str]
    rest: list[list[str]]


def write_page(
    path: Path,
    predictor: Predictor,
    data: DomainPair,
    summary: Summary,
    pictures: Mapping[str, SavedPicture],
    findings: Findings,
    review: FitReview,
) -> None:
    """Write the report page of a fit.

    Args:
        path: The HTML file.
        predictor: The fitted model.
        data: The source and the target that it was fitted on.
        summary: The content of ``summary.json``, whose sentences open the page.
        pictures: The pictures to embed, by name.
        findings: The predictions of the target.
        review: The fit's next step, and the target rows that fit no class of the source.
    """
    schema = data.schema
    target = data.domain("target")
    test = data.domain("test")

    target_labels = data.matched_target_labels(role="target")
    labelled_rows = [] if target_labels is None else target_labels.rows

    rows_to_label = choose_rows_to_label(predictor, data, review.data.novel_rows)
    earlier = _answered_questions(data, labelled_rows[:_MAX_EARLIER_LABELS])
    suggested = _questions(target, rows_to_label.suggested, chosen="suggested", schema=schema)

    if schema.task.is_classification:
        value_names = []
        doubtful = _doubtful_cards(predictor, test, findings)
    else:
        # A regression has no confidence, and so no doubtful rows to carry the heat maps.
        value_names = schema.outputs  # A question has a field for each of these.
        doubtful = []
        _add_heat_maps(suggested, predictor, target, rows_to_label.suggested)

    render_page(
        template_name="report.html",
        path=path,
        summary=summary,
        step=review.next_step,
        name=Path(target.name).name,  # The target's name may be a path.
        headline=_headline(summary),
        histograms=_moved_columns(predictor, summary),
        value_names=value_names,
        pictures=_embed_pictures(pictures),
        suggested=suggested,
        novel=_questions(target, rows_to_label.novel, chosen="suggested", schema=schema),
        random=_questions(test, rows_to_label.random, chosen="random", schema=schema),
        earlier=earlier,
        doubtful=doubtful,
        unusual=[make_card(target, row) for row in most_unusual_rows(predictor, data)],
        state=_script_state(data, hidden_rows=labelled_rows[_MAX_EARLIER_LABELS:]),
    )


def _questions(domain: Domain, rows: Sequence[int], chosen: str, schema: Schema) -> list[Question]:
    """Return a question for each of a domain's ``rows``. ``chosen`` says how they were chosen."""
    content_digests = row_digests(domain, rows)
    row_fingerprints = fingerprints(domain, rows)

    questions = []
    for row, content, fingerprint in zip(rows, content_digests, row_fingerprints, strict=True):
        card = make_card(domain, row)
        # The JSON text is only something to take a digest of. A card may show just part of a row,
        # and ``content`` stands for all of it.
        identity = json.dumps([card, content, schema.outputs])
        question: Question = {
            **card,
            "storage_key": digest(identity.encode()).hex(),
            "csv_item": escape_formula(card["item"]),
            "fingerprint": fingerprint,
            "chosen": chosen,
        }
        questions.append(question)
    return questions


def _answered_questions(data: DomainPair, rows: Sequence[int]) -> list[Question]:
    """Return questions for rows that have ``target_labels``, with those labels filled in."""
    questions = _questions(data.domain("target"), rows, chosen="", schema=data.schema)
    for question, row in zip(questions, rows, strict=True):
        question["answer"] = label_cells(data, row)
        question["storage_key"] += digest(json.dumps(question["answer"]).encode()).hex()
    return questions


def _doubtful_cards(predictor: Predictor, domain: Domain, findings: Findings) -> list[Card]:
    """Return the cards of a classifier's least confident rows, each with its prediction."""
    assert findings.confidence is not None
    rows = least_confident_rows(findings.confidence)

    cards = []
    for row in rows:
        card = make_card(domain, row)
        class_name = predictor.classes[int(findings.predictions[row])]
        card["note"] = f"{class_name}, confidence {findings.confidence[row]:.2f}"
        cards.append(card)

    _add_heat_maps(cards, predictor, domain, rows)
    return cards


def _add_heat_maps(
    cards: Sequence[Card], predictor: Predictor, domain: Domain, rows: Sequence[int]
) -> None:
    """Show where the model looks, on the ``cards`` of those ``rows``, if they are images."""
    if not rows or domain.rows.kind != "images":
        return

    images = domain.rows.take(np.array(rows)).nan_to_num()  # An unreadable image comes as NaN.
    try:
        maps = heat_maps(predictor, images)
    except InputError:
        return  # The backbone has no positions in the image, and the page can do without.

    for card, image, heat_map in zip(cards, images, maps, strict=True):
        card["heat"] = thumbnail_uri(to_picture(image, heat_map))


def _embed_pictures(pictures: Mapping[str, SavedPicture]) -> list[Picture]:
    embedded = []
    for name, (title, caption) in _PICTURE_TEXTS.items():
        if name in pictures:
            panels = [image_uri(panel, image_format="png") for panel in pictures[name].panels]
            embedded.append(Picture(title, caption, panels))
    return embedded


def _headline(summary: Summary) -> tuple[str, str] | None:
    """Return the figure that the page opens with, and its name. Labels go before an estimate."""
    scores = summary["scores"]
    estimate = summary.get("estimate") or {}
    if "test/accuracy" in scores:
        return f"{scores['test/accuracy']:.1%}", "accuracy, by the target's own labels"
    if "test/mae" in scores:
        return format_amount(scores["test/mae"]), "mean absolute error, by the target's own labels"
    if "accuracy" in estimate:
        return f"{estimate['accuracy']:.0%}", "estimated accuracy"
    if error := summary.get("estimated_mae"):
        return format_amount(error), "estimated mean absolute error"
    return None


def _moved_columns(predictor: Predictor, summary: Summary) -> list[Histogram]:
    """Return the histograms of the columns in which the target differs from the source."""
    reference = predictor.reference
    if "shift" not in summary or not (reference and reference.source and reference.target):
        return []
    names = list(summary["shift"]["columns"])
    return make_histograms(
        names, reference.columns, reference.source, reference.target, predictor.schema
    )


def _script_state(data: DomainPair, hidden_rows: Sequence[int]) -> ScriptState:
    """Return the script's data. ``hidden_rows`` have ``target_labels`` but get no question."""
    classes = []
    if data.schema.task.is_classification:
        classes = [[name, spell_class(name, data.schema)] for name in data.schema.outputs]
    starts_with_digit = any(name[:1].isdigit() for name, _ in classes)

    return ScriptState(
        classes=classes,
        has_hotkeys=0 < len(classes) <= _MAX_HOTKEYS and not starts_with_digit,
        headers=label_file_header(data),
        rest=label_file_lines(data, hidden_rows),
    )
