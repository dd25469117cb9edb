import csv
import json
import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from image_trees import labelled, link_images, write_classes, write_images
from PIL import Image
from scipy.io import loadmat, savemat

from spdlib.datasets import (
    DATASETS,
    OFFICIAL,
    Dataset,
    Split,
    check_images,
    index,
    load_dataset,
    official_counts,
    recognise,
)
from spdlib.datasets.catalog import CatalogEntry, Counts


@pytest.fixture
def lists(shared, tmp_path, monkeypatch):
    """Copy a dataset's full-size lists. Its images will all be one file: no need to decode each."""
    monkeypatch.setattr(index, "MOST_READ", 0)

    def copy(folder):
        for file in (shared / "data/splits" / folder).rglob("*.*"):
            target = tmp_path / file.relative_to(shared / "data/splits")
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)
        return tmp_path / folder

    return copy


def lines(file):
    return file.read_text().splitlines()


def load_whole(name, root, counts, protocol=None):
    dataset = load_dataset(name, root, protocol=protocol)
    assert (len(dataset.classes), len(dataset.train), len(dataset.test)) == counts
    assert official_counts(name, protocol) == counts
    assert set(dataset.train.labels) == set(dataset.test.labels) == set(range(counts[0]))
    assert set(dataset.train.paths).isdisjoint(dataset.test.paths)
    assert not dataset.is_sample
    check_images(dataset)
    return dataset


def assert_labelled_by_folder(dataset):
    for path, name in (labelled(dataset, "train") | labelled(dataset, "test")).items():
        assert path.split("/")[-2] == name


@pytest.mark.shared
def test_mit(lists):
    root = lists("mit_indoor")
    listed = lines(root / "TrainImages.txt") + lines(root / "TestImages.txt")
    link_images(root / "Images", [*listed, "kitchen/unlisted.jpg"])
    dataset = load_whole("mit", root.parent, (67, 5360, 1340))
    assert_labelled_by_folder(dataset)
    (root / "Images" / listed[7]).unlink()
    with pytest.raises(ValueError, match=f"{listed[7]} does not exist"):
        check_images(dataset)


@pytest.mark.shared
def test_birds(lists):
    root = lists("cub") / "CUB_200_2011"
    link_images(root / "images", [line.split()[1] for line in lines(root / "images.txt")])
    dataset = load_whole("birds", root, (200, 5994, 5794))
    assert_labelled_by_folder(dataset)
    assert dataset.test.paths[0].endswith("Black_Footed_Albatross_0046_18.jpg")
    two = load_dataset("birds", root, classes=[dataset.classes[9], dataset.classes[2]])
    assert two.is_sample and two.classes == [dataset.classes[2], dataset.classes[9]]
    assert labelled(two, "test").items() < labelled(dataset, "test").items()


@pytest.mark.shared
def test_aircraft(lists):
    data = lists("aircraft") / "fgvc-aircraft-2013b/data"
    rows = [
        row for s in ("train", "val", "test") for row in lines(data / f"images_variant_{s}.txt")
    ]
    truth = {f"data/images/{row[:7]}.jpg": row[8:] for row in rows}
    link_images(data.parent, truth)
    official = load_whole("aircraft", data.parents[2], (100, 6667, 3333))
    paper = load_whole("aircraft", data.parent, (100, 6600, 3400), "paper")
    assert {"F/A-18", "Cessna 172"} < set(official.classes)
    assert labelled(paper, "train") | labelled(paper, "test") == truth
    assert set(official.test.paths) < set(paper.test.paths)


@pytest.mark.shared
def test_cars(lists):
    root = lists("stanford_cars")
    link_images(root / "cars_train", [f"{i:05}.jpg" for i in range(1, 8145)])
    link_images(root / "cars_test/cars_test", [f"{i:05}.jpg" for i in range(1, 8042)])
    (root / "cars_annos.mat").write_text("describes another packaging")
    dataset = load_whole("cars", root.parent, (196, 8144, 8041))
    assert labelled(dataset, "train")["cars_train/00001.jpg"] == "Audi TTS Coupe 2012"
    rows = loadmat(root / "cars_test_annos_withlabels.mat")["annotations"][0]
    assert dataset.test.labels == [row["class"].item() - 1 for row in rows]
    (root / "cars_test_annos_withlabels.mat").unlink()
    with pytest.raises(FileNotFoundError, match="has no cars_test_annos_withlabels"):
        load_dataset("cars", root)


def write_lists(root, **files):
    for name, rows in files.items():
        file = root / f"{name.replace('__', '/')}.txt"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("\n".join(rows))


