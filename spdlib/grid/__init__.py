"""Run the experiments that notebooks declare, under the profiles demo, quick and paper.

>>> sizes = Experiment("sizes", Block(["birds"], ["resnet50"], sweep("isice", dim=[128, 256])))
>>> [(cell.dim, cell.result()) for cell in Grid("quick", data_root="data").cells(sizes)]

docs/reproduce.md is the manual.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from spdlib.grid.experiment import (
    CONTROL,
    BestOf,
    Block,
    Experiment,
    Method,
    head_and_options,
    sweep,
)

if TYPE_CHECKING:
    from spdlib.grid.listing import Cell, Grid
    from spdlib.grid.profiles import PROFILES, Profile

__all__ = [
    "CONTROL",
    "PROFILES",
    "BestOf",
    "Block",
    "Cell",
    "Experiment",
    "Grid",
    "Method",
    "Profile",
    "head_and_options",
    "sweep",
]

# Imported on first use, so that `make compare` starts its notebook without waiting for torch.
_MODULES = {"Cell": "listing", "Grid": "listing", "PROFILES": "profiles", "Profile": "profiles"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
