"""Which images each step sees, and their way to the device.

An image is asked for by a key, (index, draw). In training the draw seeds its augmentation; in
testing it is 1 for the mirror image and 0 otherwise. So what a step sees depends on the seed and
the epoch alone, not on loader workers, on other processes or on whether the run was resumed.
"""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from spdlib.backbone import Features
from spdlib.datasets import LabelledImages, Split
from spdlib.images.views import Preprocessing
from spdlib.training.machine import Machine
from spdlib.training.views import KeptViews

Key = tuple[int, int]


def epoch_steps(
    size: int, batch_size: int, seed: int, epoch: int, processes: int = 1, accumulation: int = 1
) -> list[list[list[Key]]]:
    """Shuffle `size` images into steps, and cut each step into `processes` × passes pieces.

    Every image is used once. Batch norm needs two images, so no piece has fewer: a last batch
    that is too small for that joins the one before it.
    """
    generator = np.random.default_rng([seed, epoch])
    keys = np.stack([generator.permutation(size), generator.integers(2**32, size=size)], axis=1)
    steps = []
    for batch in np.split(keys, range(batch_size, size - 2 * processes + 1, batch_size)):
        passes = max(1, min(accumulation, len(batch) // (2 * processes)))
        pieces = np.array_split(batch, passes * processes)
        steps.append([[(index, draw) for index, draw in piece.tolist()] for piece in pieces])
    return steps


class Images:
    """Key -> (bytes (H, W, 3), label). Bytes cross to the GPU four times faster than floats.

    The images are for testing, unless they are given a random `training_view`.
    """

    def __init__(
        self,
        root: Path,
        split: Split,
        preprocessing: Preprocessing,
        training_view: Callable | None = None,
        augmentation: str | None = None,
    ) -> None:
        view = training_view or preprocessing.view()
        if augmentation:
            from torchvision.transforms import v2

            policy = getattr(v2, augmentation)(interpolation=v2.InterpolationMode.BILINEAR)
            view = v2.Compose([view, policy])
        decoding = {"min_side": preprocessing.min_side, "decoding": preprocessing.decoding}
        self.images = LabelledImages(root, split, view, **decoding)
        self.preprocessing, self.train = preprocessing, training_view is not None

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, key: Key) -> tuple[Tensor, int]:
        index, draw = key
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(draw)
            image, label = self.images[index]
        if draw and not self.train:
            image = image.flip(-1)
        return image.permute(1, 2, 0), label


class KeptImages(Images):
    """Test views, taken from `kept` where it has them. `hashes` are those of the split's files."""

    def __init__(
        self,
        root: Path,
        split: Split,
        preprocessing: Preprocessing,
        hashes: list[str],
        kept: KeptViews,
    ) -> None:
        super().__init__(root, split, preprocessing)
        self.hashes, self.kept = hashes, kept

    def __getitem__(self, key: Key) -> tuple[Tensor, int]:
        index = key[0]
        view = None if key[1] else self.kept.get(self.hashes[index], self.preprocessing.decoding)
        return super().__getitem__(key) if view is None else (view, int(self.images.labels[index]))


class Feed:
    """Lists of keys -> batches on the device: channels-last float32 (B, C, H, W), and labels.

    `source` is `Images`, which are normalised here, or stored features.
    """

    def __init__(self, source: Any, machine: Machine) -> None:
        self.size, self.device = len(source), machine.device
        is_image = isinstance(source, Images)
        self.to_float = source.preprocessing.normalise if is_image else Tensor.float
        # Forked workers start at once, and need no `if __name__ == "__main__"` in a script.
        forks = machine.workers > 0 and sys.platform == "linux"
        self.batches: list[list[Key]] = []  # refilled in place, so that the workers live on
        self.loader = DataLoader(
            source,
            batch_sampler=self.batches,
            num_workers=machine.workers,
            persistent_workers=machine.workers > 0,
            multiprocessing_context="fork" if forks else None,
            pin_memory=machine.gpu,
            generator=torch.Generator(),  # or it would draw from the model's generator
        )

    def __call__(self, batches: list[list[Key]]) -> Iterator[tuple[Any, Tensor]]:
        self.batches[:] = batches
        for inputs, labels in self.loader:
            yield self._on_device(inputs), labels.to(self.device, non_blocking=True)

    def _on_device(self, inputs: Features) -> Any:
        if isinstance(inputs, dict):
            return {source: self._on_device(x) for source, x in inputs.items()}
        return self.to_float(inputs.to(self.device, non_blocking=True).permute(0, 3, 1, 2))


def scoring_batches(indices: range, batch_size: int, *, mirror: bool) -> list[list[Key]]:
    """The images in order; with `mirror`, each batch is followed by its mirror image."""
    return [
        [(index, draw) for index in indices[start : start + batch_size]]
        for start in range(0, len(indices), batch_size)
        for draw in range(1 + mirror)
    ]
