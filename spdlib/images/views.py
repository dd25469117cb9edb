"""From an image file to the network's input, in training and in prediction alike."""

import os
import warnings
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import ImageOps
from PIL.Image import Image, fromarray
from torch import Tensor

from spdlib.images.decode import naming_errors, read_picture
from spdlib.images.depth import NEARLY_FLAT, TOO_FAINT, is_nearly_flat, is_too_faint, levels_for
from spdlib.images.picture import Picture

#: A file, a PIL image, an array (h, w) or (h, w, channels), or a tensor (channels, h, w).
AnyImage = str | os.PathLike | Image | np.ndarray | Tensor

_MARGIN = 8 / 7  # the recipe's 512 / 448 and 256 / 224


class View(NamedTuple):
    """How an image becomes a square: it is resized, and then its centre is cut out."""

    keep_shape: bool = False  # resize the short side, instead of squeezing both sides
    margin: float = 1  # resize to this multiple of the square's side
    random_crop: bool = False  # train on random resized crops instead


_IMAGENET = View(keep_shape=True, margin=_MARGIN, random_crop=True)
#: The datasets whose images are not simply squeezed into the square.
VIEWS = {
    "birds": View(keep_shape=True),
    "aircraft": View(margin=_MARGIN),  # The crop takes off the copyright banner.
    "mini_imagenet": _IMAGENET,
    "imagenet100": _IMAGENET,
}


def view_of(dataset: str) -> View:
    return VIEWS.get(dataset, View())


def make_view(dataset: str, image_size: int, *, train: bool = False, flip: bool = True) -> Any:
    """The part of an image that the network sees, as a square; for PIL images and tensors.

    A view for training is random: it may be cropped, and with `flip` it is mirrored half the time.
    """
    from torchvision.transforms import v2

    view = view_of(dataset)
    side = round(image_size * view.margin)
    steps = [v2.Resize(side if view.keep_shape else (side, side))]
    if view.keep_shape or side > image_size:
        steps.append(v2.CenterCrop(image_size))
    if train and view.random_crop:
        steps = [v2.RandomResizedCrop(image_size)]
    return v2.Compose([*steps, v2.RandomHorizontalFlip()] if train and flip else steps)


class Preprocessing:
    """Decode, resize and crop to bytes, which are small to move, and then normalise.

    `spec` has the keys of a run's model.json.
    """

    def __init__(self, spec: Mapping[str, Any]) -> None:
        self.dataset, self.image_size = spec["dataset"], spec["image_size"]
        self.min_side, self.decoding = spec["min_side"], spec["decoding"]
        self.least_ranges = spec.get("least_ranges")
        self.mean, self.std = tuple(spec["mean"]), tuple(spec["std"])

    def view(self, *, train: bool = False, flip: bool = True) -> Callable[[Image], Tensor]:
        """A function from a decoded image to the bytes (3, size, size) that the network sees."""
        return _view(self.dataset, self.image_size, train, flip)

    def pixels(self, image: AnyImage) -> Tensor:
        """The test view of an image, as bytes (3, size, size)."""
        path = Path(image).expanduser() if isinstance(image, str | os.PathLike) else None
        name = path or f"an image of type {type(image).__name__}"
        with naming_errors(name):
            picture = read_picture(path, self.min_side) if path else _picture_of(image)
            levels = levels_for(picture.span, self.decoding) if picture.span else None
            pixels = view_for_scoring(picture, levels, self.dataset, self.image_size)
            least = self.least_ranges
            if least is not None and is_too_faint(picture.span, self.decoding, least):
                raise ValueError(TOO_FAINT)
        if is_nearly_flat(picture.span, self.decoding):
            warnings.warn(f"{NEARLY_FLAT}: {name}", stacklevel=2)
        return pixels

    def normalise(self, pixels: Tensor) -> Tensor:
        """Bytes (..., 3, H, W) -> float32, on their device and in their memory layout."""
        mean, std = _statistics(self.mean, self.std, pixels.device)
        return pixels.float().sub_(mean).div_(std)


def probe_min_side(image_size: int) -> int:
    """With twice the pixels that are needed, decoding a JPEG small hardly shows."""
    return 2 * image_size


def view_for_scoring(
    picture: Picture, levels: list[float] | None, dataset: str, image_size: int
) -> Tensor:
    """A picture's test view, as bytes (3, size, size). A grey one is resized as one channel."""
    image = picture.show(levels, keep_grey=True)
    return _view(dataset, image_size, False)(image).expand(3, -1, -1)


def _picture_of(image: Any) -> Picture:
    """An image in memory, as it would be read from a file. The caller's object is not changed."""
    if isinstance(image, Image):
        image = ImageOps.exif_transpose(image)
        if not image.mode.startswith(("I", "F")):  # These have more than 8 bits.
            return Picture(image, image.info.get("icc_profile"))
    elif isinstance(image, Tensor):
        image = image.movedim(0, -1).numpy(force=True) if image.ndim == 3 else image.cpu()
    values = np.asarray(image)
    values = values[..., None] if values.ndim == 2 else values
    channels = (1, 3, 4) if values.dtype == np.uint8 else (1, 3)
    if values.ndim != 3 or values.shape[2] not in channels or values.dtype.kind not in "uif":
        raise ValueError(
            "an array must hold numbers, as (height, width) or (height, width, 3), and a tensor as "
            f"(3, height, width); with the channels last this is {values.shape} of {values.dtype}"
        )
    return Picture(fromarray(values) if values.shape[2] == 4 else values)


@cache
def _view(
    dataset: str, image_size: int, train: bool, flip: bool = True
) -> Callable[[Image], Tensor]:
    # torchvision takes a second to import, which listing runs should not cost.
    from torchvision.transforms import v2

    # torch resizes bytes faster than Pillow does, so the image becomes a tensor first.
    return v2.Compose([v2.PILToTensor(), make_view(dataset, image_size, train=train, flip=flip)])


@cache
def _statistics(mean: tuple[float, ...], std: tuple[float, ...], device: torch.device) -> Tensor:
    return 255 * torch.tensor([mean, std], device=device)[..., None, None]
