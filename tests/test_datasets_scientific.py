"""The files of microscopes, scanners, scientific software and phones."""

import struct
import subprocess
import sys

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image

from spdlib.datasets import check_images, load_dataset
from spdlib.datasets.images import LabelledImages, open_image

pytestmark = pytest.mark.filterwarnings("error")

COLOUR = np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8)
GREY, PLANES = COLOUR[..., 0], np.moveaxis(COLOUR, -1, 0)
RAMP = np.arange(256, dtype=np.uint8)
BLUE_GREEN_RED = [np.outer(colour, RAMP).astype(np.uint8) for colour in np.eye(3)[::-1]]
OME_BLUE_GREEN_RED = {"axes": "CYX", "Channel": {"Color": [0xFFFF, 0xFF00FF, -0xFFFF01]}}


def deep(values, bits=16):
    return np.rint(values * ((2**bits - 1) / 255)).astype(np.uint16)


def as_rgb(values):
    return np.broadcast_to(np.atleast_3d(values), (*values.shape[:2], 3))


def imagej(axes, **more):
    return {"imagej": True, "metadata": {"axes": axes, **more}}


@pytest.mark.parametrize(
    ("stored", "options", "expected"),
    [
        (65535 - deep(GREY), {"photometric": "miniswhite"}, GREY),
        (255 - GREY, {"photometric": "miniswhite"}, GREY),
        (deep(GREY), {"byteorder": ">", "bigtiff": True, "tile": (16, 16)}, GREY),
        (GREY / 255, {}, GREY),
        (np.int8(np.int16(GREY) - 128), {}, GREY),
        (deep(GREY, 12), {"bitspersample": 12}, GREY),
        (np.float32(COLOUR / 255), {"photometric": "rgb", "compression": "lzw"}, COLOUR),
        (deep(PLANES), {"photometric": "rgb", "planarconfig": "separate"}, COLOUR),
        (COLOUR, {"photometric": "minisblack", "planarconfig": "contig"}, COLOUR),
        (COLOUR, {"photometric": "minisblack"}, COLOUR),
        (COLOUR, {"photometric": "rgb", "compression": "zstd"}, COLOUR),
        (PLANES, imagej("CYX"), COLOUR),
        (PLANES[:2], imagej("CYX"), COLOUR * [1, 1, 0]),
        (PLANES[::-1], imagej("CYX", mode="composite", LUTs=BLUE_GREEN_RED), COLOUR),
        (np.stack([PLANES, 255 - PLANES]), imagej("ZCYX"), COLOUR),
        (PLANES, imagej("ZYX"), GREY),
        (np.stack([PLANES, 255 - PLANES], 1), {"ome": True, "metadata": {"axes": "CZYX"}}, COLOUR),
        (PLANES[::-1], {"ome": True, "metadata": OME_BLUE_GREEN_RED}, COLOUR),
        (np.dstack([GREY, 0 * GREY]), {"extrasamples": ["unassalpha"]}, 255 + 0 * GREY),
    ],
)
def test_tiff_layouts(tmp_path, stored, options, expected):
    tifffile.imwrite(tmp_path / "a.tif", stored, **options)
    assert np.array_equal(open_image(tmp_path / "a.tif"), as_rgb(expected))


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "CMYK"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_turned_tiff_equals_a_turned_png(tmp_path, mode, orientation):
    image, exif = Image.fromarray(COLOUR).convert(mode), Image.Exif()
    exif[0x0112] = orientation
    image.save(tmp_path / "a.tif", exif=exif)
    image.convert("RGB").save(tmp_path / "a.png", exif=exif)
    assert np.array_equal(open_image(tmp_path / "a.tif"), open_image(tmp_path / "a.png"))


@pytest.mark.parametrize(
    ("stored", "options", "cause"),
    [
        (np.stack([GREY] * 5), imagej("CYX"), "5 channels"),
        (np.dstack([GREY] * 5), {}, "5 channels"),
        (np.complex64(GREY), {}, "complex64"),
        (np.full((8, 8), np.nan), {}, "none of its values is a number"),
        (deep(GREY), {"photometric": "cfa"}, "RAW"),
        (np.int16(GREY) - 100, {}, "from -100 to 155"),
    ],
)
def test_what_has_no_colours_is_refused_with_the_cause(tmp_path, stored, options, cause):
    tifffile.imwrite(tmp_path / "a.tif", stored, **options)
    with pytest.raises(ValueError, match=rf"a\.tif: .*{cause}"):
        open_image(tmp_path / "a.tif")