def tiny_mit(root):
    train, test = ["bar/a b.jpg", "gym/1.jpg"], ["gym/2.jpg"]
    write_lists(root, TrainImages=train, TestImages=test)
    return {"Images/bar/a b.jpg": "bar", "Images/gym/1.jpg": "gym"}, {"Images/gym/2.jpg": "gym"}


def tiny_birds(root):
    write_lists(
        root,
        images=["1 a/1.jpg", "2 b/2.jpg", "7 b/7.jpg"],
        classes=["1 001.Auk", "9 009.Tern"],
        image_class_labels=["7 9", "2 9", "1 1"],
        train_test_split=["1 1", "2 0", "7 1"],
    )
    train = {"images/a/1.jpg": "001.Auk", "images/b/7.jpg": "009.Tern"}
    return train, {"images/b/2.jpg": "009.Tern"}


def tiny_aircraft(root):
    write_lists(
        root,
        data__variants=["F/A-18", "Cessna 172"],
        data__images_variant_trainval=["0000001 Cessna 172", "0000002 F/A-18"],
        data__images_variant_test=["0000003 F/A-18"],
    )
    train = {"data/images/0000001.jpg": "Cessna 172", "data/images/0000002.jpg": "F/A-18"}
    return train, {"data/images/0000003.jpg": "F/A-18"}


def tiny_cars(root):
    (root / "devkit").mkdir(parents=True)
    savemat(root / "devkit/cars_meta.mat", {"class_names": np.array(["Ram C/V", "Audi"], object)})
    for file, rows in [
        ("devkit/cars_train_annos.mat", [(2, "1.jpg"), (1, "2.jpg")]),
        ("cars_test_annos_withlabels.mat", [(1, "1.jpg")]),
    ]:
        savemat(root / file, {"annotations": np.array(rows, [("class", "O"), ("fname", "O")])})
    train = {"cars_train/1.jpg": "Audi", "cars_train/2.jpg": "Ram C/V"}
    return train, {"cars_test/1.jpg": "Ram C/V"}


def tiny_dtd(root):
    write_lists(root, labels__train1=["a/1.jpg"], labels__val1=["b/2.jpg"])
    write_lists(root, labels__test1=["b/3.jpg"])
    return {"images/a/1.jpg": "a", "images/b/2.jpg": "b"}, {"images/b/3.jpg": "b"}


@pytest.mark.parametrize("write", [tiny_mit, tiny_birds, tiny_aircraft, tiny_cars, tiny_dtd])
def test_official_layouts_are_recognised_and_read(tmp_path, write):
    name, root = write.__name__.removeprefix("tiny_"), tmp_path / "unpacked"
    train, test = write(root)
    write_images(root, *train, *test)
    assert recognise(root) == recognise(tmp_path) == name
    dataset = load_dataset(name, tmp_path)
    assert (labelled(dataset, "train"), labelled(dataset, "test")) == (train, test)
    write_classes(tmp_path, "mine")
    assert recognise(tmp_path) == recognise(tmp_path / "mine") == "folder"


def test_mini_imagenet_in_one_folder(tmp_path):
    for split, wnid in zip(["train", "val", "test"], [f"n0000000{i}" for i in "123"], strict=True):
        names = [f"{wnid}{position:08}.jpg" for position in range(10)]
        link_images(tmp_path / "images", names)
        rows = ["filename,label", *(f"{name},{wnid}" for name in names)]
        (tmp_path / f"{split}.csv").write_text("\n".join(rows))
    dataset = load_dataset(recognise(tmp_path), tmp_path)
    assert (len(dataset.train), dataset.test.labels) == (27, [0, 1, 2])
    assert all(path[7:16] == name for path, name in labelled(dataset, "train").items())


def test_imagenet100_in_kaggles_layout(tmp_path):
    folders = [f"{split}/n{i}" for i in range(1, 5) for split in (f"train.X{i}", "val.X")]
    write_classes(tmp_path, *folders)
    dataset = load_dataset(recognise(tmp_path), tmp_path)
    assert (dataset.name, len(dataset.train), len(dataset.test)) == ("imagenet100", 12, 12)
    assert_labelled_by_folder(dataset)


@pytest.mark.parametrize(("name", "sizes"), [("dtd", (80, 20)), ("aircraft", (66, 34))])
def test_the_papers_sizes(tmp_path, name, sizes):
    images = Split([f"{i}.jpg" for i in range(100)], [0] * 100)
    official = Dataset(
        name, tmp_path, ["a"], images.take(range(67)), images.take(range(67, 100)), ""
    )
    paper = OFFICIAL[name].paper_split(official)
    assert (len(paper.train), len(paper.test)) == sizes
    assert sorted(paper.images.paths) == sorted(images.paths)


