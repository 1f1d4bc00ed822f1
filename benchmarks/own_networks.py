"""Compares ``adapt_model`` with plain baselines, on networks that have learnt a source.

Usage: python benchmarks/own_networks.py DATA SUITE [--networks ...] [--methods ...] [--seeds ...]

Every method goes on from the same trained network for the same number of steps, except ``ckb_fit``,
which starts afresh and gets the steps of both stages. The table has each pair's mean score over the
seeds. Its last row is the mean over the pairs, with its deviation over the seeds.
``common/own_network_cases.py`` has the suites. That of several labels needs transformers.
"""

from argparse import ArgumentParser, Namespace
from itertools import islice, product
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import torch
from common.fits import fit_in_temporary_folder, target_accuracy
from common.markdown import print_table
from common.own_network_cases import IMAGE_SIDE, SUITES, Case, load_case
from common.pool import add_pool_arguments, load_or_measure, run_jobs
from common.small_networks import endless, train
from torch import Tensor, nn

import ckb_lightning
from ckb_lightning.functional import entropy
from ckb_lightning.storage.files import atomic_write

METHODS = ["source_only", "target_statistics", "ckb_loss", "ckb_fit", "adapt_model", "no_source"]
#: The baselines go on at this fraction of the rate at which the network learnt the source.
FURTHER_RATE = 1 / 3
#: Batch norm's statistics of the target are taken from this many batches.
STATISTICS_BATCHES = 30
#: The paper's weight of the target's entropy.
ENTROPY_WEIGHT = 0.05


class Job(NamedTuple):
    """One method on one case with one seed."""

    data: Path
    output: Path
    case: str
    seed: int
    method: str

    def path(self, name: str) -> Path:
        return self.output / self.case.replace(":", "_") / f"{self.seed}_{name}"


def main() -> None:
    options = parse_arguments()
    networks, pairs = SUITES[options.suite]
    for network in options.networks or networks:
        cases = [f"{options.suite}:{network}:{pair}" for pair in options.pairs or pairs]
        jobs = [
            Job(options.data, options.output, case, seed, method)
            for method, seed, case in product(options.methods, options.seeds, cases)
        ]
        print_results(network, run_jobs(run_job, jobs, options.jobs))


def parse_arguments() -> Namespace:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--networks", nargs="+", help="by default, all of the suite's")
    parser.add_argument("--pairs", nargs="+", help="as SET:SOURCE:TARGET; by default, the suite's")
    default_methods = ["source_only", "target_statistics", "adapt_model"]
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=default_methods)
    add_pool_arguments(parser, output="runs/own_networks")
    return parser.parse_args()


def print_results(network: str, results: pd.DataFrame) -> None:
    by_pair = results.pivot_table("score", "pair", "method", sort=False)
    by_seed = results.pivot_table("score", "seed", "method", sort=False)
    rows = [[pair, *scores.map("{:.1f}".format)] for pair, scores in by_pair.iterrows()]
    means = by_seed.mean().map("{:.1f}".format)
    if len(by_seed) > 1:
        means += by_seed.std().map(" ± {:.1f}".format)
    print_table([network, *by_pair.columns], [*rows, ["Mean", *means]])


def run_job(job: Job) -> dict[str, object]:
    figures = load_or_measure(job.path(f"{job.method}.json"), lambda: {"score": measure(job)})
    pair = job.case.split(":", 2)[2]
    return {"pair": pair, "seed": job.seed, "method": job.method, **figures}


def measure(job: Job) -> float:
    """Return the target's score after one method."""
    torch.set_flush_denormal(True)  # Tiny numbers slow a CPU down.
    torch.manual_seed(job.seed)
    case = load_case(job.data, job.case, cache=job.output)
    if job.method == "ckb_fit":
        return fit_with_backbone(job, case)

    network = case.network
    learn_source(case, job.path("trained.pt"), case.source_steps, case.learning_rate)
    torch.manual_seed(job.seed + 1000)
    if job.method in ("adapt_model", "no_source"):
        source = case.source if job.method == "adapt_model" else None
        network = ckb_lightning.adapt_model(
            network, source, case.target, task=case.task, steps=case.further_steps, verbose=False
        )
    elif job.method == "ckb_loss":
        learn_with_ckb_loss(case)
    else:
        rate = FURTHER_RATE * case.learning_rate
        learn_source(case, job.path("further.pt"), case.further_steps, rate)

    if job.method in ("target_statistics", "ckb_loss"):
        torch.optim.swa_utils.update_bn(islice(endless(case.target), STATISTICS_BATCHES), network)
    with torch.no_grad():
        outputs = [network.eval()(inputs) for inputs in case.test.inputs.split(32)]
    return case.score(torch.cat(outputs), case.test.labels)


def learn_source(case: Case, path: Path, steps: int, learning_rate: float) -> None:
    """Train the case's network on the source, or load the weights that doing so once gave."""
    if path.exists():
        case.network.load_state_dict(torch.load(path))
        return

    batches = endless(case.source)

    def batch_loss() -> Tensor:
        inputs, labels = next(batches)
        return case.loss(case.network(inputs), labels)

    train(case.network, batch_loss, steps, learning_rate)
    with atomic_write(path) as temporary:
        torch.save(case.network.state_dict(), temporary)


def learn_with_ckb_loss(case: Case) -> None:
    """Go on training an ``nn.Sequential`` with the paper's CKB and entropy."""
    assert isinstance(case.network, nn.Sequential)
    body = case.network[:-1]
    head = case.network[-1]
    distance = ckb_lightning.CKBLoss()
    batches = zip(endless(case.source), endless(case.target), strict=True)

    def batch_loss() -> Tensor:
        (inputs, labels), target_inputs = next(batches)
        features = body(inputs)
        target_features = body(target_inputs)
        target_logits = head(target_features)
        ckb = distance(features, target_features, labels, target_logits.softmax(1))
        return case.loss(head(features), labels) + ckb + ENTROPY_WEIGHT * entropy(target_logits)

    train(case.network, batch_loss, case.further_steps, FURTHER_RATE * case.learning_rate)


def fit_with_backbone(job: Job, case: Case) -> float:
    """Return the accuracy of ``ckb fit --config fine_tune`` on a case of images."""
    set_name, source, target = job.case.split(":")[2:]
    run = fit_in_temporary_folder(
        "fine_tune",
        seed=job.seed,
        source=job.data / set_name / source,
        target=job.data / set_name / target,
        model={"backbone": "resnet18.a1_in1k"},
        data={"image_size": IMAGE_SIDE, "batch_size": case.source.batch_size, "num_workers": 0},
        trainer={"max_steps": case.source_steps + case.further_steps, "devices": 1},
    )
    return target_accuracy(run)


if __name__ == "__main__":
    main()
