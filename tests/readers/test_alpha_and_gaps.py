"""Transparency, bands that are tagged as alpha, and a GeoTIFF's pixels with no data."""

from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from torchvision.datasets import ImageFolder

from ckb_lightning import InputError, PairedDataModule
from ckb_lightning.core.errors import InputWarning
from ckb_lightning.data.cache import CacheEntry, FeatureCache, file_digest
from ckb_lightning.data.preparation import prepare_rows
from ckb_lightning.readers.formats import read
from ckb_lightning.readers.images import to_pixels
from ckb_lightning.readers.options import ReadOptions
from tests.readers.test_sensor_images import bits, folder, seen

WATER = np.full((16, 16, 4), (20, 40, 60, 80), np.uint8)


def pixels(path, finds_bands=False):
    """Return a file's pixels from 0 to 255, for a model of three channels or else a new one."""
    rows = read(path, ReadOptions(image_shape=(3, 16, 16), finds_bands=finds_bands)).rows
    return rows.pixels(np.arange(1))[0].numpy().astype(int)


def symbol(*colours):
    """Return RGBA bytes with a stripe of each colour, above transparent rows."""
    rgba = np.zeros((16, 16, 4), np.uint8)
    for row, colour in enumerate(colours):
        rgba[row] = (*np.broadcast_to(colour, 3), 255)
    return rgba


def save_with_pillow(path, values):
    Image.fromarray(values).save(path)


def save_geotiff(path, values, no_data):
    photometric = "rgb" if values.ndim == 3 else "minisblack"
    tags = [(42113, "s", 0, no_data, True)]
    tifffile.imwrite(path, values, photometric=photometric, extratags=tags)


@pytest.mark.parametrize(
    "colours",
    [
        *[[level] for level in (0, 128, 200, 223, 224, 255)],
        [(255, 255, 0)],
        [255, 0],
        [255, 127],
        [255, 127, 0],
        [255] + [220] * 9,
    ],
)
def test_ink_of_any_colour_stands_out_from_its_ground(colours):
    save_with_pillow("a.png", symbol(*colours))
    first_column = pixels("a.png")[:, :, 0]
    contrasts = np.abs(first_column[:, : len(colours)] - first_column[:, -1:]).max(axis=0)
    assert contrasts.min() >= 32


@pytest.mark.parametrize("suffix", ["png", "gif", "tif"])
@pytest.mark.parametrize(("ink", "ground"), [(255, 0), (0, 255), (128, 255)])
def test_white_ink_lies_on_black_and_other_ink_on_white(suffix, ink, ground):
    save_with_pillow(f"a.{suffix}", symbol(ink))
    assert pixels(f"a.{suffix}")[0, :2, 0].tolist() == [ink, ground]


@pytest.mark.parametrize(
    "save",
    [
        save_with_pillow,
        tifffile.imwrite,
        lambda path, x: tifffile.imwrite(path, x, photometric="rgb", extrasamples=["assocalpha"]),
        lambda path, x: tifffile.imwrite(path, x.astype(np.uint16), photometric="rgb"),
    ],
)
def test_a_fourth_band_that_is_tagged_as_alpha_is_a_band(save):
    save("a.tif", WATER)
    assert pixels("a.tif", finds_bands=True)[:, 0, 0].tolist() == [20, 40, 60, 80]


def test_bands_beside_rgb_are_all_read():
    values = np.full((16, 16, 5), (20, 40, 60, 80, 100), np.uint8)
    tifffile.imwrite("a.tif", values, photometric="rgb", planarconfig="contig")
    assert pixels("a.tif", finds_bands=True)[:, 0, 0].tolist() == [20, 40, 60, 80, 100]


def test_an_opened_image_has_the_bands_of_its_file():
    assert to_pixels(Image.fromarray(WATER), (4, 16, 16))[:, 0, 0].tolist() == [20, 40, 60, 80]


