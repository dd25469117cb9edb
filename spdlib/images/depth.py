"""Bring values of more than 8 bits to 8. A file doesn't say which of its values is white.

A camera of 10 bits saves 16-bit files that use only the values up to 1,023. So black and white
are found once, from all the training images, and the same levels then serve for every image.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

#: The values of black and white in images of more than 8 bits, as in {"integer": [0, 1023]}.
Decoding = dict[str, list[float]]
USUAL: Decoding = {"integer": [0, 65535], "float": [0, 1]}
NEARLY_FLAT = "under 16 grey levels remain, so the bit depths may be mixed, of"
TOO_FAINT = (
    "under 16 grey levels remain, far fewer than in any training image, so it is blank or has a "
    "lower bit depth; save with the training images' range of values, or train on such images too"
)


class Span(NamedTuple):
    """The values that an image uses."""

    kind: str  # "integer" or "float"
    low: float
    high: float


def span_of(values: np.ndarray) -> Span:
    """The lowest and highest value, without missing values and a few stuck pixels."""
    kind = "float" if values.dtype.kind == "f" else "integer"
    values = values[np.isfinite(values)] if kind == "float" else values.ravel()
    if not values.size:
        raise ValueError("none of its values is a number")
    high = float(values.max())
    bright = values > (high / 16 if kind == "float" else int(high) // 16)
    if 0 < np.count_nonzero(bright) <= min(4 + values.size // 10_000, values.size // 100):
        high = float(values[~bright].max())
    return Span(kind, float(values.min()), high)


def find_decoding(spans: Iterable[Span]) -> Decoding | None:
    """The levels for images with these spans, or None if the usual ones are right."""
    spans, decoding = list(spans), {}
    for kind in sorted({span.kind for span in spans}):
        low = min(span.low for span in spans if span.kind == kind)
        high = max(span.high for span in spans if span.kind == kind)
        if low >= 0 and (kind == "integer" or high > 2):  # counts, from a sensor of some depth
            levels: list[float] = [0, 2 ** max(8, math.ceil(high).bit_length()) - 1]
        elif low >= 0 and (high == 0 or 0.25 <= high <= 1):
            levels = USUAL[kind]
        else:  # measurements in some unit, such as a CT scanner's
            levels = [min(low, 0), max(high, 0)]
        if levels != USUAL[kind]:
            decoding[kind] = levels
    return decoding or None


def black_and_white(kind: str, decoding: Decoding | None) -> list[float]:
    """The levels that a dataset gives to values of this kind."""
    return (USUAL | (decoding or {}))[kind]


def levels_for(span: Span, decoding: Decoding | None) -> list[float]:
    """Black and white for an image. Values a little beyond them are clipped, but not far beyond."""
    black, white = black_and_white(span.kind, decoding)
    width = white - black
    lowest = 0 if span.kind == "integer" and black == 0 else black - width / 4
    if span.low < lowest or span.high > white + width:
        raise ValueError(
            f"its values run from {span.low:g} to {span.high:g}, but black is {black:g} and white "
            f"is {white:g}; save it with the same range of values as the training images"
        )
    return [black, white]


def is_nearly_flat(span: Span | None, decoding: Decoding | None) -> bool:
    """Whether these levels leave almost nothing of an image, as when it has fewer bits."""
    if span is None:
        return False
    black, white = levels_for(span, decoding)
    return 0 < span.high - span.low < (white - black) / 16


def least_ranges(spans: Iterable[Span | None]) -> dict[str, float]:
    """For each kind of value, the least range that an image uses. Blank images don't count."""
    ranges = [(span.kind, span.high - span.low) for span in spans if span and span.high > span.low]
    return dict(sorted(ranges, reverse=True))


def is_too_faint(span: Span | None, decoding: Decoding | None, least: dict[str, float]) -> bool:
    """Whether an image is nearly flat, and far more so than any whose `least_ranges` are given.

    A model would see a blank, and has been trained on none.
    """
    if span is None or not is_nearly_flat(span, decoding):
        return False
    return span.high - span.low < least.get(span.kind, math.inf) / 4


def to_8_bits(values: np.ndarray, levels: list[float]) -> np.ndarray:
    """Scale (height, width, channels) so that black is 0 and white is 255."""
    if values.dtype == np.uint16 and values.shape[-1] == 3 and levels == USUAL["integer"]:
        return (values >> 8).astype(np.uint8)  # as Pillow reads 16-bit colour
    black, white = levels
    result = np.empty(values.shape, np.uint8)
    rows = max(1, 2**16 // values[0].size)  # So few stay in the processor's cache.
    for start in range(0, len(values), rows):
        scaled = values[start : start + rows].astype(np.float32)
        scaled -= black
        scaled *= 255 / ((white - black) or 1)
        if values.dtype.kind == "f":
            scaled[np.isnan(scaled)] = 0
        result[start : start + rows] = np.rint(scaled.clip(0, 255, out=scaled), out=scaled)
    return result