def test_an_ome_file_of_several_gives_its_own_pixels(tmp_path):
    planes = "".join(
        f'<TiffData FirstT="{t}" PlaneCount="1"><UUID FileName="{t}.tif">urn:{t}</UUID></TiffData>'
        for t in range(2)
    )
    sizes = 'DimensionOrder="XYZCT" SizeX="32" SizeY="24" SizeZ="1" SizeC="1" SizeT="2"'
    for t in range(2):
        xml = f'<OME UUID="urn:{t}"><Image><Pixels {sizes}>{planes}</Pixels></Image></OME>'
        tifffile.imwrite(tmp_path / f"{t}.tif", PLANES[t], description=xml, metadata=None)
    assert np.array_equal(tifffile.imread(tmp_path / "1.tif"), PLANES[:2])
    assert np.array_equal(open_image(tmp_path / "1.tif"), as_rgb(PLANES[1]))


def write_micro_manager(file, pixels, position):
    """One position of two: a header with a summary and an index, then a page and its pixels."""
    summary = b'{"MicroManagerVersion": "2.0", "Frames": 1, "Positions": 2}'.ljust(60)
    page, (height, width) = 128, pixels.shape
    header = struct.pack("<2sH9I", b"II", 42, page, 54773648, 100, 0, 0, 0, 0, 2355492, 60)
    index = struct.pack("<7I", 3453623, 1, 0, 0, 0, position, page)
    tags = {256: width, 257: height, 258: 8, 262: 1, 273: page + 162, 279: pixels.size}
    entries = [struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items()]
    entries.append(struct.pack("<HHII", 51123, 2, len(summary), 40))
    directory = (struct.pack("<H", len(entries)) + b"".join(entries)).ljust(162, b"\0")
    file.write_bytes(header + summary + index + directory + pixels.tobytes())


def test_each_position_of_micro_manager_gives_its_own_pixels(tmp_path, caplog):
    files = [tmp_path / f"well_MMStack_Pos{position}.ome.tif" for position in range(2)]
    for position, file in enumerate(files):
        write_micro_manager(file, PLANES[position], position)
    assert np.array_equal(tifffile.imread(files[1]), PLANES[:2])
    caplog.clear()
    assert np.array_equal(open_image(files[1]), as_rgb(PLANES[1]))
    assert "missing" not in caplog.text


def test_heic_is_upright(tmp_path):
    image, exif = Image.new("RGB", (64, 32), "white"), Image.Exif()
    image.paste("black", (0, 0, 32, 32))
    exif[0x0112] = 6
    pillow_heif.register_heif_opener()
    image.save(tmp_path / "a.heic", exif=exif.tobytes())
    pixels = np.asarray(open_image(tmp_path / "a.heic"))
    assert pixels.shape == (64, 32, 3) and pixels[:28].max() < 10 and pixels[36:].min() > 245


def test_without_its_decoder_a_heic_file_names_what_to_install(tmp_path):
    pillow_heif.from_pillow(Image.new("RGB", (64, 64))).save(tmp_path / "a.heic")
    code = "import sys; sys.modules['pillow_heif'] = None; from spdlib.images import decode; "
    command = [sys.executable, "-c", code + "decode.open_image(sys.argv[1])", tmp_path / "a.heic"]
    error = subprocess.run(command, capture_output=True, text=True).stderr
    assert "a.heic: HEIC needs another package: pip install pillow-heif" in error


def write_folder(root, store, suffix=".tif", **options):
    """Two classes of different images, and the 8-bit image that each file stands for."""
    generator, images = np.random.default_rng(1), {}
    for path in (f"{s}/{c}/{i}{suffix}" for s in ("train", "test") for c in "ab" for i in range(3)):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        images[path] = generator.integers(0, 256, (32, 32, 3), np.uint8)
        if suffix == ".png":
            (root / path).write_bytes(imagecodecs.png_encode(store(images[path])))
        else:
            tifffile.imwrite(root / path, store(images[path]), **options)
    return images


def with_a_stuck_pixel(values):
    values[0, 0, 0] = 65535
    return values


