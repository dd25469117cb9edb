"""A comparison decodes each image once, and its backbone still sees what `predict` would."""

import shutil
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageCms

import spdlib
from spdlib.compare import Comparison
from spdlib.datasets import survey
from spdlib.images import decode
from spdlib.training import views

TURNED = Image.Exif()
TURNED[0x0112] = 6
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
KINDS = {
    "colour.png": lambda x, file: Image.fromarray(x).save(file, icc_profile=PROFILE),
    "grey.png": lambda x, file: Image.fromarray(x[..., 0]).resize((500, 300)).save(file),
    "clear.png": lambda x, file: Image.fromarray(np.dstack([x, x[..., 0]])).save(file),
    "palette.gif": lambda x, file: Image.fromarray(x).save(file, transparency=3),
    "large.jpg": lambda x, file: Image.fromarray(x).resize((1200, 900)).save(file, exif=TURNED),
    "cmyk.tif": lambda x, file: Image.fromarray(x).convert("CMYK").save(file),
    "deep.tif": lambda x, file: tifffile.imwrite(file, 16 * np.uint16(x[..., 0])),
}


def write(root, kinds):
    generator = np.random.default_rng(list(root.parent.name.encode()))  # unseen by other tests
    for folder in ("train/a", "train/b", "test/a", "test/b"):
        (root / folder).mkdir(parents=True)
        for name, save in kinds.items():
            save(generator.integers(256, size=(40, 56, 3), dtype=np.uint8), root / folder / name)
    return root


@pytest.fixture
def compare(tmp_path, monkeypatch):
    """Rank heads from a cold start, check the stored features, and count each file's decodings."""
    decoded, read = Counter(), decode.read_picture

    def counted(path, min_side=None):
        decoded[path.name] += 1
        return read(path, min_side)

    monkeypatch.setattr(survey, "LARGE_JPEG", 20_000)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for module in ("datasets.survey", "images.decode", "images.views"):
        monkeypatch.setattr(f"spdlib.{module}.read_picture", counted)

    def run(kinds, **changes):
        settings = {"pretrained": False, "dim": 8, "seeds": 1, "device": "cpu", "amp": False}
        settings |= {"data_root": write(tmp_path / "images", kinds), "runs_dir": tmp_path / "runs"}
        comparison = Comparison("bcnn", "test_resnet", weighting="", **settings | changes)
        run = comparison.fit(comparison.rank().winner).run
        counts = {name: count / 4 for name, count in decoded.items()}

        model, data = spdlib.load_model(run.folder), comparison.data
        images = torch.stack([model.preprocess(data.root / path) for path in data.images.paths])
        stored = torch.cat([maps["last"] for maps in run.features(data.images).batches()])
        torch.testing.assert_close(
            stored, model.backbone.maps(images)["last"], rtol=1e-3, atol=1e-5
        )
        assert not [path for path in (tmp_path / "runs/cache").iterdir() if path.is_file()]
        return counts

    return run


def test_every_kind_of_file_is_decoded_once(compare):
    assert compare(KINDS) == dict.fromkeys(KINDS, 1)


def test_a_jpeg_that_the_probe_needs_at_another_size_is_decoded_again(compare):
    kinds = {"large.jpg": KINDS["large.jpg"], "grey.png": KINDS["grey.png"]}
    kinds["small.jpg"] = lambda x, file: Image.fromarray(x).resize((200, 150)).save(file)
    assert compare(kinds, image_size=96) == {"large.jpg": 2, "grey.png": 1, "small.jpg": 2}


def test_a_view_made_before_the_bit_depth_was_known_is_not_used(compare, monkeypatch):
    monkeypatch.setattr(survey.os, "cpu_count", lambda: 1)
    kinds = {"dark.tif": lambda x, file: tifffile.imwrite(file, 4 * np.uint16(x[..., 0]))}
    assert compare(kinds | {"deep.tif": KINDS["deep.tif"]}) == {"dark.tif": 1.25, "deep.tif": 1}


def test_the_views_take_a_bounded_share_of_the_disk(compare, monkeypatch):
    free = 6 * 3 * 224**2 / views.DISK_SHARE
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    counts = compare({name: KINDS[name] for name in ("colour.png", "grey.png")})
    assert 4 * sum(counts.values()) == 8 + 2


def test_loader_workers_read_the_views(compare):
    compare(KINDS, workers=2)
