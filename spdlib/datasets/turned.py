"""Find the copies that were turned, flipped or cropped, as those of augmented exports are.

Each image is laid over the few that `alignment`'s rings find most like it. It is a copy of one if
hardly any difference is left.
"""

import numpy as np

from spdlib.datasets import alignment
from spdlib.datasets.alignment import ZOOMS, disc, ring_spectra
from spdlib.datasets.thumbnails import (
    MOST_COPIES,
    RATIO,
    blocks,
    detail_of,
    grey_of,
    has_plain_background,
    random_directions,
)

FARTHEST = 0.2  # between the details of aligned copies; unrelated ones are about √2 apart
LEAST_CORRELATION = 0.6  # of a first guess that is worth improving
CANDIDATES = 4  # of each image
BLOCK = 4096  # images that are all compared with each other
BATCH = 256  # images or pairs that are worked on at a time


def turned_pairs(thumbnails: np.ndarray, ranks: np.ndarray) -> list[tuple[int, int]]:
    """The pairs of such copies. `ranks` says which neighbour of each image is an ordinary one."""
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
    return [(min(a, b), max(a, b)) for a, b, apart in close if apart < RATIO * usual[[a, b]].min()]


def _neighbours(thumbnails: np.ndarray, ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each image with its likeliest originals, as pairs (n, 2), and its ordinary neighbour."""
    count = len(thumbnails)
    rings = np.empty((len(ZOOMS), count, alignment.COEFFICIENTS), np.float32)
    for rows in _batches(np.arange(count)):
        detail = detail_of(grey_of(thumbnails[rows]))
        rings[:, rows] = [np.abs(ring_spectra(detail, zoom)) for zoom in ZOOMS]

    ordinary, likeness = np.zeros(count, int), np.full(count, -np.inf)
    pairs, scores = [], []
    for block in blocks(count, BLOCK, lambda n: rings[0] @ random_directions(rings.shape[2], n)):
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


def _align(
    thumbnails: np.ndarray, pairs: np.ndarray, least: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each pair's distance once aligned, and its map, if their correlation is over `least`."""
    distances, maps = np.full(len(pairs), np.inf), np.zeros((len(pairs), 2, 3), np.float32)
    for rows in _batches(np.arange(len(pairs))):
        crops, wholes = grey_of(thumbnails[pairs[rows].T])
        guesses, correlations = alignment.first_guesses(detail_of(crops), detail_of(wholes))
        if (worth := correlations > least).any():
            rows, crops, wholes = rows[worth], crops[worth], wholes[worth]
            maps[rows] = alignment.align(crops, wholes, guesses[worth])
            distances[rows] = alignment.distances(disc(crops), disc(wholes, maps[rows]))
    return distances, maps


def _is_edit(fitted: np.ndarray) -> bool:
    """Whether a map (2, 3) crops, or turns about the centre, unlike a camera between two shots."""
    (down, shear, _), (slant, _, _) = fitted
    is_turned = down < 0 or min(abs(shear), abs(slant)) > np.sin(np.radians(2))
    is_centred = np.abs(fitted[:, 2]).max() < 0.5
    widest, narrowest = np.linalg.svd(fitted[:, :2], compute_uv=False)
    is_cropped = widest * narrowest < 0.88
    return bool(widest < 1.35 * narrowest and (is_cropped or (is_turned and is_centred)))


def _look_alike(thumbnails: np.ndarray, fitted: np.ndarray) -> bool:
    """Whether the colour and contrast of a crop and its whole agree too, once they are aligned."""
    crop, whole = np.moveaxis(thumbnails, -1, 1).astype(np.float32)
    pair = np.stack([disc(crop), disc(whole, fitted[None])]) @ alignment.SMOOTH
    grey = grey_of(pair.transpose(0, 2, 1))
    # Ovals, stripes and chequers match others of their kind about as well as their own half turn.
    half_turned = (alignment.distances(grey, sign * grey[:, ::-1]).min() for sign in (1, -1))
    if alignment.distances(grey[:1], grey[1:])[0] > RATIO * min(half_turned):
        return False
    colour = pair - grey[:, None]
    strength, difference = np.abs(colour).max(), np.abs(colour[0] - colour[1]).max()
    low, high = sorted(grey.std(1))
    if has_plain_background(grey_of(thumbnails[1])):
        # There is little to go by, so every pixel has to agree.
        return bool(np.abs(grey[0] - grey[1]).max() < 6 and difference < 2 + strength / 12)
    return bool(difference < 2 + strength / 3 and high < 1.4 * low)


def _batches(items: np.ndarray) -> list[np.ndarray]:
    return [items[start : start + BATCH] for start in range(0, len(items), BATCH)]
