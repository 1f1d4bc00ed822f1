"""Check a GPU with no download: each precision, the loss's speed, fits, a resume and an export.

Usage: python benchmarks/gpu_check.py [DEVICE]

It prints a table for docs/gpus.md, and fails if a check does. DEVICE is cuda, or cpu to try it out.
"""

import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from common.fits import TRAINING_ONLY, fit_quietly, predict_probabilities, silence_messages
from common.markdown import print_table
from common.timing import median_times
from lightning import Trainer
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from ckb_lightning import CKBClassifier, CKBLoss, PairedDataModule
from ckb_lightning.export import export
from ckb_lightning.functional import Solver, conditional_kernel_bures, entropy, mmd
from ckb_lightning.runs.run import Run

#: The solvers of the conditional kernel Bures (CKB) loss.
SOLVERS: tuple[Solver, ...] = ("exact", "iterative")
#: The samples a domain on which the loss is checked.
LOSS_BATCH_SIZE = 128
#: The width of the features on which the loss is checked.
LOSS_WIDTH = 512
#: The number of classes with which the loss is checked.
LOSS_CLASSES = 31
#: The rounds for which the loss is timed.
LOSS_ROUNDS = 20
#: Under autocast, the gradient's error relative to float32's must be below this.
MAX_GRADIENT_ERROR = 1e-3

#: The Trainer's name for float32, which the other precisions are compared with.
FULL_PRECISION = "32-true"
#: The Trainer's names for the mixed precisions.
MIXED_PRECISIONS = ("bf16-mixed", "16-mixed")
#: The steps of each fit.
FIT_STEPS = 100
#: The step at which a fit saves the checkpoint that is resumed.
CHECKPOINT_STEP = 60
#: Every fit's accuracy must be above this.
MIN_ACCURACY = 0.9
#: A fit in mixed precision must lose less accuracy than this against float32.
MAX_ACCURACY_LOSS = 0.02
#: A resumed or exported model's probabilities must be closer than this to the original's.
MAX_PROBABILITY_GAP = 0.01

#: The classes of the random images.
N_IMAGE_CLASSES = 10
#: The random images fill this many batches.
N_IMAGE_BATCHES = 10
#: The bare loop's learning rate.
LEARNING_RATE = 1e-4
#: The factor on the target's entropy in the paper's objective.
ENTROPY_WEIGHT = 0.05


class Check(NamedTuple):
    """A row of the table. One that only reports a speed always passes."""

    name: str
    result: str
    passed: bool = True


class Workload(NamedTuple):
    """The images a domain in a step, their side in pixels, and the number of steps to time."""

    batch_size: int
    image_size: int
    steps: int


#: The training that is timed on a GPU.
GPU_WORKLOAD = Workload(batch_size=40, image_size=224, steps=60)
#: A tiny one, to try the script on a CPU.
CPU_WORKLOAD = Workload(batch_size=2, image_size=32, steps=4)


def main(device: str = "cuda") -> None:
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("There is no CUDA GPU. To try the checks on the CPU, pass cpu.")

    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        checks = [*check_loss(device), *check_fits(device, folder), *measure_throughput(device)]

    rows = []
    for check in checks:
        verdict = "yes" if check.passed else "NO"
        rows.append([check.name, check.result, verdict])
    title = torch.cuda.get_device_name() if device == "cuda" else device
    print_table([title, "found", "passed"], rows)

    if not all(check.passed for check in checks):
        sys.exit(1)


def check_loss(device: str) -> Iterator[Check]:
    """Check each solver's gradient under autocast against the exact one, and time each solver."""
    source, target = torch.randn(2, LOSS_BATCH_SIZE, LOSS_WIDTH, device=device).tanh()
    source_labels = torch.arange(LOSS_BATCH_SIZE, device=device) % LOSS_CLASSES
    target_logits = torch.randn(LOSS_BATCH_SIZE, LOSS_CLASSES, device=device)

    def target_gradient(solver: Solver, autocast_dtype: torch.dtype | None = None) -> Tensor:
        features = target.clone().requires_grad_()
        with torch.autocast(device, autocast_dtype, enabled=autocast_dtype is not None):
            loss = CKBLoss(solver=solver)(source, features, source_labels, target_logits.softmax(1))
        return torch.autograd.grad(loss, features)[0]

    exact = target_gradient("exact")
    for solver in SOLVERS:
        for dtype in (torch.bfloat16, torch.float16):
            difference = target_gradient(solver, dtype) - exact
            error = float(difference.norm() / exact.norm())
            name = f"Gradient's error, {solver} solver under {dtype}"
            yield Check(name, f"{error:.0e}", passed=error < MAX_GRADIENT_ERROR)

    steps = {str(solver): partial(target_gradient, solver) for solver in SOLVERS}
    for solver_name, seconds in median_times(steps, LOSS_ROUNDS, device).items():
        name = f"The loss at {LOSS_BATCH_SIZE} samples, {solver_name} solver"
        yield Check(name, f"{1000 * seconds:.1f} ms")


