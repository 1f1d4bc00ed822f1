"""The cases on which a user's own network is adapted: two loaders, a network and a score.

A case is named ``SUITE:NETWORK:SET:SOURCE:TARGET``. ``SUITES`` lists them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import timm
import torch
import torchvision
from PIL import Image
from sklearn.metrics import average_precision_score
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, TensorDataset

from ckb_lightning.own_networks.tasks import NetworkTaskName
from ckb_lightning.storage.files import atomic_write
from common.shift_tasks import load_task, read_task_list
from common.small_networks import Loss, PretrainedUNet, UNet, digit_network, perceptron

#: Images and masks are resized to the first side, and a network trains on crops of the second.
MASK_SIDE = 128
CROP_SIDE = 64
VOID = 255
#: The strength of the source loader's own change of colours.
RECOLOURING = 0.2
#: The side of the images that a ResNet classifies.
IMAGE_SIDE = 64
#: Each digit domain is cut to this many training images.
DIGIT_ROWS = 7000
#: The fraction of each digit's images that a target with the suffix "-skewed" keeps.
SKEWED_DIGITS = [0, 0.05, 1, 0.1, 0, 1, 0.3, 0.05, 1, 0]
TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def _both_ways(*pairs: str) -> list[str]:
    reversed_pairs = []
    for pair in pairs:
        name, source, target = pair.split(":")
        reversed_pairs.append(f"{name}:{target}:{source}")
    return sorted([*pairs, *reversed_pairs])


#: Each suite's kinds of network, and its pairs of domains.
SUITES = {
    "segmentation": (
        ["batch_norm", "group_norm", "pretrained"],
        _both_ways("retina_vessels:drive:chase", "camvid:day:dusk", "cracks:crackforest:deepcrack"),
    ),
    "multilabel": (
        ["linear", "perceptron"],
        _both_ways("intents:banking:hotels", "emotions:twitter:reddit"),
    ),
    "images": (
        ["resnet18"],
        [
            *("office10:webcam:amazon", "office10:amazon:webcam"),
            *("pacs:photo:cartoon", "pacs:art_painting:sketch"),
        ],
    ),
    "digits": (
        ["batch_norm", "no_norm"],
        [*_both_ways("digits:MNIST:USPS"), "digits:MNIST:USPS-skewed"],
    ),
    "vectors": (["batch_norm", "no_norm"], read_task_list("development")[::4]),
    "regression": (["batch_norm", "no_norm"], read_task_list("regression")),
}


class Rows(NamedTuple):
    """All of a domain's inputs, and their labels."""

    inputs: Tensor
    labels: Tensor


@dataclass
class Case:
    """What a user has, and how their result is scored.

    Attributes:
        task: The task's name, as ``adapt_model`` takes it.
        network: The network before it has learnt the source.
        source: Shuffled batches of inputs and labels.
        target: Shuffled batches of inputs.
        test: The rows to score on, which are the target's.
        loss: The user's loss on the source.
        score: Turns the outputs for ``test`` and its labels into a figure.
        learning_rate: Adam's rate when the network first learns the source.
        source_steps: The length of that training.
        further_steps: The length of each method that follows it.
    """

    task: NetworkTaskName
    network: nn.Module
    source: DataLoader[Any]
    target: DataLoader[Any]
    test: Rows
    loss: Loss
    score: Callable[[Tensor, Tensor], float]
    learning_rate: float
    source_steps: int
    further_steps: int


def load_case(data: Path, name: str, cache: Path) -> Case:
    """Return a case, with a new random network. Embeddings of texts are kept in ``cache``."""
    suite, kind, set_name, *domains = name.split(":")
    if suite == "segmentation":
        return _segmentation_case(data / "segmentation" / set_name, domains, kind)
    if suite == "multilabel":
        return _multilabel_case(data / "multilabel" / set_name, domains, kind, cache)
    if suite == "images":
        return _image_case(data / set_name, domains)
    if suite == "digits":
        return _digit_case(data / set_name, domains, kind)
    return _vector_case(data, ":".join([set_name, *domains]), kind)


def _segmentation_case(folder: Path, domains: list[str], kind: str) -> Case:
    source, target = (_read_masks(folder / domain) for domain in domains)
    n_classes = len((folder / "classes.txt").read_text().split())
    pixel_counts = source.labels[source.labels != VOID].bincount(minlength=n_classes)
    class_weights = pixel_counts.clamp_min(1).float() ** -0.5

    is_pretrained = kind == "pretrained"
    return Case(
        "segmentation",
        PretrainedUNet(n_classes) if is_pretrained else UNet(n_classes, kind == "batch_norm"),
        source=_loader(_Crops(source, is_source=True), batch_size=8),
        target=_loader(_Crops(target, is_source=False), batch_size=8),
        test=target,
        loss=nn.CrossEntropyLoss(class_weights, ignore_index=VOID),
        score=_mean_iou,
        learning_rate=1e-3 if is_pretrained else 3e-3,
        source_steps=400,
        further_steps=200,
    )


