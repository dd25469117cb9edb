import os
import shutil
import unicodedata
from collections import Counter
from itertools import islice, product
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from image_trees import labelled, write_classes, write_images

from spdlib.datasets import Dataset, Split, check_images, demo, load_dataset, survey
from spdlib.datasets.splits import hold_out

pytestmark = pytest.mark.filterwarnings("error")


def load(root, **options):
    return load_dataset("folder", root, **options)


@pytest.mark.parametrize(
    ("train", "test"),
    [("train", "val"), ("Train", "VALID"), ("TRAIN", "Validation"), ("Training", "Test")],
)
def test_split_folders(tmp_path, train, test):
    write_classes(tmp_path / "unzipped", f"{train}/a", f"{train}/b", f"{test}/a", f"{test}/b")
    dataset = load(tmp_path)
    check_images(dataset)
    assert dataset.root == tmp_path / "unzipped"
    assert labelled(dataset, "test") == {f"{test}/{c}/{i}.png": c for c in "ab" for i in range(3)}
    assert len(dataset.train) == 6


def test_test_is_scored_before_val(tmp_path):
    write_classes(tmp_path, *map("/".join, product(["train", "val", "test"], "ab")))
    dataset = load(tmp_path)
    assert {path.split("/")[0] for path in dataset.test.paths} == {"test"}
    assert {path.split("/")[0] for path in dataset.val.paths} == {"val"}


@pytest.mark.parametrize("prefix", ["", "train/"])
def test_seeded_split_is_stratified(tmp_path, prefix):
    write_classes(tmp_path, f"{prefix}bus/front", count=10)
    write_classes(tmp_path, f"{prefix}train", count=20)  # a vehicle, not a split
    dataset = load(tmp_path)
    assert Counter(labelled(dataset, "test").values()) == {"bus": 2, "train": 4}
    assert len(set(dataset.train.paths + dataset.test.paths)) == 30


def test_seeded_split_keeps_copies_together(tmp_path):
    write_classes(tmp_path, "a", "b", count=10)
    for file in list(tmp_path.glob("*/*")):
        shutil.copy(file, file.with_stem(f"{file.stem} copy"))
    for val_fraction in (None, 0.25):
        dataset = load(tmp_path, val_fraction=val_fraction)
        check_images(dataset)
        assert len(dataset.test) == 8


@given(st.lists(st.integers(1, 30), min_size=1, max_size=5), st.floats(0.01, 0.99), st.randoms())
def test_hold_out_partitions_whatever_the_order(sizes, fraction, random):
    labels = [label for label, size in enumerate(sizes) for _ in range(size)]
    images = Split([f"{i}.jpg" for i in range(len(labels))], labels)
    shuffled = images.take(random.sample(range(len(images)), len(images)))
    first, second = (
        hold_out(Dataset("dtd", Path(), [], split, Split([], []), ""), fraction, "test", "")
        for split in (images, shuffled)
    )
    assert set(first.test.paths) == set(second.test.paths)
    assert sorted(first.train.paths + first.test.paths) == sorted(images.paths)
    for label, size in enumerate(sizes):
        assert first.train.labels.count(label) >= min(2, size)
        assert (label in first.test.labels) == (size > 2)


def test_val_fraction_never_touches_the_test_images(tmp_path):
    write_classes(tmp_path, "train/a", "train/b", "val/a", "val/b", count=8)
    held = load(tmp_path, val_fraction=0.25)
    assert sorted(held.train.paths + held.test.paths) == load(tmp_path).train.paths
    assert held.test.labels == [0, 0, 1, 1]


def test_clutter_is_ignored_and_the_rest_is_named(tmp_path):
    write_classes(tmp_path, "a", "b")
    clean = load(tmp_path).fingerprint()
    write_images(tmp_path, ".ipynb_checkpoints/x.png", "a/.ipynb_checkpoints/0-checkpoint.png")
    write_images(tmp_path, "__MACOSX/a/._0.png", "a/._0.png", "a/Thumbs.db", "b/.DS_Store")
    write_images(tmp_path, "b/desktop.ini", "b/0.png:Zone.Identifier", "b/@eaDir/0.png", "README")
    check_images(load(tmp_path))
    write_images(tmp_path, "loose.png", "a/notes.txt")
    (tmp_path / "c").mkdir()
    with pytest.warns(UserWarning, match=r"not used .*: a/notes\.txt, c/, loose\.png$"):
        check_images(load(tmp_path))
    assert load(tmp_path).fingerprint() == clean


def test_awkward_names(tmp_path):
    names = ["50% <b>", "=$x_1$", "crème brûlée"]
    write_classes(tmp_path, *(f"train/{name}" for name in names))
    write_classes(tmp_path, *(f"val/{unicodedata.normalize('NFD', name)}" for name in names))
    write_images(tmp_path, "val/50% <b>/no suffix", "val/50% <b>/CAPITALS.JPG")
    dataset = load(tmp_path)
    check_images(dataset)
    assert (dataset.classes, len(dataset.test)) == (names, 11)


