"""Image files, folders and lists."""

import bz2
import os
import shutil
import struct
import unicodedata
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder

from ckb_lightning import InputError, PairedDataModule
from ckb_lightning.core.errors import InputWarning
from ckb_lightning.readers.digits import read_digits
from ckb_lightning.readers.formats import read
from ckb_lightning.readers.options import ReadOptions
from tests.helpers import PAPER, assert_same_weights, column, fit_command, rows, write_images

OPTIONS = ReadOptions(image_shape=(3, 16, 16))
RAMP = np.add.outer(np.arange(16) * 12, np.arange(16) * 4).astype(np.uint8)


def pixels(path):
    """Return an image file's pixels as the package reads them, from 0 to 255."""
    return 255 * read(path, OPTIONS).rows.take(np.arange(1))[0].numpy()


def turned():
    """Return ``RAMP`` on its side, and the options that save it with an EXIF tag that says so."""
    exif = Image.Exif()
    exif[274] = 6
    return Image.fromarray(np.rot90(RAMP)), {"exif": exif}


FORMS = {
    "grey.PNG": lambda: (Image.fromarray(RAMP), {}),
    "palette.gif": lambda: (Image.fromarray(RAMP).convert("P"), {}),
    "cmyk.tif": lambda: (Image.fromarray(RAMP).convert("CMYK"), {}),
    "alpha.png": lambda: (Image.fromarray(np.dstack([0 * RAMP] * 3 + [255 - RAMP])), {}),
    "sixteen.png": lambda: (Image.fromarray(RAMP.astype(np.uint16) * 257), {}),
    "float.tiff": lambda: (Image.fromarray(RAMP.astype(np.float32) / 255), {}),
    "float255.tiff": lambda: (Image.fromarray(RAMP.astype(np.float32)), {}),
    "photo.jfif": lambda: (Image.fromarray(RAMP), {"quality": 100}),
    "photo.avif": lambda: (Image.fromarray(RAMP), {"quality": 100}),
    "été 1.WebP": lambda: (Image.fromarray(RAMP), {"lossless": True}),
    "plain.bmp": lambda: (Image.fromarray(RAMP), {}),
    "turned.png": turned,
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_pixels(name):
    image, options = FORMS[name]()
    image.save(name, **options)
    assert np.abs(pixels(name) - RAMP).max() < 2.5


def test_wrapper_and_clutter_are_seen_through():
    write_images(Path("amazon/images"), 2)
    image = "amazon/images/red/red_0.png"
    for clutter in ("images/.ipynb_checkpoints/a.png", "__MACOSX/a.png", "images/red/._a.png"):
        Path("amazon", clutter).parent.mkdir(exist_ok=True)
        shutil.copy(image, Path("amazon", clutter))
    for name in (".DS_Store", "Thumbs.db", "notes.txt"):
        Path("amazon/images/red", name).touch()
    os.symlink("..", "amazon/images/red/loop")
    with pytest.warns(InputWarning, match=r"Skipped 1 file.*notes.txt"):
        domain = read("amazon", OPTIONS)
    assert list(domain.labels) == ["blue", "blue", "green", "green", "red", "red"]
    assert domain.item_name(0) == "images/blue/blue_0.png"


def test_target_classes_match_by_name():
    write_images(Path("s"), 2, classes=["back_pack", "café", "mug"])
    write_images(Path("t"), 1, classes=["backpack", unicodedata.normalize("NFD", "café"), "mug"])
    with pytest.warns(InputWarning, match=r"'backpack' \(did you mean 'back_pack'\?\)"):
        assert PairedDataModule("s", "t").split("target").labels.tolist() == [3, 1, 2]


def test_nested_target_is_unlabelled(images):
    write_images(Path("t"), 1, classes=["monday", "tuesday"])
    with pytest.warns(InputWarning, match="so it is unlabelled"):
        assert PairedDataModule(images / "source", "t").split("target").labels is None


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ({"s": ["only"]}, "only one class, 'only'"),
        ({"s/train": ["a", "b"], "s/val": ["a", "b"]}, "holds the splits train, val"),
        ({".": ["s"]}, "No labels were found"),
        ({"s": []}, "holds no images"),
    ],
)
def test_bad_sources_are_explained(folders, message, images):
    for folder, classes in folders.items():
        write_images(Path(folder), 2, classes=classes)
    Path("s").mkdir(exist_ok=True)
    with pytest.raises(InputError, match=message):
        PairedDataModule("s", images / "target").setup("fit")


