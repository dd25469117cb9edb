"""Read and write run folders, so that a crash or a full disk never leaves half of a file.

docs/training.md describes a folder's files. Reading results does not import torch.
"""

import hashlib
import json
import os
import re
import shutil
import uuid
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors.numpy
from filelock import FileLock, Timeout

#: The format of every file in a run folder. Later releases must still read the earlier ones.
FORMAT_VERSION = 3
#: An empty file in a run that a grid or a comparison made. Tables of a user's other runs skip it.
FROM_GRID = "from_grid"
#: What a run remembers of its training images. Formats 1 and 2 have no such file.
TRAINING_IMAGES = "training_images.safetensors"
_SPEC_KEYS = {"backbone", "head", "dim", "head_options", "classes"}
_SPEC_KEYS |= {"dataset", "image_size", "mean", "std"}
#: What later formats added to model.json and to a result's config, with what its absence meant.
_EARLIER_SPEC: dict[str, Any] = {
    # Format 2
    "sources": ["last"],
    "reduction": "learned",
    "late_norm": False,
    "min_side": None,
    "decoding": None,
    "least_ranges": None,
    # Format 3
    "weighting": [],
    "timm_options": {},
    "is_vit": None,
}
_EARLIER_CONFIG: dict[str, Any] = {
    # Format 2
    "fit": "gradient",
    "sources": ["last"],
    "penalty": None,
    "start_from": None,
    # Format 3
    "weighting": [],
    "flip": True,
}


def digest(value: Any) -> str:
    """Twelve hexadecimal digits that identify a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def is_finished(run_folder: Path) -> bool:
    """Whether a run has ended. Its result.json is the last file to be written."""
    return (run_folder / "result.json").is_file()


def read_result(run_folder: Path) -> dict[str, Any]:
    """A finished run's result.json: its scores, settings and timings."""
    result = _read_json(run_folder / "result.json")
    config = _EARLIER_CONFIG | result.get("config", {})
    if config.get("dataset") == "folder":  # Before format 3, a drawn split knew of no groups.
        config.setdefault("groups_from", "none")
    return result | {"config": config}


def read_spec(run_folder: str | Path) -> dict[str, Any]:
    """The run's model.json: the architecture, the class names and the preprocessing."""
    path = Path(run_folder).expanduser() / "model.json"
    if not path.is_file():
        raise FileNotFoundError(f"{run_folder} is not a finished run's folder: no model.json")
    spec = _read_json(path)
    if missing := sorted(_SPEC_KEYS - spec.keys()):
        raise ValueError(f"{path} is damaged: it lacks {', '.join(missing)}")
    return _EARLIER_SPEC | {"architecture": spec["backbone"]} | spec


def read_predictions(run_folder: Path) -> dict[str, np.ndarray]:
    """The test images' `labels`, `top_classes`, `top_probabilities` and `is_scored`."""
    stored = safetensors.numpy.load_file(run_folder / "predictions.safetensors")
    return {"is_scored": np.ones(len(stored["labels"]), bool)} | stored


def read_hits(run_folder: Path) -> np.ndarray:
    """For each scored image, whether the run's first guess was right."""
    predictions = read_predictions(run_folder)
    hits = predictions["top_classes"][:, 0] == predictions["labels"]
    return hits[predictions["is_scored"]]


def read_weights(run_folder: Path) -> dict[str, Any]:
    """The state dict of a run's whole model."""
    parts = ("backbone.safetensors", "head.safetensors")
    return read_tensors(run_folder / parts[0]) | read_tensors(run_folder / parts[1])


def read_tensors(path: Path) -> dict[str, Any]:
    from safetensors.torch import load_file

    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing; copy the whole run folder")
    try:
        return load_file(path)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged: {error}") from None


def read_checkpoint(path: Path) -> dict[str, Any]:
    import torch

    try:
        with zipfile.ZipFile(path) as archive:  # torch.load ignores the checksums
            if (member := archive.testzip()) is not None:
                raise zipfile.BadZipFile(f"wrong checksum of {member}")
        state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # damage shows as errors of many types
        raise ValueError(
            f"the checkpoint {path} is damaged or unreadable; delete it to start this run again"
        ) from error
    _check_format(state, path)
    return state


def write_model(
    folder: Path,
    spec: Mapping[str, Any],
    weights: Mapping[str, Any],
    training_images: Mapping[str, Any] | None = None,
    backbone_file: Path | None = None,
) -> None:
    """Write all that `load_model` reads, model.json last. The caller is the folder's only writer.

    `weights` is the model's state dict, and `training_images` comes from `remember`. A frozen
    backbone's weights can be given as `backbone_file`, which the runs then share.
    """
    of_backbone = {name: weights[name] for name in weights if name.startswith("backbone.")}
    of_head = {name: weights[name] for name in weights if name not in of_backbone}
    if backbone_file:
        share(backbone_file, folder / "backbone.safetensors")
    else:
        write_tensors(folder / "backbone.safetensors", of_backbone)
    write_tensors(folder / "head.safetensors", of_head)
    if training_images:
        write_tensors(folder / TRAINING_IMAGES, training_images)
    write_json(folder / "model.json", spec)
    for leftover in folder.glob(".*.partial"):  # of a process that was killed while it wrote
        leftover.unlink()


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with replacing(path) as file:
        file.write(json.dumps({**content, "format_version": FORMAT_VERSION}, indent=1).encode())


def write_tensors(path: Path, tensors: Mapping[str, Any]) -> None:
    import torch
    from safetensors.torch import save

    # Copies, because safetensors takes neither channels-last nor tied weights.
    copies = {
        name: tensor.cpu().clone(memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    with replacing(path) as file:
        file.write(save(copies))


def write_checkpoint(path: Path, state: Mapping[str, Any]) -> None:
    import torch

    with replacing(path) as file:
        torch.save({"format_version": FORMAT_VERSION, **state}, file)


def share(source: Path, path: Path) -> None:
    """Give `path` the content of `source`, as a read-only hard link if that is safe, else a copy.

    Writing to a link would change every run that shares it, and root can write to any file.
    """
    path.unlink(missing_ok=True)
    with suppress(OSError):
        source.chmod(0o444)
        if not os.access(source, os.W_OK):
            return path.hardlink_to(source)
    with source.open("rb") as original, replacing(path) as file:
        shutil.copyfileobj(original, file)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Be the only process that works towards `path`. A killed process loses its lock."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path.with_name(f".{path.name}.lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        print(f"Waiting for another process that is working on {path}", flush=True)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that becomes `path` once it is complete and on disk. The last writer to end wins."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:
        # torch.save hides the file's OSError behind a RuntimeError of its own.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError) or cause.errno is None:
            raise
        advice = "what was saved before is intact"
        raise OSError(cause.errno, f"can't write {path}: {cause.strerror}; {advice}") from error
    finally:
        partial.unlink(missing_ok=True)


def spreadsheet_text(value: object) -> object:
    """For a CSV file: an apostrophe goes before text that a spreadsheet would run as a formula."""
    if isinstance(value, str) and re.match(r"\s*[-=+@]", value):
        return value if re.fullmatch(r"[-+]\d+(\.\d+)?", value) else f"'{value}"
    return value


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged; delete its folder to run it again: {error}") from None
    _check_format(content, path)
    return content


def _check_format(content: Any, path: Path) -> None:
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise ValueError(f"{path} has no format version, so spdlib did not write it")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} is of format {version}, newer than the {FORMAT_VERSION} that this spdlib "
            "reads; upgrade spdlib"
        )
