"""Near-copies are found, and images that merely look alike are not taken for them."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from image_trees import write_classes
from PIL import Image, ImageDraw, ImageEnhance, ImageOps
from sklearn.datasets import load_digits

from spdlib.datasets import (
    check_images,
    copies,
    load_dataset,
    near_copy_groups,
    survey,
)

pytestmark = pytest.mark.filterwarnings("error")

CHANGES = {
    "resized": lambda image: image.resize((60, 45)),
    "mirrored": ImageOps.mirror,
    "darker": lambda image: ImageEnhance.Brightness(image).enhance(0.9),
    "trimmed": lambda image: ImageOps.crop(image, 2),
    "cropped": lambda image: image.crop((8, 10, 88, 90)),
    "tilted": lambda image: image.rotate(12, Image.Resampling.BILINEAR),
    "turned, tilted and cropped": lambda image: ImageOps.crop(image.rotate(-97), 5),
    **{way.name: partial(Image.Image.transpose, method=way) for way in Image.Transpose},
}


def photograph(seed):
    blotches = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8)
    return Image.fromarray(blotches).resize((96, 96), Image.Resampling.BICUBIC)


def save(image, file):
    file.parent.mkdir(parents=True, exist_ok=True)
    image.save(file)


def pairs_among(images, class_size):
    small = [i.convert("RGB").resize((survey.SIDE,) * 2, Image.Resampling.BILINEAR) for i in images]
    return copies.similar_pairs(np.stack(small), [class_size] * len(images))


@pytest.mark.parametrize("change", CHANGES)
def test_near_copies_stay_on_one_side_of_our_splits(tmp_path, change):
    for number in range(20):
        folder = tmp_path / "ab"[number % 2]
        save(photograph(number), folder / f"{number}.png")
        save(CHANGES[change](photograph(number)), folder / f"{number} copy.jpg")
    for val_fraction in (None, 0.25):
        dataset = load_dataset("folder", tmp_path, val_fraction=val_fraction)
        check_images(dataset)
        train, test = (
            [Path(p).stem[:2].strip() for p in s.paths] for s in (dataset.train, dataset.test)
        )
        assert len(test) == 8 and set(train).isdisjoint(test)
        groups = near_copy_groups(dataset)
        assert len(set(zip(groups, train, strict=True))) == len(set(groups)) == len(train) / 2


def test_copies_across_the_users_split_or_classes_are_named(tmp_path):
    write_classes(tmp_path, "train/a", "train/b", "val/a", "val/b", "test/a", "test/b")
    save(photograph(0), tmp_path / "train/a/x.png")
    save(photograph(0).resize((50, 50)), tmp_path / "val/a/y.jpg")
    with pytest.warns(UserWarning, match=r"cross the split.*: train/a/x\.png and val/a/y\.jpg$"):
        check_images(load_dataset("folder", tmp_path))
    (tmp_path / "val/a/y.jpg").rename(tmp_path / "train/b/y.jpg")
    with pytest.warns(UserWarning, match=r"two labels: train/a/x\.png and train/b/y\.jpg$"):
        check_images(load_dataset("folder", tmp_path))
    shutil.copy(tmp_path / "test/a/0.png", tmp_path / "val/a/z.png")
    with pytest.raises(ValueError, match=r"both splits: val/a/z\.png and test/a/0\.png"):
        check_images(load_dataset("folder", tmp_path))


@pytest.mark.parametrize("margin", [0, 24])
def test_all_eight_symmetries_are_one_group_also_on_white(tmp_path, margin):
    for number in range(12):
        image = ImageOps.expand(photograph(number).resize((80, 60)), margin, "white")
        save(image, tmp_path / f"{'ab'[number % 2]}/{number}/own.png")
        for way in Image.Transpose:
            save(image.transpose(way), tmp_path / f"{'ab'[number % 2]}/{number}/{way.name}.jpg")
    dataset = load_dataset("folder", tmp_path, labels_from=1, test_split="seeded")
    sources = [path.split("/")[1] for path in dataset.images.paths]
    groups = near_copy_groups(dataset, dataset.images)
    assert len(set(zip(groups, sources, strict=True))) == len(set(groups)) == 12


def test_the_next_shot_of_a_scene_is_no_turned_copy():
    scenes = [photograph(number).resize((120, 120)) for number in range(20)]
    shots = [s.rotate(3 * n, translate=(6 * n, 0)) for s in scenes for n in range(2)]
    assert pairs_among([ImageOps.crop(shot, 12) for shot in shots], 20) == []


def test_parts_at_any_angle_on_a_belt_are_no_turned_copies():
    part, generator = photograph(0).resize((160, 160)), np.random.default_rng(0)
    shots = [ImageOps.crop(part.rotate(angle), 32) for angle in generator.uniform(0, 360, 80)]
    small = np.stack([shot.resize((survey.SIDE,) * 2) for shot in shots])
    assert copies.similar_pairs(small, [40] * 80) == []


@given(st.integers(0, 2**31), st.integers(2, 12))
def test_blank_and_bare_images_do_not_upset_the_search(seed, count):
    generator, ramp = np.random.default_rng(seed), np.arange(24)[:, None, None]
    shapes = [0 * ramp, 10 * ramp, ramp == 12, 255 * (ramp == 0), 255 * (ramp % 2), 255 + 0 * ramp]
    bare = [np.broadcast_to(shapes[i], (24, 24, 3)) for i in generator.integers(6, size=count)]
    photo = np.asarray(photograph(seed).resize((24, 24)))
    small = np.uint8([photo, np.rot90(photo), *bare])
    pairs = copies.similar_pairs(small, [4] * len(small))
    assert [pair for pair in pairs if pair[0] < 2] == [(0, 1)]


def test_digits_are_no_copies():
    digits = [Image.fromarray(np.uint8(15 * digit)) for digit in load_digits().images]
    assert pairs_among(digits, 180) == []


def test_products_on_white_are_no_copies():
    images = [Image.new("RGB", (128, 128), "white") for _ in range(200)]
    for number, image in enumerate(images[:-3]):
        image.paste(photograph(number).resize((40, 40)), (44, 44))
    for colour, image in zip(["red", "blue", "black"], images[-3:], strict=True):
        ImageDraw.Draw(image).ellipse((20, 20, 100, 100), colour)
    assert pairs_among(images, 100) == []


def test_parts_under_a_fixed_camera_are_no_copies():
    part, generator = np.asarray(photograph(0)), np.random.default_rng(0)
    shots = [np.uint8((part + generator.normal(0, 4, part.shape)).clip(0, 255)) for _ in range(20)]
    assert pairs_among([Image.fromarray(shot) for shot in shots], 10) == []


def test_a_large_set_is_searched_in_blocks(monkeypatch):
    monkeypatch.setattr(copies, "BLOCK", 64)
    images = [photograph(number) for number in range(600)]
    images += [ImageOps.mirror(image).resize((50, 50)) for image in images[:50]]
    images += [image.rotate(90).resize((50, 50)) for image in images[50:100]]
    assert sorted(pairs_among(images, 350)) == [(number, 600 + number) for number in range(100)]


def test_each_image_is_decoded_once_even_across_processes(tmp_path, monkeypatch):
    decoded, read = [], survey.read_picture
    monkeypatch.setattr(survey, "read_picture", lambda p, **o: decoded.append(p) or read(p, **o))
    monkeypatch.setattr(survey, "WORTH_SAVING", -1)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write_classes(tmp_path / "data", "a", "b", count=8)
    findings = []
    for _ in range(2):
        monkeypatch.setattr(survey, "_by_content", {})  # as in a new process
        check_images(load_dataset("folder", tmp_path / "data", val_fraction=0.25))
        findings.append(survey._by_content)
    assert len(decoded) == 16 and findings[0] == findings[1]
    (tmp_path / "data/a/0.png").write_text("damaged")
    with pytest.raises(ValueError, match=r"a/0\.png: it is damaged"):
        check_images(load_dataset("folder", tmp_path / "data"))
