"""What the grid knows of unfinished runs: why one failed, and how far the others have come."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from spdlib.training.progress import read_progress

SECONDS_BETWEEN_LOOKS = 30.0


def note_failure(run_folder: Path, reason: str | None) -> None:
    """Keep the reason for `make plan`, or with None forget an earlier one."""
    file = _failure_file(run_folder)
    if reason is None:
        return file.unlink(missing_ok=True)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(reason, encoding="utf-8")


def read_failure(run_folder: Path) -> str:
    """Why the last attempt at a run failed; empty if it didn't."""
    file = _failure_file(run_folder)
    return file.read_text(encoding="utf-8") if file.exists() else ""


@contextmanager
def showing_progress(labels: Mapping[Path, str]) -> Iterator[None]:
    """Meanwhile, print a line for each of these run folders in which an epoch has ended.

    The lines come from files, so they also show runs on a cluster's other machines.
    """
    shown, ended = {folder: read_progress(folder) for folder in labels}, threading.Event()

    def watch() -> None:
        while not ended.wait(SECONDS_BETWEEN_LOOKS):
            for folder, label in labels.items():
                if (line := read_progress(folder)) and line != shown[folder]:
                    shown[folder] = line
                    say(f"    {label}: {line}")

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def say(line: str) -> None:
    print(line + "\n", end="", flush=True)  # one write, so that threads don't mix their lines


def _failure_file(run_folder: Path) -> Path:
    return run_folder.parent / ".failures" / f"{run_folder.name}.txt"
