"""From a config to a finished run folder."""

import statistics
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn

from spdlib.datasets import Dataset, check_images
from spdlib.images.views import Preprocessing, view_of
from spdlib.model import Model
from spdlib.store import (
    is_finished,
    locked,
    read_spec,
    read_weights,
    share,
    write_json,
    write_tensors,
)
from spdlib.training import progress
from spdlib.training.batches import Feed, Images
from spdlib.training.config import RunConfig
from spdlib.training.features import FeatureCache, build_backbone, describe
from spdlib.training.identity import run_id
from spdlib.training.loop import Trainer
from spdlib.training.machine import Machine, set_up
from spdlib.training.probing import Probing
from spdlib.training.scores import Scores, score
from spdlib.training.setting import Setting

#: A fitted model, its scores on the test images, and the keys of result.json that only its fit has.
Fitted = tuple[Model, Scores, dict[str, Any]]


def train(
    config: RunConfig, dataset: Dataset | None = None, *, probing: Probing | None = None
) -> Path:
    """Fit and score one run, unless it is finished, and return its folder.

    A stopped run resumes after its last whole epoch. If another process is on the same run, this
    one waits for it. `dataset` is `config.load_dataset()`, for callers that have it already.
    Likewise `probing` is this probe's started head, which may have further sources.
    """
    dataset = dataset or config.load_dataset()
    config = config.resolved()
    folder = config.runs_dir / run_id(config, dataset)
    if is_finished(folder) and not torch.distributed.is_initialized():
        return folder
    machine = set_up(config)
    if config.fit == "gradient":
        _check_batches(config, dataset, machine)
    elif machine.rank > 0:  # One process is all that a probe needs.
        return folder
    else:
        machine = machine.alone()
    with locked(folder / "result.json") if machine.rank == 0 else nullcontext():
        # The first process decides for all, once it has the lock.
        if not machine.total(torch.tensor(int(machine.rank == 0 and is_finished(folder)))):
            _run(config, dataset, machine, folder, probing)
    return folder


def _check_batches(config: RunConfig, dataset: Dataset, machine: Machine) -> None:
    passes, batch_size = config.accumulation_steps, config.recipe.batch_size
    if batch_size < 2 * passes * machine.processes:
        raise ValueError(
            f"batch_size {batch_size} is too small for {passes} accumulation_steps × "
            f"{machine.processes} processes: each pass needs two images"
        )
    if machine.processes > 1 and len(dataset.train) < 2 * machine.processes:
        raise ValueError(f"{machine.processes} processes need two training images each")


def _run(
    config: RunConfig, dataset: Dataset, machine: Machine, folder: Path, probing: Probing | None
) -> None:
    start = time.perf_counter() - (probing.seconds if probing else 0)
    check_images(dataset)
    # Stored features can stand in for the backbone if it is as built, and its images don't vary.
    varied = config.augmentation or view_of(dataset.name).random_crop
    cache: FeatureCache | None = None
    backbone: Any = nn.Identity()
    if (
        config.freeze_backbone
        and not (varied and config.fit == "gradient")
        and not config.start_from
    ):
        cache = FeatureCache(config, machine)
        description = cache.description
    else:
        late_norm = not config.start_from or read_spec(config.start_from)["late_norm"]
        backbone = build_backbone(config, config.sources or (), late_norm)
        description = describe(backbone, config.recipe.image_size)
    setting = Setting(config, dataset, machine, description)
    setting.check(cache)

    if cache and config.fit == "probe":
        model, scores, result = _probe(setting, cache, probing or Probing(setting, cache), folder)
    else:
        model, scores, result = _descend(setting, cache, backbone, folder)
    timings = result["timings"]
    timings["setup"] = time.perf_counter() - start - timings["train"] - timings["test"]
    if machine.rank == 0:
        _save(setting, folder, cache, (model, scores, result))


@torch.no_grad()
def _probe(setting: Setting, cache: FeatureCache, probing: Probing, folder: Path) -> Fitted:
    config, dataset, machine = setting.config, setting.dataset, setting.machine
    sources = config.sources or ()
    began = time.perf_counter() - probing.seconds
    _check_unedited(setting, folder)
    probe = probing.probe(sources)
    trial = probe.best_trial(config.penalty)
    model = Model(nn.Identity(), probing.head(sources), len(dataset.classes)).to(machine.device)
    weight, bias = probe.classifier(trial, cache.folder)
    model.classifier.load_state_dict({"weight": weight, "bias": bias})
    fitted = time.perf_counter()
    scores = score(model, Feed(probing.test, machine), machine, 16, mirror=False)
    timings = {"train": fitted - began, "test": time.perf_counter() - fitted}
    result = {
        "penalty": trial.penalty,
        "held_out_loss": trial.loss,
        "timings": timings | {"per_epoch": None, "per_batch": None},
        "history": [],
    }
    of_epochs = [f"top{k}_best_on_test{flip}" for flip in ("", "_flip") for k in (1, 5)]
    return model, scores, dict.fromkeys(["best_epoch", "train_loss", *of_epochs]) | result


