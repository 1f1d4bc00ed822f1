"""The recommended recipe with one part left out at a time.

Usage: python benchmarks/ablations.py FOLDER
It writes a method config for each, to run with this folder on PYTHONPATH.
"""

import copy
import sys
from pathlib import Path

import yaml
from torch import Tensor

from ckb_lightning.cli.configs import find_config
from ckb_lightning.losses import NeighbourTerm
from ckb_lightning.losses._survey import Survey, survey


class WithoutCentres(NeighbourTerm):
    _centre_share = 0.0


class WithoutNeighbours(NeighbourTerm):
    _neighbour_share = 0.0


class WithoutSurvey(NeighbourTerm):
    """Never finds label shift, and so gives the survey's labels no weight."""

    _trusts_survey = False

    @staticmethod
    def _survey(source: Tensor, classes: Tensor, target: Tensor, source_shares: Tensor) -> Survey:
        return survey(source, classes, target, source_shares)._replace(shift=0.0)


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    recipe = yaml.safe_load(find_config("method/recommended").read_text())
    changes = {
        "without_ckb": ("ckb", {"init_args": {"weight": 0.0}}),
        "without_mcc": ("mcc", {"init_args": {"weight": 0.0}}),
        "without_centres": ("neighbours", {"class_path": "ablations.WithoutCentres"}),
        "without_neighbours": ("neighbours", {"class_path": "ablations.WithoutNeighbours"}),
        "without_survey": ("neighbours", {"class_path": "ablations.WithoutSurvey"}),
    }
    for name, (term, change) in changes.items():
        config = copy.deepcopy(recipe)
        config["model"]["losses"][term] |= change
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(config, sort_keys=False))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