def test_every_problem_is_named_at_once(tmp_path):
    write_classes(tmp_path, "train/a", "train/b", "val/a", "val/b", "val/stranger")
    write_images(tmp_path, "train/lonely/0.png", "val/lonely/0.png")
    (tmp_path / "train/a/photo.cr3").write_bytes(b"\0\0\0\x18ftypcrx ")
    (tmp_path / "train/a/gone.png").symlink_to("nowhere")
    (tmp_path / "train/b/cut.png").write_bytes((tmp_path / "train/b/0.png").read_bytes()[:60])
    shutil.copy(tmp_path / "train/a/0.png", tmp_path / "val/b/renamed.png")
    expected = [
        "'lonely' has only one training image",
        "'stranger' is only in the test split",
        "train/a/gone.png does not exist",
        "train/a/photo.cr3: it is damaged or not an image",
        "train/b/cut.png: image file is truncated",
        "both splits: train/a/0.png and val/b/renamed.png",
    ]
    for _ in range(2):  # a failure isn't remembered as a success
        with pytest.raises(ValueError) as error:
            check_images(load(tmp_path))
        for words, line in zip(expected, str(error.value).splitlines()[1:], strict=True):
            assert words in line


def test_a_class_without_test_images_is_named(tmp_path):
    write_classes(tmp_path, "train/a", "train/b", "val/b")
    assert load(tmp_path).test.labels == [1, 1, 1]
    with pytest.warns(UserWarning, match="no test images.*'a'"):
        check_images(load(tmp_path))


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["val/a", "val/b", "test/b"], "no train split"),
        (["val/a", "val/b"], "no train split"),
        (["."], "has no class folders"),
        (["a"], "two or more classes. Its images are in a/"),
    ],
)
def test_unusable_layouts(tmp_path, folders, message):
    write_classes(tmp_path, *folders)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        check_images(load(tmp_path))


def test_links_are_followed_but_not_in_circles(tmp_path):
    write_classes(tmp_path, "data/a", "elsewhere")
    (tmp_path / "data/b").symlink_to(tmp_path / "elsewhere")
    assert load(tmp_path / "data").train.labels == [0, 0, 1, 1]
    (tmp_path / "data/a/loop").symlink_to(tmp_path / "data/a")
    with pytest.raises(ValueError, match="loop links to"):
        load(tmp_path / "data")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": ["cat", "dgo"]}, r"no class 'dgo'.*\['dog'"),
        ({"classes": "cat,dog"}, "list of two or more"),
        ({"protocol": "papers"}, "official"),
        ({"val_fraction": 20}, "between 0 and 1"),
    ],
)
def test_bad_arguments(tmp_path, options, message):
    write_classes(tmp_path, "cat", "dog")
    with pytest.raises(ValueError, match=message):
        load(tmp_path, **options)


def test_unknown_or_missing_dataset(tmp_path):
    with pytest.raises(ValueError, match="'cub'; choose from demo, folder, mit, birds"):
        load_dataset("cub")
    with pytest.raises(FileNotFoundError, match="typo"):
        load(tmp_path / "typo")


def test_fingerprint_follows_content_not_place(tmp_path, monkeypatch):
    write_classes(tmp_path / "here", "a", "b")
    before = load(tmp_path / "here").fingerprint()
    shutil.copytree(tmp_path / "here", tmp_path / "there", copy_function=shutil.copy)
    with monkeypatch.context() as later:  # when hashes are remembered
        later.setattr(survey.time, "time", lambda: 1e12)
        assert load(tmp_path / "there").fingerprint() == before
        write_images(tmp_path, "there/a/0.png")
        os.utime(tmp_path / "there/a/0.png", (1, 1))
        assert load(tmp_path / "there").fingerprint() != before
    file = tmp_path / "here/a/0.png"
    stat = file.stat()
    file.write_bytes(file.read_bytes()[::-1])
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert load(tmp_path / "here").fingerprint() != before


def test_demo_is_written_once(tmp_path):
    dataset = load_dataset("demo", tmp_path)
    check_images(dataset)
    assert (len(dataset.classes), len(dataset.train), len(dataset.test)) == (10, 240, 160)
    hashes = {survey.content_hash(dataset.root / path) for path in dataset.train.paths}
    assert len(hashes) > 230
    written = dataset.root.stat().st_ino
    demo.write_demo(dataset.root)  # as a second process would, having lost the race
    assert load_dataset("demo", dataset.root) == dataset
    assert [folder.stat().st_ino for folder in tmp_path.iterdir()] == [written]


@pytest.mark.parametrize("name", demo.PHOTOGRAPHS)
def test_demo_splits_share_no_pixel(name):
    photograph = demo.photograph(name)
    train, test = (islice(demo.patch_boxes(photograph, s), n) for s, n in demo.PER_CLASS.items())
    for a, b in product(train, test):
        assert a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1]
