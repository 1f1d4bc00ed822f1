"""Images of over 8 bits or over three bands, and arrays of bytes."""

import struct
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from torchvision.datasets import ImageFolder

from ckb_lightning import CKBClassifier, InputError, PairedDataModule
from ckb_lightning.export import export
from ckb_lightning.readers.formats import read
from ckb_lightning.readers.intensities import to_grey_levels
from ckb_lightning.readers.options import ReadOptions
from tests.helpers import fitted, small_model

RAMP = np.linspace(0, 1, 256).reshape(16, 16)


def save_grey(path, values):
    """Save an array as an image with one band."""
    Image.fromarray(values).save(path)


def folder(name, make, suffix="tif", save=save_grey, count=4):
    """Write the classes "full" and "dim", which is half as bright, and return the folder's name."""
    for number in range(count):
        path = Path(name, ("full", "dim")[number % 2], f"{number}.{suffix}")
        path.parent.mkdir(parents=True, exist_ok=True)
        save(path, make(np.roll(RAMP, number) / (1 + number % 2)))
    return name


def bits(depth):
    """Return a function that turns values from 0 to 1 into integers of ``depth`` bits."""
    return lambda x: (x * (2**depth - 1)).round().astype("uint8" if depth == 8 else "uint16")


def seen(data, role="target"):
    """Return a domain's first four images, as a model gets them."""
    return data.domain(role).rows.take(np.arange(4)).numpy()


def colour(x):
    """Return an image as three equal bands of 12 bits."""
    return np.dstack([bits(12)(x)] * 3)


SETS = {
    "10 bits": (bits(10), "png", save_grey),
    "12 bits": (bits(12), "tif", save_grey),
    "16 bits": (bits(16), "pgm", save_grey),
    "floats to 2": (lambda x: np.float32(x * 2 - 0.001), "tif", save_grey),
    "kelvin": (lambda x: np.float32(290 + 20 * x), "tif", save_grey),
    "Hounsfield": (lambda x: np.int16(3000 * x - 1000), "tif", tifffile.imwrite),
    "doubles": (lambda x: x, "tif", tifffile.imwrite),
    "colour PNG": (colour, "png", lambda path, x: path.write_bytes(imagecodecs.png_encode(x))),
    "colour TIFF": (colour, "tif", lambda path, x: tifffile.imwrite(path, x, compression="lzw")),
}


@pytest.mark.parametrize("name", SETS)
def test_a_set_has_one_scale_that_keeps_its_grey_levels(name):
    pixels = seen(PairedDataModule(*(folder(x, *SETS[name]) for x in "st"), image_size=16))
    eight_bit = seen(PairedDataModule(*(folder(x, bits(8)) for x in "ab"), image_size=16))
    assert pixels.max() > 0.6
    np.testing.assert_allclose(pixels / pixels.max(), eight_bit, atol=0.01)


@pytest.mark.parametrize("depths", [(8, 12), (12, 8), (16, 12), (10, 16)])
def test_a_new_sensor_has_its_own_scale(depths):
    data = PairedDataModule(*map(folder, "st", map(bits, depths)), image_size=16)
    np.testing.assert_allclose(seen(data, "source"), seen(data), atol=0.005)


def test_a_darker_target_stays_darker_and_one_image_is_read_as_its_set():
    folder("s", bits(12))
    folder("t", lambda x: bits(12)(0.4 * x))
    data = PairedDataModule("s", "t", 4, image_size=16)
    model = fitted(small_model(backbone="lenet"), data, 2)
    assert seen(data).max() == pytest.approx(0.4, abs=0.01)
    model.trainer.save_checkpoint("m.ckpt")
    model = CKBClassifier.load_from_checkpoint("m.ckpt")
    alone, among = (model.predict(x).embeddings[0] for x in ("t/dim/1.tif", "t"))
    torch.testing.assert_close(alone, among, atol=1e-5, rtol=0)
    with pytest.raises(InputError, match="the model reads 0 to 4095"):
        model.predict(folder("other", bits(16)))
    folder("weak", lambda x: bits(7)(x))
    with pytest.warns(UserWarning, match="2 input.*gave no prediction"):
        result = model.predict(["t/dim/1.tif", "other/full/0.tif", "weak/full/0.tif"])
    assert result.predictions[1:] == [None, None]
    torch.testing.assert_close(model.predict(Image.open("t/dim/1.tif")).embeddings[0], alone)


def test_gaps_and_a_hot_pixel_do_not_set_the_scale():
    def corrupted(x):
        x = np.float32(x.repeat(8, 0).repeat(8, 1))
        x[0, :20] = -9999
        x[1, :20] = np.nan
        x[2, 0] = 60_000
        return x

    assert PairedDataModule(*(folder(x, corrupted) for x in "st")).schema.pixel_range[:2] == [0, 1]


@pytest.mark.parametrize(
    ("depth", "data", "photometric"), [(12, b"\xff" * 96, 1), (16, bytes(128), 0)]
)
def test_a_tiff_by_itself_is_white_where_its_tags_say(depth, data, photometric):
    tags = {256: 8, 257: 8, 258: depth, 259: 1, 262: photometric, 273: 8, 278: 8, 279: len(data)}
    entries = b"".join(struct.pack("<HHIHH", tag, 3, 1, x, 0) for tag, x in tags.items())
    head = b"II*\0" + struct.pack("<I", 8 + len(data))
    Path("a.tif").write_bytes(head + data + struct.pack("<H", len(tags)) + entries + bytes(4))
    assert read("a.tif", ReadOptions()).rows.take(np.arange(1)).min() == 1


