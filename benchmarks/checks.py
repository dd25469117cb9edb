"""What listing, hashing and decoding the images and searching for copies cost, by kind of file.

python benchmarks/checks.py [images of each kind]
"""

import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from spdlib.benchmark.__main__ import print_table
from spdlib.benchmark.layers import Row
from spdlib.datasets import check_images, image_groups, load_dataset
from spdlib.datasets.demo import PHOTOGRAPHS, photograph

#: Each kind's size, suffix and options for Pillow.
KINDS: dict[str, tuple[tuple[int, int], str, dict[str, int]]] = {
    "JPEG 500×375": ((500, 375), "jpg", {"quality": 90}),
    "JPEG 4000×3000": ((4000, 3000), "jpg", {"quality": 90}),
    "PNG 1000×750": ((1000, 750), "png", {"compress_level": 1}),
    "16-bit TIFF 1392×1040": ((1392, 1040), "tif", {}),
    "16-bit TIFF 2048×2048": ((2048, 2048), "tif", {}),
}


def write_files(root: Path, kind: str, count: int) -> int:
    """Write class folders of random parts of the demo's photographs, and return their bytes.

    They get a sensor's noise, without which they would be small and quick to decode. A TIFF has
    one channel of 12 bits, uncompressed.
    """
    (size, suffix, options), generator = KINDS[kind], np.random.default_rng(0)
    noise = generator.integers(16, size=(3, size[1], size[0]), dtype=np.uint8)
    sources = [(name, photograph(name).point(lambda value: value * 0.93)) for name in PHOTOGRAPHS]
    for number in range(count):
        name, source = sources[number % len(sources)]
        width, height = generator.integers(48, 128, 2).tolist()
        left, top = generator.integers([source.width - width, source.height - height]).tolist()
        part = source.crop((left, top, left + width, top + height))
        grey = np.asarray(part.resize(size, Image.Resampling.BILINEAR))
        if suffix == "tif":
            image = Image.fromarray(16 * (grey + noise[0]).astype(np.uint16) + noise[1])
        else:
            image = Image.merge("RGB", [Image.fromarray(grey + plane) for plane in noise])
        (root / name).mkdir(parents=True, exist_ok=True)
        image.save(root / name / f"{number}.{suffix}", **options)  # type: ignore[arg-type]
    return sum(file.stat().st_size for file in root.glob("*/*"))


def cost_of_checks(count: int) -> Iterator[Row]:
    """CPU milliseconds an image, from a cold start, beside those of decoding it with Pillow."""
    for kind in KINDS:
        with tempfile.TemporaryDirectory() as scratch:
            root, os.environ["XDG_CACHE_HOME"] = Path(scratch, "images"), scratch
            size = write_files(root, kind, count)
            start = time.process_time()
            dataset = load_dataset("folder", root)
            check_images(dataset)
            image_groups(dataset)
            checked = time.process_time()
            for file in root.glob("*/*"):
                Image.open(file).load()
            decoded = time.process_time()
        yield {
            "files": kind,
            "MB each": size / count / 1e6,
            "checks ms": 1000 * (checked - start) / count,
            "Pillow ms": 1000 * (decoded - checked) / count,
        }


if __name__ == "__main__":
    print_table(cost_of_checks(int(sys.argv[1]) if sys.argv[1:] else 500))
