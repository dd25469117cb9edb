"""Decode an image file to the pixels that a viewer shows."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageOps, PngImagePlugin, UnidentifiedImageError

from spdlib.images.depth import Decoding, levels_for
from spdlib.images.picture import MAX_PIXELS, TOO_LARGE, Picture

# Not all that Pillow opens: it hands EPS, a program, to Ghostscript.
FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "GIF", "WEBP", "AVIF", "HEIF", "JPEG2000", "PPM", "TGA")
_TIFF_OPENINGS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

Image.init()
PngImagePlugin.MAX_TEXT_CHUNK = 2**24  # Pillow's 1 MB is too little for some colour profiles.


def open_image(
    path: str | Path, min_side: int | None = None, decoding: Decoding | None = None
) -> Image.Image:
    """Read an image as 8-bit sRGB: upright, on white where transparent, its first frame.

    With `min_side`, a JPEG is decoded at down to an eighth of its size, which is several times
    faster, as long as both sides keep that many pixels. `decoding` is the dataset's, and gives
    black and white for images of more than 8 bits. Errors name the file.
    """
    with naming_errors(path):
        picture = read_picture(path, min_side)
        return picture.show(levels_for(picture.span, decoding) if picture.span else None)


@contextmanager
def naming_errors(path: str | Path) -> Iterator[None]:
    """Turn any failure to read a file into an error that names the file and the cause."""
    try:
        yield
        return
    except FileNotFoundError:
        raise FileNotFoundError(f"{path} does not exist") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        reason = TOO_LARGE
    except UnidentifiedImageError:
        reason = f"it is damaged or not an image in a format that we read ({', '.join(FORMATS)})"
    except Exception as error:  # decoders fail with errors of many types
        reason = str(error).strip()
    raise ValueError(f"can't read {path}: {reason}")


def read_picture(path: str | Path, min_side: int | None = None) -> Picture:
    """Give a file to the reader that is made for it."""
    # Pillow gets the open file: given its name, it scrambles an uncompressed TIFF that is turned.
    with Path(path).open("rb") as file:
        opening = file.read(26)
        file.seek(0)
        if opening.startswith(_TIFF_OPENINGS):
            return _read_tiff(file)
        # In a PNG's header, these are 16 bits of colour or of grey with transparency.
        if opening.startswith(b"\x89PNG") and opening[24:] in (b"\x10\2", b"\x10\4", b"\x10\6"):
            return _read_deep_png(file)
        if opening[4:8] == b"ftyp" and opening[8:11] in (b"hei", b"hev", b"mif", b"msf"):
            _register_heif()
        return _read_with_pillow(file, min_side)


def _read_with_pillow(file: BinaryIO, min_side: int | None = None) -> Picture:
    with _opened(file) as image:
        is_draft = _draft(image, min_side)
        image.load()
        is_stack = image.format == "TIFF" and getattr(image, "is_animated", False)
        with suppress(Exception):  # damaged EXIF data doesn't stop a viewer either
            ImageOps.exif_transpose(image, in_place=True)
        picture = Picture(image, image.info.get("icc_profile"), is_stack, is_draft=is_draft)
        if image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip these at 255
            values = np.asarray(image)
            picture.pixels = values[..., None]
            if "transparency" in image.info:
                picture.alpha = np.uint8(255) * (values != image.info["transparency"])
        return picture


def would_read_the_same(path: Path, min_side: int, picture: Picture) -> bool:
    """Whether `read_picture(path, min_side)` gives `picture`, which was read from that file."""
    if not (picture.is_draft and isinstance(picture.pixels, Image.Image)):
        return not picture.is_draft
    with _opened(path) as image:
        return _draft(image, min_side) and sorted(image.size) == sorted(picture.pixels.size)


def _draft(image: Image.Image, min_side: int | None) -> bool:
    """Ask the decoder for the least size that keeps `min_side`. False if it has no choice."""
    # HEIF's draft is its embedded thumbnail, which is good enough only for the checks.
    if not min_side or (image.format == "HEIF" and min_side > 64):
        return False
    return image.draft(None, (min_side, min_side)) is not None


def _opened(file: BinaryIO | Path) -> Image.Image:
    image = Image.open(file, formats=[name for name in FORMATS if name in Image.OPEN])
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise ValueError(TOO_LARGE)
    return image


def _read_tiff(file: BinaryIO) -> Picture:
    from spdlib.images.tiff import read_tiff  # tifffile is slow to import

    if picture := read_tiff(file):
        return picture
    try:
        return _read_with_pillow(file)
    except UnidentifiedImageError:
        raise ValueError("we can't convert this TIFF's colour space; save it as RGB") from None


@cache
def _register_heif() -> None:
    try:
        from pillow_heif import register_heif_opener
    except ImportError:
        raise ValueError("HEIC needs another package: pip install pillow-heif") from None
    register_heif_opener()


def _read_deep_png(file: BinaryIO) -> Picture:
    """Pillow keeps only the upper 8 of these 16 bits, which may be all but empty."""
    from imagecodecs import png_decode

    with _opened(file) as image:
        profile, has_alpha = image.info.get("icc_profile"), image.mode.endswith("A")
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    file.seek(0)
    values = png_decode(file.read())
    colour = values[..., [0, 0, 0] if values.shape[-1] == 2 else [0, 1, 2]]
    alpha = (values[..., -1] >> 8).astype(np.uint8) if has_alpha else None
    return Picture(colour, profile, alpha=alpha, orientation=orientation)
