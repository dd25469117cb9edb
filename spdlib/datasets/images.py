"""Decode an image file to the pixels that a viewer shows."""

import io
import os
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from spdlib.datasets.index import Decoding, Split

MAX_PIXELS = 80_000_000
# Not all that Pillow opens: it hands EPS, a program, to Ghostscript. HEIF needs a plug-in.
FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "GIF", "WEBP", "AVIF", "HEIF", "JPEG2000", "PPM", "TGA")


def open_image(
    path: str | Path, min_side: int | None = None, decoding: Decoding | None = None
) -> Image.Image:
    """Read an image as 8-bit sRGB: upright, on white where transparent, its first frame.

    With `min_side`, a JPEG is decoded at up to an eighth of its size, which is several times
    faster, as long as both sides keep that many pixels. Errors name the file.
    """
    too_large = f"it has more than the limit of {MAX_PIXELS:,} pixels; scale it down"
    Image.init()
    try:
        with Image.open(path, formats=[name for name in FORMATS if name in Image.OPEN]) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(too_large)
            if min_side:
                image.draft(None, (min_side, min_side))
            image.load()
            with suppress(Exception):  # damaged EXIF data doesn't stop a viewer either
                ImageOps.exif_transpose(image, in_place=True)
            return _as_shown(image, decoding)
    except FileNotFoundError:
        raise FileNotFoundError(f"{path} does not exist") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        reason = too_large
    except UnidentifiedImageError:
        reason = "it is damaged or not an image that we read; save it as JPEG, PNG or TIFF"
    except Exception as error:  # decoders fail with errors of many types
        reason = str(error)
    raise ValueError(f"can't read {path}: {reason}")


def _as_shown(image: Image.Image, decoding: Decoding | None) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image, decoding)
    alpha = None
    if image.has_transparency_data:
        grey = image.mode in ("1", "L", "LA")
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
        image = image.convert("L" if grey else "RGB")
    elif image.mode not in ("RGB", "L", "CMYK"):
        image = image.convert("RGB")
    if profile and (transform := _to_srgb(profile, image.mode)):
        image = transform.apply(image)
    if image.mode != "RGB":
        image = image.convert("RGB")
    if alpha is not None:
        image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
    return image


def _to_8_bits(image: Image.Image, decoding: Decoding | None) -> Image.Image:
    """Scale deep grey levels; Pillow's own conversion clips them at 255."""
    white = 1 if image.mode == "F" else (decoding or {}).get("integer", [0, 65535])[1]
    values = np.asarray(image, dtype=np.float32)
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(
            f"its values run from {values.min():g} to {values.max():g}, outside 0 to {white}, "
            "so black and white are unknown; save it with 8 or 16 bits"
        )
    values = np.where(values == image.info.get("transparency", -1), white, values)
    return Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))


@lru_cache(maxsize=32)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for sRGB itself, and for a damaged or unfitting profile, which viewers ignore too."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if ImageCms.getProfileDescription(source).startswith("sRGB IEC61966"):
            return None
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError):
        return None


class LabelledImages:
    """A split for torch's DataLoader: item i is (transform(image i), label i).

    The paths are packed into one buffer. Reading a list of strings writes to their reference
    counts, so each forked worker would end up with its own copy of the list.
    """

    def __init__(
        self,
        root: Path,
        split: Split,
        transform: Callable[[Image.Image], Any],
        *,
        min_side: int | None = None,
        decoding: Decoding | None = None,
    ) -> None:
        encoded = [os.fsencode(path) for path in split.paths]
        self.root, self.transform = root, transform
        self.min_side, self.decoding = min_side, decoding
        self.packed = b"".join(encoded)
        self.offsets = np.cumsum([0, *map(len, encoded)])
        self.labels = np.array(split.labels, dtype=np.int64)

    def __len__(self) -> int:
        return len(self.labels)

    def path(self, index: int) -> Path:
        index = range(len(self))[index]
        return self.root / os.fsdecode(self.packed[self.offsets[index] : self.offsets[index + 1]])

    def __getitem__(self, index: int) -> tuple[Any, int]:
        image = open_image(self.path(index), self.min_side, self.decoding)
        return self.transform(image), int(self.labels[index])
