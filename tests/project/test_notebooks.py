"""The notebooks run, meet their own assertions and draw, and are saved with clean outputs."""

import io
import re

import matplotlib
import matplotlib.pyplot as plt
import nbformat
import pytest

from tests.examples import restored_lightning_log_level
from tests.helpers import ROOT

#: A notebook names each length of training in a constant ``*_STEPS``, which is cut to this.
SHORT_STEPS = 10
MAX_FILE_BYTES = 250_000
#: A path that starts at the root, at a home folder or at a Windows drive.
ABSOLUTE_PATH = re.compile(r"(?<![\w./<])~?/[\w.-]+/|\b[A-Z]:\\")

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def code_cells(path):
    notebook = nbformat.read(path, as_version=4)
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def saved_outputs(path):
    return [output for cell in code_cells(path) for output in cell.outputs]


def text_of(output):
    """Return all that an output shows, except for pictures."""
    texts = [output.get("text", "")]
    for media_type, content in output.get("data", {}).items():
        if media_type.startswith("text/"):
            texts.append(content)
    return "\n".join(texts)


def shorten_steps(namespace):
    """Cut the constants that ``adapt_model``, plain loops and Trainers take their length from."""
    for name in namespace:
        if name.endswith("_STEPS"):
            namespace[name] = SHORT_STEPS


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
@pytest.mark.filterwarnings("ignore:The network does no better")  # Its training is cut short.
@pytest.mark.filterwarnings("ignore:__array__ implementation")  # Matplotlib is given tensors.
@each_notebook
def test_notebook_runs_and_draws(path):
    """The cells are plain Python, so they run here, without the start-up of a kernel."""
    matplotlib.use("agg")
    plt.close("all")
    namespace = {"__name__": "notebook"}
    pictures = []
    with restored_lightning_log_level():
        for cell in code_cells(path):
            exec(cell.source, namespace)
            shorten_steps(namespace)
            pictures += rendered_figures()
    assert any(picture.startswith(b"\x89PNG") for picture in pictures)


@each_notebook
def test_saved_notebook_was_run_from_top_to_bottom(path):
    counts = [cell.execution_count for cell in code_cells(path)]
    assert counts == list(range(1, len(counts) + 1)), "Run 'make notebooks'."


@each_notebook
def test_saved_notebook_has_its_outputs(path):
    for cell in code_cells(path):
        if "print(" in cell.source and "def " not in cell.source:
            assert cell.outputs, cell.source
        if "plt.subplots(" in cell.source:
            assert any("image/png" in output.get("data", {}) for output in cell.outputs)
    assert saved_outputs(path)


@each_notebook
def test_saved_notebook_shows_no_error_warning_or_progress_bar(path):
    for output in saved_outputs(path):
        assert output.output_type != "error", output.evalue
        assert output.get("name") != "stderr", output.text
        assert "\r" not in text_of(output)  # A progress bar redraws its line with this.


@each_notebook
def test_saved_notebook_shows_no_absolute_path(path):
    for output in saved_outputs(path):
        assert not ABSOLUTE_PATH.search(text_of(output))


@each_notebook
def test_saved_notebook_is_small(path):
    assert path.stat().st_size < MAX_FILE_BYTES
