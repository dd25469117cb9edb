"""Which images are left out together, and how held-out scores become probabilities."""

import math

import torch
from torch import Tensor

#: Two images of a class count as shots of one scene if their squared distance is below both of
#: these shares: of the median within the class, and of the least from either to another class.
#: They were set on training images, where they find bursts and little else.
NEAR_IN_CLASS, NEAR_TO_OTHERS = 0.5, 0.8
#: Likeness alone makes no group larger than this, or than a third of its class. A whole kind of
#: image within a class is no burst, and leaving it out would ask too much of the rest.
LARGEST_BURST = 12


def draw_sample(labels: Tensor, size: int) -> Tensor:
    """The sorted indices of up to `size` seeded images, spread evenly over the classes.

    If that would leave fewer than ten in a class, only some of the classes are drawn from.
    """
    if len(labels) <= size:
        return torch.arange(len(labels))
    generator, counts = torch.Generator().manual_seed(0), labels.bincount()
    order = torch.randperm(len(labels), generator=generator)
    order = order[labels[order].argsort(stable=True)]
    place_in_class = torch.arange(len(labels)) - (counts.cumsum(0) - counts)[labels[order]]
    turn_of_class = torch.randperm(len(counts), generator=generator)[labels[order]]
    priority = place_in_class // 10 * len(counts) + turn_of_class
    if 10 * len(counts) <= size:
        priority = place_in_class
    return order[priority.argsort(stable=True)[:size]].sort().values


def join_bursts(means: Tensor, labels: Tensor, groups: Tensor) -> Tensor:
    """`groups` (N,), with those of very similar images joined. `means` are features (N, channels).

    An image that is left out alone would be recognised from the next shot of the same scene.
    """
    unit = torch.nn.functional.normalize(means, dim=1)
    distances = (2 - 2 * unit @ unit.T).cpu()
    to_others = distances.masked_fill(labels[:, None] == labels, torch.inf).amin(1)
    groups = groups.clone()
    for label in labels.unique():
        members = (labels == label).nonzero()[:, 0]
        pairs = members[torch.triu_indices(len(members), len(members), 1)]
        apart = distances[pairs[0], pairs[1]]
        near = apart < NEAR_IN_CLASS * apart.median()
        near &= apart < NEAR_TO_OTHERS * to_others[pairs].amin(0)
        largest = min(LARGEST_BURST, len(members) // 3)
        for i, j in pairs.T[near][apart[near].argsort(stable=True)[: largest * len(members)]]:
            both = (groups == groups[i]) | (groups == groups[j])
            if both.sum() <= largest:
                groups[both] = int(groups[i])
    return groups


def fit_sharpness(scores: Tensor, labels: Tensor) -> float:
    """The factor s under which softmax(s·scores) gives `labels` the least cross-entropy.

    This is temperature scaling, with s = 1/T. The labels are smoothed by one imagined mistake, so
    that s stays finite when every held-out image is right.
    """
    count, classes = scores.shape
    smoothing = classes / (classes - 1) / (count + 2)
    true = scores.gather(1, labels[:, None])[:, 0]
    target = ((1 - smoothing) * true + smoothing * scores.mean(1)).sum()
    low, high = math.log(1e-2), math.log(1e4)
    for _ in range(20):  # The loss is convex in s, so bisect on the sign of its slope.
        middle = (low + high) / 2
        expected = ((math.exp(middle) * scores).softmax(1) * scores).sum()
        low, high = (middle, high) if expected < target else (low, middle)
    return math.exp(middle)
