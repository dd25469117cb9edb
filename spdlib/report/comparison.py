"""Show the frames of `load_results`: ours beside the paper's, as a table and as a plot."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from spdlib.report.figures import literal, save_figure
from spdlib.report.intervals import Interval, accuracy_interval
from spdlib.report.names import CONTROL, backbone_label, dataset_label, head_colour, options_label
from spdlib.report.results import METHOD, method_notes, setting_notes
from spdlib.report.tables import Table, save_table
from spdlib.store import read_hits, read_predictions

NOT_RUN = "not run"


def number(value: float, form: str = ".1f", absent: str = "") -> str:
    """`value` as text, or `absent` for NaN. What rounds to zero has no minus sign."""
    return absent if pd.isna(value) else format(value, form.replace(".", "z."))


def over_seeds(results: pd.DataFrame, score: str = "top1") -> pd.DataFrame:
    """A row for each method and dataset, grouped by backbone and otherwise in declared order."""
    summary = results.groupby([*METHOD, "dataset"], sort=False, as_index=False).agg(
        mean=(score, "mean"),
        std=(score, "std"),
        seeds=(score, "count"),
        chosen=("chosen", "first"),
        paper=(f"paper_{score}", "first"),
        quoted=("quoted", "any"),
        comparable=("comparable", "all"),
        paper_dataset=("paper_dataset", "first"),
    )
    position = list(results.backbone.unique()).index
    return summary.sort_values("backbone", key=lambda names: names.map(position), kind="stable")


def side_by_side(results: pd.DataFrame, score: str = "top1", digits: int = 1) -> pd.DataFrame:
    """A row for each method, and for each dataset the columns of ours and of the paper's."""
    summary = over_seeds(results, score).set_index(METHOD)
    methods = summary.index.unique().to_frame()
    form = f".{digits}f"
    columns = {
        ("Backbone", ""): methods.backbone.map(backbone_label),
        ("Head", ""): methods.label,
        ("Options", ""): methods.options,
        ("d", ""): methods.dim.map(lambda dim: str(dim or "–")),
    }
    for dataset in results.dataset.unique():
        rows, label = summary[summary.dataset == dataset], dataset_label(dataset)
        columns[label, "ours"] = rows["mean"].apply(number, args=(form, NOT_RUN))
        columns[label, "±"] = rows["std"].apply(number, args=(form,))
        if summary.seeds[summary.seeds > 0].nunique() > 1:
            columns[label, "seeds"] = rows.seeds.where(rows.seeds > 0).apply(number, args=(".0f",))
        columns[label, "chosen"] = rows.chosen
        if rows.paper.notna().any():
            marks = rows.quoted.map({True: "†", False: ""})
            marks += (rows.paper.notna() & ~rows.comparable).map({True: "*", False: ""})
            columns[dataset_label(rows.paper_dataset.iloc[0]), "paper"] = (
                rows.paper.apply(number, args=(form, "–")) + marks
            )
        difference = (rows["mean"] - rows.paper).where(rows.comparable)
        columns[label, "diff."] = difference.apply(number, args=(f"+{form}",))
    table = pd.DataFrame(columns, index=methods.index).fillna("").reset_index(drop=True)
    return table.loc[:, (table != "").any() | table.empty]


