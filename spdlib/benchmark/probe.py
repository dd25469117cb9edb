"""How the probe's time and memory grow with the images, on synthetic features."""

import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch
from torch import Tensor

from spdlib.benchmark.layers import Row
from spdlib.joined import Branch
from spdlib.probe.fit import Probe, kernel_sample
from spdlib.probe.pooled import pool, start_branch

#: (training images, classes)
SIZES = [(1_000, 20), (10_000, 20), (10_000, 200), (100_000, 20)]
_CHANNELS, _SIDE, _BATCH = 512, 7, 50


class Synthetic:
    """Maps of ResNet-18's shape with a decaying spectrum, in which each class has its own mean.

    Each image has a seed, so the features are made as they are read and take no room.
    """

    def __init__(self, images: int, classes: int, first: int = 0) -> None:
        self.labels, self.first = torch.arange(images) % classes, first
        generator = torch.Generator().manual_seed(0)
        self.means = 0.07 * torch.randn(classes, _CHANNELS, 1, 1, generator=generator)
        self.scales = torch.arange(1.0, _CHANNELS + 1).pow(-0.5)[:, None, None]

    def batches(self, source: str, indices: Tensor) -> Iterator[Tensor]:
        for batch in indices.split(_BATCH):
            seeds = (torch.Generator().manual_seed(self.first + 1 + i) for i in batch.tolist())
            noise = torch.stack([torch.randn(_CHANNELS, _SIDE, _SIDE, generator=g) for g in seeds])
            yield noise.add_(self.means[self.labels[batch]]).mul_(self.scales)


def growth(sizes: Sequence[tuple[int, int]] = SIZES) -> Iterator[Row]:
    """Pooling with `bcnn` at width 256, the choice of the penalty and the solution."""
    for images, classes in sizes:
        # A process of its own gives each size its own peak of memory.
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            yield process.submit(_measure, images, classes).result()


@torch.no_grad()
def _measure(images: int, classes: int) -> Row:
    import resource  # Windows has none, and can still run the other parts.

    train, test = Synthetic(images, classes), Synthetic(1000, classes, first=images)
    branch, start = Branch("last", _CHANNELS, "bcnn", 256, {}, "pca"), time.process_time()
    part = start_branch("last", branch, train, kernel_sample(train.labels))
    probe = Probe([part], train, classes, torch.arange(images))
    with tempfile.TemporaryDirectory() as scratch:
        weight, bias = probe.classifier(probe.best_trial(), Path(scratch))
    seconds = time.process_time() - start
    logits = pool("last", branch, test, torch.arange(1000)) @ weight.T + bias
    confidence, guesses = logits.softmax(1).max(1)
    return {
        "images": images,
        "classes": classes,
        "CPU s": seconds,
        "ms per image": 1000 * seconds / images,
        "peak GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6,
        "top-1": 100 * float((guesses == test.labels).float().mean()),
        "mean confidence": 100 * float(confidence.mean()),
    }
