"""The figures of a comparison."""

import math
import textwrap
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from spdlib.compare.outcome import Outcome
from spdlib.compare.ranking import BASELINE, Ranking
from spdlib.inference import TrainedModel
from spdlib.report import head_colour, literal
from spdlib.report.heat_maps import heat_map, show_heat_map, show_image

MOST_CLASSES = 30
EXAMPLES = 3
SHEET_COLUMNS = 6


def plot_ranking(ranking: Ranking) -> Figure:
    """Each candidate's accuracy and its gain over GAP, with their intervals."""
    count = len(ranking.candidates)
    fig, (left, right) = plt.subplots(1, 2, figsize=(9, 1 + 0.3 * count), sharey=True)
    for y, candidate in enumerate(ranking.candidates):
        shown = [(left, ranking.accuracy(candidate))]
        if candidate.head != BASELINE:
            shown.append((right, ranking.gain(candidate)))
        for ax, interval in shown:
            ax.hlines(y, interval.low, interval.high, color=head_colour(candidate.head), lw=2)
            ax.plot(interval.mean, y, "o", color=head_colour(candidate.head))
    left.set_yticks(range(count), [literal(candidate.label) for candidate in ranking.candidates])
    left.set(xlabel="Held-out accuracy (%)", ylim=(count - 0.5, -0.5))
    right.axvline(0, color=head_colour(BASELINE), linewidth=1)
    right.set(xlabel="Gain over the best GAP (points)")
    return fig


def plot_confusion(ranking: Ranking, classes: list[str]) -> Figure:
    """The winner's confusion matrix, for the most confused classes if there are many."""
    labels, guesses = ranking.labels, ranking.winner.held_out[0].probabilities.argmax(1).numpy()
    wrong = guesses != labels
    errors = np.bincount([*labels[wrong], *guesses[wrong]], minlength=len(classes))
    shown = np.sort(np.argsort(-errors, kind="stable")[:MOST_CLASSES])
    counts = (labels[:, None] == shown).T.astype(int) @ (guesses[:, None] == shown)
    shares = counts / np.bincount(labels, minlength=len(classes))[shown, None].clip(1)

    side = 4 + 0.2 * len(shown)
    fig, ax = plt.subplots(figsize=(side, side))
    ax.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for row, column in np.argwhere(counts):
        colour = "white" if shares[row, column] > 0.5 else "black"
        style = {"ha": "center", "va": "center", "size": 7, "color": colour, "in_layout": False}
        ax.text(column, row, counts[row, column], **style)  # type: ignore[arg-type]
    names = [literal(classes[label][:50]) for label in shown]
    ax.set_xticks(range(len(shown)), names, rotation=45, ha="right", rotation_mode="anchor")
    ax.set_yticks(range(len(shown)), names)
    some = f", {len(shown)} most confused classes" if len(shown) < len(classes) else ""
    ax.set(xlabel="Predicted class", ylabel="True class", title=f"Held-out images{some}")
    ax.grid(False)
    return fig


def plot_evidence(outcome: Outcome, model: TrainedModel) -> Figure:
    """The surest mistakes and hits, each above the heat map of its predicted class."""
    data, hits = outcome.data, outcome.surest(right=True)
    first_of_class = np.sort(np.unique(outcome.labels[hits], return_index=True)[1])
    groups = {
        "The surest mistakes": outcome.surest(right=False)[:EXAMPLES],
        "The surest hits, one per class": hits[first_of_class][:EXAMPLES],
    }
    groups = {title: indices for title, indices in groups.items() if len(indices)}
    colours = model.backbone.mean, model.backbone.std

    fig = plt.figure(figsize=(1.8 * EXAMPLES, 4.3 * len(groups)))
    panels = fig.subfigures(len(groups), squeeze=False).flat
    for panel, (title, indices) in zip(panels, groups.items(), strict=True):
        panel.suptitle(title)
        axes = panel.subplots(2, EXAMPLES)
        for ax in axes[:, len(indices) :].flat:
            ax.set_axis_off()
        for i, (above, below) in zip(indices, axes.T, strict=False):
            image, guess = model.preprocess(data.root / data.test.paths[i]), int(outcome.guesses[i])
            show_image(above, image, *colours)
            above.set_title(_wrapped(data.classes[outcome.labels[i]], 26), size=7)
            show_image(below, image, *colours, grey=True)
            show_heat_map(below, heat_map(model, image, guess, most_side=7)[0])
            caption = f"→ {outcome.confidence[i]:.0%} {data.classes[guess]}"
            below.set_xlabel(_wrapped(caption, 26), size=7)
    return fig


def plot_suspects(suspects: pd.DataFrame, root: Path, model: TrainedModel) -> Figure:
    """The first images of `find_suspects`, as the model sees them."""
    shown = suspects.head(3 * SHEET_COLUMNS)
    rows = math.ceil(len(shown) / SHEET_COLUMNS)
    fig, axes = plt.subplots(rows, SHEET_COLUMNS, figsize=(1.6 * SHEET_COLUMNS, 2.5 * rows))
    for ax in axes.flat[len(shown) :]:
        ax.set_axis_off()
    for ax, (file, label, guess, _, sure) in zip(axes.flat, shown.to_numpy(), strict=False):
        show_image(ax, model.preprocess(root / file), model.backbone.mean, model.backbone.std)
        ax.set_title(f"{literal(Path(file).name[-26:])}\n{_wrapped(label, 26)}", size=7)
        ax.set_xlabel(_wrapped(f"→ {sure:.0%} {guess}", 26), size=7)
    return fig


def _wrapped(name: str, width: int) -> str:
    """A name on at most three lines. The tables have the whole names."""
    return literal(textwrap.fill(name, width, max_lines=3, placeholder="…"))
