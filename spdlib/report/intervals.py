"""95% intervals for accuracies and for differences between them, in points.

`hits` says whether each image was classified correctly. Its shape is (images,), or (seeds, images)
for a model that was trained several times. Both the images and the seeds count as noise.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit


@dataclass(frozen=True)
class Interval:
    mean: float
    low: float
    high: float

    @property
    def verdict(self) -> str:
        """For a difference, what may be said of its sign."""
        return "higher" if self.low > 0 else "lower" if self.high < 0 else "within the noise"


def accuracy_interval(
    hits: np.ndarray, *, weights: np.ndarray | None = None, groups: np.ndarray | None = None
) -> Interval:
    """The share of hits, with each image counted by its weight.

    Images with the same number in `groups` are near-copies, which are right or wrong together.
    """
    return _interval(np.asarray(hits, float), [0, 0, 1, 1], weights, groups, comparisons=1)


def paired_difference(
    hits: np.ndarray,
    baseline_hits: np.ndarray,
    *,
    weights: np.ndarray | None = None,
    groups: np.ndarray | None = None,
    comparisons: int = 1,
) -> Interval:
    """By how much `hits` beats `baseline_hits` on the same images.

    With several `comparisons` the interval is widened so that all of them hold together.
    """
    differences = np.asarray(hits, float) - np.asarray(baseline_hits, float)
    return _interval(differences, [-1, 1], weights, groups, comparisons)


def _interval(
    values: np.ndarray,
    imagined: list[int],
    weights: np.ndarray | None,
    groups: np.ndarray | None,
    comparisons: int,
) -> Interval:
    """Student's margins over the groups of images and over the seeds, added in quadrature.

    A few `imagined` images at both ends of the range keep a small sample that happens to agree
    from giving certainty (Agresti and Coull). Bonferroni's rule allows for the `comparisons`.
    """
    values = np.atleast_2d(values)
    weights = np.ones(values.shape[1]) if weights is None else np.asarray(weights, float)
    groups = np.arange(values.shape[1]) if groups is None else np.asarray(groups)
    level = 1 - 0.025 / comparisons

    sizes = np.bincount(groups, weights)
    typical = sizes @ sizes / sizes.sum()
    sums = np.append(np.bincount(groups, weights * values.mean(0)), typical * np.array(imagined))
    sizes = np.append(sizes, [typical] * len(imagined))
    centre, freedom = sums.sum() / sizes.sum(), sizes.sum() / typical - 1
    variance = np.square((sums - centre * sizes) / sizes.sum()).sum() * (1 + 1 / freedom)
    margin = stdtrit(freedom, level) * variance**0.5

    seeds = np.average(values, 1, weights)
    if len(seeds) > 1:
        error = seeds.std(ddof=1) / len(seeds) ** 0.5
        margin = np.hypot(margin, stdtrit(len(seeds) - 1, level) * error)
    low, high = max(imagined[0], centre - margin), min(1, centre + margin)
    return Interval(100 * float(seeds.mean()), 100 * float(low), 100 * float(high))
