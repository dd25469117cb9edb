"""A comparison decodes each image once, and its backbone still sees what `predict` would."""

import pickle
import shutil
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageCms

from spdlib.compare import Comparison
from spdlib.datasets import survey
from spdlib.images import decode as images
from spdlib.images.views import Preprocessing
from spdlib.training import views
from spdlib.training.features import FeatureCache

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
    generator = np.random.default_rng(0)
    for folder in ("train/a", "train/b", "test/a", "test/b"):
        (root / folder).mkdir(parents=True)
        for name, save in kinds.items():
            save(generator.integers(256, size=(40, 56, 3), dtype=np.uint8), root / folder / name)
    return root


@pytest.fixture
def compare(tmp_path, monkeypatch):
    """Rank heads from a cold start, check the backbone's inputs, and count the decodings."""
    decoded, inputs, read, maps = Counter(), [], images.read_picture, FeatureCache._maps

    def counted(path, min_side=None):
        decoded[path.name] += 1
        return read(path, min_side)

    monkeypatch.setattr(survey, "_findings", {})
    monkeypatch.setattr(survey, "LARGE_JPEG", 20_000)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for module in (survey, images):
        monkeypatch.setattr(module, "read_picture", counted)
    monkeypatch.setattr(FeatureCache, "_maps", lambda c, x, s: inputs.append(x) or maps(c, x, s))

    def run(kinds, meanwhile=lambda comparison: None, **changes):
        settings = {"backbone": "test_resnet", "pretrained": False, "dim": 8, "seeds": 1}
        settings |= {"data_root": write(tmp_path / "images", kinds), "runs_dir": tmp_path / "runs"}
        comparison = Comparison("bcnn", **settings | {"device": "cpu"} | changes)
        meanwhile(comparison)
        comparison.rank()
        data, way = comparison.data, Preprocessing(comparison.trials["gap"][0].setting.spec)
        files = [data.root / path for path in data.images.paths]
        counts = {name: count / 4 for name, count in decoded.items()}
        opened = (images.open_image(file, way.min_side, way.decoding) for file in files)
        expected = torch.stack([way.view()(image) for image in opened])
        assert torch.stack([way.pixels(file) for file in files]).equal(expected)
        assert torch.cat(inputs).equal(way.normalise(expected))
        assert comparison.kept._file is None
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


def test_the_views_have_no_name_and_give_way_to_the_features(compare, tmp_path):
    def fill_the_disk(comparison):
        assert not [path for path in (tmp_path / "runs/cache").iterdir() if path.is_file()]
        content = comparison.data.image_hashes(comparison.data.train)[0]
        assert comparison.kept.get(content, None) is not None
        assert pickle.loads(pickle.dumps(comparison.kept)).get(content, None) is None
        with pytest.raises(OSError, match="GB free"):
            comparison.trials["gap"][0].cache.require_disk(10**18, "the features")

    counts = compare({name: KINDS[name] for name in ("colour.png", "grey.png")}, fill_the_disk)
    assert set(counts.values()) == {2}


def test_loader_workers_read_the_views(compare):
    compare(KINDS, workers=2)
