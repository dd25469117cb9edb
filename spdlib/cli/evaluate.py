"""`spdlib evaluate`: score one run, or compare two, on labelled images that they have not seen."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from spdlib.cli.predict import ask
from spdlib.datasets import image_groups, load_dataset
from spdlib.images.files import normal, some
from spdlib.inference import TrainedModel, load_model
from spdlib.inference.device import choose_device
from spdlib.inference.familiar import was_trained_on
from spdlib.report.intervals import Interval, accuracy_interval, paired_difference


def evaluate(
    runs: Sequence[Path], folder: Path, head: str | None, device: str, **reading: Any
) -> None:
    """Print each run's accuracy, on the same images for both. `reading` goes to the reader."""
    if len(runs) > 2:
        raise ValueError("give one run or two, and then one folder of labelled images")
    models = [load_model(run, head) for run in runs]
    dataset = load_dataset("folder", folder, **reading)
    images = dataset.images
    paths = np.array(images.paths)
    labels = np.array([normal(name) for name in dataset.classes])[images.labels]
    groups = np.array(image_groups(dataset, images))
    scored = np.ones(len(paths), bool)

    def leave_out(unfit: np.ndarray, reason: str) -> None:
        if names := paths[unfit & scored].tolist():
            print(f"Left out, {reason}: {len(names):,} ({some(names)})")
        scored[unfit] = False
        if not scored.any():
            raise ValueError(f"no image of {folder} is left to score")

    for run, model in zip(runs, models, strict=True):
        if model.training_images is None:
            print(f"Can't tell whether {run} was trained on any of these: it keeps no record.")
            continue
        seen = np.array(was_trained_on(dataset.image_hashes(images), model.training_images))
        leave_out(seen, f"because {run} was trained on them")
        leave_out(np.isin(groups, groups[seen]), "as near-copies of those, or of the same group")
    for run, model in zip(runs, models, strict=True):
        unknown = sorted(set(labels.tolist()) - set(map(normal, model.classes)))
        leave_out(np.isin(labels, unknown), f"because {run} has no class {some(unknown, 3)}")

    files = [dataset.root / path for path in paths[scored]]
    labels, groups = labels[scored], np.unique(groups[scored], return_inverse=True)[1]
    place = choose_device(device, fall_back=True)
    hits = [
        _score(run, model.to(place), files, labels, groups)
        for run, model in zip(runs, models, strict=True)
    ]
    if len(runs) == 2:
        gain = paired_difference(hits[0], hits[1], groups=groups)
        print(f"The first minus the second: {gain.mean:+.1f} points {_range(gain, '+')}.")
        if gain.low > 0 or gain.high < 0:
            print(f"{runs[0] if gain.low > 0 else runs[1]} is better.")
        else:
            print("These images don't show that either is better: that is within the noise.")


def _score(
    run: Path, model: TrainedModel, files: list[Path], labels: np.ndarray, groups: np.ndarray
) -> np.ndarray:
    """Print a run's scores, and return whether it gets each image right."""
    answers = ask(model, files)
    if problems := [answer.problem for answer in answers if answer.problem]:
        raise ValueError(f"mend or --exclude these files: {some(problems, 3)}")
    hits = labels == [normal(answer.label or "") for answer in answers]
    accuracy = accuracy_interval(hits, groups=groups)
    recalls = {name: 100 * hits[labels == name].mean() for name in np.unique(labels)}
    worst = [f"{name} {recalls[name]:.0f}%" for name in sorted(recalls, key=recalls.__getitem__)]
    print(run)
    print(f"  Accuracy: {accuracy.mean:.1f}% of {len(hits):,} images {_range(accuracy)}")
    print(f"  Mean recall: {np.mean([*recalls.values()]):.1f}%; lowest: {', '.join(worst[:3])}")
    if model.training_images:
        print(f"  Unfamiliar: {sum(bool(answer.unfamiliar) for answer in answers):,}")
    return hits


def _range(interval: Interval, sign: str = "") -> str:
    return f"(95% interval {interval.low:{sign}.1f} to {interval.high:{sign}.1f})"