def comparison_notes(results: pd.DataFrame, score: str = "top1") -> list[str]:
    """What the columns and marks of `side_by_side` mean, for those that it has."""
    summary = over_seeds(results, score)
    seeds = sorted(set(summary.seeds) - {0})
    published = results[results[f"paper_{score}"].notna()]
    notes = []
    if seeds == [1]:
        fewest = min(len(cell.data.test) for cell in results.cell.dropna() if cell.done)
        notes.append(
            "One run each. Small differences may be chance: other test images could move a score "
            f"by up to {98 / fewest**0.5:.1f} points (95%)."
        )
    elif seeds:
        counts = " or ".join(map(str, seeds))
        notes.append(f"Ours is the mean over {counts} seeds, and ± their standard deviation.")
    if published.comparable.any():
        notes.append(
            "diff. is ours minus the paper's. The authors' script keeps its best epoch on the test "
            "set, which favours their numbers."
        )
    if len(others := published[~published.comparable]):
        datasets = ", ".join(others.dropna(subset="cell").paper_dataset.map(dataset_label).unique())
        backbones = ", ".join(others.paper_backbone.map(backbone_label).unique())
        widths = others[others.dim != others.paper_dim].drop_duplicates("paper_dim")
        scaled = ", ".join(f"{w.paper_dim} for our {w.dim}" for w in widths.itertuples())
        notes.append(
            f"* Another experiment, so no difference is taken: all of {datasets} on {backbones}, "
            f"trained end to end{scaled and f', with d = {scaled}'}."
        )
    if published.quoted.any():
        notes.append("† Quoted by the slides from another paper, with that paper's recipe.")
    if waiting := [cell for cell in results.cell.dropna() if not (cell.done or cell.missing)]:
        notes.append(f"TABLES={waiting[0].experiment} makes the runs that this table lacks.")
    return notes


def save_comparison(
    grid: Any,
    results: pd.DataFrame,
    name: str,
    figures_dir: str | Path,
    caption: str,
    *,
    score: str = "top1",
    digits: int = 1,
    notes: Iterable[str] = (),
) -> Table:
    """Save `side_by_side` with all that must be said about it."""
    notes = [*notes, *comparison_notes(results, score), *setting_notes(grid, results)]
    return save_table(
        side_by_side(results, score, digits),
        name,
        grid.profile.name,
        figures_dir,
        caption=f"{caption} Top-{score[-1]} accuracy (%) {_scored(results)}.",
        notes=[*notes, *method_notes(grid, results)],
    )


def plot_comparison(
    grid: Any,
    results: pd.DataFrame,
    name: str,
    figures_dir: str | Path,
    title: str,
    along: str | None = None,
) -> None:
    """Save and show a plot of the finished runs, with a panel for each dataset.

    It has a dot for each row. If `along` names an option or "dim", it has curves along that.
    """
    finished = results.dropna(subset="top1")
    if finished.empty:
        fig = placeholder("No run has finished.")
    else:
        fig = _curves(finished, along) if along else _dot_plot(finished)
    backbones = ", ".join(finished.backbone.map(backbone_label).unique())
    fig.suptitle(literal(f"{title} ({backbones})") if finished.backbone.nunique() == 1 else title)
    # The table of the same name describes the datasets. A figure's note is one line.
    notes = setting_notes(grid, finished if len(finished) else results)
    note = next((note for note in notes if note.startswith("Fit:")), notes[0])
    note += " Bars are 95% intervals, over the test images and any seeds." * bool(len(finished))
    if any(cell.data and cell.data.is_sample for cell in finished.cell.dropna()):
        note += " Some datasets are samples."
    save_figure(fig, name, grid.profile.name, figures_dir, note=note)
    plt.show()


def placeholder(text: str) -> Figure:
    """A figure that says why there is nothing to draw, so that no stale one is left behind."""
    fig, ax = plt.subplots(figsize=(6.4, 1.0))
    ax.text(0.5, 0.5, text, ha="center", va="center")
    ax.set_axis_off()
    return fig


def _scored(results: pd.DataFrame) -> str:
    words = {"probe": "of the probe", "gradient": "after the last epoch"}
    fits = dict.fromkeys(words[cell.config.fit] for cell in results.cell.dropna())
    return ", or ".join(fits) or "of each run"


