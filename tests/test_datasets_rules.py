"""The reader's rules on exports as people have them, and groups."""

import json
import shutil
from pathlib import Path

import pytest
from image_trees import labelled, write_classes, write_images
from test_datasets_layouts import TRUTH, load, understood, write_set, write_table

from spdlib.datasets import check_images, image_groups, load_dataset, read_labelled, recognise

pytestmark = pytest.mark.filterwarnings("error")

LABELS = {name: label for name, (label, _) in TRUTH.items()}


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


def labels_of(dataset):
    return {name: label for name, (label, _) in understood(dataset).items()}


@pytest.mark.parametrize(
    "mask",
    [
        "{label}/images/{name}",
        "{label}/images/{id:03}.bmp",
        "{label}/images/{id:03}_mask.png",
        "{label}/mask_{name}",
        "{label}/mask/m{id}.jpg",
        "masks/{name}",
    ],
)
def test_masks_are_left_out_and_named(tmp_path, mask):
    for row in write_set(tmp_path, "{label}/images/{id:03}.jpg"):
        write_images(tmp_path, mask.format(**row))
    dataset = load(tmp_path)
    assert [path[-4:] for path in dataset.images.paths] == [".jpg"] * 16
    with pytest.warns(UserWarning, match=r"\(a mask\) and 13 more, all listed in") as caught:
        check_images(dataset)
    listed = Path(str(caught[0].message).rpartition(" in ")[2])
    assert listed.read_text().count("(a mask)") == 16 and not listed.is_relative_to(tmp_path)


def test_a_class_called_mask_and_a_chance_namesake_stay(tmp_path):
    write_classes(tmp_path, "mask", "no_mask", count=6)
    write_images(tmp_path, "mask/0.jpg")
    assert len(load(tmp_path).images) == 13


@pytest.mark.parametrize("test_split", [None, "seeded"])
@pytest.mark.parametrize(
    "folders",
    [
        ["yes", "no", "unlabeled"],
        ["yes", "no", "test"],
        ["train/yes", "train/no", "test"],
        ["labelled/yes", "labelled/no", "unlabelled"],
    ],
)
def test_images_without_labels_are_no_class(tmp_path, folders, test_split):
    write_classes(tmp_path, *folders)
    dataset = load(tmp_path, test_split=test_split)
    assert dataset.classes == ["no", "yes"] and dataset.is_drawn
    assert dataset.skipped == [f"{folders[-1]}/{n}.png" for n in range(3)]


@pytest.mark.parametrize("header", ["ImageId,Class", "kuva,laji", ""])
@pytest.mark.parametrize("labels_from", [None, 2])
def test_class_folders_for_train_and_a_table_for_val(tmp_path, header, labels_from):
    rows = write_set(tmp_path, "train/{label}/{name}")
    (tmp_path / "val").mkdir()
    for row in rows[12:]:
        (tmp_path / row["path"]).rename(tmp_path / "val" / row["name"])
    write_table(tmp_path / "val_labels.csv", header, "{id:03},{label}", rows[12:])
    dataset = load(tmp_path, labels_from=labels_from)
    check_images(dataset)
    assert understood(dataset) == TRUTH


def test_a_column_for_each_class(tmp_path):
    rows = write_set(tmp_path, "{role}/{name}", ("train", "valid"))
    rows = [row | {"cat": 1 - row["id"] % 2, "dog": row["id"] % 2} for row in rows]
    header, line = "filename, cat, dog, Unlabeled", "{name}, {cat}, {dog}, 0"
    write_table(tmp_path / "train/_classes.csv", header, line, rows[:12])
    write_table(tmp_path / "valid/_classes.csv", header, line, rows[12:])
    assert understood(load(tmp_path)) == TRUTH
    rows[3]["cat"] = 1
    write_table(tmp_path / "train/_classes.csv", header, line, rows[:12])
    with pytest.raises(ValueError, match=r"_classes\.csv, line 5 has several labels"):
        load(tmp_path)


def test_metadata_jsonl(tmp_path):
    rows = write_set(tmp_path, "{role}/{name}")
    line = '{{"file_name": "{name}", "label": "{label}", "size": [4, 4]}}'
    write_table(tmp_path / "train/metadata.jsonl", "", line, rows[:12])
    write_table(tmp_path / "test/metadata.jsonl", "", line, rows[12:])
    assert understood(load(tmp_path)) == TRUTH


