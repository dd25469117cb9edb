"""Tell from the names of folders, tables or a column's values which images are for testing.

These words are a convenience. Where they fail, the structure of the data makes the loader stop
and ask for `test_split`.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache

from spdlib.datasets.files import normal

WORDS = {
    "train": "train(ing|val)?|entrenamiento|entra[iî]nement|trein(o|amento)|训练集?|学習|訓練",
    "val": "val|valid(ate|ation|aci[oó]n|ação|ierung)?|dev|eval(uation)?|验证集?|検証",
    "test": "test(ing|e)?|holdout|prueba|测试集?|テスト",
}
FILLER = "set|split|data(set)?|images?|imgs?"
SEEDED = "seeded"  # the value of `test_split` that pools all the images


@lru_cache(maxsize=2**16)
def parse(name: str) -> tuple[str | None, tuple[str, ...]]:
    """The role in a name and its other words: "seg_TrainImages" gives ("train", ("seg",))."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name))
    roles, others = set(), []
    for word in re.findall(r"[^\W\d_]+", spaced.lower()):
        found = {role for role in WORDS if re.fullmatch(f"({WORDS[role]})({FILLER})?", word)}
        roles |= found
        if not found and not re.fullmatch(FILLER, word):
            others.append(word)
    return (roles.pop() if len(roles) == 1 else None), tuple(others)


def plain_role(name: str) -> str | None:
    """The role of a name that says nothing else, so not that of "test tube"."""
    role, others = parse(name)
    return None if others else role


def roles_of(names: Iterable[str], test_split: str | None = None) -> dict[str, str]:
    """Map the names of one split's parts to train, val and test. Empty if they are no split.

    Names form a split if they differ in their role alone, as seg_train and seg_test do, and
    "train station" and "test tube" don't. With `test_split`, that name is the test part.
    """
    names = set(names)
    if test_split is not None:
        roles = {name: parse(name)[0] for name in names if normal(name) != test_split}
        if len(roles) == len(names):
            return {}
        unnamed = None if "train" in roles.values() else "train"
        found = {name: role or unnamed for name, role in roles.items()}
        kept = {name: role for name, role in found.items() if role and role != "test"}
        return kept | dict.fromkeys(names - roles.keys(), "test")
    families: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for name in names:
        role, others = parse(name)
        if role:
            families[others][name] = role
    splits = [families[key] for key in sorted(families) if len(set(families[key].values())) > 1]
    return splits[0] if splits else {}
