"""Read the papers' eight datasets from their official lists, or from plain folders."""

import json
import re
from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from spdlib.datasets.index import Dataset, Sample, Split, assemble, make_split
from spdlib.datasets.splits import divide
from spdlib.datasets.words import roles_of
from spdlib.images.files import is_image, listing, normal, scan, some


def split_folders(root: Path) -> dict[str, str]:
    """Map train, val and test to the folders directly in `root`. Empty if there is no split."""
    folders: dict[str, str] = {}
    for folder, role in sorted(roles_of(listing(root)[0]).items()):
        if (other := folders.setdefault(role, folder)) != folder:
            raise ValueError(f"{root} has both {other}/ and {folder}/; keep one of them")
    return folders


def read_folders(
    root: Path, splits: dict[str, list[str]] | None = None, only: Container[str] | None = None
) -> Dataset:
    """Read the known layout <split>/<class>/, or `only` some of its classes.

    `splits` maps train, val and test to their folders, where these have unusual names.
    """
    splits = splits or {role: [folder] for role, folder in split_folders(root).items()}
    parts: dict[str, list[Sample]] = {role: [] for role in splits}
    classes, skipped = set(), []
    roles = {split: role for role in splits for split in splits[role]}
    folders, files = listing(root)
    skipped += [f"{name}/" for name in folders if name not in roles] + [*filter(is_image, files)]
    for split, role in roles.items():
        class_folders, loose = listing(root / split)
        if not class_folders:
            raise FileNotFoundError(f"{root / split} has no class folders")
        skipped += [f"{split}/{file}" for file in loose]
        for folder in (folder for folder in class_folders if only is None or folder in only):
            contents = scan(root, f"{split}/{folder}/")
            classes.add(normal(folder))
            parts[role] += [(path, normal(folder)) for path in contents.images]
            skipped += contents.others + contents.hidden
    return replace(assemble(root, parts, classes, skipped), notes={"Labels": "from folders"})


def read_mit(root: Path) -> Dataset:
    train, test = (_by_folder("Images", root / f"{s}Images.txt") for s in ("Train", "Test"))
    return _dataset("mit", root, _class_names(train + test), train, test)


def read_birds(root: Path) -> Dataset:
    paths, labels, is_train, names = (
        dict(_pairs(root / f"{stem}.txt"))
        for stem in ("images", "image_class_labels", "train_test_split", "classes")
    )
    parts: dict[str, list[Sample]] = {"1": [], "0": []}
    for image, path in paths.items():
        parts[is_train[image]].append((f"images/{path}", names[labels[image]]))
    return _dataset("birds", root, list(names.values()), parts["1"], parts["0"])


def read_aircraft(root: Path) -> Dataset:
    train, test = (
        [(f"data/images/{image}.jpg", variant) for image, variant in _pairs(root / file)]
        for file in ("data/images_variant_trainval.txt", "data/images_variant_test.txt")
    )
    classes = _lines(root / "data/variants.txt")
    return _dataset("aircraft", root, classes, train, test, "official, trainval against test")


def read_cars(root: Path) -> Dataset:
    def variable(file: Path, key: str) -> list:
        from scipy.io import loadmat, matlab  # only Cars needs scipy

        try:
            return list(loadmat(file, squeeze_me=True)[key].flat)
        except (OSError, matlab.MatReadError) as error:
            raise ValueError(f"{file.name}: {error}") from error

    def samples(folder: str, file: Path) -> list[Sample]:
        images = _first(root, f"{folder}/{folder}", folder).relative_to(root).as_posix()
        rows = variable(file, "annotations")
        return [(f"{images}/{row['fname']}", names[int(row["class"])]) for row in rows]

    # cars_annos.mat is also shipped beside cars_train/, whose numbering it doesn't fit.
    single = (root / "car_ims").is_dir() and (root / "cars_annos.mat").is_file()
    meta = _first(root, "cars_annos.mat") if single else _first(root, *_devkit("cars_meta.mat"))
    names = dict(enumerate(map(str, variable(meta, "class_names")), start=1))
    if single:
        parts: tuple[list[Sample], list[Sample]] = ([], [])
        for row in variable(meta, "annotations"):
            parts[int(row["test"])].append((str(row["relative_im_path"]), names[int(row["class"])]))
    else:
        parts = (
            samples("cars_train", _first(root, *_devkit("cars_train_annos.mat"))),
            samples("cars_test", _first(root, *_devkit("cars_test_annos_withlabels.mat"))),
        )
    return _dataset("cars", root, list(names.values()), *parts)


def read_dtd(root: Path) -> Dataset:
    train, val, test = (
        _by_folder("images", root / f"labels/{split}1.txt") for split in ("train", "val", "test")
    )
    protocol = "official split 1, train and val against test"
    return _dataset("dtd", root, _class_names(train + test), train + val, test, protocol)


