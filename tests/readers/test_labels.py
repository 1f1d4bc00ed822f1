"""Labels that are missing, misaligned or meant for another task."""

import numpy as np
import pandas as pd
import pytest

from ckb_lightning import InputError, PairedDataModule
from ckb_lightning.core.tasks import CLASSIFICATION, REGRESSION
from ckb_lightning.readers import labels as labelling
from ckb_lightning.readers.schemas import infer_schema
from tests.readers.helpers import NOISE, read_source, small_table


@pytest.mark.parametrize("missing_values", [None, ["-999"]])
def test_a_code_for_missing_is_no_regression_label(missing_values):
    table = small_table().assign(label=np.where(np.isin(range(60), [5, 50]), -999, NOISE))
    options = {"task": REGRESSION, "missing_values": missing_values}
    for data in (table, (table[["x"]].to_numpy(), table.label.to_numpy())):
        with pytest.raises(InputError, match=r"-999 of row\(s\) 5, 50"):
            read_source(data, **options)
        unscored = np.isnan(read_source(data, is_source=False, **options).labels)
        assert np.flatnonzero(unscored).tolist() == [5, 50]
    assert read_source(table, task=REGRESSION, missing_values=[]).labels.min() == -999


def test_minus_one_is_no_class_unless_it_is_said_to_be():
    inputs = np.eye(4)
    marked = np.array([0, 1, 2, -1])
    with pytest.raises(InputError, match=r"label -1 beside 0, 1, 2.*missing_values"):
        read_source((inputs, marked))
    assert read_source((inputs, marked), missing_values=[]).labels[3] == "-1"
    assert list(read_source((inputs, [-1, 1, 1, -1])).labels) == ["-1", "1", "1", "-1"]
    schema = infer_schema(read_source((inputs, marked % 3)), CLASSIFICATION)
    schema = schema.extended([], unknown=True)
    target = read_source((inputs, [0, 7, 2, -1]), is_source=False)
    encoded = labelling.encode_labels(target, schema, strict=False)
    assert encoded.tolist() == [0, schema.unknown_index, 2, labelling.UNLABELLED]


def test_labels_that_all_differ_ask_for_regression():
    with pytest.raises(InputError, match="AdaptiveRegressor or CKBRegressor"):
        infer_schema(read_source(small_table().assign(label=np.arange(60))), CLASSIFICATION)
    thrice_each = read_source(small_table(90).assign(label=np.arange(90) % 30))
    assert len(infer_schema(thrice_each, CLASSIFICATION).outputs) == 30


def test_a_pair_needs_the_same_index():
    inputs = small_table()[["x"]].sort_values("x")
    labels = small_table().label
    with pytest.raises(InputError, match=r"labels.loc\[inputs.index\]"):
        read_source((inputs, labels))
    domain = read_source((inputs, labels.loc[inputs.index]))
    assert domain.items == list(map(str, inputs.index))
    assert list(domain.labels) == list(labels[inputs.index])
    assert read_source((inputs.set_axis(range(100, 160)), labels)).labels[1] == "b"


def test_regression_outputs_are_matched_by_name():
    outputs = pd.DataFrame({"width": [1.0, 2] * 2, "height": [30.0, 40] * 2})
    usual = (np.eye(4), outputs)
    other = (np.eye(4), outputs[["height", "width"]])
    data = PairedDataModule([usual, other], other, task="regression")
    assert data.schema.outputs == ["width", "height"]
    assert data.domain("source").labels.tolist() == [[1, 30], [2, 40]] * 4
    assert data.split("target").labels.tolist() == [[1, 30], [2, 40]] * 2
