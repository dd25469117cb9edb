"""The recipe's resizing and cropping, scaled to any image size."""

from collections.abc import Sequence

import torch
from torchvision.transforms import v2

from spdlib.datasets.catalog import record_of


def make_view(dataset_name: str, image_size: int, *, train: bool = False) -> v2.Compose:
    """The part of an image that the network sees, as a square; for PIL images and tensors."""
    view = record_of(dataset_name).view
    side = round(image_size * view.margin)
    steps = [v2.Resize(side if view.keep_shape else (side, side))]
    if view.keep_shape or side > image_size:
        steps.append(v2.CenterCrop(image_size))
    if train and view.random_crop:
        steps = [v2.RandomResizedCrop(image_size)]
    return v2.Compose([*steps, v2.RandomHorizontalFlip()] if train else steps)


def make_transform(
    dataset_name: str, image_size: int, mean: Sequence[float], std: Sequence[float], *, train: bool
) -> v2.Compose:
    """An RGB PIL image -> a normalised float32 tensor (3, image_size, image_size)."""
    return v2.Compose(
        [
            v2.PILToTensor(),  # first, because torch resizes bytes faster than Pillow does
            make_view(dataset_name, image_size, train=train),
            torch.Tensor.contiguous,  # arithmetic on interleaved channels is slow
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(list(mean), list(std), inplace=True),
        ]
    )