@pytest.mark.slow
def test_unreadable_images_stop_training_or_are_skipped(images, image_run):
    shutil.copytree(images / "target", "t")
    Image.effect_noise((64, 64), 50).save("t/red/cut.jpg")
    os.truncate("t/red/cut.jpg", 900)
    with pytest.raises(InputError, match=r"cut.jpg.*truncated.*skip_unreadable"):
        PairedDataModule(images / "source", "t", image_size=8).train_dataloader()
    run = fit_command(images / "source", "t", "--data.skip_unreadable", "true", *PAPER, steps=30)
    assert_same_weights(run, image_run)
    predictions = {row["item"]: row["prediction"] for row in rows(run / "predictions.csv")}
    assert predictions.pop("red/cut.jpg") == ""
    assert list(predictions.values()) == column(image_run / "predictions.csv")


@pytest.mark.parametrize("side", [11_500, 60_000])
def test_huge_image_is_refused_from_its_header(side):
    Image.new("L", (1, 1)).save("huge.png")
    data = bytearray(Path("huge.png").read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    Path("huge.png").write_bytes(data)
    assert "120,000,000 pixels" in read("huge.png", OPTIONS).rows.describe_unreadable(0)


@pytest.mark.slow
def test_lists_and_a_flat_target_train_the_same_model_as_folders(images, image_run):
    numbers = {"red": 1, "blue": 7, "green": 3}
    paths = sorted((images / "source").rglob("*.png"), reverse=True)
    lines = [
        f"/data/other pc/source/{p.parent.name}/{p.name} {numbers[p.parent.name]}" for p in paths
    ]
    Path("source.txt").write_bytes("\r\n".join([*lines, ""]).encode())
    Path("flat").mkdir()
    for number, path in enumerate(sorted((images / "target").rglob("*.png"))):
        shutil.copy(path, f"flat/{99 - number}.png")
    run = fit_command("source.txt", "flat", "--data.image_root", images, *PAPER, steps=30)
    assert_same_weights(run, image_run)
    expected = [str(numbers[name]) for name in column(image_run / "predictions.csv")]
    assert column(run / "predictions.csv") == expected[::-1]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.txt", "my images/a b/a b_0.png first class\n\nmy images\\c\\c_0.png\tsecond\n"),
        ("list.csv", "label;path\nfirst class;my images/a b/a b_0.png\nsecond;my images/c/c_0.png"),
        ("bare.csv", "my images/a b/a b_0.png,first class\nmy images/c/c_0.png,second\n"),
    ],
)
def test_relative_lists_with_spaces(name, text):
    write_images(Path("data/my images"), 1, classes=["a b", "c"])
    Path("data", name).write_text(text)
    # A root that was set for another list does not get in the way.
    domain = read(f"data/{name}", ReadOptions(image_shape=(3, 8, 8), image_root="elsewhere"))
    assert list(domain.labels) == ["first class", "second"]
    assert domain.rows.take(np.arange(2)).isfinite().all()


def test_list_problems_are_explained(images):
    Path("list.txt").write_text("/gone/red/red_0.png 1\n/gone/red/red_1.png\n")
    with pytest.raises(InputError, match=r"/gone/red/red_0.png.*image_root"):
        read("list.txt", OPTIONS)
    with pytest.raises(InputError, match="line 2 has no label"):
        read("list.txt", ReadOptions(image_root=str(images / "source")))


def listed(name, prefix, folder, numbers=(0, 1, 2)):
    """Write a list file of a folder's images with numbers for classes, and return its name."""
    paths = sorted(Path(folder).rglob("*.png"))
    labels = dict(zip(("blue", "green", "red"), numbers, strict=True))
    lines = (
        f"{prefix}{path.parent.name}/{path.name} {labels[path.parent.name]}\n" for path in paths
    )
    Path(name).write_text("".join(lines))
    return name


