"""How far an unfinished run has come, for whoever watches its folder."""

import statistics
from datetime import timedelta
from pathlib import Path
from typing import Any

#: One line of text in the folder of an unfinished run.
FILE = "progress.txt"


def write_progress(folder: Path, history: list[dict[str, Any]], epochs: int) -> None:
    """Note the last epoch, its accuracy and the time that the remaining epochs will take."""
    seconds = statistics.median(past["train_seconds"] + past["test_seconds"] for past in history)
    left = timedelta(seconds=round(seconds * (epochs - len(history))))
    accuracy = "" if (top1 := history[-1]["top1"]) is None else f", top-1 {top1:.1f}"
    line = f"epoch {len(history)}/{epochs}{accuracy}, {left} left"
    (folder / FILE).write_text(line)


def read_progress(folder: Path) -> str:
    """The line, which is empty before the first epoch has ended and after the run has."""
    try:
        return (folder / FILE).read_text()
    except FileNotFoundError:
        return ""


def write_curves(folder: Path, history: list[dict[str, Any]]) -> None:
    """Add the last epoch to the curves that `tensorboard --logdir runs` shows."""
    from torch.utils.tensorboard import SummaryWriter

    figures = dict(history[-1])
    epoch = figures.pop("epoch")
    # An epoch that a stopped run repeats replaces its first version.
    with SummaryWriter(str(folder / "curves"), purge_step=epoch) as writer:
        for name, value in figures.items():
            if value is not None:
                writer.add_scalar(name, value, epoch)
