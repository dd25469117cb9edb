"""Stop where a file that we can't read may hold the labels or the split."""

import os
import re
from pathlib import Path

from spdlib.datasets.files import some, stem
from spdlib.datasets.roles import SEEDED, roles_of

DATA = re.compile(r".*\.(jsonl?|ya?ml|xml|mat|np[yz]|pkl|parquet|txt|[ct]sv|xls[xm]?|ods)", re.I)
LABELS = re.compile(r"(label|annotation)s?\.(?!txt|md|pdf)\w+", re.I)
WORD = re.compile(r"[\w.-]+")


def refuse_unread_labels(root: Path, files: list[str], classes: set[str]) -> None:
    """Stop if a file called labels gave none, unless it just names the class folders."""
    for file in (f for f in files if LABELS.fullmatch(f)):
        content = (root / file).read_bytes()
        outside_paths = (re.escape(os.fsencode(name)) + rb"(?![/\\])" for name in classes)
        if not all(re.search(pattern, content) for pattern in outside_paths):
            raise ValueError(
                f"{root / file} gives no labels: it needs to be a table with a row for each image, "
                f"and the columns file and label. If the folders {some(sorted(classes))} are the "
                "classes, set labels_from to their level (1 is the top)"
            )


def refuse_unread_split(root: Path, files: list[str], images: list[str]) -> None:
    """Stop before we draw a split beside files that are named as one, or that name the images."""

    def names_images(file: str) -> bool:
        if not re.search(r"\.(jsonl?|ya?ml|xml)$", file.lower()):
            return False
        words = set(WORD.findall((root / file).read_text(encoding="utf-8", errors="replace")))
        return len(words & names) > 1

    files = [file for file in files if DATA.fullmatch(file)]
    names = {word for path in images for word in WORD.findall(path)[-1:]} if files else set()
    named = roles_of(map(stem, files))
    lists = [f for f in files if stem(f) in named or "split" in stem(f).lower() or names_images(f)]
    if lists:
        raise ValueError(
            f"{some(lists)} in {root} may hold your split or labels, but we read only tables that "
            f"list images. Save them as CSV, or set test_split={SEEDED} to draw a new split"
        )
