"""Find the thumbnails that are copies of one another: resized, re-saved, turned or cropped.

1. A thumbnail is read along rings around its centre. Turning it changes only the phases of each
   ring's Fourier coefficients, so their magnitudes find its nearest neighbours.
2. The phases give the angle to a neighbour. From there, Gauss–Newton steps fit an affine map
   (Lucas and Kanade's method), which takes up a crop and the shear of squeezing into a square.
3. The two are copies if hardly any difference is left, and far less than with an ordinary
   neighbour. That keeps apart images that all look alike, such as digits and products on white.

Only the disc inside a thumbnail counts, because a turned image's corners are filled in.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from spdlib.datasets.survey import SIDE

FARTHEST = 0.2  # between the details of aligned copies; unrelated ones are about √2 apart
RATIO = 0.3  # of the distance between copies to the distance of an ordinary neighbour
MOST_COPIES = 32  # more look-alikes than this, or than half a class, are just how the class looks
CANDIDATES = 4  # neighbours that each image is laid over
LEAST_CORRELATION = 0.6  # of a first guess that is worth improving
ZOOMS = (1, 0.9, 0.8, 0.7)  # the shares of the side that a crop is first taken to keep
HARMONICS, ANGLES, STEPS = 12, 64, 8
BLOCK = 4096  # images that are all compared with each other
DIVISIONS = 4  # times that a larger set is divided into blocks
BATCH = 256  # images or pairs that are worked on at a time


def similar_pairs(thumbnails: np.ndarray, class_sizes: Sequence[int]) -> list[tuple[int, int]]:
    """The pairs of near-copies among thumbnails (images, SIDE, SIDE, 3), the lower index first."""
    if len(thumbnails) < 2:
        return []
    ranks = np.clip(np.array(class_sizes) // 2, 2, MOST_COPIES)
    candidates, ordinary = _neighbours(thumbnails, ranks)
    distances, maps = _align(thumbnails, candidates, LEAST_CORRELATION)
    close = [
        (a, b, distance)
        for (a, b), distance, fitted in zip(candidates.tolist(), distances, maps, strict=True)
        if distance < FARTHEST and _is_edit(fitted) and _look_alike(thumbnails[[a, b]], fitted)
    ]
    members = np.unique([pair[:2] for pair in close]).astype(int)
    usual = np.zeros(len(thumbnails))
    usual[members] = _align(thumbnails, np.stack([members, ordinary[members]], 1), -1)[0]
    usual[usual < FARTHEST] = 0  # Even an ordinary neighbour matches, as parts on a belt do.
    copies = [(a, b) for a, b, distance in close if distance < RATIO * usual[[a, b]].min()]
    return sorted({(min(pair), max(pair)) for pair in copies})


def _neighbours(thumbnails: np.ndarray, ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each image with its likeliest originals, as pairs (n, 2), and its neighbour of that rank."""
    count = len(thumbnails)
    rings = np.empty((len(ZOOMS), count, len(_RADII) * HARMONICS), np.float32)
    for rows in _batches(np.arange(count)):
        grey = _grey(thumbnails[rows])
        rings[:, rows] = np.abs(_ring_spectra(grey))

    ordinary, likeness = np.zeros(count, int), np.full(count, -np.inf)
    pairs, scores = [], []
    for block in _blocks(rings[0]):
        others, most = rings[:, block].transpose(0, 2, 1), min(MOST_COPIES, len(block) - 1)
        for rows in _batches(block):
            cosines = (rings[0, rows] @ others).max(0)
            cosines[rows[:, None] == block] = -1
            nearest = np.argpartition(-cosines, most - 1)[:, :most]
            order = np.argsort(-np.take_along_axis(cosines, nearest, 1), kind="stable")
            nearest = np.take_along_axis(nearest, order, 1)
            cosines, nearest = np.take_along_axis(cosines, nearest, 1), block[nearest]

            of_rank = np.arange(len(rows)), np.minimum(ranks[rows], most) - 1
            nearer = cosines[of_rank] > likeness[rows]
            ordinary[rows[nearer]] = nearest[of_rank][nearer]
            likeness[rows[nearer]] = cosines[of_rank][nearer]
            pairs.append((count * rows[:, None] + nearest[:, :CANDIDATES]).ravel())
            scores.append(cosines[:, :CANDIDATES].ravel())

    # An image has been in several blocks, and keeps its best candidates of them all.
    codes, first = np.unique(np.concatenate(pairs), return_index=True)
    codes = codes[np.lexsort([-np.concatenate(scores)[first], codes // count])]
    image, other = np.divmod(codes, count)
    best = np.arange(len(codes)) - np.searchsorted(image, image) < CANDIDATES
    return np.stack([image, other], 1)[best], ordinary


def _blocks(vectors: np.ndarray) -> Iterator[np.ndarray]:
    """Sets of about BLOCK indices, such that close vectors very likely share one.

    A set is halved along one random direction after another until it is small enough, which takes
    time in proportion to N log N.
    """
    indices = np.arange(len(vectors))
    if len(vectors) <= 2 * BLOCK:
        yield indices
        return
    depth = int(np.ceil(np.log2(len(vectors) / BLOCK)))
    # Unlike the newer generators, RandomState gives the same numbers in every version of NumPy.
    directions = np.random.RandomState(0).randn(vectors.shape[1], DIVISIONS * depth)
    for division in (vectors @ directions.astype(np.float32)).T.reshape(DIVISIONS, depth, -1):
        parts = [indices]
        for position in division:
            ordered = (part[np.argsort(position[part], kind="stable")] for part in parts)
            parts = [half for part in ordered for half in np.array_split(part, 2)]
        yield from parts


def _align(
    thumbnails: np.ndarray, pairs: np.ndarray, least: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each pair's distance once aligned, and its map (2, 3), if their correlation is over `least`.

    A map takes the places of the first, which may be a crop, to those of the second, its whole.
    """
    distances, maps = np.full(len(pairs), np.inf), np.zeros((len(pairs), 2, 3), np.float32)
    for rows in _batches(np.arange(len(pairs))):
        crops, wholes = _grey(thumbnails[pairs[rows].T])
        guesses, correlations = _first_guesses(crops, wholes)
        if (worth := correlations > least).any():
            rows, crops, wholes = rows[worth], crops[worth], wholes[worth]
            maps[rows] = _gauss_newton(crops, wholes, guesses[worth])
            distances[rows] = _distances(_disc(crops), _disc(wholes, maps[rows]))
    return distances, maps


def _first_guesses(crops: np.ndarray, wholes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For pairs of grey thumbnails: the best turn, flip and zoom as a map, and its correlation."""
    shape = -1, len(crops), len(_RADII), HARMONICS
    own, others = _ring_spectra(crops, 1).reshape(shape)[0], _ring_spectra(wholes).reshape(shape)
    products = np.einsum("zprh,fprh->pzfh", others, np.stack([own.conj(), own]))
    correlations = (products @ np.exp(1j * np.outer(np.arange(HARMONICS), _TURNS))).real
    best = correlations.reshape(len(crops), -1).argmax(1)
    zoom, flipped, turn = np.unravel_index(best, correlations.shape[1:])
    cos, sin, sign = np.cos(_TURNS[turn]), np.sin(_TURNS[turn]), 1 - 2 * flipped
    maps = np.array([[cos, -sin * sign, 0 * cos], [sin, cos * sign, 0 * cos]])
    maps *= np.take(ZOOMS, zoom)
    return maps.transpose(2, 0, 1).astype(np.float32), correlations.max((1, 2, 3))


def _gauss_newton(crops: np.ndarray, wholes: np.ndarray, maps: np.ndarray) -> np.ndarray:
    """Improve `maps` until the grey thumbnails `wholes` (pairs, SIDE, SIDE) best match `crops`."""
    target, length = _unit_detail(_disc(crops))
    slopes = np.stack([_disc(slope) for slope in np.gradient(crops, axis=(1, 2))], 1)
    # How the crop's detail changes with each of the six numbers of a small map.
    changes = (slopes[:, :, None] * _PLACES).reshape(-1, _DISC.shape[1]) @ _DETAIL
    changes = changes.reshape(len(crops), 6, -1) / length[..., None]
    solver = np.linalg.solve(changes @ changes.transpose(0, 2, 1) + 1e-3 * np.eye(6), changes)
    for _ in range(STEPS):
        error = _unit_detail(_disc(wholes, maps))[0] - target
        step = (solver @ error[..., None]).reshape(-1, 2, 3)
        maps = maps - maps[..., :2] @ step.astype(np.float32)
    return maps


def _is_edit(fitted: np.ndarray) -> bool:
    """Whether a map crops or keeps the centre, unlike a camera that moves between two shots."""
    widest, narrowest = np.linalg.svd(fitted[:, :2], compute_uv=False)
    is_cropped, is_centred = widest * narrowest < 0.88, np.abs(fitted[:, 2]).max() < 0.5
    return bool(widest < 1.35 * narrowest and (is_cropped or is_centred))


def _look_alike(thumbnails: np.ndarray, fitted: np.ndarray) -> bool:
    """Whether colour and contrast agree too: a red shirt is no copy of a blue one of its cut."""
    crop, whole = np.moveaxis(thumbnails, -1, 1).astype(np.float32)
    pair = np.stack([_disc(crop), _disc(whole, fitted[None])]) @ _SMOOTH
    grey = _grey(pair.transpose(0, 2, 1))
    # Ovals, stripes and chequers match others of their kind about as well as their own half turn.
    half_turned = (_distances(grey, sign * grey[:, ::-1]).min() for sign in (1, -1))
    if _distances(grey[:1], grey[1:])[0] > RATIO * min(half_turned):
        return False
    colour = pair - grey[:, None]
    strength, difference = np.abs(colour).max(), np.abs(colour[0] - colour[1]).max()
    rim = _grey(np.concatenate([thumbnails[1, [0, -1]], thumbnails[1].swapaxes(0, 1)[[0, -1]]]))
    if np.mean(np.abs(rim - np.median(rim)) < 3) > 0.5:
        # On a plain background there is little to go by, so every pixel has to agree.
        return bool(np.abs(grey[0] - grey[1]).max() < 6 and difference < 2 + strength / 12)
    low, high = sorted(grey.std(1))
    return bool(difference < 2 + strength / 3 and high < 1.4 * low)


def _grey(colours: np.ndarray) -> np.ndarray:
    return colours @ np.array([0.299, 0.587, 0.114], np.float32)


def _ring_spectra(grey: np.ndarray, zooms: int = len(ZOOMS)) -> np.ndarray:
    """(images, SIDE, SIDE) -> (zooms, images, rings × HARMONICS), complex and of unit length."""
    detail = (grey - _LINE_BLUR.T @ grey @ _LINE_BLUR).reshape(len(grey), -1)
    spectra = (detail @ _RINGS[:zooms]).view(np.complex64)
    return spectra / np.linalg.norm(spectra, axis=-1, keepdims=True).clip(1e-3)


def _disc(images: np.ndarray, maps: np.ndarray | None = None) -> np.ndarray:
    """(pairs, SIDE, SIDE) -> (pairs, places): the values in the disc, or where `maps` take it."""
    places = (_DISC[None] if maps is None else maps @ _PLACES) + (SIDE - 1) / 2
    places = places.clip(0, SIDE - 1.001)
    corner = places.astype(np.intp)
    down, right = (places - corner).astype(np.float32).transpose(1, 0, 2)
    at = SIDE * (SIDE * np.arange(len(images))[:, None] + corner[:, 0]) + corner[:, 1]
    flat = images.ravel()
    upper, lower = ((1 - right) * flat[i] + right * flat[i + 1] for i in (at, at + SIDE))
    return (1 - down) * upper + down * lower


def _distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """How far the details of two sets of grey discs (pairs, places) are apart, from 0 to 2."""
    return np.linalg.norm(_unit_detail(first)[0] - _unit_detail(second)[0], axis=1)


def _unit_detail(discs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What a blur removes, as vectors of unit length, and their lengths before."""
    detail = discs @ _DETAIL
    length = np.linalg.norm(detail, axis=1, keepdims=True).clip(1e-3)
    return detail / length, length


def _batches(items: np.ndarray) -> list[np.ndarray]:
    return [items[start : start + BATCH] for start in range(0, len(items), BATCH)]


def _blur(sources: np.ndarray, targets: np.ndarray, width: float) -> np.ndarray:
    """The matrix (sources, targets) that averages around each target. Places are (axes, count)."""
    weights = np.exp(-np.square(sources[:, :, None] - targets[:, None]).sum(0) / (2 * width**2))
    return (weights / weights.sum(0)).astype(np.float32)


def _rings(zoom: float) -> np.ndarray:
    """The matrix from pixels to the real and imaginary parts of the rings' coefficients."""
    circle = np.stack([np.cos(_TURNS), np.sin(_TURNS)])
    rings = np.stack([r**0.5 * _blur(_PIXELS, zoom * r * circle, 0.9 * zoom) for r in _RADII], 1)
    spectra = np.fft.rfft(rings)[..., :HARMONICS]
    spectra[..., 0] /= np.sqrt(2)  # The others each stand for a conjugate pair.
    return spectra.astype(np.complex64).reshape(SIDE**2, -1).view(np.float32)


_PIXELS = np.indices((SIDE, SIDE), np.float32).reshape(2, -1) - (SIDE - 1) / 2  # (2, SIDE²)
_DISC = _PIXELS[:, np.hypot(*_PIXELS) < SIDE / 2 - 1.5]
_PLACES = np.vstack([_DISC, np.ones_like(_DISC[:1])])
_RADII = np.arange(1.5, SIDE / 2 - 1.5, 1.25)
_TURNS = np.arange(ANGLES) * 2 * np.pi / ANGLES
_LINE_BLUR = _blur(_PIXELS[1:, :SIDE], _PIXELS[1:, :SIDE], 2)
_SMOOTH = _blur(_DISC, _DISC, 0.8)  # hides how much the resampling has blurred one of the two
_DETAIL = _SMOOTH - _blur(_DISC, _DISC, 2)
_RINGS = np.stack([_rings(zoom) for zoom in ZOOMS])
