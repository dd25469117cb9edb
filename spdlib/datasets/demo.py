"""The demo: which of ten photographs does a small grey patch come from?

The photographs are those that scikit-image ships, so nothing is downloaded.
"""

import random
import tempfile
from collections.abc import Iterator
from importlib.resources import files
from itertools import cycle, product
from pathlib import Path

import numpy as np
from PIL import Image, ImageStat

# Class: scikit-image's file and its credit.
PHOTOGRAPHS = {
    "astronaut": ("astronaut.png", "NASA, public domain"),
    "brick": ("brick.png", "CC0Textures, CC0"),
    "camera": ("camera.png", "Lav Varshney, CC0"),
    "cat": ("chelsea.png", "Stefan van der Walt, CC0"),
    "coffee": ("coffee.png", "Rachel Michetti, CC0"),
    "coins": ("coins.png", "Brooklyn Museum, no known restrictions"),
    "grass": ("grass.png", "linolafett, CC0"),
    "gravel": ("gravel.png", "CC0Textures, CC0"),
    "rocket": ("rocket.jpg", "SpaceX, public domain"),
    "tissue": ("ihc.png", "Center for Microscopy and Molecular Imaging, no known restrictions"),
}
PER_CLASS = {"train": 24, "test": 16}
TILE, PATCH = 96, 64
HEADING = "Patches of scikit-image's photographs.\n"  # of CREDITS.txt

Box = tuple[int, int, int, int]


def patch_boxes(photograph: Image.Image, split: str) -> Iterator[Box]:
    """Random patches, each inside one tile. Every third diagonal of tiles is the test region."""
    grid = product(range(photograph.width // TILE), range(photograph.height // TILE))
    tiles = [(x, y) for x, y in grid if ((x + y) % 3 == 0) == (split == "test")]
    generator = random.Random(0)
    for tile in cycle(tiles):
        left, top = (TILE * i + int(generator.random() * (TILE - PATCH + 1)) for i in tile)
        box = (left, top, left + PATCH, top + PATCH)
        if ImageStat.Stat(photograph.crop(box)).stddev[0] > 6:  # blank sky could be any class
            yield box


def photograph(name: str) -> Image.Image:
    """A class's photograph, in grey because colour alone would give it away."""
    with (files("skimage") / "data" / PHOTOGRAPHS[name][0]).open("rb") as file:
        # Through an array, to leave the RGB colour profile behind.
        return Image.fromarray(np.asarray(Image.open(file).convert("L")))


def is_demo(folder: Path) -> bool:
    credits = folder / "CREDITS.txt"
    return credits.is_file() and credits.read_text(errors="replace").startswith(HEADING)


def write_demo(root: Path) -> None:
    """Write train/ and test/ under `root`, which appears whole or not at all."""
    root.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=root.parent, prefix=".demo-") as scratch:
        draft = Path(scratch) / "demo"
        for name, (split, count) in product(PHOTOGRAPHS, PER_CLASS.items()):
            (draft / split / name).mkdir(parents=True)
            source = photograph(name)
            for number, box in zip(range(count), patch_boxes(source, split), strict=False):
                source.crop(box).save(draft / split / name / f"{number:02}.png")
        credits = "".join(f"{name}: {credit}\n" for name, (_, credit) in PHOTOGRAPHS.items())
        (draft / "CREDITS.txt").write_text(HEADING + credits)
        try:
            draft.rename(root)
        except OSError:
            if not is_demo(root):  # else another process was first
                raise
