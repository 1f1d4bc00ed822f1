"""The notebooks run, meet their own assertions, and draw."""

import io

import matplotlib
import matplotlib.pyplot as plt
import nbformat
import pytest

from tests.examples import restored_lightning_log_level, shorten_trainers
from tests.helpers import ROOT


def rendered_figures():
    """Return each open figure as the bytes of a PNG file, and close it, as Jupyter does."""
    pictures = []
    for number in plt.get_fignums():
        picture = io.BytesIO()
        plt.figure(number).savefig(picture, format="png")
        pictures.append(picture.getvalue())
    plt.close("all")
    return pictures


@pytest.mark.slow
@pytest.mark.parametrize("name", ["1_adapt", "2_distance", "3_your_project"])
def test_notebook_runs_and_draws(name, monkeypatch):
    """The cells are plain Python, so they run here, without the start-up of a kernel."""
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)
    shorten_trainers(monkeypatch)
    matplotlib.use("agg")
    plt.close("all")
    namespace = {"__name__": "notebook"}
    pictures = []
    with restored_lightning_log_level():
        for cell in notebook.cells:
            if cell.cell_type == "code":
                exec(cell.source, namespace)
                pictures += rendered_figures()
    assert any(picture.startswith(b"\x89PNG") for picture in pictures)
