"""`make gallery`: refresh the few results that git tracks."""

import shutil
from pathlib import Path

import jupytext
import nbformat

from spdlib.grid.listing import Grid
from spdlib.grid.notebooks import Notebook
from spdlib.grid.render import Record, executed, render
from spdlib.grid.runner import Worker

GALLERY = Path("figures/gallery")


def write_gallery(profile: str, notebooks: list[Notebook], workers: list[Worker]) -> None:
    """Give the teaching notebooks their outputs, and copy `profile`'s tables with their plots.

    Only a notebook that reads no data gets outputs, and only a figure that plots a table or that
    such a notebook draws is copied. So no photograph from a dataset can reach git.
    """
    teaching = [n for n in notebooks if {"data_root", "runs_dir"}.isdisjoint(n.parameters)]
    record, jobs = Record("demo"), dict.fromkeys(teaching, Grid("demo"))
    record.remember(jobs)
    render(jobs, record, workers)
    files: list[Path] = []
    for notebook in teaching:
        _keep_outputs(notebook)
        files += Path("figures/demo").glob(f"{notebook.path.stem}_*.png")
    # The notebooks hold their own figures, so the gallery needs only those that a page links to.
    pages = "".join(page.read_text(encoding="utf-8") for page in Path().glob("*.md"))
    files = [file for file in files if file.name in pages]

    for table in sorted(Path("figures", profile).glob("*.md")):
        text = table.read_text(encoding="utf-8")
        if "not run" in text or text.count("\n|") == 2:  # A heading alone has two lines.
            print(f"Left out, because it is empty or incomplete: {table}")
        else:
            files += [table, *filter(Path.exists, [table.with_suffix(".png")])]
    GALLERY.mkdir(exist_ok=True)
    for file in files:
        shutil.copy(file, GALLERY)
    print(f"Copied {len(files)} files to {GALLERY}, and wrote {len(teaching)} notebooks' outputs.")


def _keep_outputs(notebook: Notebook) -> None:
    """Write the .ipynb of the pair with the outputs, but no clock times or injected parameters."""
    pair = notebook.path.with_suffix(".ipynb")
    kept = jupytext.read(pair)
    done = nbformat.read(executed(notebook, "demo"), 4).cells
    done = [cell for cell in done if "injected-parameters" not in cell.metadata.get("tags", [])]
    if [cell.source for cell in kept.cells] != [cell.source for cell in done]:
        raise ValueError(f"{pair} and {notebook.path} differ; run `make notebooks` first")
    for cell, twin in zip(kept.cells, done, strict=True):
        # A solution's output would give the answer away, under its folded code.
        if cell.cell_type == "code" and "solution" not in cell.metadata.get("tags", []):
            cell.outputs = [output for output in twin.outputs if output.get("name") != "stderr"]
            cell.execution_count = twin.execution_count
    nbformat.write(kept, pair)
    notebook.path.touch()  # jupytext refuses to open a pair whose .ipynb is the newer file