def check_fits(device: str, folder: str) -> Iterator[Check]:
    """Check the accuracy of the paper's method in each precision, and a resume and an export."""
    source, target, labels = draw_shifted_classes()

    def fit(precision: str, **settings: Any) -> Run:
        checkpoint = ModelCheckpoint(
            dirpath=folder, filename=precision, every_n_train_steps=CHECKPOINT_STEP
        )
        trainer = {
            "accelerator": device,
            "devices": 1,
            "precision": precision,
            "max_steps": FIT_STEPS,
            "callbacks": [checkpoint],
        }
        return fit_quietly(
            "method/ckb_mmd",  # The shipped config of the paper's method.
            folder=folder,
            seed=None,
            trainer=trainer,
            source=(source, labels),
            target=(target, labels),
            **settings,
        )

    runs = {precision: fit(precision) for precision in (FULL_PRECISION, *MIXED_PRECISIONS)}
    full_accuracy = runs[FULL_PRECISION].summary["scores"]["test/accuracy"]
    required_accuracy = max(full_accuracy - MAX_ACCURACY_LOSS, MIN_ACCURACY)
    for precision, run in runs.items():
        accuracy = run.summary["scores"]["test/accuracy"]
        passed = accuracy > required_accuracy
        yield Check(f"Accuracy in {precision}", f"{accuracy:.1%}", passed)

    original_run = runs[FULL_PRECISION]
    expected = predict_probabilities(original_run, target)

    resumed_run = fit(FULL_PRECISION, ckpt_path=f"{folder}/{FULL_PRECISION}.ckpt")
    resumed = predict_probabilities(resumed_run, target)
    yield compare_probabilities("A resumed run", resumed, expected)

    exported_path = export(original_run.model, f"{folder}/model.pt2")[0]  # It lists what it wrote.
    exported_model = torch.export.load(exported_path).module()
    yield compare_probabilities("The export", exported_model(target), expected)


def draw_shifted_classes(
    n_rows: int = 600, n_classes: int = 5, width: int = 32, offset: float = 2
) -> tuple[Tensor, Tensor, Tensor]:
    """Return a source of Gaussian classes, a target that is moved, and the labels of both."""
    labels = torch.arange(n_rows) % n_classes
    centres = torch.randn(n_classes, width)
    source = centres[labels] + torch.randn(n_rows, width)
    target = centres[labels] + torch.randn(n_rows, width) + offset
    return source, target, labels


def compare_probabilities(name: str, probabilities: Tensor, expected: Tensor) -> Check:
    gap = float((probabilities - expected).abs().max())
    passed = gap < MAX_PROBABILITY_GAP
    return Check(f"{name}, largest gap in a probability", f"{gap:.0e}", passed)


def measure_throughput(device: str) -> Iterator[Check]:
    """Time the paper's step on a ResNet-50 with random weights, from images held in memory."""
    workload = GPU_WORKLOAD if device == "cuda" else CPU_WORKLOAD
    n_images = N_IMAGE_BATCHES * workload.batch_size
    images = torch.rand(n_images, 3, workload.image_size, workload.image_size)
    labels = torch.arange(n_images) % N_IMAGE_CLASSES
    model = CKBClassifier(backbone="resnet50", pretrained=False, warmup=0, batch_norm="mixed")

    step_ends = train_with_trainer(model, images, labels, workload, device)
    yield Check("ResNet-50, images a second", images_per_second(step_ends, workload))

    step_ends = train_in_bare_loop(model, images, labels, workload, device)
    name = "The same in a bare loop, from images on the device"
    yield Check(name, images_per_second(step_ends, workload))


def train_with_trainer(
    model: CKBClassifier, images: Tensor, labels: Tensor, workload: Workload, device: str
) -> list[float]:
    """Train under Lightning from 8-bit pixels, and return the time at which each step ended."""
    pixels = (255 * images).byte().numpy()
    # The target is the same images in reverse order, with no labels.
    data = PairedDataModule(
        (pixels, labels), pixels[::-1], workload.batch_size, image_size=workload.image_size
    )

    step_ends = []
    clock = LambdaCallback(on_train_batch_end=lambda *_: step_ends.append(time.perf_counter()))
    trainer = Trainer(
        accelerator=device,
        devices=1,
        precision="bf16-mixed",
        max_steps=workload.steps,
        callbacks=clock,
        **TRAINING_ONLY,
    )
    trainer.fit(model, data)
    return step_ends


def train_in_bare_loop(
    model: CKBClassifier, images: Tensor, labels: Tensor, workload: Workload, device: str
) -> list[float]:
    """Train the model's network in plain PyTorch, and return the time at which each step ended."""
    network = model.network.to(device).train()
    optimizer = torch.optim.Adam(network.parameters(), LEARNING_RATE, fused=True)
    images = images.to(device)
    labels = labels.to(device)

    step_ends = []
    for _ in range(workload.steps):
        source_rows, target_rows = torch.randint(
            len(images), (2, workload.batch_size), device=device
        )
        # ``stages`` gives the backbone's embeddings, the bottleneck's features, and the logits.
        with torch.autocast(device, torch.bfloat16):
            _, source, source_logits = network.stages(images[source_rows])
            _, target, target_logits = network.stages(images[target_rows])
        source_labels = one_hot(labels[source_rows], N_IMAGE_CLASSES).float()
        soft_labels = target_logits.float().softmax(1)

        loss = cross_entropy(source_logits.float(), labels[source_rows])
        loss = loss + ENTROPY_WEIGHT * entropy(target_logits)
        loss = loss + conditional_kernel_bures(source, target, source_labels, soft_labels)
        loss = loss + mmd(source_labels, soft_labels)

        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step_ends.append(time.perf_counter())
    return step_ends


def images_per_second(step_ends: list[float], workload: Workload) -> str:
    """Return the rate of both domains' images together, without the first third of the steps."""
    timed_ends = step_ends[workload.steps // 3 :]
    seconds_per_step = (timed_ends[-1] - timed_ends[0]) / (len(timed_ends) - 1)
    return f"{2 * workload.batch_size / seconds_per_step:.0f}"


if __name__ == "__main__":
    silence_messages()
    main(*sys.argv[1:])