@pytest.mark.parametrize(
    "content",
    [
        LABELS,
        {label: [name for name in LABELS if LABELS[name] == label] for label in ("cat", "dog")},
        [
            {"data": {"image": name}, "annotations": [{"result": [{"value": {"choices": [c]}}]}]}
            for name, c in LABELS.items()
        ],
        {"classes": ["cat", "dog"], "labels": {name[:3]: int(name[:3]) % 2 for name in LABELS}},
        {
            "images": [{"id": n + 50, "file_name": name} for n, name in enumerate(LABELS)],
            "annotations": [{"image_id": n + 50, "category_id": n % 2} for n in range(16)],
            "categories": [{"id": 0, "name": "cat"}, {"id": 1, "name": "dog"}],
        },
    ],
    ids=["by file", "by class", "Label Studio", "FiftyOne", "COCO"],
)
def test_labels_in_json(tmp_path, content):
    write_set(tmp_path, "images/{name}")
    (tmp_path / "export.json").write_text(json.dumps(content))
    assert labels_of(load(tmp_path)) == LABELS


def test_the_summary_names_every_column(tmp_path):
    rows = [r | {"sex": "fm"[r["id"] // 8]} for r in write_set(tmp_path, "photos/{name}")]
    write_table(tmp_path / "a.csv", "file,class,species,sex", "{name},{label},x{id},{sex}", rows)
    dataset = load(tmp_path)
    check_images(dataset)
    assert labels_of(dataset) == LABELS
    for words in (
        "Labels: from the column 'class'",
        "'species'",
        "'sex' of a.csv (f, m)",
        "photos",
    ):
        assert words in dataset.summary()


def test_rows_without_a_label_are_left_out_and_named(tmp_path):
    rows = write_set(tmp_path, "{name}")
    rows[0]["label"] = ""
    write_table(tmp_path / "a.csv", "file,label", "{name},{label}", rows)
    with pytest.warns(UserWarning, match=r"not used .*: 000\.png$"):
        check_images(load(tmp_path))


def test_folders_of_patients_are_no_classes_beside_a_table_that_we_cannot_read(tmp_path):
    write_classes(tmp_path, "patient1", "patient2")
    assert load(tmp_path).classes == ["patient1", "patient2"]
    (tmp_path / "a.csv").write_text("patient,label\npatient1,ill\npatient2,well")
    with pytest.raises(ValueError, match=r"no list of images in a\.csv"):
        load(tmp_path)


def test_an_empty_column_of_labels(tmp_path):
    rows = write_set(tmp_path, "{name}")
    write_table(tmp_path / "test.csv", "file,label,day", "{name},,{batch}", rows[12:])
    with pytest.raises(ValueError, match="no labels in the column 'label'"):
        load(tmp_path)
    write_table(tmp_path / "train.csv", "file,label,day", "{name},{label},{batch}", rows[:12])
    assert len(load(tmp_path).images) == 12


def test_names_label_the_training_images_beside_a_numbered_test_folder(tmp_path):
    write_set(tmp_path, "train/{label}.{name}")
    write_classes(tmp_path, "test1")
    assert labels_of(load(tmp_path)) == LABELS


def test_the_names_that_cameras_give_are_no_classes(tmp_path):
    write_set(tmp_path, "{role}_{name}", ("IMG", "DSC"))
    with pytest.raises(ValueError, match="no class folders"):
        load(tmp_path)


def test_a_column_that_repeats_the_folders_does_not_make_them_the_classes(tmp_path):
    rows = write_set(tmp_path, "{role}/{name}", ("north", "south"))
    write_table(tmp_path / "a.csv", "file,camera,species", "{path},{role},{label}", rows)
    with pytest.raises(ValueError, match=r"labels_from=species.*labels_from=1"):
        load(tmp_path)


def test_dates_give_way_to_the_only_other_column(tmp_path):
    rows = write_set(tmp_path, "{name}")
    line = "{name},1{batch[5]}.09.2024,{role},{label}"
    write_table(tmp_path / "a.csv", "Foto,Datum,x,Befund", line, rows)
    assert understood(load(tmp_path)) == TRUTH


def test_exclude_takes_files_folders_and_rows(tmp_path):
    rows = write_set(tmp_path, "{label}/{name}")
    write_classes(tmp_path, "cat/old", "plots")
    write_images(tmp_path, "dog/x.gif")
    for exclude in (["old/", "plots", "*.gif"], "cat/old, plots/*,x.*"):
        dataset = load(tmp_path, exclude=exclude)
        check_images(dataset)
        assert labels_of(dataset) == LABELS and "Excluded: cat/old/0.png" in dataset.summary()
    rows[0]["label"] = "#N/A"
    write_table(tmp_path / "a.csv", "file,label", "{path},{label}", rows)
    with pytest.raises(ValueError, match=r"line 2 has .* not one plain label"):
        load(tmp_path)
    assert len(load(tmp_path, exclude="000.png").images) == 15


def test_the_rows_of_excluded_images_do_not_fall_to_their_namesakes(tmp_path):
    write_classes(tmp_path, "train", "test", count=6)
    for role, names in [("train", "ab"), ("test", "ba")]:
        rows = [{"n": n, "label": names[n % 2]} for n in range(6)]
        write_table(tmp_path / f"{role}.csv", "file,label", "{n}.png,{label}", rows)
    assert labelled(load(tmp_path, exclude="test"), "images")["train/0.png"] == "a"


def write_shots(root, place, header=None, classes=lambda group, shot: group % 2):
    """Three shots of each of twenty things. Returns each image's thing."""
    rows = [
        {"group": g, "shot": s, "label": "ab"[classes(g, s)], "nth": g // 2}
        for g in range(20)
        for s in range(3)
    ]
    rows = [row | {"path": place.format(**row)} for row in rows]
    write_images(root, *(row["path"] for row in rows))
    if header:
        write_table(root / "a.csv", header, "{path},g{group},{label}", rows)
    return {row["path"]: row["group"] for row in rows}


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        (["{group}x{shot}.png", "image,lesion_id,label"], {}),
        (["{group}x{shot}.png", "image,Patient ID,label", lambda g, s: (g + s) % 2], {}),
        (["{group}x{shot}.png", "image,x,label", lambda g, s: (g + s) % 2], {"groups_from": "x"}),
        (["{group}x{shot}.png", "image,tree_id,label", lambda g, s: (g + s) % 2], {}),
        (["{label}/thing{group}/{shot}.png"], {}),
        (["{label}/C{group}P_cell_{shot}.png", None, lambda g, s: s % 2], {}),
        (["1050{group}/{label}/{shot}.png", None, lambda g, s: s % 2], {}),
        (["{label}/{nth}/{shot}.png"], {"labels_from": 1}),
        (["patient{group}/{label}/{shot}.png", None, lambda g, s: s % 2], {}),
        (["{group}/{label}/{shot}.png", None, lambda g, s: s % 2], {"labels_from": 2}),
    ],
)
@pytest.mark.parametrize("val_fraction", [None, 0.3])
def test_groups_stay_on_one_side_of_our_splits(tmp_path, layout, options, val_fraction):
    things = write_shots(tmp_path, *layout)
    dataset = load(tmp_path, val_fraction=val_fraction, **options)
    check_images(dataset)
    train, test = (
        [things[path] for path in split.paths] for split in (dataset.train, dataset.test)
    )
    assert set(train).isdisjoint(test) and 3 <= len(set(test)) <= 6
    groups = image_groups(dataset)
    assert len(set(zip(groups, train, strict=True))) == len(set(groups)) == len(set(train))
    assert "Groups: 20, from the" in dataset.summary()
    assert not load(tmp_path, **options | {"groups_from": "none"}).groups


def test_a_copy_joins_two_groups(tmp_path):
    write_shots(tmp_path, "{label}/thing{group}/{shot}.png")
    shutil.copy(tmp_path / "a/thing0/0.png", tmp_path / "a/thing2/3.png")
    dataset = load(tmp_path)
    assert len(set(image_groups(dataset, dataset.images))) == 19


def test_a_users_split_that_cuts_through_groups_is_named(tmp_path):
    write_shots(tmp_path / "train", "{label}/thing{group}/{shot}.png")
    write_images(tmp_path, "test/a/thing0/9.png", "test/b/new/9.png")
    with pytest.warns(UserWarning, match=r"cuts through groups.*thing0/0\.png and test/a/thing0"):
        check_images(load(tmp_path))


def test_fresh_images_may_be_of_one_class(tmp_path):
    write_images(tmp_path, "cat/1.png")
    assert labelled(read_labelled(tmp_path), "train") == {"cat/1.png": "cat"}


def test_the_demo_is_never_written_among_a_users_images(tmp_path, monkeypatch):
    root = tmp_path / "data"
    write_classes(root, "cat", "dog")
    before = sorted(root.rglob("*"))
    with pytest.raises(ValueError, match="set dataset to 'folder'"):
        load_dataset("demo", root)
    monkeypatch.chdir(tmp_path)
    demo = load_dataset("demo")
    assert sorted(root.rglob("*")) == before

    shutil.copytree(demo.root, root / "demo")  # as an earlier release would have written it
    assert load(root).classes == ["cat", "dog"]
    with pytest.raises(ValueError, match="images of your own"):
        load_dataset("demo", root)

    write_images(root, "dtd/images/a/0.png", "dtd/labels/train1.txt")  # now a folder of datasets
    assert load_dataset("demo", root).root == root / "demo"
    shutil.rmtree(root / "cat"), shutil.rmtree(root / "dog")
    assert recognise(root) == "dtd"