def _descend(
    setting: Setting, cache: FeatureCache | None, backbone: nn.Module, folder: Path
) -> Fitted:
    config, dataset, machine = setting.config, setting.dataset, setting.machine
    inputs: list[Any]
    if cache:
        inputs = setting.features(cache, [dataset.train, dataset.test], config.sources or ())
    else:
        preprocessing = Preprocessing(setting.spec)
        inputs = [
            Images(
                dataset.root,
                dataset.train,
                preprocessing,
                train=True,
                augmentation=config.augmentation,
            ),
            Images(dataset.root, dataset.test, preprocessing, train=False),
        ]
    model = Model(backbone, setting.new_head(), len(dataset.classes))
    _check_unedited(setting, folder)
    if config.start_from:
        model.load_state_dict(read_weights(config.start_from))
    trainer = Trainer(model, config, machine, *(Feed(split, machine) for split in inputs))
    if setting.spec["reduction"] == "pca":  # The classes go on counting the same, as in the probe.
        counts = torch.tensor(dataset.train.labels).bincount()
        trainer.class_weights = (counts.float().mean() / counts).to(machine.device)
    last, best = trainer.fit(folder / "checkpoint.pt")

    history = trainer.history
    best_epoch = max(history, key=lambda epoch: epoch["top1"])
    per_epoch = statistics.median(epoch["train_seconds"] for epoch in history)
    result = {
        "best_epoch": best_epoch["epoch"],
        "top1_best_on_test": best_epoch["top1"],
        "top5_best_on_test": best_epoch["top5"],
        "top1_best_on_test_flip": best.top1_flip,
        "top5_best_on_test_flip": best.top5_flip,
        "train_loss": history[-1]["train_loss"],
        "timings": {
            "train": sum(epoch["train_seconds"] for epoch in history),
            "test": sum(epoch["test_seconds"] for epoch in history),
            "per_epoch": per_epoch,
            "per_batch": per_epoch / len(trainer.steps(1)),
        },
        "history": history,
    }
    return trainer.model, last, result


def _check_unedited(setting: Setting, folder: Path) -> None:
    config = setting.config
    if run_id(config, setting.dataset) != folder.name:
        raise RuntimeError(f"{config.head} was edited while this run was starting; start it again")


def _save(setting: Setting, folder: Path, cache: FeatureCache | None, fitted: Fitted) -> None:
    (model, scores, of_the_fit), dataset = fitted, setting.dataset
    weights = model.state_dict()
    of_backbone = {k: weights.pop(k) for k in list(weights) if k.startswith("backbone.")}
    if cache:
        share(cache.weights, folder / "backbone.safetensors")
    else:
        write_tensors(folder / "backbone.safetensors", of_backbone)
    write_tensors(folder / "head.safetensors", weights)
    predictions = {
        "labels": torch.tensor(dataset.test.labels),
        "top_classes": scores.top_classes,
        "top_probabilities": scores.top_probabilities,
    }
    write_tensors(folder / "predictions.safetensors", predictions)
    write_json(folder / "model.json", setting.spec)

    learnt = [*model.head.parameters(), *model.classifier.parameters()]
    result = {
        "run_id": folder.name,
        **{key: getattr(scores, key) for key in ("top1", "top5", "top1_flip", "top5_flip")},
        "n_train": len(dataset.train),
        "n_test": len(dataset.test),
        "n_classes": len(dataset.classes),
        "protocol": dataset.protocol,
        "is_sample": dataset.is_sample,
        "files": dataset.fingerprint(),
        "head_features": model.head.out_features,
        "head_parameters": sum(parameter.numel() for parameter in learnt),
        "config": setting.config.model_dump(mode="json"),
        "backbone": {key: setting.backbone[key] for key in ("tag", "cut", "out_channels")},
        "classes": dataset.classes,
    }
    if not setting.config.pretrained:
        result["backbone"]["tag"] = f"{setting.config.backbone.partition('.')[0]}, random weights"
    write_json(folder / "result.json", result | setting.machine.environment() | of_the_fit)
    for name in ("checkpoint.pt", progress.FILE):
        (folder / name).unlink(missing_ok=True)
