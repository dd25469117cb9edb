"""From a config to a finished run folder."""

import platform
import shutil
import statistics
import subprocess
import time
from contextlib import nullcontext
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import nn

from spdlib.datasets import Dataset, check_images
from spdlib.heads import create_head
from spdlib.model import Model
from spdlib.store import locked, write_json, write_tensors
from spdlib.store import share as link
from spdlib.training.batches import Feed, Images
from spdlib.training.config import RunConfig, run_id
from spdlib.training.features import FeatureCache, build_backbone, describe
from spdlib.training.loop import Trainer
from spdlib.training.machine import Machine, set_up
from spdlib.training.scores import Scores


def train(config: RunConfig, dataset: Dataset | None = None) -> Path:
    """Train and score one run, unless it is finished, and return its folder.

    A stopped run resumes after its last whole epoch. If another process is on the same run, this
    one waits for it. `dataset` is `config.load_dataset()`, for callers that have it already.
    """
    dataset = dataset or config.load_dataset()
    config = config.resolved()
    folder = config.runs_dir / run_id(config, dataset)
    result = folder / "result.json"  # written last, so it marks a finished run
    if result.exists() and not torch.distributed.is_initialized():
        return folder
    machine = set_up(config)
    passes, batch_size = config.accumulation_steps, config.recipe.batch_size
    if batch_size < 2 * passes * machine.processes:
        raise ValueError(
            f"batch_size {batch_size} is too small for {passes} accumulation_steps × "
            f"{machine.processes} processes: each pass needs two images"
        )
    if machine.processes > 1 and len(dataset.train) < 2 * machine.processes:
        raise ValueError(f"{machine.processes} processes need two training images each")
    with locked(result) if machine.rank == 0 else nullcontext():
        # The first process decides for all, once it has the lock.
        if not machine.total(torch.tensor(int(machine.rank == 0 and result.exists()))):
            _run(config, dataset, machine, folder)
    return folder


def _run(config: RunConfig, dataset: Dataset, machine: Machine, folder: Path) -> None:
    from spdlib.datasets.transforms import is_cacheable  # late, as in `Images`

    start = time.perf_counter()
    cache, size = None, config.recipe.image_size
    backbone: nn.Module
    if config.freeze_backbone and is_cacheable(dataset.name):
        cache = FeatureCache(config, machine)
        feeds = [Feed(features, machine) for features in cache.splits(dataset)]
        backbone, description = nn.Identity(), cache.description
    else:
        backbone = build_backbone(config)
        description = describe(backbone)
        check_images(dataset)
        feeds = [
            Feed(Images(dataset, split, size, train=train), machine, backbone.mean, backbone.std)
            for split, train in ((dataset.train, True), (dataset.test, False))
        ]
    torch.manual_seed(config.seed)
    head = create_head(config.head, description["out_channels"], config.dim, **config.head_options)
    if run_id(config, dataset) != folder.name:
        raise RuntimeError(f"{config.head} was edited while this run was starting; start it again")
    trainer = Trainer(Model(backbone, head, len(dataset.classes)), config, machine, *feeds)
    setup_seconds = time.perf_counter() - start

    last, best = trainer.fit(folder / "checkpoint.pt")
    if machine.rank > 0:
        return

    model = trainer.model
    if cache:
        link(cache.weights, folder / "backbone.safetensors")
    else:
        write_tensors(
            folder / "backbone.safetensors", model.backbone.state_dict(prefix="backbone.")
        )
    weights = {k: v for k, v in model.state_dict().items() if not k.startswith("backbone.")}
    write_tensors(folder / "head.safetensors", weights)
    predictions = {
        "labels": torch.tensor(dataset.test.labels),
        "top_classes": last.top_classes,
        "top_probabilities": last.top_probabilities,
    }
    write_tensors(folder / "predictions.safetensors", predictions)
    spec = config.model_dump(
        mode="json", include={"backbone", "head", "dim", "head_options", "dataset", "image_size"}
    )
    spec |= {"mean": description["mean"], "std": description["std"], "classes": dataset.classes}
    write_json(folder / "model.json", spec)
    result = {"run_id": folder.name, **_outcome(trainer, last, best, dataset, setup_seconds)}
    result["backbone"] = {key: description[key] for key in ("tag", "cut", "out_channels")}
    write_json(folder / "result.json", result | _environment(machine))
    (folder / "checkpoint.pt").unlink(missing_ok=True)


def _outcome(
    trainer: Trainer, last: Scores, best: Scores, dataset: Dataset, setup_seconds: float
) -> dict[str, Any]:
    history, model = trainer.history, trainer.model
    best_epoch = max(history, key=lambda epoch: epoch["top1"])
    per_epoch = statistics.median(epoch["train_seconds"] for epoch in history)
    learnt = [*model.head.parameters(), *model.classifier.parameters()]
    return {
        "top1": last.top1,
        "top5": last.top5,
        "top1_flip": last.top1_flip,
        "top5_flip": last.top5_flip,
        "best_epoch": best_epoch["epoch"],
        "top1_best_on_test": best_epoch["top1"],
        "top5_best_on_test": best_epoch["top5"],
        "top1_best_on_test_flip": best.top1_flip,
        "top5_best_on_test_flip": best.top5_flip,
        "train_loss": history[-1]["train_loss"],
        "n_train": len(dataset.train),
        "n_test": len(dataset.test),
        "n_classes": len(dataset.classes),
        "protocol": dataset.protocol,
        "is_sample": dataset.is_sample,
        "head_features": model.head.out_features,
        "head_parameters": sum(parameter.numel() for parameter in learnt),
        "timings": {
            "setup": setup_seconds,
            "train": sum(epoch["train_seconds"] for epoch in history),
            "test": sum(epoch["test_seconds"] for epoch in history),
            "per_epoch": per_epoch,
            "per_batch": per_epoch / len(trainer.steps(1)),
        },
        "config": trainer.config.model_dump(mode="json"),
        "classes": dataset.classes,
        "history": history,
    }


def _environment(machine: Machine) -> dict[str, Any]:
    commit = None
    if shutil.which("git"):
        git = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True)
        commit = git.stdout.strip() if git.returncode == 0 else None
    libraries = ("spdlib", "torch", "torchvision", "timm", "numpy", "pillow")
    return {
        "commit": commit,
        "versions": {"python": platform.python_version()} | {x: version(x) for x in libraries},
        "device": torch.cuda.get_device_name(machine.device) if machine.gpu else "cpu",
        "processes": machine.processes,
        "threads": torch.get_num_threads(),
        "precision": str(machine.precision).removeprefix("torch."),
    }
