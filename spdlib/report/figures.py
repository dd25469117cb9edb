"""The figure style, and saving a figure as PNG and PDF."""

import textwrap
from pathlib import Path

import matplotlib.style
from cycler import cycler
from matplotlib.figure import Figure

from spdlib.report.names import output_stem


def use_style() -> None:
    """Set matplotlib's defaults for the whole workbook."""
    colour_blind = ["#0173B2", "#DE8F05", "#029E73", "#D55E00", "#CC78BC", "#CA9161", "#949494"]
    changes = {
        "axes.labelsize": 9.6,
        "axes.prop_cycle": cycler(color=colour_blind),
        "axes.spines.right": False,
        "axes.spines.top": False,
        "figure.constrained_layout.use": True,
        "figure.dpi": 110,
        "figure.figsize": (6.4, 3.6),
        "font.family": "DejaVu Sans",  # It ships with matplotlib, so figures are alike everywhere.
        "font.size": 9.6,
        "grid.color": "0.9",
        "image.cmap": "viridis",
        "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    }
    matplotlib.style.use(["seaborn-v0_8-whitegrid", "seaborn-v0_8-paper", changes])


def literal(text: object) -> str:
    """A user's text for a title, label or legend: matplotlib would read $...$ as mathematics."""
    return str(text).replace("$", r"\$")


def save_figure(
    fig: Figure, name: str, profile: str, figures_dir: str | Path, *, note: str = ""
) -> None:
    """Write <figures_dir>/<profile>/<name>.png and .pdf; the same figure gives the same bytes.

    The profile and `note` (plain text: which sample, which schedule) are written under the
    figure, which stays open so that a notebook shows it.
    """
    for stamp in [text for text in fig.texts if text.get_gid() == "profile"]:
        stamp.remove()
    lines = textwrap.fill(f"Profile: {profile}. {note}", int(19 * fig.get_figwidth()))
    fig.text(0.005, -0.01, literal(lines), va="top", size=6.5, color="0.3", gid="profile")
    # The layout is most of a drawing's cost, so it is settled once for both files and the notebook.
    fig.draw_without_rendering()
    # A figure's legend would follow the edge of the enlarged picture, onto those lines.
    for legend in fig.legends:
        if legend.get_bbox_to_anchor() is fig.bbox:
            legend.set_bbox_to_anchor((0, 0, 1, 1), fig.transFigure)
    box = fig.get_tightbbox().padded(0.1)

    stem = output_stem(name, profile, figures_dir)
    # Saving would switch the layout on again, and that would no longer leave room for a legend.
    with matplotlib.rc_context({"figure.constrained_layout.use": False}):
        fig.set_layout_engine(None)
        fig.savefig(f"{stem}.pdf", dpi=130, bbox_inches=box, metadata={"CreationDate": None})
        fig.savefig(f"{stem}.png", dpi=130, bbox_inches=box)
