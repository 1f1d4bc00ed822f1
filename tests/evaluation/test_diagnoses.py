"""The issues that a fit's predictions raise."""

import numpy as np
import pytest

from ckb_lightning.core.schema import Schema
from ckb_lightning.core.tasks import CLASSIFICATION
from ckb_lightning.evaluation.diagnoses import diagnose_fit
from ckb_lightning.evaluation.outcomes import Outcomes
from ckb_lightning.evaluation.reference import Reference


@pytest.mark.parametrize(
    ("counts", "probabilities", "expected"),
    [
        ([50, 50], [0.02, 0.98], ["one_class"]),
        ([8, 92], [0.02, 0.98], []),
        ([50, 50], [0.3, 0.7], []),
    ],
)
def test_one_class_is_an_issue_only_where_the_source_has_more(counts, probabilities, expected):
    schema = Schema(CLASSIFICATION, "vectors", [2], ["a", "b"], counts=counts)
    outcomes = Outcomes(schema)
    outcomes.add(np.ones(100), np.tile(probabilities, (100, 1)), None)
    diagnosis = diagnose_fit(outcomes, Reference([], None, None, np.empty(0)), schema)
    assert [issue.code for issue in diagnosis.issues] == expected
