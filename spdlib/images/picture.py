"""What a file holds, and how that becomes the 8-bit sRGB image that a viewer shows."""

import io
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps

from spdlib.images.depth import Span, span_of, to_8_bits

MAX_PIXELS = 80_000_000
TOO_LARGE = f"it has more than the limit of {MAX_PIXELS:,} pixels; scale it down"


@dataclass
class Picture:
    """Either an 8-bit image, or an array (height, width, 1 to 3 channels) with its meaning."""

    pixels: Image.Image | np.ndarray
    profile: bytes | None = None
    #: Whether the file has further frames, slices or pages, which aren't shown.
    is_stack: bool = False
    #: Whether the decoder could choose a size, as those of JPEG and HEIC can.
    is_draft: bool = False

    # These describe an array.
    alpha: np.ndarray | None = None  # (height, width), from 0 to 255
    premultiplied: bool = False
    zero_is_white: bool = False
    colours: np.ndarray | None = None  # (channels, 3): each channel's red, green and blue, 0 to 1
    orientation: int = 1  # as in EXIF

    @cached_property
    def span(self) -> Span | None:
        """The values that it uses, if it has more than 8 bits."""
        if isinstance(self.pixels, Image.Image) or self.pixels.dtype == np.uint8:
            return None
        return span_of(self.pixels)

    def show(self, levels: list[float] | None = None, *, keep_grey: bool = False) -> Image.Image:
        """The image in sRGB, on white. If it has a `span`, `levels` are its black and white.

        With `keep_grey` an opaque grey image stays one channel, which is quicker to shrink.
        """
        image = self.pixels
        if not isinstance(image, Image.Image):
            image = self._from_array(to_8_bits(image, levels) if levels else image)
        alpha = None
        if image.has_transparency_data:
            grey = image.mode in ("1", "L", "LA")
            image = image.convert("RGBA")
            alpha = image.getchannel("A")
            image = image.convert("L" if grey else "RGB")
        elif image.mode not in ("RGB", "L", "CMYK"):
            image = image.convert("RGB")
        if self.profile and (transform := _to_srgb(self.profile, image.mode)):
            image = transform.apply(image)
        if image.mode != "RGB" and not (keep_grey and image.mode == "L" and alpha is None):
            image = image.convert("RGB")
        if alpha is not None:
            on_white = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
            # White strokes would vanish on white, so they alone are laid on black.
            if np.min(on_white.getextrema()) < 240 or not alpha.getbbox():
                return on_white
            return Image.composite(image, Image.new("RGB", image.size, "black"), alpha)
        return image

    def _from_array(self, values: np.ndarray) -> Image.Image:
        if self.zero_is_white:
            values = 255 - values
        if self.colours is not None:
            values = np.rint(values @ self.colours).clip(0, 255).astype(np.uint8)
        mode = "L" if values.shape[-1] == 1 else "RGB"
        if self.alpha is None:
            image = Image.fromarray(values[..., 0] if mode == "L" else values)
        else:
            stored = mode + ("a" if self.premultiplied else "A")
            values = np.dstack([values, self.alpha])
            image = Image.frombytes(stored, values.shape[1::-1], values.tobytes())
            image = image.convert(mode + "A")
        image.getexif()[ExifTags.Base.Orientation] = self.orientation
        ImageOps.exif_transpose(image, in_place=True)
        return image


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
