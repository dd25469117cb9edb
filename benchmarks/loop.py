"""Whole epochs from JPEG files. Weights are random: only time counts."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import skimage.data
import torch
from PIL import Image
from torch.nn.functional import cross_entropy
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from spdlib import reference
from spdlib.benchmark.__main__ import print_table
from spdlib.benchmark.layers import PHOTOGRAPHS, Row
from spdlib.inference.device import choose_device
from spdlib.model import create_model
from spdlib.store import read_result
from spdlib.training import RunConfig, train


def whole_loops(
    backbone: str, image_size: int, batch: int, steps: int, device: torch.device
) -> Iterator[Row]:
    """Images per second in a second epoch: `train`, and a plain float32 loop on `reference`."""
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        _write_jpegs(root / "train", batch * steps)
        _write_jpegs(root / "val", 2 * len(PHOTOGRAPHS), first=batch * steps)
        seconds = {"plain": _plain_epoch(root / "train", backbone, image_size, batch, device)}
        for compiled in [False, True] if device.type == "cuda" else [False]:
            config = RunConfig(
                dataset="folder",
                data_root=root,
                backbone=backbone,
                pretrained=False,
                image_size=image_size,
                batch_size=batch,
                epochs=2,
                learning_rate=1e-5,
                device=str(device),
                compile=compiled,
                runs_dir=root / f"runs-{compiled}",
            )
            history = read_result(train(config))["history"]
            seconds["spdlib, compiled" if compiled else "spdlib"] = history[1]["train_seconds"]
    for loop, taken in seconds.items():
        row = {"backbone": backbone, "pixels": image_size, "batch": batch, "loop": loop}
        yield row | {"images/s": batch * steps / taken, "× plain": seconds["plain"] / taken}


def _write_jpegs(folder: Path, count: int, first: int = 0) -> None:
    """Different crops of the photographs, at the 500×375 pixels that most datasets have."""
    photographs = [Image.fromarray(getattr(skimage.data, name)()) for name in PHOTOGRAPHS]
    for i in range(first, first + count):
        crop, label = divmod(i, len(photographs))
        photograph, path = photographs[label], folder / PHOTOGRAPHS[label] / f"{i}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        box = (crop % 50, crop // 50, photograph.width, photograph.height)
        photograph.resize((500, 375), box=box).save(path, quality=90)


def _plain_epoch(
    folder: Path, backbone: str, image_size: int, batch: int, device: torch.device
) -> float:
    model = create_model(backbone, "isice", len(PHOTOGRAPHS), False, image_size).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    view = [v2.Resize(image_size), v2.CenterCrop(image_size), v2.RandomHorizontalFlip()]
    floats = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.45], [0.22])]
    images = ImageFolder(folder, v2.Compose(view + floats))
    workers = 8 if device.type == "cuda" else 0
    loader = torch.utils.data.DataLoader(images, batch, shuffle=True, num_workers=workers)
    for _ in range(2):
        start = time.perf_counter()
        for inputs, labels in loader:
            features = model.head.reduction(model.backbone(inputs.to(device)))
            logits = model.classifier(reference.isice(features.flatten(2)))
            optimizer.zero_grad()
            loss = cross_entropy(logits, labels.to(device))
            loss.backward()
            optimizer.step()
        loss.item()  # This waits for a GPU.
    return time.perf_counter() - start


if __name__ == "__main__":
    device = choose_device("auto", fall_back=True)
    case = ("resnet50", 448, 32, 60) if device.type == "cuda" else ("resnet18", 224, 8, 4)
    print_table(whole_loops(*case, device))