def _multilabel_case(folder: Path, domains: list[str], kind: str, cache: Path) -> Case:
    source, target = (_embed_texts(folder / f"{domain}.csv", cache) for domain in domains)
    sizes = source.inputs.shape[1], source.labels.shape[1]
    is_linear = kind == "linear"
    return Case(
        "multilabel",
        nn.Linear(*sizes) if is_linear else perceptron(*sizes),
        *_loaders(source, target, batch_size=64),
        test=target,
        loss=nn.BCEWithLogitsLoss(),
        score=lambda logits, labels: 100 * average_precision_score(labels, logits),
        learning_rate=1e-2 if is_linear else 3e-3,
        source_steps=600,
        further_steps=400,
    )


def _image_case(folder: Path, domains: list[str]) -> Case:
    source, target = (_read_images(folder / domain) for domain in domains)
    n_classes = len(source.labels.unique())
    network: Any = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=n_classes)
    return Case(
        "classification",
        network.to(memory_format=torch.channels_last),
        *_loaders(source, target, batch_size=16),
        test=target,
        loss=nn.CrossEntropyLoss(),
        score=_accuracy,
        learning_rate=1e-3,
        source_steps=150,
        further_steps=100,
    )


def _digit_case(folder: Path, domains: list[str], kind: str) -> Case:
    source, target = (_read_digits(folder, domain, train=True) for domain in domains)
    return Case(
        "classification",
        digit_network(has_batch_norm=kind == "batch_norm"),
        *_loaders(source, target, batch_size=64),
        test=_read_digits(folder, domains[1], train=False),
        loss=nn.CrossEntropyLoss(),
        score=_accuracy,
        learning_rate=3e-3,
        source_steps=600,
        further_steps=400,
    )


def _vector_case(data: Path, task: str, kind: str) -> Case:
    source, target = (Rows(*map(torch.as_tensor, domain)) for domain in load_task(data, task))
    scale = source.inputs.std()  # Columns that share a unit may still be far from unit size.
    source = source._replace(inputs=source.inputs / scale)
    target = target._replace(inputs=target.inputs / scale)

    is_regression = source.labels.is_floating_point()
    n_outputs = int(source.labels.max()) + 1
    if is_regression:  # The labels are standardised by the source's, so errors are comparable.
        n_outputs = 1
        std, mean = torch.std_mean(source.labels.reshape(len(source.labels), -1)[:, 0])
        source, target = (
            Rows(inputs, ((labels.reshape(len(labels), -1)[:, :1] - mean) / std).float())
            for inputs, labels in (source, target)
        )
    return Case(
        "regression" if is_regression else "classification",
        perceptron(source.inputs.shape[1], n_outputs, has_batch_norm=kind == "batch_norm"),
        *_loaders(source, target, batch_size=min(64, len(source.labels), len(target.labels))),
        test=target,
        loss=nn.MSELoss() if is_regression else nn.CrossEntropyLoss(),
        score=_absolute_error if is_regression else _accuracy,
        learning_rate=3e-3,
        source_steps=600,
        further_steps=400,
    )


# Loaders


def _loader(dataset: Any, batch_size: int) -> DataLoader[Any]:
    return DataLoader(dataset, batch_size, shuffle=True, drop_last=True)


def _loaders(
    source: Rows, target: Rows, batch_size: int
) -> tuple[DataLoader[Any], DataLoader[Any]]:
    return _loader(TensorDataset(*source), batch_size), _loader(target.inputs, batch_size)


class _Crops(Dataset[Any]):
    """Random, randomly mirrored crops. The source's are recoloured, and come with their masks."""

    def __init__(self, rows: Rows, is_source: bool) -> None:
        self.rows = rows
        self.is_source = is_source

    def __len__(self) -> int:
        return len(self.rows.inputs)

    def __getitem__(self, index: int) -> Any:
        top, left = torch.randint(MASK_SIDE - CROP_SIDE + 1, (2,)).tolist()
        window = np.s_[index, ..., top : top + CROP_SIDE, left : left + CROP_SIDE]
        image = self.rows.inputs[window]
        mask = self.rows.labels[window]
        if torch.rand(()) < 0.5:
            image = image.flip(-1)
            mask = mask.flip(-1)
        if not self.is_source:
            return image

        contrast, brightness, *tints = RECOLOURING * (2 * torch.rand(5) - 1)
        image = (image + 1) / 2
        mean = image.mean()
        image = (image - mean) * (1 + contrast) + mean * (1 + brightness)
        image = image + torch.stack(tints).view(3, 1, 1) / 4
        return 2 * image.clamp(0, 1) - 1, mask


