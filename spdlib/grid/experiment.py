"""The words in which a notebook declares an experiment, and how make reads what it declares.

An experiment is written at full size. A profile then scales it to the machine at hand.
"""

import ast
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import jupytext

from spdlib.report.names import CONTROL, head_and_options


class BestOf:
    """A setting that takes whichever of `values` scores best on held-out training images.

    The choice is made for each method, dataset and backbone. A tie goes to the earlier value.
    """

    def __init__(self, *values: Any) -> None:
        if len(values) < 2:
            raise ValueError("BestOf takes two or more values, as in BestOf(0.001, 0.01)")
        self.values = values

    def __repr__(self) -> str:
        return f"best of {' or '.join(map(str, self.values))}"


class Method:
    """A row of a table: a head, with any of its options and any parameters of 06_train.

    >>> Method("isice", dim=512, sparsity=0.1, learning_rate=BestOf(1e-3, 1e-2))

    An option that has the name of a parameter of 06_train goes in `head_options={...}`.
    """

    def __init__(self, head: str, **settings: Any) -> None:
        self.head, options = head_and_options(head)
        self.dim = settings.pop("dim", "auto")
        self.settings = options | settings

    @property
    def name(self) -> str:
        """The head's name, or `CONTROL` if this method is the control."""
        return CONTROL if (self.head, self.settings) == head_and_options(CONTROL) else self.head


def sweep(head: str, **values: Iterable[Any]) -> list[Method]:
    """A method for each combination of the values, as in `sweep("isice", sparsity=[0.1, 1.0])`."""
    rows = product(*values.values())
    return [Method(head, **dict(zip(values, row, strict=True))) for row in rows]


@dataclass(frozen=True)
class Block:
    """Each of `methods` on each dataset and backbone. A head's name will do for a method.

    The profiles `demo` and `quick` put their own datasets and backbone in the place of these.
    """

    datasets: Sequence[str]
    backbones: Sequence[str]
    methods: Sequence[Method | str]

    def __post_init__(self) -> None:
        for name, items in vars(self).items():
            if not isinstance(items, list | tuple):
                raise TypeError(f"a block's {name} must be a list, got {items!r}")

    @property
    def rows(self) -> list[Method]:
        return [Method(row) if isinstance(row, str) else row for row in self.methods]


class Experiment:
    """The runs of one table. `TABLES=name` selects it.

    `settings` are parameters of 06_train for all its runs. Each run is made with at least `seeds`
    seeds. `core` says how much of it runs unless more is asked for: True for all, False for none,
    or the lists of "datasets", "backbones" and "heads" to keep. `headline` has such lists too, for
    the runs that come before all others. If `timed`, each run has its device to itself. `dim` is
    the most that may stand in for a width of 256.
    """

    def __init__(
        self,
        name: str,
        *blocks: Block,
        settings: Mapping[str, Any] | None = None,
        seeds: int = 1,
        core: bool | Mapping[str, Sequence[str]] = True,
        headline: Mapping[str, Sequence[str]] | None = None,
        timed: bool = False,
        dim: int | None = None,
    ) -> None:
        self.name, self.blocks, self.seeds, self.core, self.dim = name, blocks, seeds, core, dim
        self.settings, self.headline, self.timed = dict(settings or {}), headline, timed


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
    files = {f.stem: f for kind in ("ipynb", "py") for f in Path("notebooks").glob(f"*.{kind}")}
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
