import pickle
import struct
import zlib

import numpy as np
import pytest
import torch
from image_trees import write_images
from PIL import Image, ImageCms

from spdlib.datasets import DATASETS, Split
from spdlib.datasets.images import LabelledImages, open_image
from spdlib.images.views import make_view, view_of

RED, WHITE = (255, 0, 0), (255, 255, 255)


def shown(file, image, **options):
    image.save(file, **options)
    opened = open_image(file)
    assert opened.mode == "RGB"
    return np.asarray(opened).astype(int)


def noise(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_exif_rotation(tmp_path, suffix):
    image = Image.new("RGB", (32, 16), "white")
    image.paste("black", (0, 0, 16, 16))
    exif = Image.Exif()
    exif[0x0112] = 6  # a quarter turn clockwise: left becomes top
    pixels = shown(tmp_path / f"a.{suffix}", image, exif=exif)
    assert pixels.shape == (32, 16, 3)
    assert pixels[:14].max() < 10 and pixels[18:].min() > 245


@pytest.mark.parametrize(
    ("mode", "value", "suffix", "options", "colour"),
    [
        ("RGBA", (0, 0, 0, 0), "png", {}, WHITE),
        ("RGBA", (255, 0, 0, 128), "png", {}, (255, 127, 127)),
        ("LA", (0, 128), "png", {}, (127, 127, 127)),
        ("P", RED, "gif", {}, RED),
        ("P", RED, "png", {"transparency": 0}, WHITE),
        ("RGB", RED, "png", {"transparency": RED}, WHITE),
        ("RGB", RED, "png", {"icc_profile": b"damaged"}, RED),
        ("RGB", RED, "webp", {"exif": b"damaged!", "lossless": True}, RED),
        ("1", 1, "bmp", {}, WHITE),
        ("CMYK", (0, 255, 255, 0), "jpg", {}, RED),
        ("I;16", 257 * 100, "png", {}, (100, 100, 100)),
        ("I;16", 257 * 100, "png", {"transparency": 257 * 100}, WHITE),
        ("I;16B", 257 * 100, "tif", {}, (100, 100, 100)),
        ("I", 257 * 100, "pgm", {}, (100, 100, 100)),
        ("F", 0.2, "tif", {}, (51, 51, 51)),
        ("LAB", (255, 128, 128), "tif", {}, WHITE),
    ],
)
def test_colour_modes(tmp_path, mode, value, suffix, options, colour):
    pixels = shown(tmp_path / f"a.{suffix}", Image.new(mode, (8, 8), value), **options)
    assert np.abs(pixels - colour).max() <= 1


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_colour_profile(tmp_path, mode):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # sRGB with its red and blue primaries exchanged.
    swapped = srgb.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    pixels = shown(tmp_path / "a.png", Image.new(mode, (8, 8), RED), icc_profile=swapped)
    assert np.abs(pixels - (0, 0, 255)).max() <= 1


def test_a_large_colour_profile(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes() + bytes(1_500_000)
    assert (
        shown(tmp_path / "a.png", Image.new("RGB", (8, 8), RED), icc_profile=profile) == RED
    ).all()


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(("ink", "ground"), [(255, 0), (0, 255)])
def test_strokes_on_a_transparent_ground_stay_visible(tmp_path, mode, ink, ground):
    image = Image.new("RGBA", (8, 8), (ink, ink, ink, 0))
    image.paste((ink, ink, ink, 255), (0, 0, 8, 2))
    pixels = shown(tmp_path / "a.png", image.convert(mode))
    assert (pixels[:2] == ink).all() and (pixels[2:] == ground).all()


def test_unknown_range_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"a\.tif: its values run from 300 to 300"):
        shown(tmp_path / "a.tif", Image.new("F", (8, 8), 300))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [9_000, 10_000, 100_000])
def test_pixel_limit_is_applied_to_the_header(tmp_path, side):
    write_images(tmp_path, "a.png")
    png = (tmp_path / "a.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    checksum = struct.pack(">I", zlib.crc32(header))
    (tmp_path / "a.png").write_bytes(png[:12] + header + checksum + png[33:])
    with pytest.raises(ValueError, match=r"a\.png: .* limit of 80,000,000 pixels"):
        open_image(tmp_path / "a.png")


def test_a_cut_jpeg_is_refused_at_any_scale(tmp_path):
    noise(160, 128).save(tmp_path / "a.jpg")
    assert open_image(tmp_path / "a.jpg", min_side=30).size == (40, 32)
    (tmp_path / "a.jpg").write_bytes((tmp_path / "a.jpg").read_bytes()[:-500])
    for min_side in (None, 1):
        with pytest.raises(ValueError, match=r"a\.jpg: .*truncated"):
            open_image(tmp_path / "a.jpg", min_side)


@pytest.mark.parametrize("name", DATASETS)
def test_training_only_mirrors_unless_the_view_crops_at_random(name):
    image = torch.tensor(np.array(noise(50, 30))).permute(2, 0, 1)
    train, test = (make_view(name, 24, train=train) for train in (True, False))
    view = pickle.loads(pickle.dumps(test))(image)  # as spawned workers get it
    assert view.shape == (3, 24, 24)
    views = [train(image) for _ in range(12)]
    kinds = {(torch.equal(v, view), torch.equal(v, view.flip(-1))) for v in views}
    assert (kinds == {(True, False), (False, True)}) != view_of(name).random_crop


@pytest.mark.parametrize(
    ("name", "size", "resized", "left", "top"),
    [
        ("birds", 448, (896, 448), 224, 0),
        ("aircraft", 448, (512, 512), 32, 32),
        ("aircraft", 56, (64, 64), 4, 4),
        ("cars", 448, (448, 448), 0, 0),
        ("mit", 448, (448, 448), 0, 0),
        ("imagenet100", 224, (512, 256), 144, 16),
    ],
)
def test_recipe(name, size, resized, left, top):
    image = noise(600, 300)
    crop = image.resize(resized, Image.Resampling.BILINEAR).crop(
        (left, top, left + size, top + size)
    )
    assert np.array_equal(make_view(name, size)(image), crop)
    pixels = make_view(name, size)(torch.tensor(np.array(image)).permute(2, 0, 1))
    assert np.abs(pixels.permute(1, 2, 0).int().numpy() - crop).max() <= 2


def test_labelled_images_hold_no_object_per_image(tmp_path):
    split = Split(["é/1.png", "b/22.png"], [1, 0])
    write_images(tmp_path, *split.paths)
    images = LabelledImages(tmp_path, split, Image.Image.tobytes)
    pixels = [open_image(tmp_path / path).tobytes() for path in split.paths]
    assert list(images) == list(zip(pixels, split.labels, strict=True))
    assert not any(isinstance(value, list | Split) for value in vars(images).values())
