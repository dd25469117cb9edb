"""Which images judge a fit, which are left out together, and how scores become probabilities."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from spdlib.probe.ridge import Ridge, balancing_weights

#: The most images that are solved for exactly. With more, a sample of this size makes the choices.
SAMPLE_SIZE = 2000
#: Two images of a class count as shots of one scene if their squared distance is below both of
#: these shares: of the median within the class, and of the least from either to another class.
#: They were set on training images, where they find bursts and little else.
NEAR_IN_CLASS, NEAR_TO_OTHERS = 0.5, 0.8
#: Likeness alone makes no group larger than this, or than a third of its class. A whole kind of
#: image within a class is no burst, and leaving it out would ask too much of the rest.
LARGEST_BURST = 12
#: The fall in held-out accuracy above which bursts count as real. It was at most 0.03 on samples
#: without bursts, and at least 0.08 on those with them.
BURSTS_MATTER = 0.05


class HeldOut(NamedTuple):
    """How a fit with one penalty did on images that it had not seen."""

    #: The images' places among the training images, after which the validation images count on.
    indices: Tensor
    labels: Tensor
    #: Images with one number belong together, and tend to be right or wrong together.
    groups: Tensor
    #: (images, classes)
    probabilities: Tensor
    penalty: float
    #: The factor that turns the ridge's scores into logits.
    inverse_temperature: float

    @property
    def hits(self) -> Tensor:
        return self.probabilities.argmax(1) == self.labels

    @property
    def errors(self) -> Tensor:
        """The squared error of each image's probabilities, which is Brier's score."""
        return (
            (self.probabilities - one_hot(self.labels, self.probabilities.shape[1])).square().sum(1)
        )

    @property
    def loss(self) -> float:
        """The mean of `errors`, with the classes counting alike. It is less noisy than the hits."""
        return float((self.errors * balancing_weights(self.labels)).mean())


def fit_inverse_temperature(scores: Tensor, labels: Tensor) -> float:
    """The factor β under which softmax(β·scores) gives `labels` the least cross-entropy.

    The labels are smoothed by one imagined mistake, so that β stays finite when every held-out
    image is right.
    """
    count, classes = scores.shape
    smoothing = classes / (classes - 1) / (count + 2)
    true = scores.gather(1, labels[:, None])[:, 0]
    target = ((1 - smoothing) * true + smoothing * scores.mean(1)).sum()
    low, high = math.log(1e-2), math.log(1e4)
    for _ in range(16):  # The loss is convex in β, so bisect on the sign of its slope.
        middle = (low + high) / 2
        expected = ((math.exp(middle) * scores).softmax(1) * scores).sum()
        low, high = (middle, high) if expected < target else (low, middle)
    return math.exp(middle)


def draw_sample(labels: Tensor) -> Tensor:
    """The sorted indices of up to `SAMPLE_SIZE` seeded images, spread evenly over the classes.

    If that would leave fewer than ten in a class, only some of the classes are drawn from.
    """
    if len(labels) <= SAMPLE_SIZE:
        return torch.arange(len(labels))
    generator, counts = torch.Generator().manual_seed(0), labels.bincount()
    order = torch.randperm(len(labels), generator=generator)
    order = order[labels[order].argsort(stable=True)]
    place_in_class = torch.arange(len(labels)) - (counts.cumsum(0) - counts)[labels[order]]
    turn_of_class = torch.randperm(len(counts), generator=generator)[labels[order]]
    # The classes take turns, with one image each or, if they are too many for that, with ten.
    priority = place_in_class // 10 * len(counts) + turn_of_class
    if 10 * len(counts) <= SAMPLE_SIZE:
        priority = place_in_class
    return order[priority.argsort(stable=True)[:SAMPLE_SIZE]].sort().values


def join_bursts(means: Tensor, labels: Tensor, groups: Tensor) -> Tensor:
    """`groups` (N,), with those of one scene's shots joined. `means` are features (N, channels).

    An image that is left out alone would be recognised from the next shot of the same scene.
    """
    from scipy.cluster.hierarchy import DisjointSet

    joined, first_of_group = DisjointSet(range(len(groups))), dict[int, int]()
    for image, group in enumerate(groups.tolist()):
        joined.merge(image, first_of_group.setdefault(group, image))
    largest = (labels.bincount() // 3).clamp_max(LARGEST_BURST)[labels].tolist()
    for i, j in _shots_of_one_scene(means, labels).tolist():
        if joined.subset_size(i) + joined.subset_size(j) <= largest[i]:
            joined.merge(i, j)
    return torch.tensor([joined[image] for image in range(len(groups))])


def bursts_inflate_scores(means: Tensor, labels: Tensor, groups: Tensor, joined: Tensor) -> bool:
    """Whether `joined`, which is `join_bursts` of the rest, found bursts that would raise a score.

    It also joins some images that are merely alike. Leaving those out of a fit does no harm, but
    leaving them out of a test would keep only its hard images. Real bursts cost a ridge regression
    on the means more than `BURSTS_MATTER` of its accuracy, once they are left out together.
    """
    vectors = normalize(means) - normalize(means).mean(0)
    ridge = Ridge(
        vectors / vectors.norm(dim=1).mean().clamp_min(1e-12), labels, int(labels.max()) + 1
    )
    apart, together = (ridge.leave_out(0.3, g).argmax(1) == labels for g in (groups, joined))
    return bool(apart.double().mean() - together.double().mean() > BURSTS_MATTER)


def shows_a_known_scene(means: Tensor, known: Tensor, labels: Tensor) -> Tensor:
    """Which of the images with these `means` are shots of a scene of the `known` images: (N,).

    Each is given the label of its nearest known image, so that its own label plays no part.
    """
    unit = normalize(known)
    nearest = torch.cat([(block @ unit.T).argmax(1) for block in means.split(256)])
    pairs = _shots_of_one_scene(torch.cat([known, means]), torch.cat([labels, labels[nearest]]))
    first, second = pairs.sort(1).values.T - len(known)
    return torch.isin(torch.arange(len(means)), second[first < 0])


def _shots_of_one_scene(means: Tensor, labels: Tensor) -> Tensor:
    """The pairs of images that are near by `NEAR_IN_CLASS` and `NEAR_TO_OTHERS`, nearest first."""
    unit, to_others = normalize(means), means.new_empty(len(means))
    pairs, distances = [], []
    for label in labels.unique():
        is_member = labels == label
        members = is_member.nonzero()[:, 0]
        some = unit[members[:: len(members) // 500 + 1]]
        usual = torch.pdist(some).square().median()
        for rows in members.split(256):
            apart = 2 - 2 * unit[rows] @ unit.T
            apart[range(len(rows)), rows] = torch.inf
            least, nearest = apart[:, members].topk(min(LARGEST_BURST, len(members)), largest=False)
            to_others[rows] = apart.masked_fill_(is_member, torch.inf).amin(1)
            is_near = least < NEAR_IN_CLASS * usual
            ends = torch.broadcast_tensors(rows[:, None], members[nearest])
            pairs.append(torch.stack(ends, 2)[is_near])
            distances.append(least[is_near])
    ordered, order = torch.cat(distances).sort(stable=True)
    candidates = torch.cat(pairs)[order]
    return candidates[ordered < NEAR_TO_OTHERS * to_others[candidates].amin(1)]
