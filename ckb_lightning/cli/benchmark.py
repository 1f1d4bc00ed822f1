"""``ckb benchmark``."""

from argparse import ArgumentParser

from ckb_lightning.cli.console import quieten_lightning
from ckb_lightning.runs.benchmark import Benchmark


def run(args: list[str]) -> None:
    options, shared = _parser().parse_known_args(args[1:])
    quieten_lightning()
    Benchmark(**vars(options), args=shared).run()


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        "ckb benchmark",
        description="Run tasks x methods x seeds. Every other option goes to each 'ckb fit', as in "
        "--config benchmark/office31 --data.root DIR. Run it again to resume or to add runs.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--tasks", nargs="+", metavar="SOURCE:TARGET", help="domains or paths (default: all)")
    add("--methods", nargs="+", default=["source_only", "ckb", "ckb_mmd"], help="names or files")
    add("--seeds", nargs="+", type=int, default=[0, 1, 2], help="default: 0 1 2")
    add("--lambdas", nargs="+", type=float, default=[None], help="a grid of alignment weights")
    add("--epsilons", nargs="+", type=float, default=[None], help="a grid of regularisers")
    add("--output", default="runs/benchmark", help="the folder (default: runs/benchmark)")
    add("--keep_checkpoints", action="store_true", help="of finished runs too")
    return parser
