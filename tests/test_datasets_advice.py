"""Whoever follows the advice of an error of the reader gets the labels and the split they meant."""

import re

import pytest
from image_trees import write_images
from test_datasets_layouts import TRUTH, load, understood, write_set, write_table

pytestmark = pytest.mark.filterwarnings("error")

ALL, TRAINED, TESTED = range(16), range(12), range(12, 16)
FOLDS = {"train1": TRAINED, "test1": TESTED, "train2": range(4, 16), "test2": range(4)}
TRAIN_TEST = ("train", "test")
FOLDERS = "{role}/{label}/{name}"


def write_layout(root, place, words=TRAIN_TEST, tables=None):
    rows = [row | {"odd": row["id"] // 4 % 2} for row in write_set(root, place, words)]
    for file, (header, line, indices) in (tables or {}).items():
        write_table(root / file, header, line, [rows[i] for i in indices])


def one_table(header, line):
    return {"a.csv": (header, line, ALL)}


def refusal(root, pattern, **options):
    with pytest.raises(ValueError, match=pattern) as error:
        load(root, **options)
    return str(error.value)


@pytest.mark.parametrize(
    ("problem", "layout", "options"),
    [
        ("no class folders", ["{role}/{label}.{name}", TRAIN_TEST, {"a.xml": ("", "", ALL)}], {}),
        ("ambiguous", ["{label}/{role}/{batch}x/{name}"], {}),
        (
            "ambiguous",
            ["{role}/{name}", TRAIN_TEST, one_table("a,b,c", "{name},{label},{batch}")],
            {},
        ),
        (
            "could be your split",
            ["{name}", "01", one_table("file,label,fold", "{name},{label},{role}")],
            {},
        ),
        (
            "could be your split",
            ["{name}", ("train", "koe"), one_table("a,label,b", "{name},{label},{role}")],
            {},
        ),
        (
            "split must be",
            ["{name}", ("", "test"), one_table("a,label,b", "{name},{label},{role}")],
            {},
        ),
        ("split must be", ["{label}/{role}{name}", ("", "test_")], {}),
        (
            "would be trained on",
            ["{label}/{name}", TRAIN_TEST, {f"{n}.txt": ("", "{path}", FOLDS[n]) for n in FOLDS}],
            {},
        ),
        (
            "1 differs between",
            ["{label}/{name}", "01", one_table("file,fold,sex", "{name},{role},{odd}")],
            {"labels_from": 1, "test_split": 1},
        ),
    ],
)
def test_the_first_parameter_that_is_advised(tmp_path, problem, layout, options):
    write_layout(tmp_path, *layout)
    message = refusal(tmp_path, f"(?s){problem}.*Some of the 16 images in .*\n  file ", **options)
    parameter, value = re.search(r"(labels_from|test_split)=([\w:]+)", message).groups()
    assert understood(load(tmp_path, **options | {parameter: value})) == TRUTH


@pytest.mark.parametrize(
    ("mistake", "advice", "correction"),
    [
        ({"labels_from": "art"}, "choose from 1, 2, name", {"labels_from": 2}),
        ({"groups_from": "art"}, "choose from 1, 2, name", {"groups_from": "name"}),
        ({"test_split": "later"}, "is no folder, table or value", {"test_split": "test"}),
        ({"exclude": "plot"}, "matches no file or folder", {"exclude": "plots"}),
    ],
)
def test_a_parameter_that_fits_nothing(tmp_path, mistake, advice, correction):
    write_layout(tmp_path, FOLDERS)
    (tmp_path / "plots").mkdir()
    refusal(tmp_path, advice, **mistake)
    assert understood(load(tmp_path, **correction)) == TRUTH


@pytest.mark.parametrize(
    ("row", "advice"),
    [
        ("003.png,dog,train,big", "line 5 has too many cells; put quotes"),
        (",dog,train", "line 5 has no file; fill it in"),
        ("003.png,#N/A,train", "line 5 has '#N/A', not one plain label. Correct"),
        ('003.png,"dog,train', "line 5 has 'dog,train.*', not one plain label. Correct"),
        ("003.png,['dog'],train", "line 5 has .* not one plain label. Correct"),
        ("003.png,cat dog,train", "line 5 has several labels, 'cat dog'. Keep one"),
        ("003.png,dog,train\n003.png,cat,train", "line 5 and a.csv, line 6 give .* Correct one"),
        ("003.png,Dog,train", r"'Dog' \(a.csv, line 5\) .* spell them alike"),
        ("003.png,dog,trian", "line 5: split must be train, val or test, got 'trian'. Correct"),
    ],
)
def test_a_row_that_is_corrected(tmp_path, row, advice):
    write_layout(tmp_path, "{name}", tables=one_table("file,label,part", "{name},{label},{role}"))
    table, right = tmp_path / "a.csv", (tmp_path / "a.csv").read_text()
    table.write_text(right.replace("003.png,dog,train", row))
    refusal(tmp_path, advice)
    table.write_text(right)
    assert understood(load(tmp_path)) == TRUTH


@pytest.mark.parametrize(
    ("wrong", "advice"),
    [
        (("file,label", "{name},"), "no labels in the column 'label' of a.csv; fill it in"),
        (("file,label", "{name},{first}"), "line 4 has no label, like most rows. Give each"),
        (("ID,Foto,label", "{back},{id},{label}"), "names several images; head one .* 'file'"),
    ],
)
def test_a_table_that_is_corrected(tmp_path, wrong, advice):
    rows = write_set(tmp_path, "{role}/{name}")
    rows = [r | {"first": r["label"] * (r["id"] < 2), "back": 15 - r["id"]} for r in rows]
    write_table(tmp_path / "a.csv", *wrong, rows)
    refusal(tmp_path, advice)
    write_table(tmp_path / "a.csv", "ID,file,label", "{back},{id},{label}", rows)
    assert understood(load(tmp_path)) == TRUTH


@pytest.mark.parametrize(
    ("file", "text", "advice"),
    [
        ("b.xlsx", "damaged", r"can't read .*b\.xlsx.*exclude it"),
        ("b.csv", '"' + "x" * 200_000, r"can't read .*b\.csv.*exclude it"),
        ("b.csv", "file,label\n000.png,dog", r"b\.csv, line 2 give .* or exclude a table"),
        ("old/000.png", "", r"could be old/000\.png, train/000\.png; .* or exclude one"),
    ],
    ids=["workbook", "quote", "two labels", "two images"],
)
def test_a_file_that_is_excluded(tmp_path, file, text, advice):
    write_layout(tmp_path, "{role}/{name}", tables=one_table("file,label", "{name},{label}"))
    write_images(tmp_path, file)
    (tmp_path / file).write_text(text)
    refusal(tmp_path, advice)
    assert understood(load(tmp_path, exclude=file)) == TRUTH


def test_a_class_whose_name_looks_like_several(tmp_path):
    write_layout(tmp_path, "{role}/{name}", tables=one_table("file,label", "{name},pet|{label}"))
    refusal(tmp_path, "several labels.*labels_from=label")
    assert understood(load(tmp_path, labels_from="label"))["015.png"] == ("pet|dog", "test")


@pytest.mark.parametrize("file", ["splits.yaml", "test.jsonl"])
def test_a_split_that_is_saved_as_a_list(tmp_path, file):
    rows = write_set(tmp_path, "{label}/{name}")
    (tmp_path / file).write_text('{"koe": [12, ')
    refusal(tmp_path, f"{file} may hold your split. List the test images in test.txt, or .*=seeded")
    assert load(tmp_path, test_split="seeded").classes == ["cat", "dog"]
    write_table(tmp_path / "test.txt", "", "{path}", rows[12:])
    assert understood(load(tmp_path)) == TRUTH


def test_a_train_split_that_is_added(tmp_path):
    write_layout(tmp_path, FOLDERS, ("val", "test"))
    refusal(tmp_path, "no train split with labels. Add one, or set test_split=seeded")
    assert len(load(tmp_path, test_split="seeded").images) == 16
    (tmp_path / "val").rename(tmp_path / "train")
    assert understood(load(tmp_path)) == TRUTH


def test_folders_in_unknown_words(tmp_path):
    write_layout(tmp_path, FOLDERS, ("oppi", "koe"))
    refusal(tmp_path, r"labels_from=2.*marks your test images, also set test_split to that name")
    assert understood(load(tmp_path, labels_from=2, test_split="koe")) == TRUTH
