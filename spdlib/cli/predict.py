"""`spdlib predict`: label files and folders of images into a CSV file."""

import csv
import hashlib
import io
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from spdlib.inference import TrainedModel, load_model, predict
from spdlib.inference.device import choose_device
from spdlib.inference.predictions import each_image
from spdlib.store import replacing, spreadsheet_text

_CHUNK = 32


class Answer(NamedTuple):
    """What a model says of one file, or the `problem` for which it says nothing."""

    label: str | None = None
    probability: float | None = None
    unfamiliar: bool | None = None
    problem: str | None = None


def label_images(
    run: Path, images: Sequence[Path], output: Path | None, head: str | None, device: str
) -> None:
    """Write a row for each image. One that can't be read gets empty cells, and an error at last."""
    files: list[Any] = list(dict.fromkeys(each_image(images)))
    with writing_table(output) if output else nullcontext(sys.stdout) as table:
        model = load_model(run, head).to(choose_device(device, fall_back=True))
        answers = ask(model, files)
        writer = csv.writer(table, lineterminator="\n")
        writer.writerow(["file", "label", "probability", "unfamiliar"])
        for file, (label, probability, unfamiliar, _) in zip(files, answers, strict=True):
            sureness = None if probability is None else f"{probability:.4f}"
            mark = None if unfamiliar is None else int(unfamiliar)
            writer.writerow(map(spreadsheet_text, [str(file), label, sureness, mark]))
    problems = [answer.problem for answer in answers if answer.problem]
    if output:
        print(f"Labelled {len(files) - len(problems):,} images in {output}.")
    if marked := sum(bool(answer.unfamiliar) for answer in answers):
        print(f"Unfamiliar: {marked:,}, which may be none of the classes.", file=sys.stderr)
    if problems:
        raise ValueError("\n- ".join(["these files have no label:", *problems]))


def ask(model: TrainedModel, files: Sequence[Path]) -> list[Answer]:
    """An answer for each file, with a progress bar. One bad file does not stop the others."""
    answers: list[Answer] = []
    bar = tqdm(
        None, "Predicting", len(files), unit=" images", mininterval=1, disable=len(files) == 1
    )
    with bar:
        for chunk in batched(files, _CHUNK):
            answers += _answers(model, chunk)
            bar.update(len(chunk))
    return answers


def _answers(model: TrainedModel, files: Sequence[Path]) -> list[Answer]:
    try:
        result = predict(model, files)
    except (ValueError, FileNotFoundError) as error:
        if len(files) == 1:
            return [Answer(problem=str(error))]
        return [answer for file in files for answer in _answers(model, [file])]
    marks: list = result.unfamiliar or [None] * len(files)
    return list(map(Answer, result.names, result.probabilities.amax(1).tolist(), marks))


@contextmanager
def writing_table(output: Path) -> Iterator[Any]:
    """A stream that replaces `output` only if that is, byte for byte, a table that it wrote.

    A hidden file beside it keeps its checksum, since people correct the labels in place.
    """
    if output.exists() and not output.is_file():  # such as /dev/stdout, which can't be replaced
        with output.open("w", encoding="utf-8", errors="replace", newline="") as stream:
            yield stream
        return
    path = output.resolve()
    checksum = path.with_name(f".{path.name}.sha256")
    _check_unedited(path, checksum)
    with replacing(path) as file, io.StringIO() as stream:
        yield stream
        text = stream.getvalue()
        # Excel garbles accents in a file without the byte-order mark.
        content = text.encode("utf-8" if text.isascii() else "utf-8-sig", errors="replace")
        file.write(content)
        _check_unedited(path, checksum)  # It may have been saved in the meantime.
    with replacing(checksum) as file:
        file.write(hashlib.sha256(content).hexdigest().encode())


def _check_unedited(path: Path, checksum: Path) -> None:
    if path.exists() and (content := path.read_bytes()):
        written = checksum.read_bytes() if checksum.is_file() else None
        if hashlib.sha256(content).hexdigest().encode() != written:
            raise FileExistsError(
                f"{path} was edited or holds something else; delete it or choose another --output"
            )
