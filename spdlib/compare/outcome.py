"""A finished run's predictions on the test images, as sentences and tables."""

from typing import Any

import numpy as np
import pandas as pd
import torch

from spdlib.compare.ranking import against_the_noise, in_points
from spdlib.probe.ridge import balancing_weights
from spdlib.report.intervals import Interval, accuracy_interval, paired_difference
from spdlib.store import read_predictions
from spdlib.training import Run


class Outcome:
    """A finished `run`, which the sentences call `label`. Only its scored test images count."""

    def __init__(self, run: Run, label: str) -> None:
        self.run, self.label, self.data = run, label, run.dataset
        stored = read_predictions(run.folder)
        self.labels, self.guesses = stored["labels"], stored["top_classes"][:, 0]
        self.confidence, self.is_scored = stored["top_probabilities"][:, 0], stored["is_scored"]
        self.is_right = self.guesses == self.labels
        self.hits = self.is_right[self.is_scored]
        self.groups = run.groups_of(self.data.test).numpy()

    @property
    def has_score(self) -> bool:
        """Where most test images show a training scene, so do many of those that seem not to."""
        return bool(self.is_scored.mean() >= 0.5)

    @property
    def accuracy(self) -> Interval:
        return accuracy_interval(self.hits, groups=self.groups[self.is_scored])

    @property
    def mean_recall(self) -> Interval:
        return accuracy_interval(self.hits, **self._classes_alike(self.is_scored))

    @property
    def majority(self) -> float:
        """The largest class's share, in percent."""
        return 100 * float(np.bincount(self.labels[self.is_scored]).max() / len(self.hits))

    def score(self) -> str:
        left_out = int((~self.is_scored).sum())
        if not self.has_score:
            return (
                f"The images come in bursts, and {left_out:,} of the {len(self.labels):,} test "
                "images show a training scene, so there is no fair test. Go by the held-out score."
            )
        accuracy = self.accuracy
        words = (
            f"{self.label}: {accuracy.mean:.1f}% on {len(self.hits):,} test images (95% interval "
            f"{accuracy.low:.1f}% to {accuracy.high:.1f}%), where the largest class's share is "
            f"{self.majority:.1f}%. The mean recall of the classes is {self.mean_recall.mean:.1f}%."
        )
        if left_out:
            words += (
                f" The images come in bursts, and {left_out:,} test images that show a training "
                "scene are left out. Others may remain, so go by the held-out score if it is lower."
            )
        return words

    def gain(self, other: "Outcome") -> Interval:
        """The gain in mean recall over another run, on the images that both score."""
        both = self.is_scored & other.is_scored
        hits = self.is_right[both], other.is_right[both]
        return paired_difference(*hits, **self._classes_alike(both))

    def against(self, other: "Outcome") -> str:
        gain = self.gain(other)
        return (
            f"{other.label} has a mean recall of {other.mean_recall.mean:.1f}% on them, so the "
            f"gain is {in_points(gain)}, which is {against_the_noise(gain)}."
        )

    def surest(self, *, right: bool) -> np.ndarray:
        """The indices of the hits, or of the mistakes, from the surest down."""
        order = np.argsort(-self.confidence, kind="stable")
        return order[self.is_right[order] == right]

    def mistakes(self, most: int = 20) -> pd.DataFrame:
        paths, classes, sure = self.data.test.paths, self.data.classes, self.confidence.tolist()
        wrong = self.surest(right=False)
        rows = [
            (paths[i], classes[self.labels[i]], classes[self.guesses[i]], round(sure[i], 3))
            for i in wrong[self.is_scored[wrong]][:most]
        ]
        return pd.DataFrame(rows, columns=["file", "true class", "predicted", "probability"])

    def _classes_alike(self, chosen: np.ndarray) -> dict[str, Any]:
        weights = balancing_weights(torch.tensor(self.labels[chosen])).numpy()
        return {"weights": weights, "groups": self.groups[chosen]}
