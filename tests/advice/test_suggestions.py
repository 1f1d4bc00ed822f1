"""The rows that ``ckb suggest`` asks to have labelled."""

import numpy as np
import pandas as pd
import pytest

from tests.helpers import ckb, clusters, fit_command, save, summary


@pytest.mark.slow
def test_a_second_round_of_suggestions_keeps_the_first_rounds_labels():
    inputs, true_labels = clusters([40] * 3, 1, 1)
    source = save("s.npz", *clusters([40] * 3, 0))
    np.savez("t.npz", features=inputs)
    run = fit_command(source, "t.npz")
    for count in (5, 10):
        file = run / "labels.csv"
        ckb("suggest", "--ckpt_path", run / "last.ckpt", "--count", 5, "--output", file)
        table = pd.read_csv(file)
        table.loc[:4, "label"] = true_labels.numpy()[table["item"][:5]]
        table.to_csv(file, index=False)
        run = fit_command(source, "t.npz", "--data.target_labels", file)
        assert summary(run)["rows"]["labelled"] == count
