"""Print the mean absolute errors on Wine Quality of two baselines that need no network.

Usage: python benchmarks/wine_baselines.py FOLDER

FOLDER holds winequality-red.csv and winequality-white.csv. Each baseline learns the quality of one
colour of wine, and is scored on the other.
"""

import sys
from pathlib import Path

import pandas as pd
from common.markdown import print_table
from sklearn.base import BaseEstimator
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import Ridge


def main(folder: Path) -> None:
    red = pd.read_csv(folder / "winequality-red.csv")
    white = pd.read_csv(folder / "winequality-white.csv")
    models = {"source mean": DummyRegressor(), "ridge": Ridge()}

    rows = []
    for name, model in models.items():
        red_to_white = target_error(model, source=red, target=white)
        white_to_red = target_error(model, source=white, target=red)
        mean = (red_to_white + white_to_red) / 2
        rows.append([name, f"{red_to_white:.3f}", f"{white_to_red:.3f}", f"{mean:.3f}"])
    print_table(["method", "red → white", "white → red", "mean"], rows)


def target_error(model: BaseEstimator, source: pd.DataFrame, target: pd.DataFrame) -> float:
    """Fit a model on the source, and return its mean absolute error on the target."""
    model.fit(source.drop(columns="quality"), source.quality)
    predictions = model.predict(target.drop(columns="quality"))
    return (predictions - target.quality).abs().mean()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
