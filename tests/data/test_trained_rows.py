"""Recognising the rows whose labels a model was trained on."""

import numpy as np

from ckb_lightning.data.trained_rows import find_recorded_rows, record_rows
from ckb_lightning.readers.formats import read
from ckb_lightning.readers.options import ReadOptions


def image_array(seed, order=slice(None)):
    pixels = np.random.default_rng(seed).integers(0, 256, (6, 3, 20, 20), dtype=np.uint8)
    return read(pixels[order].copy(), ReadOptions(is_source=False, image_shape=(3, 20, 20)))


def test_rows_of_an_image_array_are_recognised_by_their_pixels():
    record = record_rows(image_array(0), [0, 1])
    assert find_recorded_rows(image_array(0, slice(None, None, -1)), record) == [4, 5]
    assert find_recorded_rows(image_array(1), record) == []


def test_a_stored_record_of_row_numbers_still_holds():
    assert find_recorded_rows(image_array(0), {"0": "6", "1": "6"}) == [0, 1]
