"""Execute the notebooks of a profile, each only if something that it shows has changed."""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import nbformat

import spdlib
from spdlib.datasets import OFFICIAL
from spdlib.grid.kernel import NotebookError
from spdlib.grid.listing import Grid
from spdlib.grid.notebooks import Notebook, collect
from spdlib.grid.runner import Worker, share_out
from spdlib.grid.status import say
from spdlib.store import digest


class Record:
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
        partial = self.file.with_suffix(".partial")
        partial.write_text(json.dumps(self.entries, indent=1), encoding="utf-8")
        partial.replace(self.file)


def executed(notebook: Notebook, profile: str) -> Path:
    return Path("build", profile, f"{notebook.path.stem}.ipynb")


def render(jobs: Mapping[Notebook, Grid], record: Record, workers: list[Worker]) -> None:
    """Execute each notebook that is out of date, with the parameters of its grid."""
    stamps = {notebook: _stamp(notebook, grid) for notebook, grid in jobs.items()}
    stale = [
        notebook
        for notebook in jobs
        if record.entries[notebook.path.stem].get("stamp") != stamps[notebook]
        or not executed(notebook, record.profile).exists()
    ]
    failures = []

    def execute(worker: Worker, notebook: Notebook) -> None:
        say(f"[{stale.index(notebook) + 1}/{len(stale)}] {notebook.path}")
        entry, target = record.entries[notebook.path.stem], executed(notebook, record.profile)
        unfinished = target.with_suffix(".unfinished.ipynb")
        entry.pop("stamp", None)
        try:
            worker.execute(notebook.path, unfinished, notebook.accepted(jobs[notebook].parameters))
        except NotebookError as error:
            failures.append(f"{unfinished}\n    {error}")
        else:
            unfinished.replace(target)
            entry["stamp"] = stamps[notebook]

    say(f"{len(jobs)} notebooks: {len(jobs) - len(stale)} up to date, {len(stale)} to execute")
    try:
        share_out(stale, workers, execute)
    finally:
        record.save()
    for notebook in jobs:
        if notebook.tagged("terminal") and "stamp" in record.entries[notebook.path.stem]:
            say(_printed(executed(notebook, record.profile)))
    if failures:
        raise NotebookError("\n".join([f"{len(failures)} of the notebooks failed.", *failures]))
    name = record.profile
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