# Reading


def _resized(path: Path, side: int) -> np.ndarray:
    image = Image.open(path).convert("RGB")
    return np.asarray(image.resize((side, side), Image.Resampling.BILINEAR))


def _stack_pixels(paths: list[Path], side: int) -> Tensor:
    """Return images as (n, 3, side, side), from 0 to 1."""
    pixels = np.stack([_resized(path, side) for path in paths])
    return torch.from_numpy(pixels).movedim(-1, 1) / 255


def _read_masks(folder: Path) -> Rows:
    paths = sorted((folder / "images").iterdir())
    masks = []
    for path in paths:
        mask = Image.open(folder / "masks" / f"{path.stem}.png")
        masks.append(np.asarray(mask.resize((MASK_SIDE, MASK_SIDE), Image.Resampling.NEAREST)))
    return Rows(2 * _stack_pixels(paths, MASK_SIDE) - 1, torch.from_numpy(np.stack(masks)).long())


def _read_images(folder: Path) -> Rows:
    paths = sorted(folder.glob("*/*"))
    _, labels = np.unique([path.parent.name for path in paths], return_inverse=True)
    normalise = torchvision.transforms.Normalize(
        timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD
    )
    return Rows(normalise(_stack_pixels(paths, IMAGE_SIDE)), torch.from_numpy(labels))


def _read_digits(folder: Path, domain: str, train: bool) -> Rows:
    name, _, variant = domain.partition("-")
    dataset = getattr(torchvision.datasets, name)(folder, train=train)
    images = torch.as_tensor(dataset.data)[:DIGIT_ROWS, None] / 255
    images = functional.interpolate(images, 28, mode="bilinear")
    labels = torch.as_tensor(dataset.targets)[:DIGIT_ROWS]
    if not variant:
        return Rows(images, labels)

    draws = torch.rand(len(labels), generator=torch.Generator().manual_seed(0))
    is_kept = draws < torch.tensor(SKEWED_DIGITS)[labels]
    return Rows(images[is_kept], labels[is_kept])


@torch.no_grad()
def _embed_texts(path: Path, cache: Path) -> Rows:
    """Return a table's texts as a frozen encoder's mean states, with its columns of labels."""
    table = pd.read_csv(path, keep_default_na=False)
    texts = table.pop("text").tolist()
    labels = torch.tensor(table.to_numpy(), dtype=torch.float32)
    cached = cache / f"{path.stem}_embeddings.pt"
    if cached.exists():
        return Rows(torch.load(cached), labels)

    import transformers

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(TEXT_ENCODER)
    encoder = transformers.AutoModel.from_pretrained(TEXT_ENCODER)
    parts = []
    for start in range(0, len(texts), 32):
        tokens = tokenizer(
            texts[start : start + 32],
            padding=True,
            truncation=True,
            max_length=128,
            return_tensors="pt",
        )
        is_token = tokens["attention_mask"][..., None]
        parts.append((encoder(**tokens).last_hidden_state * is_token).sum(1) / is_token.sum(1))
    embeddings = torch.cat(parts)
    with atomic_write(cached) as temporary:
        torch.save(embeddings, temporary)
    return Rows(embeddings, labels)


# Scores


def _accuracy(logits: Tensor, labels: Tensor) -> float:
    return 100 * float((logits.argmax(1) == labels).float().mean())


def _absolute_error(values: Tensor, labels: Tensor) -> float:
    """Return the mean absolute error, in % of the deviation of the source's labels."""
    return 100 * float((values - labels).abs().mean())


def _mean_iou(logits: Tensor, masks: Tensor) -> float:
    """Return the mean IoU in %, without the background if there is only one other class."""
    n_classes = logits.shape[1]
    is_labelled = masks != VOID
    cells = masks[is_labelled] * n_classes + logits.argmax(1)[is_labelled]
    confusion = cells.bincount(minlength=n_classes**2).view(n_classes, n_classes)
    iou = confusion.diag() / (confusion.sum(0) + confusion.sum(1) - confusion.diag())
    if n_classes == 2:
        iou = iou[1:]
    return 100 * float(iou.nanmean())