LAYOUTS = {
    "interleaved": lambda path, x: tifffile.imwrite(
        path, x.transpose(1, 2, 0), photometric="minisblack", planarconfig="contig"
    ),
    "planar": lambda path, x: tifffile.imwrite(
        path, x, photometric="minisblack", planarconfig="separate"
    ),
    "pages": lambda path, x: tifffile.imwrite(path, x, imagej=True, metadata={"axes": "CYX"}),
    "a plain array": lambda path, x: tifffile.imwrite(path, x, photometric="minisblack"),
    "with bands last": lambda path, x: tifffile.imwrite(
        path, x.transpose(1, 2, 0), photometric="minisblack"
    ),
    "infrared": lambda path, x: tifffile.imwrite(
        path, np.uint8(x >> 4).transpose(1, 2, 0), photometric="rgb", extrasamples=["unspecified"]
    ),
}


def four_bands(x):
    """Return four bands of 12 bits, of which only the last shows the image."""
    return bits(12)(np.stack([RAMP, RAMP.T, 1 - RAMP, x]))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_band_is_read(layout):
    source = folder("s", four_bands, save=LAYOUTS[layout])
    target = folder("t", four_bands, save=LAYOUTS[layout])
    data = PairedDataModule(source, target, image_size=16)
    np.testing.assert_allclose(seen(data)[0], four_bands(np.roll(RAMP, 1) / 2) / 4095, atol=0.005)


@pytest.mark.slow
def test_a_fourth_band_reaches_the_predictions_and_the_export():
    sets = (folder(x, four_bands, save=LAYOUTS["planar"], count=24) for x in "st")
    data = PairedDataModule(*sets, 16, image_size=32)
    settings = {"backbone": "test_vit", "pretrained": False}
    model = fitted(small_model(**settings, freeze_backbone=True), data, 30)
    result = model.predict("t")
    assert result.predictions == [item.split("/")[0] for item in result.items]
    program = torch.export.load(export(model, "m.pt2")[0]).module()
    torch.testing.assert_close(program(torch.tensor(seen(data))), result.probabilities[:4])
    with pytest.raises(InputError, match="built before it saw the data's bands"):
        fitted(small_model(**settings, num_classes=2), data)
    with pytest.raises(InputError, match=r"1 band.*first image has 4"):
        fitted(model, PairedDataModule("s", folder("grey", bits(12)), 4))


@pytest.mark.parametrize("form", ["first", "last", "tensor", "file"])
def test_an_array_of_bytes_is_read_like_its_files(form, images):
    paths = sorted((images / "source").rglob("*.png"))
    last = np.stack([Image.open(x) for x in paths])
    labels = [x.parent.name for x in paths]
    first = last.transpose(0, 3, 1, 2)
    np.savez("s.npz", x=last, y=labels)
    given = {"first": first, "last": last, "tensor": torch.tensor(first)}
    data = PairedDataModule((given[form], labels) if form in given else "s.npz", paths, 8)
    model = fitted(small_model(backbone="lenet"), data, 2)
    np.testing.assert_array_equal(seen(data, "source"), seen(data))
    expected = model.predict(paths).probabilities
    torch.testing.assert_close(model.predict(last).probabilities, expected, atol=0.01, rtol=0)


@pytest.mark.slow
def test_grey_bytes_are_images_and_floats_with_channels_last_are_explained():
    grey = np.uint8(255 * np.stack([RAMP, RAMP.T] * 4))
    labels = np.arange(8) % 2
    model = fitted(small_model(backbone="lenet"), PairedDataModule((grey, labels), grey, 8), 20)
    assert model.schema.kind == "images"
    assert model.predict(grey).predictions == ["0", "1"] * 4
    floats = np.zeros((8, 32, 32, 3), "float32")
    with pytest.raises(InputError, match="as uint8"):
        fitted(small_model(backbone="test_vit"), PairedDataModule((floats, labels), floats, 8))


def test_several_datasets_share_the_pixel_range_as_folders_do():
    def dataset(name):
        return ImageFolder(folder(name, bits(12)), loader=Image.open)

    target = folder("t", bits(12))
    from_datasets = PairedDataModule([dataset("a"), dataset("b")], target, image_size=16)
    from_folders = PairedDataModule(["a", "b"], target, image_size=16)
    assert seen(from_folders, "source").max() == 1
    np.testing.assert_array_equal(seen(from_datasets, "source"), seen(from_folders, "source"))


@pytest.mark.parametrize(("lowest", "highest"), [(4200, 8000), (0, 8000), (-4000, 500)])
def test_an_image_that_a_models_range_would_largely_clip_is_refused(lowest, highest):
    with pytest.raises(InputError, match="where the model reads 0 to 4095"):
        to_grey_levels(lowest + (highest - lowest) * RAMP, [0, 4095, 100])


def test_highlights_and_pixels_with_no_data_do_not_count_as_another_scale():
    values = 4095 * RAMP
    values[:8] = -9999
    values[-1] = 8000
    grey_levels = to_grey_levels(values, [0, 4095, 100])
    assert grey_levels[[0, 8, 15], 0].tolist() == [0, 128, 255]