def test_a_trained_model_of_three_channels_reads_a_fourth_band_as_it_learnt_it():
    tifffile.imwrite("a.tif", WATER)
    with pytest.warns(InputWarning, match="nowhere opaque"):
        assert pixels("a.tif")[:, 0, 0].tolist() == [181, 188, 194]
    tifffile.imwrite("deep.tif", WATER.astype(np.uint16), photometric="rgb")
    assert pixels("deep.tif")[:, 0, 0].tolist() == [20, 40, 60]


def test_alpha_is_no_band_if_it_is_opaque_or_only_some_files_have_it():
    opaque = folder("opaque", lambda x: np.dstack([bits(8)(x)] * 3 + [bits(8)(x * 0 + 1)]))
    assert PairedDataModule(opaque, opaque, image_size=16).schema.shape[0] == 3
    mixed = folder("mixed", lambda _: symbol(0))
    save_with_pillow("mixed/full/z.tif", WATER[..., :3])
    assert PairedDataModule(mixed, mixed, image_size=16).schema.shape[0] == 3


@pytest.mark.parametrize("form", ["files", "array", "dataset"])
def test_a_new_model_with_no_channel_for_a_measured_band_is_refused(form):
    source = folder("s", lambda _: WATER[..., :3])
    files = folder("t", lambda _: WATER)
    dataset = ImageFolder(files, loader=lambda path: Image.open(Path(path)))
    targets = {"files": files, "array": np.stack([WATER] * 4), "dataset": dataset}
    with pytest.raises(InputError, match="read as transparency, but is nowhere opaque"):
        PairedDataModule(source, targets[form], image_size=16).setup("fit")


def test_a_deep_picture_in_alpha_alone_is_a_band_or_is_refused():
    values = np.full((16, 16, 4), 65535, np.uint16)
    values[8:, :, 3] = 0
    Path("a.png").write_bytes(imagecodecs.png_encode(values))
    assert pixels("a.png", finds_bands=True)[3, ::8, 0].tolist() == [255, 0]
    rows = read("a.png", ReadOptions()).rows
    assert "alpha channel alone" in rows.describe_unreadable(0)


@pytest.mark.parametrize(
    ("dtype", "no_data", "n_bands"),
    [("uint16", 65535, 1), ("uint16", 65535, 4), ("int16", -999, 1), ("float32", -99.9, 1)],
)
def test_a_geotiffs_no_data_is_black_and_does_not_set_the_scale(dtype, no_data, n_bands):
    def save(path, values):
        values = values.astype(dtype)
        values[-4:] = no_data
        save_geotiff(path, np.dstack([values] * n_bands).squeeze(), str(no_data))

    data = PairedDataModule(*(folder(x, bits(12), save=save) for x in "st"), image_size=16)
    assert data.schema.pixel_range[:2] == [0, 4095]
    assert seen(data)[:, :, -4:].max() == 0
    assert seen(data).max() > 0.7


def test_in_8_bits_a_gap_has_the_value_in_every_band():
    save_geotiff("a.tif", symbol(255, (255, 10, 10))[..., :3], "255")
    assert pixels("a.tif")[:, :2, 0].T.tolist() == [[0, 0, 0], [255, 10, 10]]


def test_a_tile_of_nothing_but_gaps_is_black():
    save_geotiff("a.tif", np.full((16, 16), 65535, np.uint16), "65535")
    assert pixels("a.tif").max() == 0


class MeanEmbedder:
    def identity(self, shape):
        return {}, "mean"

    def __call__(self, inputs):
        return torch.mean(inputs, (2, 3))


def test_entries_keyed_by_bytes_alone_serve_only_files_without_alpha_or_gaps():
    Path("t").mkdir()
    save_with_pillow("t/a.png", WATER[..., :3])
    save_with_pillow("t/b.png", symbol(255))
    save_geotiff("t/c.tif", WATER[..., :3], "255")
    keys = [file_digest(str(path)) for path in Path("t").iterdir()]
    stored = CacheEntry(np.full(3, -1, np.float32), b"pixels")
    FeatureCache({}, "mean").get_or_compute(keys, lambda rows: dict.fromkeys(rows, stored))

    prepared = prepare_rows(read("t", ReadOptions()), False, MeanEmbedder())
    assert (prepared.rows.array[:, 0] == -1).tolist() == [True, False, False]
