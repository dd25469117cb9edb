"""Lay one thumbnail over another that may be turned, flipped or cropped.

A thumbnail is read along rings around its centre. Turning it changes only the phases of each
ring's Fourier coefficients, so their magnitudes tell which thumbnails may match, and their phases
give the angle. From there, Gauss–Newton steps fit an affine map (Lucas and Kanade's method). That
takes up a crop too, and the shear that comes from squeezing a turned image into a square.

Only the disc inside a thumbnail counts, because a turned image's corners are filled in.
"""

import numpy as np

from spdlib.datasets.survey import SIDE

ZOOMS = (1, 0.9, 0.8, 0.7)  # the shares of the side that a crop is first taken to keep
HARMONICS, ANGLES = 12, 64
STEPS = 8

_PIXELS = np.indices((SIDE, SIDE), np.float32).reshape(2, -1) - (SIDE - 1) / 2  # (2, SIDE²)
_DISC = _PIXELS[:, np.hypot(*_PIXELS) < SIDE / 2 - 1.5]
_RADII = np.arange(1.5, SIDE / 2 - 1.5, 1.25)
COEFFICIENTS = len(_RADII) * HARMONICS


def ring_spectra(detail: np.ndarray, zoom: float = 1) -> np.ndarray:
    """(images, SIDE²) -> (images, COEFFICIENTS), complex and of unit length."""
    spectra = (detail @ _RINGS[zoom]).view(np.complex64)
    return spectra / np.linalg.norm(spectra, axis=1, keepdims=True).clip(1e-6)


def first_guesses(crops: np.ndarray, wholes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For pairs of details (pairs, SIDE²): the best map (pairs, 2, 3), and its correlation.

    A map is a turn, perhaps a flip, and a zoom. It takes a crop's places to those of the whole.
    """
    shape = len(crops), -1, HARMONICS
    own = ring_spectra(crops).reshape(shape)
    others = np.stack([ring_spectra(wholes, zoom).reshape(shape) for zoom in ZOOMS], 1)
    products = np.einsum("pzrh,pfrh->pzfh", others, np.stack([own.conj(), own], 1))
    correlations = (products @ np.exp(1j * np.outer(np.arange(HARMONICS), _TURNS))).real
    best = correlations.reshape(len(crops), -1).argmax(1)
    zoom, flipped, turn = np.unravel_index(best, correlations.shape[1:])
    cos, sin, sign = np.cos(_TURNS[turn]), np.sin(_TURNS[turn]), 1 - 2 * flipped
    maps = np.array([[cos, -sin * sign, 0 * cos], [sin, cos * sign, 0 * cos]]) * np.take(
        ZOOMS, zoom
    )
    return maps.transpose(2, 0, 1).astype(np.float32), correlations.max((1, 2, 3))


def align(crops: np.ndarray, wholes: np.ndarray, maps: np.ndarray) -> np.ndarray:
    """Improve `maps` until the grey thumbnails `wholes` (pairs, SIDE, SIDE) best match `crops`."""
    target, length = _unit_detail(disc(crops))
    slopes = np.stack([disc(slope) for slope in np.gradient(crops, axis=(1, 2))], 1)
    # How the crop's detail changes with each of the six numbers of a small map.
    changes = (slopes[:, :, None] * _PLACES).reshape(-1, _DISC.shape[1]) @ _DETAIL
    changes = changes.reshape(len(crops), 6, -1) / length[..., None]
    solver = np.linalg.solve(changes @ changes.transpose(0, 2, 1) + 1e-3 * np.eye(6), changes)
    for _ in range(STEPS):
        error = _unit_detail(disc(wholes, maps))[0] - target
        step = (solver @ error[..., None]).reshape(-1, 2, 3)
        maps = maps - maps[..., :2] @ step.astype(np.float32)
    return maps


def distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """How far the details of two sets of grey discs (pairs, places) are apart, from 0 to 2."""
    return np.linalg.norm(_unit_detail(first)[0] - _unit_detail(second)[0], axis=1)


def disc(images: np.ndarray, maps: np.ndarray | None = None) -> np.ndarray:
    """(pairs, SIDE, SIDE) -> (pairs, places): the values in the disc, or where `maps` take it."""
    places = (_DISC[None] if maps is None else maps @ _PLACES) + (SIDE - 1) / 2
    places = places.clip(0, SIDE - 1.001)
    corner = places.astype(np.intp)
    down, right = (places - corner).astype(np.float32).transpose(1, 0, 2)
    at = SIDE * (SIDE * np.arange(len(images))[:, None] + corner[:, 0]) + corner[:, 1]
    flat = images.ravel()
    upper, lower = ((1 - right) * flat[i] + right * flat[i + 1] for i in (at, at + SIDE))
    return (1 - down) * upper + down * lower


def _unit_detail(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    detail = values @ _DETAIL
    length = np.linalg.norm(detail, axis=1, keepdims=True).clip(1e-3)
    return detail / length, length


def _blur(sources: np.ndarray, targets: np.ndarray, width: float) -> np.ndarray:
    """The matrix (sources, targets) that averages around each target. Places are (2, count)."""
    weights = np.exp(-np.square(sources[:, :, None] - targets[:, None]).sum(0) / (2 * width**2))
    return (weights / weights.sum(0)).astype(np.float32)


def _rings(zoom: float) -> np.ndarray:
    """The matrix from pixels to the real and imaginary parts of the rings' coefficients."""
    circle = np.stack([np.cos(_TURNS), np.sin(_TURNS)])
    rings = np.stack([r**0.5 * _blur(_PIXELS, zoom * r * circle, 0.9 * zoom) for r in _RADII], 1)
    spectra = np.fft.rfft(rings)[..., :HARMONICS]
    spectra[..., 0] /= np.sqrt(2)  # The others each stand for a conjugate pair.
    return spectra.astype(np.complex64).reshape(SIDE**2, -1).view(np.float32)


_TURNS = np.arange(ANGLES) * 2 * np.pi / ANGLES
_PLACES = np.vstack([_DISC, np.ones_like(_DISC[:1])])
SMOOTH = _blur(_DISC, _DISC, 0.8)  # hides how much the resampling has blurred one of the two
_DETAIL = SMOOTH - _blur(_DISC, _DISC, 2)
_RINGS = {zoom: _rings(zoom) for zoom in ZOOMS}