def test_a_target_list_never_reads_the_sources_images():
    for folder in ("day", "Real Night"):
        write_images(Path("data", folder), 2)
    far = [listed(f"{name}.txt", f"/pc/{name}/", "data/day") for name in ("day", "Real_Night")]
    near = [listed(f"{name}.txt", "", "data/day") for name in "st"]
    for data in (
        PairedDataModule(*far, image_root="data/day"),
        PairedDataModule(*near, image_root="data/day", target_image_root="data/Real Night"),
    ):
        assert all("Real Night" in path for path in data.domain("target").rows.paths)
    with pytest.raises(InputError, match=r"same images.*target_image_root"):
        PairedDataModule(*near, image_root="data/day").setup("fit")


def test_lists_that_number_their_folders_differently(images):
    lists = (
        listed(f"{n}.txt", f"{images}/{n}/", images / n, x)
        for n, x in (("source", "012"), ("target", "201"))
    )
    with pytest.warns(InputWarning, match="matched by name"):
        assert list(PairedDataModule(*lists).domain("target").labels[::6]) == list("012")


def test_a_list_of_paths_with_labels(images):
    paths = sorted((images / "source").rglob("*.png"))
    data = PairedDataModule((paths, [path.parent.name for path in paths]), paths[:5], image_size=8)
    assert data.schema.outputs == ["blue", "green", "red"]
    assert len(data.split("target")) == 5


def test_a_flat_split_is_no_class():
    write_images(Path("set/train"), 1)
    write_images(Path("set"), 2, classes=["test"])
    with pytest.raises(InputError, match=r"splits test, train.*set/train"):
        read("set", ReadOptions())


def test_a_turned_tiff_and_further_pages():
    pixels = np.arange(24, dtype="uint8").reshape(4, 6) * 10
    Image.fromarray(pixels).save("turned.tif", tiffinfo={274: 6})
    loaded = read("turned.tif", ReadOptions(image_shape=(1, 6, 4))).rows.take(np.arange(1))
    np.testing.assert_allclose(255 * loaded[0, 0], np.rot90(pixels, -1), atol=0.01)
    Image.fromarray(pixels).save("two.tif", save_all=True, append_images=[Image.fromarray(pixels)])
    with pytest.warns(InputWarning, match="several pages"):
        read("two.tif", ReadOptions()).rows.take(np.arange(1))


def test_a_cut_download_is_named_and_fetched_again(monkeypatch):
    content = bz2.compress(("1 " + " ".join(f"{n}:0" for n in range(1, 257)) + "\n").encode())
    Path("usps.bz2").write_bytes(content[:30])
    with pytest.raises(InputError, match=r"usps.bz2 is cut short"):
        read_digits("usps", Path(), train=True, download=False)
    monkeypatch.setattr(
        "torchvision.datasets.usps.download_url",
        lambda *_, **__: Path("usps.bz2").write_bytes(content),
    )
    assert len(read_digits("usps", Path(), train=True, download=True)) == 1


def test_a_dataset_is_named_by_its_class_to_idx():
    class Reversed(ImageFolder):
        def find_classes(self, root):
            return ["blue", "green", "red"], {"blue": 2, "green": 1, "red": 0}

    write_images(Path("s"), 1)
    assert list(read(Reversed("s"), ReadOptions()).labels) == ["blue", "green", "red"]


def test_a_folder_of_domains_is_refused_unless_they_are_the_classes(images):
    with pytest.raises(InputError, match=r"same subfolders.*label_column=0"):
        PairedDataModule(images, images / "target").setup("fit")
    assert PairedDataModule(images, label_column=0).schema.outputs == ["source", "target"]


def test_a_list_takes_the_folder_that_holds_its_images():
    write_images(Path("set"), 3)
    Path("set/lists/red").mkdir(parents=True)
    shutil.copy("set/blue/blue_0.png", "set/lists/red/red_0.png")
    text = "".join(f"{x.parent.name}/{x.name} 0\n" for x in sorted(Path("set").glob("*/*.png")))
    Path("set/lists/all.txt").write_text(text)
    assert not any("lists" in x for x in read("set/lists/all.txt", ReadOptions()).rows.paths)
    Path("set/lists/here.txt").write_text("set/red/red_0.png 0\n")
    with pytest.raises(InputError, match="image_root"):
        read("set/lists/here.txt", ReadOptions())


