"""The score of the model that did not adapt, against which every gain is measured.

It goes by the target's *own labels*, which its file happens to hold and no fit trains on. The split
"test" has every readable row of the target, unless a benchmark has a separate test set. It hides
the own label of any row that the model is trained on, as when the user gave a label for that row.
"""

from ckb_lightning.data.pair import DomainPair
from ckb_lightning.prediction.predictor import Predictor


def score_unadapted_model(unadapted: Predictor, data: DomainPair) -> dict[str, float]:
    """Score a model that has not adapted on the target's own labels.

    The score is only ever reported, and steers nothing.

    Returns:
        The score as "before/accuracy" or "before/mae", or an empty dict if the target has no
        labels.
    """
    labelled = data.split("test").labelled()
    if labelled.labels is None or not len(labelled):
        return {}

    # Batch norm may keep statistics for each domain, and using the target's is already a way of
    # adapting. So the rows pass as the source's.
    outcomes = unadapted.tally(labelled, is_source=True)
    score_name = unadapted.schema.task.score_name  # It is "accuracy" or "mae".
    score = outcomes.scores().get(score_name)
    if score is None:  # No row gave a prediction.
        return {}
    return {f"before/{score_name}": score}