@pytest.mark.parametrize(
    ("store", "suffix", "decoding"),
    [
        (lambda x: deep(x, 10), ".tif", {"integer": [0, 1023]}),
        (lambda x: with_a_stuck_pixel(deep(x, 10)), ".tif", {"integer": [0, 1023]}),
        (lambda x: deep(x, 12), ".png", {"integer": [0, 4095]}),
        (deep, ".png", None),
        (np.uint32, ".tif", {"integer": [0, 255]}),
        (np.float32, ".tif", {"float": [0, 255]}),
        (lambda x: 8 * np.int16(x) - 1024, ".tif", {"integer": [-1024, 1016]}),
    ],
)
def test_the_training_images_set_the_depth(tmp_path, store, suffix, decoding):
    images = write_folder(tmp_path, store, suffix, photometric="rgb")
    dataset = load_dataset("folder", tmp_path)
    check_images(dataset)
    assert dataset.decoding == decoding
    assert load_dataset("folder", tmp_path, val_fraction=0.3).decoding == decoding
    opened = LabelledImages(tmp_path, dataset.test, np.asarray, decoding=dataset.decoding)
    for (pixels, _), path in zip(opened, dataset.test.paths, strict=True):
        assert np.array_equal(pixels[1:], images[path][1:])


def test_mixed_depths_are_named(tmp_path):
    write_folder(tmp_path, lambda x: deep(x[..., 0], 10))
    tifffile.imwrite(tmp_path / "test/a/full.tif", deep(GREY))
    with pytest.raises(ValueError, match=r"full\.tif: .* to 65535, but .* white is 1023"):
        check_images(load_dataset("folder", tmp_path))
    (tmp_path / "test/a/full.tif").rename(tmp_path / "train/a/full.tif")
    with pytest.warns(UserWarning, match=r"depths may be mixed, of: train/a/0\.tif"):
        check_images(load_dataset("folder", tmp_path))


def test_a_test_split_of_fewer_bits_is_refused_but_one_faint_image_is_not(tmp_path):
    images = write_folder(tmp_path, lambda x: deep(x[..., 0]))
    tifffile.imwrite(tmp_path / "test/a/0.tif", deep(images["test/a/0.tif"][..., 0], 12))
    with pytest.warns(UserWarning, match=r"depths may be mixed, of: test/a/0\.tif$"):
        check_images(load_dataset("folder", tmp_path))
    for path in (path for path in images if path.startswith("test")):
        tifffile.imwrite(tmp_path / path, deep(images[path][..., 0], 12))
    with pytest.raises(ValueError, match=r"in test/a/0\.tif, .* lower bit depth"):
        check_images(load_dataset("folder", tmp_path))


def test_a_stack_is_named(tmp_path):
    write_folder(tmp_path, lambda x: np.moveaxis(x, -1, 0), **imagej("ZYX"))
    with pytest.warns(UserWarning, match=r"only the first .*: train/a/0\.tif"):
        check_images(load_dataset("folder", tmp_path))


@pytest.mark.parametrize(
    ("bits", "photometric", "stored"),
    [
        (16, "minisblack", "f95fc33bf5389464"),
        (16, "miniswhite", "8980e14616da655e"),
        (10, "minisblack", "8f8da0ec00f1b988"),
    ],
)
def test_the_fingerprints_of_stored_runs_are_known(tmp_path, bits, photometric, stored):
    """The values are those of 0.3.0, which also hashed whether Pillow alone saw other pixels."""
    for number, folder in enumerate(["train/a", "train/b"] * 2 + ["test/a", "test/b"]):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / f"{number}.tif").write_bytes(bare_tiff(number, bits, photometric))
    known = load_dataset("folder", tmp_path).stored_fingerprints()
    assert stored in {fingerprint[:16] for fingerprint in known}


def bare_tiff(number, bits, photometric):
    """2 × 2 pixels, in bytes that don't depend on a library's version."""
    tags = {256: 2, 257: 2, 258: 16, 262: int(photometric == "minisblack"), 273: 16, 279: 8}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    pixels = struct.pack("<4H", number, 300, 700, 2**bits - 1)
    return struct.pack("<2sHI8x", b"II", 42, 24) + pixels + b"\6\0" + entries + bytes(4)
