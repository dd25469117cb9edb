"""The figure style, and saving a figure as PNG and PDF."""

import textwrap
import warnings
from pathlib import Path

import matplotlib.style
from cycler import cycler
from matplotlib import font_manager
from matplotlib.figure import Figure

from spdlib.report.names import output_stem

# The first ships with matplotlib, so figures are alike everywhere. The others are the fonts in
# which Linux, macOS and Windows have the Chinese, Japanese and Korean characters that it lacks.
_FONTS = ["DejaVu Sans", "Noto Sans CJK JP", "Noto Sans CJK SC", "WenQuanYi Micro Hei"]
_FONTS += ["Arial Unicode MS", "Microsoft YaHei", "Yu Gothic", "Malgun Gothic"]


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
        "font.family": _installed_fonts(),
        "font.size": 9.6,
        "grid.color": "0.9",
        "image.cmap": "viridis",
        "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    }
    matplotlib.style.use(["seaborn-v0_8-whitegrid", "seaborn-v0_8-paper", changes])


def literal(text: object) -> str:
    """A user's text for a title, label or legend: matplotlib would read $...$ as mathematics.

    A character that no font has is written as its number, since boxes would all look alike.
    """
    lacking = {character for character in str(text) if not character.isascii()}
    for family in _installed_fonts() if lacking else []:
        font = font_manager.get_font(font_manager.findfont(family))
        lacking = {character for character in lacking if not font.get_char_index(ord(character))}
    if lacking:
        warnings.warn(
            "figures show some characters as U+ and a number, for lack of a font. For Chinese, "
            f"Japanese or Korean, install Noto Sans CJK and delete {matplotlib.get_cachedir()}.",
            stacklevel=1,  # so that it is shown once
        )
    return str(text).translate({ord(c): f"[U+{ord(c):X}]" for c in lacking} | {ord("$"): r"\$"})


def _installed_fonts() -> list[str]:
    installed = font_manager.get_font_names()
    return [family for family in _FONTS if family in installed]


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
