"""The files and the meter with which `compare.cost_of_checks` times the checks of the images."""

import json
import sys
import time
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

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
        width, height = generator.integers(48, 128, 2)
        left, top = generator.integers([source.width - width, source.height - height])
        part = source.crop((left, top, left + width, top + height))
        grey = np.asarray(part.resize(size, Image.Resampling.BILINEAR))
        if suffix == "tif":
            image = Image.fromarray(16 * (grey + noise[0]).astype(np.uint16) + noise[1])
        else:
            image = Image.merge("RGB", [Image.fromarray(grey + plane) for plane in noise])
        (root / name).mkdir(parents=True, exist_ok=True)
        image.save(root / name / f"{number}.{suffix}", **options)  # type: ignore[arg-type]
    return sum(file.stat().st_size for file in root.glob("*/*"))


class Meter:
    """From now on, add up this process's CPU time in all that the checks involve.

    That is listing, hashing and decoding the files, the search for copies, and writing and reading
    the kept views.
    """

    def __init__(self) -> None:
        from spdlib.compare import comparison, trials
        from spdlib.datasets import Dataset
        from spdlib.training import RunConfig, probing, run
        from spdlib.training.views import KeptViews

        import_module("torchvision.transforms.v2")  # The backbone needs it, checks or no checks.
        self.seconds, self.depth = 0.0, 0
        self.served: set[str] = set()  # the files that the backbone's pass did not decode
        get = KeptViews.get

        def noting(views: KeptViews, content: str, decoding: Any) -> Any:
            if (view := get(views, content, decoding)) is not None:
                self.served.add(content)
            return view

        KeptViews.get = noting  # type: ignore[method-assign, assignment]
        for owner, name in [
            (RunConfig, "load_dataset"),
            (Dataset, "image_hashes"),
            (comparison, "check_images"),
            (run, "check_images"),
            (trials, "near_copy_groups"),
            (probing, "near_copy_groups"),
            (KeptViews, "get"),
            (KeptViews, "discard"),
        ]:
            setattr(owner, name, self._timed(getattr(owner, name)))

    def write(self, comparison: Any, file: Path) -> None:
        """Save the reading, and the time of the decoding that the backbone's pass was spared.

        A run without checks would do that decoding too, so it is no part of what they add.
        """
        import resource  # Windows has none, and can still run the other parts.

        from spdlib.images.views import Preprocessing

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        reading = {"checks": self.seconds, "decoded once": len(self.served)}
        reading["peak bytes"] = peak * (1 if sys.platform == "darwin" else 1024)
        data, way = comparison.data, Preprocessing(comparison.trials["gap"][0].setting.spec)
        paths = dict(zip(data.image_hashes(data.images), data.images.paths, strict=True))
        start = time.process_time()
        for content in self.served:
            way.pixels(data.root / paths[content])
        file.write_text(json.dumps(reading | {"spared": time.process_time() - start}))

    def _timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def timed(*arguments: Any, **options: Any) -> Any:
            self.depth, start = self.depth + 1, time.process_time()
            try:
                return function(*arguments, **options)
            finally:
                self.depth -= 1
                if not self.depth:  # One of these may call another.
                    self.seconds += time.process_time() - start

        return timed
