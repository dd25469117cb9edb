"""Runs that take a fraction of a second, and processes to kill them in."""

import json
import multiprocessing
import os

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from torchvision.transforms import v2

from spdlib.training import RunConfig

# One import of timm serves every child, and none inherits this process's threads or CUDA state.
CHILDREN = multiprocessing.get_context("forkserver")
CHILDREN.set_forkserver_preload(["timm", "spdlib.training", "pytest"])


def write_images(root, train=4, test=3, seed=0):
    """Three classes of noise, each with more of one colour."""
    generator = np.random.default_rng(seed)
    for split, count in {"train": train, "val": test}.items():
        for channel, name in enumerate(["a_red", "b_green", "c_blue"]):
            (root / split / name).mkdir(parents=True)
            for number in range(count):
                pixels = generator.integers(160, size=(64, 64, 3), dtype=np.uint8)
                pixels[:, :40, channel] += 90
                Image.fromarray(pixels).save(root / split / name / f"{number}.png")
    return root


def tiny_config(images, runs_dir, **changes):
    settings = {
        "dataset": "folder",
        "data_root": images,
        "runs_dir": runs_dir,
        "backbone": "test_resnet",
        "pretrained": False,
        "dim": 8,
        "image_size": 64,
        "epochs": 2,
        "batch_size": 4,
        "device": "cpu",
        "amp": False,  # or the features would depend on the machine
    }
    return RunConfig(**settings | changes)


def pixels(dataset, split, spec):
    """The images as plain torchvision gives them, which spdlib's own path must match."""
    size = spec["image_size"]
    floats = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(spec["mean"], spec["std"])]
    transform = v2.Compose([v2.PILToTensor(), v2.Resize((size, size)), *floats])
    return torch.stack([transform(Image.open(dataset.root / path)) for path in split.paths])


def result_of(folder):
    return json.loads((folder / "result.json").read_bytes())


def weights_of(folder):
    return load_file(folder / "backbone.safetensors") | load_file(folder / "head.safetensors")


def start(function, *arguments):
    child = CHILDREN.Process(target=_in_child, args=(function, *arguments))
    child.start()
    return child


def exit_code(child):
    child.join(300)
    child.kill()
    return child.exitcode


def _in_child(function, *arguments):
    os.setsid()  # so that it can die together with its loader workers
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    function(*arguments)
