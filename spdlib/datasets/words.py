"""The headings and names that mean something to the reader. docs/datasets.md lists them."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache

# Patterns for `plain` names.
FILE_HEADING = r"(image|img|photo|picture)?(file|path)(name|path)?|(image|img|photo)(name|id)?"
LABEL_HEADINGS = (  # A heading of one of these patterns comes before those of the next.
    "label",
    "(label|class|category)(s|name)?|target",
    "(label|class|category)(id|idx|index)|diagnosis|dx|choices?|(?!pred).*labels?"
    "|klasse|class?e|[ck]at[eé]gor[ií][ae]|[eé]tiquet(a|te)|标签|类别|ラベル",
)
SPLIT_HEADING = r".*split.*|k?fold\d*|subset|partition"
PERSON = r"(patient|subject|participant|person|case)(id|no|nr|number|name)?\d*|lesionid"
GROUP_HEADING = r".+id|group|location|site|slide|video"
NO_LABEL = r"un(labell?ed|sorted|sortiert|classified|annotated|sup)|to(sort|label|do)|àtrier"
CAMERA = r"(img|image|photo|pic|pxl|dsc|dji|gopr|screenshot|download|whatsapp).*|.?"
STORAGE = r"(images?|imgs?|batch|shard)\d*"

_ROLES = {
    "train": "train(ing|val)?|entrenamiento|entra[iî]nement|trein(o|amento)|训练集?|学習|訓練",
    "val": "val|valid(ate|ation|aci[oó]n|ação|ierung)?|dev|eval(uation)?|验证集?|検証",
    "test": "test(ing|e)?|holdout|prueba|测试集?|テスト",
}
_FILLER = "is|set|split|data(set)?|images?|imgs?|labels?|list|annotations?|csv|txt"
_ROLE = re.compile("|".join(f"(?P<{role}>({words})({_FILLER})?)" for role, words in _ROLES.items()))


def plain(name: str) -> str:
    """A name in lower case, without spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.lower())


def fits(pattern: str, name: str) -> bool:
    return bool(re.fullmatch(pattern, plain(name)))


def role_of(name: str) -> str | None:
    """Train, val or test, if just one of them stands among a name's words."""
    return _parse(name)[0]


def sole_role(name: str) -> str | None:
    """The role of a name that says nothing else, so not that of "test tube"."""
    role, others = _parse(name)
    return None if others else role


def is_held_out(name: str) -> bool:
    """Whether a name means test or validation even alone. "valid" may be a class."""
    return sole_role(name) in ("val", "test") and plain(name) != "valid"


def roles_of(names: Iterable[str]) -> dict[str, str]:
    """Map the names of one split's parts to train, val and test. Empty if they are no split.

    Names form a split if they differ in their role alone, as seg_train and seg_test do, and
    "train station" and "test tube" don't.
    """
    families: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for name in names:
        role, others = _parse(name)
        if role:
            families[others][name] = role
    splits = {others: parts for others, parts in families.items() if len({*parts.values()}) > 1}
    return splits.get(()) or {name: parts[name] for parts in splits.values() for name in parts}


@lru_cache(maxsize=2**16)
def _parse(name: str) -> tuple[str | None, tuple[str, ...]]:
    """The role in a name and its other words: "seg_TrainImages" gives ("train", ("seg",))."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name))
    roles, others = set(), []
    for word in re.findall(r"[^\W\d_]+", spaced.lower()):
        if found := _ROLE.fullmatch(word):
            roles.add(found.lastgroup)
        elif not re.fullmatch(_FILLER, word):
            others.append(word)
    return (roles.pop() if len(roles) == 1 else None), tuple(others)
