"""One figure style and one table style for the whole workbook."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from spdlib.report.comparison import plot_comparison, save_comparison
    from spdlib.report.figures import literal, save_figure, use_style
    from spdlib.report.names import CONTROL, head_colour, head_label
    from spdlib.report.results import load_results
    from spdlib.report.tables import Table, save_table

__all__ = [
    "CONTROL",
    "Table",
    "head_colour",
    "head_label",
    "literal",
    "load_results",
    "plot_comparison",
    "save_comparison",
    "save_figure",
    "save_table",
    "use_style",
]

# Each name is imported on first use, so that a notebook waits only for the libraries it needs.
_MODULES = {
    "comparison": ["plot_comparison", "save_comparison"],
    "figures": ["literal", "save_figure", "use_style"],
    "names": ["CONTROL", "head_colour", "head_label"],
    "results": ["load_results"],
    "tables": ["Table", "save_table"],
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