@pytest.mark.parametrize("most_read", [0, 1000])
def test_replacing_any_image_changes_the_fingerprint(tmp_path, monkeypatch, most_read):
    monkeypatch.setattr(index, "MOST_READ", most_read)
    write_classes(tmp_path, "train/a", "train/b", "val/a", "val/b", count=20)
    before = load_dataset("dtd", tmp_path)
    whole, stored = before.fingerprint(), before.stored_fingerprints()
    Image.new("RGB", (9, 9)).save(tmp_path / before.train.paths[1])  # outside the sample
    after = load_dataset("dtd", tmp_path)
    assert after.fingerprint() != whole
    assert len(stored & after.stored_fingerprints()) == 1  # that of format 1, which took a sample


def test_a_new_dataset_is_one_record(tmp_path, monkeypatch):
    record = CatalogEntry("Pets", image_size=96, counts=Counts(2, 6, 6))
    for records in (DATASETS, OFFICIAL):
        monkeypatch.setitem(records, "pets", record)
    write_classes(tmp_path / "pets", "train/a", "train/b", "test/a", "test/b")
    dataset = load_dataset("pets", tmp_path)
    check_images(dataset)
    assert (dataset.name, len(dataset.test), dataset.is_sample) == ("pets", 6, False)


def test_importing_needs_no_torch():
    code = "import sys, spdlib.datasets; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_cars_in_one_folder(tmp_path):
    rows = [("car_ims/1.jpg", 2, 0), ("car_ims/2.jpg", 1, 0), ("car_ims/3.jpg", 2, 1)]
    annotations = np.array(rows, [("relative_im_path", "O"), ("class", "O"), ("test", "O")])
    names = np.array(["Ram C/V", "Audi"], object)
    savemat(tmp_path / "cars_annos.mat", {"annotations": annotations, "class_names": names})
    write_images(tmp_path, *(row[0] for row in rows))
    dataset = load_dataset("cars", tmp_path)
    assert labelled(dataset, "train") == {"car_ims/1.jpg": "Audi", "car_ims/2.jpg": "Ram C/V"}
    assert labelled(dataset, "test") == {"car_ims/3.jpg": "Audi"}
    (tmp_path / "cars_annos.mat").write_bytes((tmp_path / "cars_annos.mat").read_bytes()[:200])
    with pytest.raises(ValueError, match=r"damaged.*cars_annos\.mat"):
        load_dataset("cars", tmp_path)


@pytest.mark.shared
def test_dtd(lists):
    root = lists("dtd") / "dtd"
    link_images(root / "images", [line for file in root.glob("labels/*") for line in lines(file)])
    official = load_whole("dtd", root.parent, (47, 3760, 1880))
    paper = load_whole("dtd", root.parent, (47, 4512, 1128), "paper")
    assert official.test.paths == [f"images/{line}" for line in lines(root / "labels/test1.txt")]
    assert_labelled_by_folder(paper)
    assert set(Counter(paper.test.labels).values()) == {24}
    assert "official split 1" in official.protocol and "seeded" in paper.protocol
    assert official.fingerprint() != paper.fingerprint()


@pytest.mark.shared
def test_mini_imagenet(lists):
    root = lists("mini_imagenet")
    rows = [row for file in root.glob("*.csv") for row in csv.DictReader(lines(file))]
    link_images(root / "images", [row["filename"] for row in rows])
    dataset = load_whole("mini_imagenet", root.parent, (100, 54000, 6000))
    assert set(Counter(dataset.test.labels).values()) == {60}
    assert all(path[7:16] == name for path, name in labelled(dataset, "test").items())


def test_mini_imagenet_from_imagenet_or_few_shot_folders(tmp_path):
    for split, wnid in zip(["train", "val", "test"], [f"n0000000{i}" for i in "123"], strict=True):
        names = [f"{wnid}{position:08}.jpg" for position in range(2, 12)]
        link_images(tmp_path / "lists/train" / wnid, [f"{wnid}_{9 * i}.JPEG" for i in range(1, 13)])
        link_images(tmp_path / "folders" / split / wnid, names)
        rows = ["filename,label", *(f"{name},{wnid}" for name in names)]
        (tmp_path / f"lists/{split}.csv").write_text("\n".join(rows))
    listed, plain = (load_dataset("mini_imagenet", tmp_path / f) for f in ("lists", "folders"))
    assert listed.test.labels == sorted(plain.test.labels) == [0, 1, 2]
    for real, alias in zip(
        listed.test.paths, sorted(plain.test.paths, key=lambda p: p[-21:]), strict=True
    ):
        assert real.endswith(f"_{9 * int(alias[-12:-4])}.JPEG")


