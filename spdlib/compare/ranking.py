"""Rank the candidates on held-out images, and say what the ranking does and doesn't show."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from spdlib.heads import head_class, list_heads
from spdlib.probe.held_out import HeldOut
from spdlib.probe.ridge import balancing_weights
from spdlib.report.intervals import Interval, accuracy_interval, paired_difference
from spdlib.training import Run

BASELINE = "gap"


@dataclass(eq=False)
class Candidate:
    """A probe's run, in words, with its held-out predictions under each seed."""

    head: str
    #: The sources that it pools, and how their positions are weighted.
    reads: str
    #: This is empty if only one backbone is tried.
    backbone: str
    held_out: list[HeldOut]
    #: The run of the first seed.
    run: Run

    @property
    def name(self) -> str:
        pooling = head_class(self.head)
        return f"untrained {pooling.label}" if pooling.needs_training else pooling.label

    @property
    def label(self) -> str:
        return f"{self.name} ({'; '.join(filter(None, [self.backbone, self.reads]))})"

    @cached_property
    def hits(self) -> np.ndarray:
        """Whether each held-out image was right, as (seeds, images)."""
        return np.array([seed.hits.numpy() for seed in self.held_out])

    @cached_property
    def errors(self) -> np.ndarray:
        """Each held-out image's share of the loss, as a mean over the seeds."""
        errors = np.mean([seed.errors.numpy() for seed in self.held_out], 0)
        return errors * balancing_weights(self.held_out[0].labels).numpy()

    @property
    def loss(self) -> float:
        return float(self.errors.mean())


