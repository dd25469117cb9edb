"""Rank the candidates on held-out images, and say what the ranking does and doesn't show."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from spdlib.report import head_label
from spdlib.report.intervals import Interval, accuracy_interval, paired_difference

BASELINE = "gap"
SOURCE_WORDS = {"last": "last stage", "previous": "previous stage", "token": "class token"}


@dataclass(frozen=True)
class Candidate:
    """A head on some of the backbone's sources, at the penalty that suits it best."""

    head: str
    sources: tuple[str, ...]
    #: Whether each held-out image was right, as (seeds, images).
    hits: np.ndarray
    #: The squared error of the held-out probabilities, as in `spdlib.probe.Trial`.
    loss: float
    penalty: float
    features: int

    @property
    def reads(self) -> str:
        return " + ".join(SOURCE_WORDS[source] for source in self.sources)

    @property
    def label(self) -> str:
        return f"{head_label(self.head)} ({self.reads})"


def class_weights(labels: np.ndarray) -> np.ndarray:
    """Image weights under which an accuracy is the mean of the classes' recalls."""
    return 1 / np.bincount(labels)[labels]


class Ranking:
    """The `candidates`, best first. Every class counts the same in their accuracies.

    They are ranked by their loss, which is less noisy than the accuracy. `baseline` is the best of
    GAP's, and no candidate that gets fewer images right than it does is ranked above it.
    """

    def __init__(self, candidates: Sequence[Candidate], labels: np.ndarray, groups: np.ndarray):
        self.labels, self.groups, self.weights = labels, groups, class_weights(labels)
        self.classes = len(set(labels))
        self.baseline = min((c for c in candidates if c.head == BASELINE), key=lambda c: c.loss)
        least = self.accuracy(self.baseline).mean - 1e-9
        self.candidates = sorted(
            candidates, key=lambda c: (self.accuracy(c).mean < least, c.loss, c.head != BASELINE)
        )
        self.winner = self.candidates[0]
        self.rivals = [c for c in self.candidates if c.head != BASELINE]

    def accuracy(self, candidate: Candidate) -> Interval:
        return accuracy_interval(candidate.hits, weights=self.weights, groups=self.groups)

    def gain(self, candidate: Candidate, other: Candidate | None = None) -> Interval:
        """By how much `candidate` beats `other` or the baseline, allowing for the heads tried."""
        return paired_difference(
            candidate.hits,
            (other or self.baseline).hits,
            weights=self.weights,
            groups=self.groups,
            comparisons=len({rival.head for rival in self.rivals}),
        )

    def table(self) -> pd.DataFrame:
        rows = []
        for candidate in self.candidates:
            row = {"head": candidate.head, "sources": candidate.reads}
            row |= _columns(self.accuracy(candidate), "accuracy (%)", "from", "to")
            if candidate.head != BASELINE:
                row |= _columns(self.gain(candidate), "gain over GAP", "gain from", "gain to")
            rows.append(row)
        last = [
            {"loss": round(c.loss, 3), "penalty": c.penalty, "features": c.features}
            for c in self.candidates
        ]
        return pd.DataFrame(rows).join(pd.DataFrame(last))

    def verdict(self) -> str:
        """What the held-out images show, in a few sentences."""
        winner = self.winner
        rival = self.rivals[0] if winner.head == BASELINE else self.baseline
        gain = self.gain(winner, rival)
        if gain.verdict == "higher":
            names = head_label(winner.head), head_label(rival.head)
            meaning = "That is more than the noise: {} beats {} here.".format(*names)
        elif clear := [c.label for c in self.rivals if self.gain(c).verdict == "higher"]:
            meaning = f"That is within the noise, but the lead of {clear[0]} over GAP is not."
        else:
            meaning = "That is within the noise: these images don't show that any head beats GAP."
        if gain.mean < 0:
            meaning += " The ranking goes by the probabilities, in which the first is better."
        return (
            f"{winner.label} ranks first, with {self.accuracy(winner).mean:.1f}% on "
            f"{len(self.labels):,} held-out images of {self.classes:,} classes, against "
            f"{self.accuracy(rival).mean:.1f}% for {rival.label}: {in_points(gain)}. {meaning}"
        )


def in_points(gain: Interval) -> str:
    return f"{gain.mean:+z.1f} points (95% interval {gain.low:+z.1f} to {gain.high:+z.1f})"


def _columns(interval: Interval, *headings: str) -> dict:
    values = interval.mean, interval.low, interval.high
    return {heading: round(value, 1) for heading, value in zip(headings, values, strict=True)}