@pytest.mark.shared
def test_imagenet100_from_kaggle(lists):
    root = lists("imagenet100")
    for number, wnid in enumerate(json.loads((root / "Labels.json").read_text())):
        link_images(root / f"train.X{number // 25 + 1}" / wnid, [f"{i}.JPEG" for i in range(1300)])
        link_images(root / "val.X" / wnid, [f"{i}.JPEG" for i in range(50)])
    assert_labelled_by_folder(load_whole("imagenet100", root.parent, (100, 130000, 5000)))


def test_imagenet100_from_imagenet(tmp_path):
    wnids = [f"n{i:08}" for i in range(101)]
    link_images(tmp_path, [f"{s}/{wnid}/0.JPEG" for s in ("train", "val") for wnid in wnids])
    with pytest.raises(ValueError, match=r"has 101 classes.*class list"):
        load_dataset("imagenet100", tmp_path)
    (tmp_path / "imagenet100.txt").write_text("n00000007\nn00000003\n")
    dataset = load_dataset("imagenet100", tmp_path)
    assert dataset.classes == ["n00000003", "n00000007"] and "imagenet100.txt" in dataset.protocol
    (tmp_path / "imagenet100.txt").write_text("n00000007\nn99999999\n")
    with pytest.raises(FileNotFoundError, match="n99999999"):
        load_dataset("imagenet100", tmp_path)


def test_inaturalist(tmp_path):
    names = {2: "Morus alba", 0: "Zea mays", 1: "Morus alba"}
    for split, prefix, ids in [("train", "train_val_images/", range(6)), ("val", "", range(6, 9))]:
        listed = {
            "images": [{"id": i, "file_name": f"{prefix}Plantae/A b/{i}.jpg"} for i in ids],
            "annotations": [{"id": -i, "image_id": i, "category_id": i % 3} for i in ids[::-1]],
            "categories": [{"id": i, "name": name} for i, name in names.items()],
        }
        (tmp_path / f"{split}2017.json").write_text(json.dumps(listed))
    link_images(tmp_path / "train_val_images/Plantae/A b", [f"{i}.jpg" for i in range(9)])
    dataset = load_dataset("inaturalist", tmp_path)
    check_images(dataset)  # although its splits share an image
    assert dataset.classes == ["Zea mays", "Morus alba (1)", "Morus alba (2)"]
    assert (dataset.train.labels, dataset.test.labels) == ([0, 1, 2, 0, 1, 2], [0, 1, 2])


@pytest.mark.parametrize("name", OFFICIAL)
def test_plain_folders(tmp_path, name):
    write_classes(tmp_path / "fruit", "train/a", "train/b", "val/a", "val/b")
    with pytest.raises(FileNotFoundError, match="make data"):
        load_dataset(name, tmp_path)
    own = load_dataset(name, tmp_path / "fruit", protocol="paper")
    assert own.is_sample and own.protocol == "the given train and val splits"
    before = own.fingerprint()
    folder = (tmp_path / "fruit").rename(tmp_path / name)
    assert load_dataset(name, tmp_path).fingerprint() == before
    with pytest.raises(FileNotFoundError):
        load_dataset("cars" if name == "mit" else "mit", folder)
    write_images(tmp_path, *(f"{name}/{path}" for path in own.train.paths))  # as if re-encoded
    assert load_dataset(name, tmp_path).fingerprint() != before


def test_two_copies_are_not_chosen_between(tmp_path):
    write_classes(tmp_path, "cub20/train/a", "cub20/val/a", "CUB_200/train/a", "CUB_200/val/a")
    with pytest.raises(ValueError, match=r"more than once: .*CUB_200, .*cub20"):
        load_dataset("birds", tmp_path)


@pytest.mark.shared
def test_the_samples_are_found_and_nothing_else(shared):
    samples = {"birds": (20, 600, 581), "dtd": (10, 800, 400)}
    for name in OFFICIAL.keys() - samples:
        with pytest.raises(FileNotFoundError):
            load_dataset(name, shared / "data")
    for name, counts in samples.items():
        dataset = load_dataset(name, shared / "data")
        assert (len(dataset.classes), len(dataset.train), len(dataset.test)) == counts
        assert dataset.is_sample
        assert_labelled_by_folder(dataset)
