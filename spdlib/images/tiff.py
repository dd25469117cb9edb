"""Read TIFF with tifffile, which knows how microscopes and scientific software lay it out."""

import re
from typing import Any, BinaryIO
from xml.etree import ElementTree

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from spdlib.images.depth import to_8_bits
from spdlib.images.picture import MAX_PIXELS, TOO_LARGE, Picture

_RAW = (PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW)
_INTENSITIES = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB)
# tifffile would say this of every file that `_alone` keeps from the others.
_ON_PURPOSE = re.compile("MMStack (file name is invalid|series is missing files)")
tifffile.logger().addFilter(lambda record: not _ON_PURPOSE.search(record.getMessage()))


def read_tiff(file: BinaryIO) -> Picture | None:
    """The first frame with all its channels. None leaves the file to Pillow.

    Pillow gets bilevel scans and the colour spaces that it converts: palettes, CMYK, YCbCr, Lab.
    """
    with _alone(file) as tiff:
        if not tiff.series:
            raise ValueError("it is a TIFF file without an image")
        if any(series.keyframe.photometric in _RAW for series in tiff.series):
            raise ValueError("it is a camera's RAW file; export it as JPEG, PNG or TIFF")
        series: Any = next((s for s in tiff.series if not s.keyframe.is_reduced), tiff.series[0])
        page = series.keyframe
        if page.imagewidth * page.imagelength * page.imagedepth > MAX_PIXELS:
            raise ValueError(TOO_LARGE)
        is_measured = page.photometric in _INTENSITIES or "C" in series.axes
        if not is_measured or page.bitspersample == 1:
            return None
        values = _first_frame(series)
        picture = _interpret(values, page)
        picture.is_stack = series.size > values.size
        assert isinstance(picture.pixels, np.ndarray)
        if page.photometric != PHOTOMETRIC.RGB and (channels := picture.pixels.shape[-1]) > 1:
            picture.colours = _channel_colours(tiff, channels)
        return picture


def _alone(file: BinaryIO) -> tifffile.TiffFile:
    """Open a file without the others of its acquisition, which are no part of the image's hash.

    tifffile would join them into one series, and give every file the first one's pixels.
    """
    tiff = tifffile.TiffFile(file)
    options: Any = {"is_ome": False} if _names_other_files(tiff) else {}
    if tiff.is_mmstack:  # Micro-Manager's other files are found by this one's name.
        options["name"] = "alone.tif"
    if not options:
        return tiff
    tiff.close()
    return tifffile.TiffFile(file, offset=0, **options)


def _names_other_files(tiff: tifffile.TiffFile) -> bool:
    """Whether OME's description places any plane in another file."""
    try:
        root = ElementTree.fromstring(tiff.ome_metadata or "")
    except ElementTree.ParseError:
        return False
    places = root.findall(".//{*}TiffData/{*}UUID")
    if own := root.get("UUID"):
        return any(place.text != own for place in places)
    return any(place.get("FileName", "").lower() != tiff.filename.lower() for place in places)


def _first_frame(series: Any) -> np.ndarray:
    """(height, width, channels) of the first time point and slice."""
    axes, shape, page = series.axes, series.shape, series.keyframe
    if axes in ("QYX", "YXQ") and shape[2] <= 16 < min(shape[:2]):
        axes = "YXC"  # an array that was saved with its channels last
    sizes = dict(zip(axes, shape, strict=True))
    if sizes.get("C", 1) > 3:
        raise _too_many(sizes["C"])
    first = tuple(slice(None) if axis in "YXCS" else 0 for axis in axes)
    if (
        axes != series.axes
        or series.size <= 3 * page.size
        or len(series) * page.size != series.size
    ):
        if series.size > 16 * MAX_PIXELS:
            raise ValueError("it is a stack too large to open; save one frame of it")
        values = series.asarray(maxworkers=1)[first]
    else:  # of a long stack, read only the pages that are needed
        outer = len(shape) - page.ndim
        numbers = np.arange(len(series)).reshape(shape[:outer])[first[:outer]]
        pages = [series[n].asarray(maxworkers=1)[first[outer:]] for n in np.ravel(numbers).tolist()]
        values = np.stack(pages).reshape(*np.shape(numbers), *pages[0].shape)
    kept = [axis for axis in axes if axis in "YXCS"]
    values = values.transpose([kept.index(axis) for axis in "YXCS" if axis in kept])
    return values.reshape(*values.shape[:2], -1)


def _interpret(values: np.ndarray, page: Any) -> Picture:
    """Tell colour from transparency, by what the page's tags say of its samples."""
    if values.dtype.kind not in "uif":
        raise ValueError(f"its values are of type {values.dtype}, which is no brightness")
    bits = page.bitspersample
    if values.dtype.kind == "u" and isinstance(bits, int) and bits not in (8, 16, 32, 64):
        # The file states its depth, so its white is known.
        values = np.rint(values * (65535 / (2**bits - 1))).astype(np.uint16)
    if values.dtype == np.int8:
        values = to_8_bits(values, [-128, 127])
    is_rgb = page.photometric == PHOTOMETRIC.RGB
    own = 3 if is_rgb else 1
    # Viewers take a fourth sample of RGB for transparency unless the file says otherwise.
    extra = next(iter(page.extrasamples), EXTRASAMPLE.UNASSALPHA if is_rgb else None)
    has_alpha = extra in (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
    alpha = None
    if has_alpha and values.shape[-1] > own:
        opaque = 1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max
        alpha = to_8_bits(values[..., own : own + 1], [0, opaque])[..., 0]
    if (is_rgb or has_alpha) and page.samplesperpixel == values.shape[-1]:
        values = values[..., :own]
    if values.shape[-1] > 3:
        raise _too_many(values.shape[-1])
    return Picture(
        values,
        page.iccprofile,
        alpha=alpha,
        premultiplied=extra == EXTRASAMPLE.ASSOCALPHA,
        zero_is_white=page.photometric == PHOTOMETRIC.MINISWHITE,
        orientation=int(page.tags.valueof("Orientation", 1)),
    )


def _channel_colours(tiff: tifffile.TiffFile, channels: int) -> np.ndarray:
    """The colours that ImageJ or OME give the channels, or else red, green and blue."""
    tables = (tiff.imagej_metadata or {}).get("LUTs", [])
    colours = np.reshape(tables, (-1, 3, 256))[..., -1].tolist()
    if tiff.pages.first.is_ome:
        described = ElementTree.fromstring(tiff.pages.first.description).findall(".//{*}Channel")
        rgba = [int(channel.get("Color", -1)) for channel in described[:channels]]
        colours = [[number >> shift & 255 for shift in (24, 16, 8)] for number in rgba]
    # Channels that share a colour, such as all grey, could not be told apart.
    if len(colours) == channels and np.linalg.matrix_rank(np.array(colours, float)) == channels:
        return np.array(colours, np.float32) / 255
    return np.eye(channels, 3, dtype=np.float32)


def _too_many(channels: int) -> ValueError:
    return ValueError(f"it has {channels} channels, and a model takes three; save up to three")
