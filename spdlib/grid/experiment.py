"""The words in which a notebook declares an experiment.

An experiment is written at full size. A profile then scales it to the machine at hand.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

#: The name of iSICE with no steps. It normalises the precision matrix as iSICE does, so it tells
#: the effect of that normalisation from the effect of sparsity.
CONTROL = "isice_0"


def head_and_options(name: str) -> tuple[str, dict[str, Any]]:
    """The head and the options that `name` stands for. Only `CONTROL` stands for any options."""
    return ("isice", {"iterations": 0}) if name == CONTROL else (name, {})


class BestOf:
    """A setting that takes whichever of `values` scores best on held-out training images.

    The choice is made for each method, dataset and backbone. A tie goes to the earlier value.
    """

    def __init__(self, *values: Any) -> None:
        if len(values) < 2:
            raise ValueError("BestOf takes two or more values, as in BestOf(0.001, 0.01)")
        self.values = values

    def __repr__(self) -> str:
        return f"BestOf({', '.join(map(repr, self.values))})"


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
    the runs that come before all others. If `timed`, each run has its device to itself.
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
    ) -> None:
        self.name, self.blocks, self.seeds, self.core = name, blocks, seeds, core
        self.settings, self.headline, self.timed = dict(settings or {}), headline, timed
