"""Label files and folders of images into a CSV file, for `spdlib predict`."""

import csv
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path

import torch

from spdlib.images.files import scan, some
from spdlib.inference import TrainedModel, load_model, predict
from spdlib.spreadsheet import spreadsheet_text

_CHUNK = 64
_COLUMNS = ["file", "label", "probability"]


def label_images(
    run: Path, images: Sequence[Path], output: Path | None, head: str | None, device: str | None
) -> list[str]:
    """Write a row for each image. Returns what is wrong with those that could not be read.

    One bad file does not cost the others their labels: its row is written with empty cells.
    """
    files = list(dict.fromkeys(file for path in images for file in _files(path.expanduser())))
    if output and output.is_file() and not _is_ours(output):
        raise FileExistsError(f"{output} exists and holds something else; choose another --output")
    if device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda was asked for, but torch sees no GPU")
    model = load_model(run, head).to(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    problems: list[str] = []
    # Excel garbles accents in a file without the byte-order mark.
    plain = all(str(text).isascii() for text in (*files, *model.classes))
    encoding = "utf-8" if plain else "utf-8-sig"
    stream = output.open("w", encoding=encoding, errors="replace", newline="") if output else None
    with stream or nullcontext(sys.stdout) as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(_COLUMNS)
        for start in range(0, len(files), _CHUNK):
            for row in _rows(model, files[start : start + _CHUNK], problems):
                writer.writerow(map(spreadsheet_text, row))
    if output:
        print(f"Labelled {len(files) - len(problems):,} images in {output}.")
    return problems


def _is_ours(table: Path) -> bool:
    """Whether a file is empty or holds earlier predictions, and not the user's own labels."""
    with table.open(encoding="utf-8-sig", errors="replace") as file:
        return file.readline(100).strip() in ("", ",".join(_COLUMNS))


def _files(path: Path) -> list[Path]:
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    if not path.is_dir():
        return [path]
    contents = scan(path)
    if contents.hidden:
        print(f"Left out in {path}: {some(contents.hidden)}", file=sys.stderr)
    if not contents.images:
        raise FileNotFoundError(f"{path} holds no images")
    return [path / name for name in contents.images]


def _rows(model: TrainedModel, files: list[Path], problems: list[str]) -> Iterator[list[str]]:
    try:
        names, probabilities = predict(model, files)
    except (ValueError, FileNotFoundError) as error:
        if len(files) == 1:
            problems.append(str(error))
            yield [str(files[0]), "", ""]
        else:
            for file in files:
                yield from _rows(model, [file], problems)
    else:
        for file, name, row in zip(files, names, probabilities, strict=True):
            yield [str(file), name, f"{row.max():.4f}"]