def hits_and_groups(runs: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Whether each seed was right on each scored image, and which images share a patient, say."""
    data, folders = runs.cell.iloc[0].data, [cell.folder for cell in runs.cell]
    scored = np.flatnonzero(read_predictions(folders[0])["is_scored"])
    names = [data.groups.get(data.test.paths[i], data.test.paths[i]) for i in scored]
    return np.stack([*map(read_hits, folders)]), np.unique(names, return_inverse=True)[1]


def _interval(runs: pd.DataFrame) -> Interval:
    hits, groups = hits_and_groups(runs)
    return accuracy_interval(hits, groups=groups)


def _curves(finished: pd.DataFrame, along: str) -> Figure:
    """A panel for each backbone and dataset. A row that lacks the option is a horizontal line."""

    def place(cell: Any) -> float | None:
        if along == "dim":
            return cell.dim
        return None if cell.method.name == CONTROL else cell.method.settings.get(along)

    finished = finished.assign(x=finished.cell.map(place).astype(float))
    if along != "dim" and finished.dim.nunique() > 1:
        finished["label"] += ", d = " + finished.dim.astype(str)
    backbones, datasets = list(finished.backbone.unique()), list(finished.dataset.unique())
    size = (max(6.4, 2.5 * len(datasets)), 1 + 2.4 * len(backbones))
    fig, axes = plt.subplots(len(backbones), len(datasets), figsize=size, squeeze=False)
    ticks, labels, lines = sorted(finished.x.dropna().unique()), list(finished.label.unique()), {}
    for (backbone, dataset), panel in finished.groupby(["backbone", "dataset"]):
        ax = axes[backbones.index(backbone), datasets.index(dataset)]
        for label, runs in panel.groupby("label", sort=False):
            index = labels.index(label)
            style = {"color": head_colour(runs["head"].iloc[0]), "label": literal(label)}
            if runs.x.isna().all():
                level, dashes = _interval(runs), ["--", ":", "-."][index % 3]
                lines[label] = ax.axhline(level.mean, linestyle=dashes, **style)
                ax.axhspan(level.low, level.high, color=style["color"], alpha=0.06, linewidth=0)
            else:
                points = pd.DataFrame(
                    [vars(_interval(at)) | {"x": x} for x, at in runs.groupby("x")]
                )
                x = points.x * 1.03 ** (
                    index - len(labels) // 2
                )  # The bars must not hide each other.
                (lines[label],) = ax.plot(x, points["mean"], marker="os^Dvp"[index % 6], **style)
                ax.vlines(x, points.low, points.high, color=style["color"], linewidth=0.8)
        names = [dataset_label(dataset), *[backbone_label(backbone)] * (len(backbones) > 1)]
        ax.set(title=literal(", ".join(names)), xscale="log")
        ax.set(xlabel=options_label({along: True}), ylabel="Top-1 (%)")
        ax.set_xticks(ticks, [f"{tick:g}" for tick in ticks], rotation=45 * (len(ticks) > 5))
        ax.minorticks_off()
    fig.legend(handles=list(lines.values()), loc="outside lower center", ncols=3)
    return fig


def _dot_plot(finished: pd.DataFrame) -> Figure:
    """A panel for each dataset, and a line for each row of the table."""
    methods = over_seeds(finished)[METHOD].drop_duplicates()
    methods["y"] = range(len(methods))
    panels = finished.merge(methods).groupby("dataset", sort=False)
    size = (max(6.4, 2.8 + 1.7 * len(panels)), 1.2 + 0.2 * len(methods))
    fig, (axes,) = plt.subplots(1, len(panels), figsize=size, sharey=True, squeeze=False)
    for ax, (dataset, panel) in zip(axes, panels, strict=True):
        for y, runs in panel.groupby("y"):
            ours, colour = _interval(runs), head_colour(runs["head"].iloc[0])
            ax.plot([ours.low, ours.mean, ours.high], [y] * 3, "o-", markevery=[1], color=colour)
        if len(published := panel[panel.comparable].dropna(subset="paper_top1")):
            ax.plot(published.paper_top1, published.y, "kD", markerfacecolor="none", label="paper")
            ax.legend()
        ax.set(title=literal(dataset_label(str(dataset))), xlabel="Top-1 (%)")
    labels = [
        [
            backbone_label(method.backbone) if methods.backbone.nunique() > 1 else "",
            method.label,
            method.options,
            f"d = {method.dim}" if method.dim and len(set(methods.dim) - {0}) > 1 else "",
        ]
        for method in methods.itertuples()
    ]
    axes[0].set_yticks(methods.y, [literal(", ".join(filter(None, words))) for words in labels])
    axes[0].set_ylim(len(methods) - 0.4, -0.6)
    return fig
