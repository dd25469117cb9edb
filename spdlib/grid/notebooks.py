"""Find the workbook's notebooks, and read what they declare without running the rest of them."""

import ast
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jupytext

from spdlib.grid.experiment import Experiment

FOLDER = Path("notebooks")


class Notebook:
    """A notebook's source, which is a .py file in jupytext's format or an .ipynb file."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise FileNotFoundError(f"there is no notebook {path}")
        self.path = path
        self.cells = jupytext.read(path).cells

    def tagged(self, tag: str) -> list[str]:
        return [cell.source for cell in self.cells if tag in cell.metadata.get("tags", [])]

    @property
    def parameters(self) -> list[str]:
        """The names that the cell tagged `parameters` assigns."""
        return [
            node.id
            for source in self.tagged("parameters")
            for node in ast.walk(ast.parse(source))
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
        ]

    @property
    def reads_grid(self) -> bool:
        """Whether the notebook shows a grid's runs, so that every profile has a version of it."""
        return "overrides" in self.parameters

    def accepted(self, offered: Mapping[str, Any]) -> dict[str, Any]:
        """Those of the `offered` parameters that are set and that this notebook has."""
        return {name: value for name, value in offered.items() if value and name in self.parameters}

    def experiments(self, offered: Mapping[str, Any]) -> list[Experiment]:
        """Execute the cells tagged `experiment`, which may read the notebook's parameters."""
        names: dict[str, Any] = {}
        if sources := self.tagged("experiment"):
            try:
                exec("\n".join(self.tagged("parameters")), names)
                names |= self.accepted(offered)
                exec("\n".join(sources), names)
            except Exception as error:
                raise ValueError(
                    f"the cells tagged `experiment` in {self.path} must run on their own, after "
                    f"its parameters. They raised {type(error).__name__}: {error}"
                ) from error
        return list(dict.fromkeys(x for x in names.values() if isinstance(x, Experiment)))


def find_notebooks(paths: Iterable[str | Path] = ()) -> list[Notebook]:
    """The named notebooks, or else all in notebooks/ that have the parameter `profile`."""
    if named := [Notebook(Path(path)) for path in paths]:
        return named
    # Of a pair, the .py file is the source.
    files = {file.stem: file for kind in ("ipynb", "py") for file in FOLDER.glob(f"*.{kind}")}
    found = [Notebook(files[stem]) for stem in sorted(files)]
    return [notebook for notebook in found if "profile" in notebook.parameters]


def collect(notebooks: list[Notebook], offered: Mapping[str, Any]) -> dict[str, Experiment]:
    """The experiments of all the notebooks, by name."""
    experiments, homes = {}, dict[str, Path]()
    for notebook in notebooks:
        for experiment in notebook.experiments(offered):
            if experiment.name in homes:
                raise ValueError(
                    f"two experiments are called {experiment.name!r}, in {homes[experiment.name]} "
                    f"and in {notebook.path}; rename one"
                )
            experiments[experiment.name], homes[experiment.name] = experiment, notebook.path
    return experiments
