"""Mean absolute errors on Wine Quality that need no network.

Usage: python benchmarks/wine_baselines.py FOLDER
"""

import sys
from pathlib import Path

import pandas as pd
from measuring import print_table
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import Ridge


def main(folder: Path) -> None:
    red, white = (pd.read_csv(folder / f"winequality-{name}.csv") for name in ("red", "white"))
    models = {"source mean": DummyRegressor(), "ridge": Ridge()}
    rows = []
    for name, model in models.items():
        errors = []
        for source, target in ((red, white), (white, red)):
            model.fit(source.drop(columns="quality"), source.quality)
            errors.append(
                (model.predict(target.drop(columns="quality")) - target.quality).abs().mean()
            )
        rows.append([name, *(f"{error:.3f}" for error in (*errors, sum(errors) / 2))])
    print_table(["method", "red → white", "white → red", "mean"], rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
