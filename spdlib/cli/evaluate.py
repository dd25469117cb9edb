"""`spdlib evaluate`: score one run, or compare two, on labelled images that they have not seen."""

import csv
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from spdlib.cli.predict import ask, writing_table
from spdlib.datasets import Dataset, image_groups, read_labelled
from spdlib.heads import list_heads
from spdlib.images.files import normal, some
from spdlib.inference import TrainedModel, load_model
from spdlib.inference.device import choose_device
from spdlib.inference.familiar import was_trained_on
from spdlib.report.intervals import Interval, accuracy_interval, paired_difference
from spdlib.store import read_spec, spreadsheet_text


def evaluate(
    runs: Sequence[Path],
    folder: Path,
    output: Path | None,
    head: str | None,
    device: str,
    **reading: Any,
) -> None:
    """Print each run's accuracy, on the same images for both. `reading` goes to the reader."""
    if len(runs) > 2:
        raise ValueError("give one run or two, and then one folder of labelled images")
    with writing_table(output) if output else nullcontext() as table:
        models = [(run, _load(run, head, device)) for run in runs]
        dataset = read_labelled(folder, **reading)
        for line in dataset.summary().splitlines():
            if not line.startswith(("Split:", "Images:")):  # None of them is for training here.
                print(line)
        images = dataset.images
        files = np.array([dataset.root / path for path in images.paths])
        labels = np.array([normal(name) for name in dataset.classes])[images.labels]
        groups = np.array(image_groups(dataset, images))
        left_out = _reasons_to_leave_out(models, dataset, labels, groups)
        if not (scored := left_out == "").any():
            raise ValueError(f"no image of {folder} is left to score")
        groups = np.unique(groups[scored], return_inverse=True)[1]
        guesses = np.full((len(runs), len(files)), "", object)
        for row, (run, model) in zip(guesses, models, strict=True):
            row[scored] = _score(run, model, files[scored].tolist(), labels[scored], groups)
        if table:
            heading = ["file", "label", "left_out", *map(str, runs)]
            rows = [heading, *zip(images.paths, labels, left_out, *guesses, strict=True)]
            csv.writer(table, lineterminator="\n").writerows(map(spreadsheet_text, r) for r in rows)
    if len(runs) == 2:
        first, second = guesses[:, scored] == labels[scored]
        gain = paired_difference(first, second, groups=groups)
        print(f"The first minus the second: {gain.mean:+.1f} points {_range(gain, '+')}.")
        if gain.low > 0 or gain.high < 0:
            print(f"{runs[0] if gain.low > 0 else runs[1]} is better.")
        else:
            print("These images don't show that either is better: that is within the noise.")


def _load(run: Path, head: str | None, device: str) -> TrainedModel:
    """Of two runs, `head` may be meant for only one."""
    model = load_model(run, None if read_spec(run)["head"] in list_heads() else head)
    return model.to(choose_device(device, fall_back=True))


def _reasons_to_leave_out(
    models: list[tuple[Path, TrainedModel]],
    dataset: Dataset,
    labels: np.ndarray,
    groups: np.ndarray,
) -> np.ndarray:
    """For each image, why it is not scored, or "". Each reason is printed with its first images."""
    reasons, paths = np.full(len(labels), "", object), np.array(dataset.images.paths)

    def leave_out(unfit: np.ndarray, reason: str, shown: int = 3) -> None:
        unfit = unfit & (reasons == "")
        reasons[unfit] = reason
        if unfit.any():
            print(f"Left out, because {reason}: {unfit.sum():,} ({some([*paths[unfit]], shown)})")

    for run, model in models:
        if model.training_images is None:
            print(f"Can't tell whether {run} was trained on any of these: it keeps no record.")
            continue
        seen = np.array(was_trained_on(dataset.image_hashes(dataset.images), model.training_images))
        leave_out(seen, f"{run} was trained on them", shown=10)
        leave_out(np.isin(groups, groups[seen]), "they share a group or a picture with those")
    for run, model in models:
        classes = [normal(name) for name in model.classes]
        leave_out(~np.isin(labels, classes), f"{run} does not have their class")
    return reasons


def _score(
    run: Path, model: TrainedModel, files: list[Path], labels: np.ndarray, groups: np.ndarray
) -> list[str]:
    """Print a run's scores, and return its label for each image."""
    answers = ask(model, files)
    if problems := [answer.problem for answer in answers if answer.problem]:
        raise ValueError(f"mend or --exclude these files: {some(problems, 3)}")
    guesses = [normal(answer.label or "") for answer in answers]
    hits = labels == guesses
    accuracy = accuracy_interval(hits, groups=groups)
    recalls = {name: 100 * hits[labels == name].mean() for name in np.unique(labels)}
    worst = [f"{name} {recalls[name]:.0f}%" for name in sorted(recalls, key=recalls.__getitem__)]
    print(run)
    print(f"  Accuracy: {accuracy.mean:.1f}% of {len(hits):,} images {_range(accuracy)}")
    print(f"  Mean recall: {np.mean([*recalls.values()]):.1f}%; lowest: {', '.join(worst[:3])}")
    if model.training_images:
        print(f"  Unfamiliar: {sum(bool(answer.unfamiliar) for answer in answers):,}")
    return guesses


def _range(interval: Interval, sign: str = "") -> str:
    return f"(95% interval {interval.low:{sign}.1f} to {interval.high:{sign}.1f})"
