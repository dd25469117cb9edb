"""Run the experiments that notebooks declare, under the profiles demo, quick and paper.

>>> sizes = Experiment("sizes", Block(["birds"], ["resnet50"], sweep("isice", dim=[128, 256])))
>>> [(cell.dim, cell.result()) for cell in Grid("quick", data_root="data").cells(sizes)]

`listing` turns an `experiment` into runs under one of the `profiles`. `command` carries out the
Makefile's targets with `plan`, `rehearsal`, `runner` and `render`. docs/reproduce.md is the manual.
"""

from importlib import import_module
from typing import Any

# Imported on first use, so that `make compare` starts its notebook without waiting for torch.
_MODULES = {
    **dict.fromkeys(["CONTROL", "BestOf", "Block", "Experiment", "Method", "sweep"], "experiment"),
    **dict.fromkeys(["PROFILES", "Profile"], "profiles"),
    **dict.fromkeys(["Cell", "Grid"], "listing"),
}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