class Ranking:
    """The `candidates`, best first. Every class counts the same in their accuracies.

    They are ranked by their loss, which is less noisy than the accuracy. The least of several noisy
    losses is partly luck, so the candidate that is given first stays ahead of those that lead it by
    less than a standard error. Any that is clearly less accurate than the most accurate comes last.
    """

    def __init__(self, candidates: Sequence[Candidate]) -> None:
        first = candidates[0].held_out[0]
        self.labels, self.groups = first.labels.numpy(), first.groups.numpy()
        self.weights = balancing_weights(first.labels).numpy()
        self.candidates = sorted(candidates, key=lambda candidate: candidate.loss)
        default, best = candidates[0], self._most_accurate(self.candidates)

        def place(candidate: Candidate) -> tuple[bool, bool, bool]:
            is_beaten = self.gain(best, candidate).low > 0
            overtakes_default = self._has_less_loss(candidate, default)
            return is_beaten, not overtakes_default, candidate is not default

        self.candidates = sorted(self.candidates, key=place)
        self.winner = self.candidates[0]

    def accuracy(self, candidate: Candidate) -> Interval:
        """Each image helps to judge the others, too. That can double the variance."""
        plain = accuracy_interval(candidate.hits, weights=self.weights, groups=self.groups)
        low, high = (plain.mean + 2**0.5 * (end - plain.mean) for end in (plain.low, plain.high))
        return Interval(plain.mean, max(0, low), min(100, high))

    def rival(self, candidate: Candidate) -> Candidate:
        """The most accurate GAP on its backbone, and for a GAP the most accurate other head."""
        is_gap = candidate.head == BASELINE
        alike = [c for c in self.candidates if c.backbone == candidate.backbone]
        return self._most_accurate(c for c in alike if (c.head == BASELINE) != is_gap)

    def gain(self, candidate: Candidate, other: Candidate | None = None) -> Interval:
        """By how much `candidate` beats `other` or its rival, allowing for all that were tried."""
        return paired_difference(
            candidate.hits,
            (other or self.rival(candidate)).hits,
            weights=self.weights,
            groups=self.groups,
            comparisons=len(self.candidates),
        )

    @cached_property
    def clear_winner(self) -> Candidate | None:
        """The first candidate on the winner's backbone that clearly beats its rival, if any."""
        alike = [c for c in self.candidates if c.backbone == self.winner.backbone]
        return next((c for c in alike if self.gain(c).low > 0), None)

    def verdict(self) -> str:
        """What the held-out images show, in a few sentences."""
        winner, rival, leader = self.winner, self.rival(self.winner), self.clear_winner
        sentences = [
            f"{winner.label} ranks first, with {self.accuracy(winner).mean:.1f}% on "
            f"{len(self.labels):,} held-out images of {len(set(self.labels)):,} classes, against "
            f"{self.accuracy(rival).mean:.1f}% for {rival.label}: {in_points(self.gain(winner))}."
        ]
        if leader is winner:
            sentences.append(f"That is more than the noise: {winner.name} beats {rival.name} here.")
        elif leader:
            lead = f"the lead of {leader.label} over {self.rival(leader).name}"
            sentences.append(f"That is within the noise, but {lead} is not.")
        else:
            sentences.append("That is within the noise: these images don't show which is better.")
        if self.gain(winner).mean < 0:
            sentences.append("The ranking goes by probabilities, and favours the first head tried.")
        if others := [c for c in self.candidates if c.backbone != winner.backbone]:
            other = self._most_accurate(others)
            gain = self.gain(winner, other)
            sentences.append(
                f"Against the best on another backbone, {other.label}, it gains {in_points(gain)}, "
                f"which is {against_the_noise(gain)}."
            )
        if untrained := {c.head for c in self.candidates if head_class(c.head).needs_training}:
            sentences.append(
                f"The weights of {' and '.join(sorted(untrained))} stay random under the probe, so "
                "that rank is not a fair one. Notebook 06_train trains them, with "
                "freeze_backbone=True."
            )
        return " ".join(sentences)

    def table(self) -> pd.DataFrame:
        rows = []
        for candidate in self.candidates:
            # A table gives a registered head its label and its footnotes.
            is_known = (
                candidate.head in list_heads() and not head_class(candidate.head).needs_training
            )
            row: dict = {"backbone": candidate.backbone} if candidate.backbone else {}
            row |= {"head": candidate.head if is_known else candidate.name}
            row |= {"sources": candidate.reads, "loss": round(candidate.loss, 3)}
            row["penalty"] = candidate.held_out[0].penalty
            row |= _columns(self.accuracy(candidate), "accuracy (%)", "from", "to")
            if candidate.head != BASELINE:
                row |= _columns(self.gain(candidate), "gain over GAP", "gain from", "gain to")
            rows.append(row)
        return pd.DataFrame(rows)

    def recalls(self, classes: list[str]) -> pd.DataFrame:
        """The winner's share of hits among each class's held-out images, the lowest first."""
        names = np.array(classes, dtype=object)[self.labels]
        by_class = pd.Series(100.0 * self.winner.hits[0]).groupby(names).agg(["size", "mean"])
        by_class = by_class.set_axis(["held-out images", "recall (%)"], axis=1).rename_axis("class")
        return by_class.round(1).sort_values("recall (%)", kind="stable").reset_index()

    def _has_less_loss(self, candidate: Candidate, other: Candidate) -> bool:
        """Whether its loss is lower by more than the standard error of the difference."""
        lead = other.errors - candidate.errors
        return bool(lead.sum() > np.linalg.norm(np.bincount(self.groups, lead - lead.mean())))

    def _most_accurate(self, candidates: Iterable[Candidate]) -> Candidate:
        return max(candidates, key=lambda candidate: round(self.accuracy(candidate).mean, 9))


def in_points(gain: Interval) -> str:
    return f"{gain.mean:+z.1f} points (95% interval {gain.low:+z.1f} to {gain.high:+z.1f})"


def against_the_noise(gain: Interval) -> str:
    return "within the noise" if gain.low <= 0 <= gain.high else "more than the noise"


def _columns(interval: Interval, *headings: str) -> dict:
    values = interval.mean, interval.low, interval.high
    return {heading: round(value, 1) for heading, value in zip(headings, values, strict=True)}