def read_inaturalist(root: Path) -> Dataset:
    def essentials(record: dict[str, Any]) -> Any:
        """Shrink each record as it is parsed: the dictionaries would take a gigabyte."""
        if "file_name" in record:
            path = record["file_name"].removeprefix("train_val_images/")
            return record["id"], f"train_val_images/{path}"
        return (record["image_id"], record["category_id"]) if "image_id" in record else record

    def read(file: str) -> tuple[list[str], Split]:
        with _first(root, file, f"train_val2017/{file}").open(encoding="utf-8") as text:
            index = json.load(text, object_hook=essentials)
        names = dict(sorted((c["id"], c["name"]) for c in index["categories"]))
        uses = Counter(names.values())
        names = {i: name if uses[name] == 1 else f"{name} ({i})" for i, name in names.items()}
        category = dict(index.pop("annotations"))
        samples = ((path, names[category[image]]) for image, path in index["images"])
        return list(names.values()), make_split(samples, list(names.values()))

    (classes, train), (test_classes, test) = read("train2017.json"), read("val2017.json")
    if classes != test_classes:
        raise ValueError("train2017.json and val2017.json have different categories")
    return Dataset("inaturalist", root, classes, train, test, "official 2017, train against val")


def read_mini_imagenet(root: Path) -> Dataset:
    """The three lists divide the classes for few-shot learning, so they are pooled."""
    files = (root / f"{split}.csv" for split in ("train", "val", "test"))
    rows = [row for file in files for row in _pairs(file, ",")[1:]]
    images = _first(root, "images", "train").name

    @cache
    def in_order(wnid: str) -> list[str]:
        names = listing(root / "train" / wnid)[1]
        return sorted(names, key=lambda name: [int(n) for n in re.findall(r"\d+", name)])

    def path(file: str, wnid: str) -> str:
        if images == "images":
            return f"images/{file}"
        # n0153282900000005.jpg stands for the fifth of ImageNet's files of class n01532829.
        return f"train/{wnid}/{in_order(wnid)[int(Path(file).stem.removeprefix(wnid)) - 1]}"

    samples = [(path(file, wnid), wnid) for file, wnid in rows]
    pooled = _dataset("mini_imagenet", root, _class_names(samples), samples, [])
    return _ninety_ten(pooled, [file for file, _ in rows])


def read_imagenet100(root: Path) -> Dataset:
    if (root / "val.X").is_dir():
        splits = {"train": [f"train.X{part}" for part in range(1, 5)], "val": ["val.X"]}
        dataset = read_folders(root, splits)
        return replace(dataset, protocol="Kaggle's class list, train against val")
    file = _first(root, "Labels.json", "imagenet100.txt")
    wnids = set(re.findall(r"\bn\d{8}\b", file.read_text(encoding="utf-8")))
    dataset = read_folders(root, {"train": ["train"], "val": ["val"]}, only=wnids)
    if absent := sorted(wnids - set(dataset.classes)):
        raise FileNotFoundError(f"{file} lists classes that have no folder: {some(absent)}")
    return replace(dataset, protocol=f"the classes of {file.name}, train against val", skipped=[])


def pool_few_shot_folders(dataset: Dataset) -> Dataset:
    """Few-shot copies of mini-ImageNet keep other classes in each folder, so pool and divide."""
    if not set(dataset.train.labels).isdisjoint(dataset.test.labels):
        return dataset
    images = dataset.images
    return _ninety_ten(replace(dataset, train=images), [Path(p).name for p in images.paths])


def dtd_paper_split(dataset: Dataset) -> Dataset:
    images = dataset.images
    train, test = divide(images, images.paths, lambda label, n: round(n / 5), "test")
    protocol = "seeded 80/20 of each class, the papers' sizes"
    return replace(dataset, train=train, test=test, protocol=protocol)


def aircraft_paper_split(dataset: Dataset) -> Dataset:
    tested = Counter(dataset.test.labels)

    def shortfall(label: int, n: int) -> int:
        return max(0, round(0.34 * (n + tested[label])) - tested[label])

    train, moved = divide(dataset.train, dataset.train.paths, shortfall, "test")
    protocol = "official, with seeded images moved to test for 66/34, the papers' sizes"
    return replace(dataset, train=train, test=dataset.test + moved, protocol=protocol)


def _ninety_ten(pooled: Dataset, keys: list[str]) -> Dataset:
    train, test = divide(pooled.train, keys, lambda label, n: round(n / 10), "test")
    protocol = "seeded 90/10 of each class, the papers' sizes"
    return replace(pooled, train=train, val=None, test=test, protocol=protocol)


def _dataset(
    name: str,
    root: Path,
    classes: list[str],
    train: list[Sample],
    test: list[Sample],
    protocol: str = "official",
) -> Dataset:
    splits = make_split(train, classes), make_split(test, classes)
    return Dataset(name, root, classes, *splits, protocol)


def _class_names(samples: Iterable[Sample]) -> list[str]:
    return sorted({name for _, name in samples})


def _lines(file: Path) -> list[str]:
    lines = _first(file.parent, file.name).read_text(encoding="utf-8-sig").splitlines()
    return [line.strip() for line in lines if line.strip()]


def _pairs(file: Path, separator: str = " ") -> list[tuple[str, str]]:
    """Lines split at their first separator only, since names contain spaces."""
    rows = [line.partition(separator) for line in _lines(file)]
    return [(key, value) for key, _, value in rows]


def _by_folder(images: str, file: Path) -> list[Sample]:
    return [(f"{images}/{line}", line.partition("/")[0]) for line in _lines(file)]


def _devkit(file: str) -> list[str]:
    return [file, f"devkit/{file}", f"car_devkit/devkit/{file}"]


def _first(root: Path, *names: str) -> Path:
    """The first of the places where copies keep a file or folder."""
    for name in names:
        if (root / name).exists():
            return root / name
    raise FileNotFoundError(f"{root} has no {' or '.join(names)}")
