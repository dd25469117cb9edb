"""Stop where a file that we can't read may hold the labels or the split."""

import os
import re
from pathlib import Path

from spdlib.datasets.divisions import Division
from spdlib.datasets.roles import SEEDED, roles_of
from spdlib.images.files import some, stem

DATA = re.compile(r".*\.(jsonl?|ya?ml|xml|mat|np[yz]|pkl|parquet|txt|[ct]sv|xls[xm]?|ods)", re.I)
LABELS = re.compile(r"(label|annotation)s?\.(?!txt|md|pdf)\w+", re.I)
WORD = re.compile(r"[\w.-]+")


def refuse_unread_labels(
    root: Path, files: list[str], folders: Division, images: list[str]
) -> None:
    """Stop if a file may label the images otherwise than `folders`, and we got no labels from it.

    It may if it is called labels, names the images, or lies beside batches. One that names all the
    class folders agrees with them.
    """
    files = [file for file in files if DATA.fullmatch(file) or LABELS.fullmatch(file)]
    naming, classes = _naming_images(root, files, images), sorted(folders.parts)
    for file in (f for f in files if LABELS.fullmatch(f) or f in naming or folders.is_batches):
        content = (root / file).read_bytes()
        outside_paths = (rb"(?<!\d)%s(?![\d/\\])" % re.escape(os.fsencode(c)) for c in classes)
        if not all(re.search(pattern, content) for pattern in outside_paths):
            raise ValueError(
                f"{root / file} gives no labels: it needs to be a table with a row for each image, "
                f"and the columns file and label. If the folders {some(classes)} are the classes, "
                f"set labels_from={folders.key}"
            )


def refuse_unread_split(root: Path, files: list[str], images: list[str]) -> None:
    """Stop before we draw a split beside files that are named as one, or that name the images."""
    files = [file for file in files if DATA.fullmatch(file)]
    named, naming = roles_of(map(stem, files)), _naming_images(root, files, images)
    lists = [f for f in files if stem(f) in named or "split" in stem(f).lower() or f in naming]
    if lists:
        raise ValueError(
            f"{some(lists)} in {root} may hold your split or labels, but we read only tables that "
            f"list images. Save them as CSV, or set test_split={SEEDED} to draw a new split"
        )


def _naming_images(root: Path, files: list[str], images: list[str]) -> set[str]:
    """The JSON, YAML and XML files that name several images."""
    files = [file for file in files if re.search(r"\.(jsonl?|ya?ml|xml)$", file.lower())]
    names = {word for path in images for word in WORD.findall(path)[-1:]} if files else set()
    texts = ((file, (root / file).read_text(encoding="utf-8", errors="replace")) for file in files)
    return {file for file, text in texts if len(names.intersection(WORD.findall(text))) > 1}
