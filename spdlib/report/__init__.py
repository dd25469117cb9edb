"""One figure style and one table style for the whole workbook."""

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
