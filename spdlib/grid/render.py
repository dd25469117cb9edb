"""Execute the notebooks that are out of date, and copy the results that git tracks."""

import json
import shutil
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import jupytext
import nbformat

import spdlib
from spdlib.datasets import OFFICIAL
from spdlib.grid.experiment import Notebook, collect
from spdlib.grid.kernel import NotebookError
from spdlib.grid.listing import Grid
from spdlib.grid.runner import Worker, say, share_out
from spdlib.store import digest, replacing


class RenderLog:
    """What each notebook of a profile was last asked to show, and what it last showed.

    The file lies among the profile's figures, so that it lasts exactly as long as they do.
    """

    def __init__(self, profile: str) -> None:
        self.profile, self.file = profile, Path("figures", profile, ".record.json")
        self.entries = json.loads(self.file.read_bytes()) if self.file.exists() else {}

    def remember(self, jobs: Mapping[Notebook, Grid]) -> None:
        for notebook, grid in jobs.items():
            entry = self.entries.pop(notebook.path.stem, {})  # so that the latest comes last
            entry |= {"parameters": grid.parameters, "datasets": _found(grid)}
            self.entries[notebook.path.stem] = entry
        self.save()

    def recall(self, notebooks: list[Notebook], given: Mapping[str, Any]) -> dict[Notebook, Grid]:
        """Each notebook's grid: the `given` parameters, and its last ones for those left out."""
        latest: dict[str, Any] = next(reversed(self.entries.values()), {})
        grid_of = cache(lambda parameters: Grid.of(json.loads(parameters)))
        jobs = {}
        for notebook in notebooks:
            entry = self.entries.get(notebook.path.stem, latest)
            last = entry.get("parameters", {})
            overrides = last.get("overrides", {}) | given.get("overrides", {})
            jobs[notebook] = grid = grid_of(json.dumps({**last, **given, "overrides": overrides}))
            lost = set(entry.get("datasets", [])) - set(_found(grid))
            if lost and "data_root" not in given:
                raise ValueError(
                    f"the tables show {', '.join(sorted(lost))}, but that data is no longer in "
                    f"{grid.data_root or 'data'}. Name its folder with DATA="
                )
        self.remember(jobs)
        return jobs

    def save(self) -> None:
        self.file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(self.file) as file:
            file.write(json.dumps(self.entries, indent=1).encode())


def executed(notebook: Notebook, profile: str) -> Path:
    return Path("build", profile, f"{notebook.path.stem}.ipynb")


def render(jobs: Mapping[Notebook, Grid], log: RenderLog, workers: list[Worker]) -> None:
    """Execute each notebook that is out of date, with the parameters of its grid."""
    stamps = {notebook: _stamp(notebook, grid) for notebook, grid in jobs.items()}
    stale = [
        notebook
        for notebook in jobs
        if log.entries[notebook.path.stem].get("stamp") != stamps[notebook]
        or not executed(notebook, log.profile).exists()
    ]
    failures = []

    def execute(worker: Worker, notebook: Notebook) -> None:
        say(f"[{stale.index(notebook) + 1}/{len(stale)}] {notebook.path}")
        entry, target = log.entries[notebook.path.stem], executed(notebook, log.profile)
        parameters = notebook.accepted(jobs[notebook].parameters)
        entry.pop("stamp", None)
        try:
            worker.kernel.execute_whole(notebook.path, target, parameters)
        except NotebookError as error:
            worker.close()  # The next notebook must not inherit whatever went wrong.
            failures.append(str(error))
        else:
            entry["stamp"] = stamps[notebook]

    say(f"{len(jobs)} notebooks: {len(jobs) - len(stale)} up to date, {len(stale)} to execute")
    try:
        share_out(stale, workers, execute)
    finally:
        log.save()
    for notebook in jobs:
        if notebook.tagged("terminal") and "stamp" in log.entries[notebook.path.stem]:
            say(_printed(executed(notebook, log.profile)))
    if failures:
        raise NotebookError("\n".join([f"{len(failures)} of the notebooks failed.", *failures]))
    name = log.profile
    say(f"Tables and figures are in figures/{name}, the executed notebooks in build/{name}.")


def _printed(file: Path) -> str:
    """What the cells tagged `terminal` printed in an executed notebook."""
    cells = [c for c in nbformat.read(file, 4).cells if "terminal" in c.metadata.get("tags", [])]
    return "".join(
        out.text for cell in cells for out in cell.outputs if out.get("name") == "stdout"
    )


def _found(grid: Grid) -> list[str]:
    """The papers' datasets that are at hand. A user's folder that is missing is an error anyway."""
    return [name for name in grid.profile.datasets or OFFICIAL if grid.load(name)[0]]


def _stamp(notebook: Notebook, grid: Grid) -> str:
    """A hash of all that an executed notebook depends on."""
    files = [*Path(spdlib.__file__).parent.rglob("*.py"), *Path("data/published").glob("*.csv")]
    inputs: list[Any] = [
        notebook.path.read_text(encoding="utf-8"),
        notebook.accepted(grid.parameters),
        sorted((str(file), file.stat().st_mtime_ns) for file in files),
    ]
    if notebook.reads_grid:
        # A notebook may also show the experiments of the others.
        own = collect([notebook], grid.parameters).values()
        inputs += [[cell.run_id, cell.result()] for table in own for cell in grid.cells(table)]
        inputs.append(_results(grid))
    return digest(inputs)


@cache
def _results(grid: Grid) -> str:
    results = [[cell.run_id, cell.result()] for cell in grid.everything()]
    return digest([results, [folder.name for folder in grid.other_runs()]])


def write_gallery(profile: str, notebooks: list[Notebook], workers: list[Worker]) -> None:
    """Give the teaching notebooks their outputs, and copy `profile`'s tables with their plots.

    Only a notebook that reads no data gets outputs, and only a figure that plots a table or that
    such a notebook draws is copied. So no photograph from a dataset can reach git.
    """
    teaching = [n for n in notebooks if {"data_root", "runs_dir"}.isdisjoint(n.parameters)]
    log, jobs = RenderLog("demo"), dict.fromkeys(teaching, Grid("demo"))
    log.remember(jobs)
    render(jobs, log, workers)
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
    gallery = Path("figures/gallery")
    gallery.mkdir(exist_ok=True)
    for file in files:
        shutil.copy(file, gallery)
    print(f"Copied {len(files)} files to {gallery}, and wrote {len(teaching)} notebooks' outputs.")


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
