"""Short runs on synthetic images that stand in for the kinds of run in a plan."""

import io
import math
from dataclasses import asdict
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from spdlib.grid.estimate import sizes
from spdlib.grid.listing import Cell
from spdlib.heads import head_settings
from spdlib.training import RunConfig

#: The least number of steps in an epoch. The first of the two epochs only warms up.
STEPS = 12
#: What a CPU puts in the place of the plan's settings.
SMALL = {"backbone": "test_resnet", "image_size": 64, "batch_size": 4, "accumulation_steps": 1}
SMALL_CLASSES, SMALL_DIM = 4, 32


def shrunk(config: RunConfig) -> RunConfig:
    """The run at a size that a CPU trains in a second."""
    dim = head_settings(config.head, config.dim, **config.head_options)[0]
    return config.model_copy(update=SMALL | {"dim": dim and SMALL_DIM})


def stand_in(cell: Cell, folder: Path, small: bool) -> RunConfig:
    """The cell's run for two short epochs, from random weights, on images written to `folder`."""
    config = shrunk(cell.config) if small else cell.config
    classes = SMALL_CLASSES if small else sizes(cell.config, cell.data).classes
    batch = config.recipe.batch_size
    root = folder / f"{classes}-{batch}" / config.dataset
    if not root.exists():
        # Whole batches only, since cuDNN tunes itself anew for each shape.
        _write_images(root / "train", classes, batch * max(STEPS, math.ceil(2 * classes / batch)))
        _write_images(root / "val", classes, batch)
    changes = asdict(config.recipe) | {"epochs": 2, "pretrained": False, "start_from": None}
    changes |= {"classes": None, "val_fraction": None, "labels_from": None, "test_split": None}
    changes |= {"data_root": root, "runs_dir": folder / "runs", "warmup_epochs": 0}
    return RunConfig.model_validate(config.model_dump(exclude_unset=True) | changes)


def _write_images(folder: Path, classes: int, count: int) -> None:
    for number in range(count):
        file = folder / f"{number % classes:04}" / f"{number}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(_jpeg(number % 31, folder.name))


@cache
def _jpeg(number: int, split: str) -> bytes:
    """Blurred noise with the size of a photograph of Birds or ImageNet."""
    noise = np.random.default_rng([number, *split.encode()]).integers(
        256, size=(47, 62, 3), dtype=np.uint8
    )
    Image.fromarray(noise).resize((500, 375)).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()
