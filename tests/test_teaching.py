"""The teaching notebooks' check can fail, their solutions are folded, and the book builds."""

import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import jupytext
import nbformat
import pytest
import torch

from spdlib.grid.kernel import Kernel, NotebookError
from spdlib.notebook.teaching import check

ROOT = Path(__file__).resolve().parents[1]
LESSONS = sorted(ROOT.glob("notebooks/0[1-4]_*.py"))


@pytest.mark.parametrize(
    "value", [torch.ones(3) + 1e-4, torch.full((3,), torch.nan), torch.ones(1, 3), torch.ones(())]
)
def test_check_refuses(value):
    with pytest.raises(AssertionError, match="the claim"):
        check("the claim", value, torch.ones(3))


def test_check_is_relative(capsys):
    check("large", torch.tensor(1e12 + 1, dtype=torch.float64), torch.tensor(1e12, dtype=float))
    assert capsys.readouterr().out == "✓ large (relative error 1e-12)\n"
    with pytest.raises(AssertionError):
        check("small", torch.tensor(2e-12), torch.tensor(1e-12))


@pytest.mark.parametrize("lesson", LESSONS, ids=lambda file: file.stem)
def test_each_exercise_has_a_folded_solution_that_is_checked(lesson):
    cells = jupytext.read(lesson.with_suffix(".ipynb")).cells
    assert "You will learn" in cells[0].source
    (first,) = [i for i, cell in enumerate(cells) if "## Exercises" in cell.source]
    assert len(cells[first:]) >= 6
    for question, solution in zip(cells[first::2], cells[first + 1 :: 2], strict=True):
        assert question.cell_type == "markdown"
        assert solution.metadata.jupyter.source_hidden and "solution" in solution.metadata.tags
        assert solution.source.startswith("%%solution ")
        assert "check(" in solution.source or "assert " in solution.source


@pytest.fixture(scope="module")
def execute(tmp_path_factory):
    """Run cells of source in a kernel, and return the last one's outputs."""
    folder = tmp_path_factory.mktemp("cells")
    with closing(Kernel()) as kernel:

        def run(*sources):
            notebook = jupytext.read(LESSONS[0].with_suffix(".ipynb"))
            notebook.cells = [nbformat.v4.new_code_cell(source) for source in sources]
            nbformat.write(notebook, folder / "in.ipynb")
            kernel.execute(folder / "in.ipynb", folder / "out.ipynb", {})
            return nbformat.read(folder / "out.ipynb", 4).cells[-1].outputs

        run.last_notebook = folder / "out.ipynb"
        yield run


def test_a_solution_folds_what_it_prints_and_can_still_fail(execute):
    start = "import spdlib.notebook.teaching\nx = '<b>'"
    (output,) = execute(start, "%%solution 2\nprint(x)")
    assert output.data["text/html"].endswith("</summary><pre>&lt;b&gt;\n</pre></details>")
    assert "b>" not in output.data["text/plain"]
    with pytest.raises(NotebookError, match="wrong"):
        execute(start, "%%solution 2\n# The answer is 42.\nassert False, 'wrong'")
    shown = nbformat.read(execute.last_notebook, 4).cells[-1].outputs
    assert "wrong" in str(shown) and "answer is 42" not in str(shown)


def test_an_answer_and_a_solution_do_not_disturb_each_other(execute):
    lesson = "from spdlib.notebook.teaching import begin_exercises\nd = 12\nf = lambda: d"
    solution = "%%solution 1\nassert f() == 12\nd = secret = 0"
    cells = lesson, "begin_exercises()", "d = 64", solution, "print(d, 'secret' in globals())"
    assert execute(*cells)[0].text == "64 False\n"


def test_redro_lesson_follows_its_k(execute):
    def phases(k):
        cells = jupytext.read(ROOT / "notebooks/03_redro.py").cells
        code = "\n".join(cell.source for cell in cells if cell.cell_type == "code")
        code = code[code.index("import time") : code.index("# Figure: the four phases")]
        return execute(code.replace("12, 60, 3", f"12, 60, {k}") + "print(EXAMPLE)")

    printed = "".join(output.get("text", "") for output in phases(4))
    assert "redro=4" in printed and "in 4 groups" in printed
    with pytest.raises(NotebookError, match="k = 5 must divide d = 12"):
        phases(5)


def test_book(tmp_path):
    (tmp_path / "build/demo").mkdir(parents=True)
    for folder in ("notebooks", "docs", "examples", "data/published", "figures/gallery"):
        (tmp_path / folder).mkdir(parents=True)
    for page in ("docs/a", "data/published/README", "figures/README"):
        (tmp_path / f"{page}.md").write_text("# Title\n")
    (tmp_path / "figures/gallery/12_findings_summary.md").write_text("A finding.\n")
    shutil.copy(ROOT / "figures/gallery/12_findings_overview.png", tmp_path / "figures/gallery")
    for name in ("01_run", "06_not_run", "12_findings"):
        (tmp_path / f"notebooks/{name}.py").write_text("# %% [markdown]\n# # Title\n\n# %%\n1\n")
    code = nbformat.v4.new_code_cell
    cells = [
        nbformat.v4.new_markdown_cell("# Title\n\n$$\nx^2\n$$"),
        code("data_root = '/private/folder'", metadata={"tags": ["injected-parameters"]}),
        code("answer", metadata={"tags": ["solution"], "jupyter": {"source_hidden": True}}),
    ]
    notebook = nbformat.v4.new_notebook(cells=cells, metadata={"language_info": {"name": "python"}})
    nbformat.write(notebook, tmp_path / "build/demo/01_run.ipynb")

    subprocess.run([sys.executable, ROOT / "book/build.py"], cwd=tmp_path, check=True)
    site = tmp_path / "build/book"
    page = (site / "notebooks/01_run.html").read_text(encoding="utf-8")
    assert "Show the solution" in page and "06_not_run.html" in page
    assert "/private/folder" not in page
    assert "_static/mathjax/tex-chtml.js" in page and 'src="http' not in page
    assert (site / "_static/mathjax/tex-chtml.js").is_file()
    assert "without outputs" in (site / "notebooks/06_not_run.html").read_text(encoding="utf-8")
