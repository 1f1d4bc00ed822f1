"""The scaling of the source's columns."""

import pandas as pd
import pytest

from ckb_lightning import PairedDataModule
from ckb_lightning.core.errors import InputWarning
from tests.samples import shop_table


def test_rounding_is_not_scaled_up():
    frame = pd.DataFrame({"a": [0.3, 0.1 + 0.2] * 5, "b": [1e-9, 3e-9] * 5, "label": [0, 1] * 5})
    assert PairedDataModule(frame).schema.std == pytest.approx([1, 1e-9])


def test_a_column_that_scaling_blows_up_and_a_target_that_is_the_source():
    with pytest.warns(InputWarning, match="over five times as much.*größe"):
        stretched = shop_table(99).eval("größe = größe * 50")
        PairedDataModule(shop_table(99), stretched).train_dataloader()
    with pytest.warns(InputWarning, match="are the same data"):
        PairedDataModule(shop_table(30), shop_table(30)).setup("fit")
