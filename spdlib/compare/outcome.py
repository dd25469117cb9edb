"""The chosen model's predictions on the test images, as sentences and tables."""

from pathlib import Path

import numpy as np
import pandas as pd

from spdlib.compare.ranking import class_weights, in_points
from spdlib.datasets import Dataset
from spdlib.report.intervals import Interval, accuracy_interval, paired_difference
from spdlib.store import read_predictions


class Outcome:
    """The run in `folder`, which the sentences call `label`, on `data`'s test images."""

    def __init__(self, folder: Path, label: str, data: Dataset) -> None:
        self.folder, self.label, self.data = folder, label, data
        stored = read_predictions(folder)
        self.labels, self.guesses = stored["labels"], stored["top_classes"][:, 0]
        self.confidence = stored["top_probabilities"][:, 0]
        self.hits = self.guesses == self.labels
        self.accuracy = accuracy_interval(self.hits)
        self.mean_recall = accuracy_interval(self.hits, weights=class_weights(self.labels))
        self.majority = 100 * float(np.bincount(self.labels).max() / len(self.labels))

    def score(self) -> str:
        accuracy = self.accuracy
        return (
            f"{self.label}: {accuracy.mean:.1f}% on {len(self.hits):,} test images (95% interval "
            f"{accuracy.low:.1f}% to {accuracy.high:.1f}%), where the largest class's share is "
            f"{self.majority:.1f}%. The mean recall of the classes is {self.mean_recall.mean:.1f}%."
        )

    def gain(self, other: "Outcome") -> Interval:
        """The gain in mean recall over another run on the same images."""
        return paired_difference(self.hits, other.hits, weights=class_weights(self.labels))

    def against(self, other: "Outcome") -> str:
        gain = self.gain(other)
        meaning = (
            "within the noise" if gain.verdict == "within the noise" else "more than the noise"
        )
        return (
            f"{other.label} has a mean recall of {other.mean_recall.mean:.1f}% on them, so the "
            f"gain is {in_points(gain)}, which is {meaning}."
        )

    def recalls(self) -> pd.DataFrame:
        """Each tested class's share of hits, the lowest first."""
        names = np.array(self.data.classes, dtype=object)[self.labels]
        by_class = pd.Series(100.0 * self.hits).groupby(names).agg(["size", "mean"]).round(1)
        by_class = by_class.set_axis(["test images", "recall (%)"], axis=1).rename_axis("class")
        return by_class.sort_values("recall (%)", kind="stable").reset_index()

    def surest(self, *, right: bool) -> np.ndarray:
        """The indices of the hits, or of the mistakes, from the surest down."""
        order = np.argsort(-self.confidence, kind="stable")
        return order[self.hits[order] == right]

    def mistakes(self, most: int = 20) -> pd.DataFrame:
        paths, classes = self.data.test.paths, self.data.classes
        rows = [
            (paths[i], classes[self.labels[i]], classes[self.guesses[i]], float(self.confidence[i]))
            for i in self.surest(right=False)[:most]
        ]
        return pd.DataFrame(rows, columns=["file", "true class", "predicted", "probability"]).round(
            3
        )
