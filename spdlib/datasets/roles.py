"""The words that tell which part of a split is for testing.

They are a convenience. Without them a split is still noticed by its structure, and the run stops
to ask for `test_split`.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache

WORDS = {
    "train": "train(ing|val)?|entrenamiento|entra[iî]nement|trein(o|amento)|训练集?|学習|訓練",
    "val": "val|valid(ate|ation|aci[oó]n|ação|ierung)?|dev|eval(uation)?|验证集?|検証",
    "test": "test(ing|e)?|holdout|prueba|测试集?|テスト",
}
FILLER = "set|split|data(set)?|images?|imgs?"
ROLE = re.compile("|".join(f"(?P<{role}>({words})({FILLER})?)" for role, words in WORDS.items()))
SEEDED = "seeded"  # the value of `test_split` that pools all the images
BATCH = re.compile(r"batch[\W_]*\d+", re.IGNORECASE)


@lru_cache(maxsize=2**16)
def parse(name: str) -> tuple[str | None, tuple[str, ...]]:
    """The role in a name and its other words: "seg_TrainImages" gives ("train", ("seg",))."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name))
    roles, others = set(), []
    for word in re.findall(r"[^\W\d_]+", spaced.lower()):
        if found := ROLE.fullmatch(word):
            roles.add(found.lastgroup)
        elif not re.fullmatch(FILLER, word):
            others.append(word)
    return (roles.pop() if len(roles) == 1 else None), tuple(others)


def plain_role(name: str) -> str | None:
    """The role of a name that says nothing else, so not that of "test tube"."""
    role, others = parse(name)
    return None if others else role


def numbers_in(name: str) -> list[str]:
    """The numbers in a name, by which test2 and train2 belong to one fold."""
    return re.findall(r"\d+", name)


def roles_of(names: Iterable[str], test_split: str | None = None) -> dict[str, str]:
    """Map the names of one split's parts to train, val and test. Empty if they are no split.

    Names form a split if they differ in their role alone, as seg_train and seg_test do, and
    "train station" and "test tube" don't. With `test_split`, that name is the test part.
    """
    roles = {name: parse(name)[0] for name in names}
    if test_split is not None:
        if test_split not in roles:
            return {}
        del roles[test_split]
        numbers = numbers_in(test_split)
        fold = {name: role for name, role in roles.items() if numbers_in(name) == numbers}
        if numbers and "train" in fold.values():  # test2 goes with train2, and not with train1
            roles = fold
        unnamed = None if "train" in roles.values() else "train"
        kept = {name: role or unnamed for name, role in roles.items() if role != "test"}
        return {name: role for name, role in kept.items() if role} | {test_split: "test"}
    families: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for name, role in roles.items():
        if role:
            families[parse(name)[1]][name] = role
    splits = {words: parts for words, parts in families.items() if len({*parts.values()}) > 1}
    return splits.get(()) or {name: parts[name] for parts in splits.values() for name in parts}
