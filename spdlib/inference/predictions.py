"""Apply a trained model to files, folders, PIL images and arrays, a few images at a time."""

import os
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from spdlib.backbone import select
from spdlib.images.files import scan, some
from spdlib.images.views import AnyImage
from spdlib.inference.familiar import is_unfamiliar, summarise
from spdlib.inference.trained import TrainedModel

#: One image, a folder, an array of several images, or any number of those.
Images = AnyImage | Iterable[AnyImage]

_BATCH_PIXELS = 8 * 224**2  # More would leave a CPU's cache, and be slower.


class _Pair(NamedTuple):
    names: list[str]
    probabilities: Tensor


class Predictions(_Pair):
    """Each image's likeliest class, and probabilities (images, classes) as in `model.classes`.

    It unpacks as these two, and has two more attributes with an entry for each image.
    """

    #: Whether the image is unlike the training images. None if the run has no record of them.
    unfamiliar: list[bool] | None
    #: The image's file, or None if it was given in memory.
    files: list[Path | None]


@torch.no_grad()
def predict(model: TrainedModel, paths: Images) -> Predictions:
    """Classify images on the model's device. A folder stands for its images, in sorted order."""
    _check_model(model, "predict")
    files: list[Path | None] = []
    unfamiliar: list[bool] = []
    rows = [torch.empty(0, len(model.classes))]
    for batch, maps in _features(model, paths):
        files += [image if isinstance(image, Path) else None for image in batch]
        rows.append(
            model.forward_head(select(maps, model.backbone.sources)).float().softmax(1).cpu()
        )
        if model.training_images:
            unfamiliar += is_unfamiliar(summarise(maps), model.training_images)
    probabilities = torch.cat(rows)
    names = [model.classes[i] for i in probabilities.argmax(1).tolist()]
    result = Predictions(names, probabilities)
    result.files, result.unfamiliar = files, unfamiliar if model.training_images else None
    return result


@torch.no_grad()
def embed(model: TrainedModel, paths: Images) -> Tensor:
    """The vectors that the classifier is given, as float32 (images, features) on the CPU."""
    _check_model(model, "embed")
    images = list(each_image(paths))  # Vectors are long, so they go straight to their places.
    vectors, start = torch.empty(len(images), model.head.out_features), 0
    for batch, maps in _features(model, images):
        vectors[start : start + len(batch)] = model.head(select(maps, model.backbone.sources))
        start += len(batch)
    return vectors


def each_image(images: Images) -> Iterator[AnyImage]:
    """The single images that `images` stands for, with every file as a Path."""
    if isinstance(images, str | os.PathLike):
        yield from _files(Path(images).expanduser())
    elif isinstance(images, Image):
        images.load()  # Two threads must not both start to read it.
        yield images
    elif isinstance(images, np.ndarray | Tensor) and images.ndim in (2, 3):
        yield images
    elif isinstance(images, Iterable) and not isinstance(images, bytes):
        for item in images:
            yield from each_image(item)
    else:
        raise TypeError(f"expected a path, a PIL image or an array, got {type(images).__name__}")


def _files(path: Path) -> list[Path]:
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    if not path.is_dir():
        return [path]
    contents = scan(path)
    if contents.hidden:
        warnings.warn(f"left out in {path}: {some(contents.hidden, 3)}", stacklevel=2)
    if not contents.images:
        raise FileNotFoundError(f"{path} holds no images")
    return [path / name for name in contents.images]


def _features(model: TrainedModel, images: Images) -> Iterator[tuple[tuple, dict[str, Tensor]]]:
    """Each batch of images, with the backbone's maps of it."""
    weight, preprocessing = model.classifier.weight, model.preprocessing
    size = max(1, _BATCH_PIXELS // model.image_size**2) * (1 if weight.is_cpu else 4)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for batch in batched(each_image(images), size):
            pixels = torch.stack(list(pool.map(preprocessing.pixels, batch)))
            pixels = pixels.to(weight.device, memory_format=torch.channels_last)
            yield batch, model.backbone.maps(preprocessing.normalise(pixels).to(weight.dtype))


def _check_model(model: Any, function: str) -> None:
    if not isinstance(model, TrainedModel):
        raise TypeError(
            f"{function} needs a model from load_model, got {type(model).__name__}; "
            "save_model makes a folder for it from a model of your own"
        )
    if model.training:
        raise ValueError("the model is in training mode; call model.eval() first")
