"""Every notebook's pair is in step and shows no data, and its parameters can be set."""

from contextlib import closing
from pathlib import Path

import jupytext
import nbformat
import pytest

from spdlib.grid.experiment import Notebook
from spdlib.grid.kernel import Kernel

ROOT = Path(__file__).resolve().parents[1]
SOURCES = sorted({file.with_suffix(".py") for file in ROOT.glob("notebooks/*.*")})
SOURCES += [file.with_suffix(".py") for file in ROOT.glob("examples/*.ipynb")]
each_notebook = pytest.mark.parametrize("file", SOURCES, ids=lambda file: file.stem)


def content(notebook):
    return [(cell.cell_type, cell.source, cell.metadata.get("tags")) for cell in notebook.cells]


@each_notebook
def test_pair_is_in_step_and_holds_no_output_of_data(file):
    source, paired = jupytext.read(file), jupytext.read(file.with_suffix(".ipynb"))
    assert content(paired) == content(source), "run `make notebooks`"
    assert source.metadata.kernelspec.name == paired.metadata.kernelspec.name == "python3"
    if "data_root" in Notebook(file).parameters:
        assert not any(cell.get("outputs") for cell in paired.cells), "clear the outputs"


@pytest.fixture(scope="module")
def kernel():
    with closing(Kernel()) as kernel:
        yield kernel


@each_notebook
def test_an_override_takes_effect(file, kernel, tmp_path):
    notebook = jupytext.read(file.with_suffix(".ipynb"))
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    (tagged,) = [i for i, cell in enumerate(code) if "parameters" in cell.metadata.get("tags", [])]
    assert "check_parameters()" in code[tagged + 1].source
    (name, *_) = [n for n in Notebook(file).parameters if n.endswith("_dir")]

    probe = f"from spdlib.notebook import check_parameters\ncheck_parameters()\nprint({name})"
    notebook.cells = [*code[: tagged + 1], nbformat.v4.new_code_cell(probe)]
    nbformat.write(notebook, tmp_path / "start.ipynb")
    kernel.execute(tmp_path / "start.ipynb", tmp_path / "end.ipynb", {name: "é 'b' $c"})
    executed = jupytext.read(tmp_path / "end.ipynb")
    assert executed.cells[-1].outputs[0].text == "é 'b' $c\n"
