"""How the probe's time and memory grow with the images, on synthetic features."""

import resource
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch
from torch import Tensor

from spdlib import ProbeClassifier
from spdlib.benchmark.__main__ import print_table
from spdlib.benchmark.layers import Row

#: (training images, classes)
SIZES = [(1_000, 20), (10_000, 20), (10_000, 200), (100_000, 20)]
_CHANNELS, _SIDE, _BATCH = 512, 7, 50


class Synthetic:
    """Maps of ResNet-18's shape with a decaying spectrum, in which each class has its own mean.

    Each image has a seed, so the features are made as they are read and take no room.
    """

    weighting, device, scratch = (), torch.device("cpu"), None

    def __init__(self, images: int, classes: int, first: int = 0) -> None:
        self.labels, self.first = torch.arange(images) % classes, first
        self.channels = {"last": _CHANNELS}
        generator = torch.Generator().manual_seed(0)
        self.means = 0.07 * torch.randn(classes, _CHANNELS, 1, 1, generator=generator)
        self.scales = torch.arange(1.0, _CHANNELS + 1).pow(-0.5)[:, None, None]

    def __len__(self) -> int:
        return len(self.labels)

    def batches(self, indices: Tensor) -> Iterator[dict[str, Tensor]]:
        for start in range(0, len(indices), _BATCH):
            batch = indices[start : start + _BATCH]
            seeds = (torch.Generator().manual_seed(self.first + 1 + i) for i in batch.tolist())
            noise = torch.stack([torch.randn(_CHANNELS, _SIDE, _SIDE, generator=g) for g in seeds])
            yield {"last": noise.add_(self.means[self.labels[batch]]).mul_(self.scales)}


def growth(sizes: Sequence[tuple[int, int]] = SIZES) -> Iterator[Row]:
    """Pooling with `bcnn` at width 256, the choice of the penalty and the solution."""
    for images, classes in sizes:
        # A process of its own gives each size its own peak of memory.
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            yield process.submit(_measure, images, classes).result()


def _measure(images: int, classes: int) -> Row:
    train, test = Synthetic(images, classes), Synthetic(1000, classes, first=images)
    start = time.process_time()
    probe = ProbeClassifier("bcnn", 256).fit(train, train.labels.numpy())
    seconds = time.process_time() - start
    confidence, guesses = torch.tensor(probe.predict_proba(test)).max(1)
    return {
        "images": images,
        "classes": classes,
        "CPU s": seconds,
        "ms per image": 1000 * seconds / images,
        "peak GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6,
        "top-1": 100 * float((guesses == test.labels).float().mean()),
        "mean confidence": 100 * float(confidence.mean()),
    }


if __name__ == "__main__":
    print_table(growth())