def test_a_folder_of_recordings_is_explained():
    Path("s/dog").mkdir(parents=True)
    Path("s/dog/bark.WAV").touch()
    with pytest.raises(InputError, match=r"audio files, such as dog/bark.WAV.*\.npz"):
        read("s", OPTIONS)


def numbered_list(name, *classes):
    """Write a folder of images for each class, and a list that numbers them in this order."""
    write_images(Path(name), 2, classes=classes)
    paths = sorted(Path(name).rglob("*.png"))
    lines = [f"{path} {classes.index(path.parent.name)}\n" for path in paths]
    Path(f"{name}.txt").write_text("".join(lines))
    return f"{name}.txt"


def folders_and_labels(domain):
    folders = [Path(path).parent.name for path in domain.rows.paths]
    return set(zip(folders, domain.labels, strict=True))


def test_a_target_list_with_a_further_folder_is_matched_by_name():
    source = numbered_list("a", "cat", "dog")
    target = numbered_list("b", "bird", "cat", "dog")
    with pytest.warns(InputWarning, match="matched by name"):
        domain = PairedDataModule(source, target).domain("target")
    assert folders_and_labels(domain) == {("bird", "bird"), ("cat", "0"), ("dog", "1")}


def test_a_partly_labelled_table_of_images_is_matched_by_name():
    source = numbered_list("a", "cat", "dog")
    write_images(Path("b"), 2, classes=("cat", "dog"))
    lines = "path,label", "b/cat/cat_0.png,1", "b/cat/cat_1.png,", "b/dog/dog_0.png,0"
    Path("b.csv").write_text("\n".join(lines))
    with pytest.warns(InputWarning, match="matched by name"):
        domain = PairedDataModule(source, "b.csv").domain("target")
    assert domain.labels.tolist() == ["0", None, "1"]


def test_each_source_list_is_matched_to_all_before_it():
    sources = [
        numbered_list("a", "cat", "dog"),
        numbered_list("b", "cat", "dog", "fox"),
        numbered_list("c", "fox", "bird"),
    ]
    data = PairedDataModule(sources, numbered_list("target", "bird", "fox"))
    with pytest.warns(InputWarning, match="matched by name"):
        source, target = data.domain("source"), data.domain("target")
    assert folders_and_labels(source) == {("cat", "0"), ("dog", "1"), ("fox", "2"), ("bird",) * 2}
    assert folders_and_labels(target) == {("fox", "2"), ("bird", "bird")}
    assert data.schema.outputs == ["0", "1", "2", "bird"]


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (("cat", "dog"), ("cat", "fox"), "label 1 to the folder 'fox'"),
        (("1", "2"), ("0", "1", "2"), "folder '0' cannot be matched"),
    ],
)
def test_lists_whose_folders_leave_a_class_in_doubt_are_refused(first, second, message):
    with pytest.raises(InputError, match=message):
        PairedDataModule([numbered_list("a", *first), numbered_list("b", *second)]).setup()


def test_lists_that_share_no_folder_keep_their_labels():
    data = PairedDataModule(numbered_list("a", "cat", "dog"), numbered_list("b", "Katze", "Hund"))
    assert folders_and_labels(data.domain("target")) == {("Katze", "0"), ("Hund", "1")}


def image_folder(name, *classes):
    write_images(Path(name), 1, classes=classes)
    return ImageFolder(name)


def test_the_parts_of_a_concat_dataset_are_matched_by_their_class_names():
    both = image_folder("a", "cat", "dog") + image_folder("b", "bird", "cat", "dog")
    assert read(both, OPTIONS).labels.tolist() == ["cat", "dog", "bird", "cat", "dog"]
    nested = Subset(both, [3, 2]) + image_folder("c", "fox")
    assert read(nested, OPTIONS).labels.tolist() == ["cat", "bird", "fox"]


def test_a_concat_dataset_whose_classes_cannot_be_matched_is_refused():
    pets = image_folder("a", "cat", "dog")
    unnamed = ImageFolder("a", target_transform=lambda label: 1 - label)
    for other in (image_folder("b", "0", "1"), image_folder("c", "bird", "cat") + unnamed):
        with pytest.raises(InputError, match="cannot be matched by name"):
            read(pets + other, OPTIONS)
