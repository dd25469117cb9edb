"""A user's layout is read as they meant it, or the error says what is ambiguous."""

import json
import random
import unicodedata
import zipfile
from itertools import product

import pytest
from image_trees import labelled, write_classes, write_images

from spdlib.datasets import check_images, load_dataset

pytestmark = pytest.mark.filterwarnings("error")

#: One labelled set: each image's name, class and role.
IMAGES = [
    (f"{number:03}.png", ["cat", "dog"][number % 2], "train" if number < 12 else "test")
    for number in range(16)
]
TRUTH = {name: (label, role) for name, label, role in IMAGES}


def load(root, **options):
    return load_dataset("folder", root, **options)


def understood(dataset):
    splits = {role: labelled(dataset, role) for role in ("train", "test")}
    return {p[-7:]: (label, role) for role in splits for p, label in splits[role].items()}


def write_set(root, place, words=("train", "test"), trained=12):
    """Write the images to `place`, and return the fields of a table's row for each."""
    rows = []
    for number, (name, label, _) in enumerate(IMAGES):
        row = {"name": name, "label": label, "role": words[number >= trained], "id": number}
        row["batch"] = f"batch{row['id'] // 2 % 2}"
        row["path"] = place.format(**row)
        write_images(root, row["path"])
        rows.append(row)
    return rows


def write_table(file, header, row, rows):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("\n".join([header, *(row.format(**r) for r in rows)]), encoding="utf-8")


def write_xlsx(file, **sheets):
    """The least that a workbook consists of. Numbers are stored as numbers."""
    main = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
    kinds = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"

    def cell(value):
        if isinstance(value, str):
            return f'<c t="inlineStr"><is><t>{value}</t></is></c>'
        return f"<c><v>{value}</v></c>"

    def relationships(targets):
        links = (f'<Relationship Id="{i}" Type="{kinds}/{k}" Target="{t}"/>' for i, k, t in targets)
        return f"<Relationships>{''.join(links)}</Relationships>"

    with zipfile.ZipFile(file, "w") as book:
        book.writestr("_rels/.rels", relationships([("r", "officeDocument", "xl/workbook.xml")]))
        links = [(name, "worksheet", f"worksheets/{name}.xml") for name in sheets]
        book.writestr("xl/_rels/workbook.xml.rels", relationships(links))
        names = "".join(f'<sheet name="{name}" r:id="{name}"/>' for name in sheets)
        index = f'<workbook {main} xmlns:r="{kinds}"><sheets>{names}</sheets></workbook>'
        book.writestr("xl/workbook.xml", index)
        for name, rows in sheets.items():
            data = "".join(f"<row>{''.join(map(cell, row))}</row>" for row in rows)
            sheet = f"<worksheet {main}><sheetData>{data}</sheetData></worksheet>"
            book.writestr(f"xl/worksheets/{name}.xml", sheet)


@pytest.mark.parametrize(
    ("place", "words"),
    [
        ("{role}/{label}/{name}", ("TrainImages", "TestImages")),
        ("{role}/{role}/{label}/{name}", ("seg_train", "seg_test")),
        ("{role}/images/{label}/{name}", ("1_training set", "2_testset")),
        ("{role}/{label}/{name}", ("训练集", "测试集")),
        ("{label}/{role}/{name}", ("train", "test")),
        ("{label}/{role}_{name}", ("train", "test")),
        ("unzipped/{label}/{role}/{name}", ("Entrenamiento", "Prueba")),
    ],
)
def test_split_folders_by_any_name_at_any_level(tmp_path, place, words):
    write_set(tmp_path, place, words)
    dataset = load(tmp_path)
    check_images(dataset)
    assert understood(dataset) == TRUTH
    assert "Split: the given train and test splits, from the f" in dataset.summary()


@pytest.mark.parametrize("place", ["{role}/{label}/{name}", "{label}/{role}/{name}"])
def test_folders_that_hold_the_same_folders_are_ambiguous(tmp_path, place):
    write_set(tmp_path, place, ("oppi", "koe"))
    with pytest.raises(ValueError, match=r"ambiguous.*labels_from=1.*labels_from=2.*test_split"):
        load(tmp_path)
    assert understood(load(tmp_path, test_split="koe")) == TRUTH
    level = 1 + place.startswith("{role}")
    assert load(tmp_path, labels_from=level, test_split="seeded").classes == ["cat", "dog"]


@pytest.mark.parametrize(
    ("place", "header", "row"),
    [
        ("{role}/{name}", "file,label", "{path},{label}"),
        ("{role}/{name}", "file,label", "{name},{label}"),
        ("{role}/{label}/{name}", "id,class", "{id},{label}"),
        ("images/{name}", "file,label,partition", "{name},{label},{role}"),
        ("images/{name}", "Teil;Art;Bild", "{role};{label};{name}"),
        ("images/{name}", "file,label,group", "{name},{label},{label}_{role}."),
        ("{label}/{name}", "Bild,Teil", "{path},{role}"),
        ("{batch}/{name}", ",image_id,label,usage", "{id},{id},{label},{role}"),
    ],
)
def test_the_split_is_found_beside_a_table(tmp_path, place, header, row):
    write_table(tmp_path / "table.csv", header, row, write_set(tmp_path, place))
    dataset = load(tmp_path)
    check_images(dataset)
    assert understood(dataset) == TRUTH


@pytest.mark.parametrize(
    ("place", "file", "header", "row"),
    [
        ("{label}/{name}", "meta/{}.txt", "", "{path}"),
        ("images/{name}", "{}_list.txt", "", "{name} {label}"),
        ("{role}/{name}", "{}/labels.csv", "file,label", "{name},{label}"),
    ],
)
def test_a_list_for_each_split(tmp_path, place, file, header, row):
    rows = write_set(tmp_path, place)
    write_table(tmp_path / file.format("train"), header, row, rows[:12])
    write_table(tmp_path / file.format("test"), header, row, rows[12:])
    dataset = load(tmp_path)
    check_images(dataset)
    assert understood(dataset) == TRUTH


@pytest.mark.parametrize(
    ("heading", "words"), [("is_train", "10"), ("is_valid", ("False", "True")), ("test", "01")]
)
def test_a_column_of_flags_is_a_split(tmp_path, heading, words):
    rows = write_set(tmp_path, "{name}", words)
    write_table(tmp_path / "a.csv", f"file,label,{heading}", "{name},{label},{role}", rows)
    for test_split in (None, f"{heading}:{words[1]}"):
        assert understood(load(tmp_path, test_split=test_split)) == TRUTH
    assert "seeded" in load(tmp_path, test_split="seeded").protocol


def test_folders_or_lists_in_unknown_words_are_not_pooled_in_silence(tmp_path):
    flat, listed = tmp_path / "flat", tmp_path / "listed"
    rows = write_set(flat, "{role}/{name}", ("oppi", "koe"))
    write_table(flat / "labels.csv", "file,label", "{name},{label}", rows)
    rows = write_set(listed, "{label}/{name}")
    write_table(listed / "koe.txt", "", "{path}", rows[12:])
    rows = write_set(tmp_path / "two", "{name}")
    write_table(tmp_path / "two/oppi.csv", "file,label", "{name},{label}", rows[:12])
    write_table(tmp_path / "two/koe.csv", "file,label", "{name},{label}", rows[12:])
    for root, name, warning in [
        (flat, "koe", r"level 1 \(as a split\)"),
        (listed, "koe.txt", "koe.txt"),
        (tmp_path / "two", "koe", r"oppi\.csv \(as a split\)"),
    ]:
        with pytest.warns(UserWarning, match=warning):
            check_images(load(root))
        assert understood(load(root, test_split=name)) == TRUTH


@pytest.mark.parametrize(
    "name", ["{role}_{number}", "{label}_{role}_{number}", "x_{role}_{number}"]
)
def test_a_class_called_train_does_not_hide_the_split_in_the_names(tmp_path, name):
    for number, (label, role) in enumerate(product(["bus", "train"], ["train", "test"] * 2)):
        write_images(tmp_path, f"{label}/{name.format(label=label, role=role, number=number)}.png")
    assert [path[-5] for path in load(tmp_path).test.paths] == ["1", "3", "5", "7"]


def test_two_splits_that_disagree_are_asked_about(tmp_path):
    rows = write_set(tmp_path, "{role}/{label}/{name}")
    rows = [row | {"new": "test" if row["id"] < 4 else "train"} for row in rows]
    write_table(tmp_path / "a.csv", "file,new", "{name},{new}", rows)
    with pytest.raises(ValueError, match="trained on, but it is called test by the folders"):
        load(tmp_path)
    assert understood(load(tmp_path, test_split="1:test")) == TRUTH
    assert understood(load(tmp_path, test_split="new:test"))["000.png"] == ("cat", "test")


@pytest.mark.parametrize("second", ["{label}/{name}", "more/{label}/{name}"])
def test_class_folders_are_recognised_at_different_depths(tmp_path, second):
    write_set(tmp_path / "lernen", "{label}/{name}")
    write_set(tmp_path / "pruefen", second)
    with pytest.raises(ValueError, match="ambiguous"):
        load(tmp_path)


def test_what_cannot_be_a_split_needs_no_parameter(tmp_path):
    """Cameras' names, batches, patients, coarser classes, measurements, and a host's own files."""
    rows = [row | {"patient": row["id"] % 6} for row in write_set(tmp_path, "{batch}/{name}")]
    for row in rows:
        new = f"{row['batch']}/{'IMG' if row['id'] < 12 else 'DSC'}_{row['name']}"
        (tmp_path / row["path"]).rename(tmp_path / new)
        row["path"] = new
    header = "file,label,patient,kingdom,weight"
    write_table(tmp_path / "a.csv", header, "{path},{label},p{patient},animal,0.{id}", rows)
    write_table(tmp_path / "sample_submission.csv", "file,label", "{path},0", rows[:4])
    write_table(tmp_path / "LICENSE.txt", "All are CC-BY", "{path} by Jo van der Berg", rows)
    (tmp_path / "notes.txt").write_text(
        f"{rows[0]['path']} is dark\n{rows[1]['path']} is a bit dark"
    )
    dataset = load(tmp_path)
    assert (dataset.classes, len(dataset.images)) == (["cat", "dog"], 16)


@pytest.mark.parametrize("first", ["download ", "orig_", "left", "OIP-"])
def test_class_folders_need_no_parameter_whatever_the_files_are_called(tmp_path, first):
    write_set(tmp_path, "{label}/{role}{name}", (first, "unnamed"))
    assert len(load(tmp_path).images) == 16


@pytest.mark.parametrize("place", ["{name}", "{label}/{name}"])
def test_columns_that_describe_the_images_need_no_parameter(tmp_path, place):
    rows = [r | {"width": 640 << r["id"] // 12} for r in write_set(tmp_path, place)]
    header, row = "file,width", "{path},{width}"
    if place == "{name}":
        rows = [r | {"site": "abcd"[r["id"] // 4]} for r in rows]
        header, row = header + ",label,site", row + ",{label},{site}"
    write_table(tmp_path / "about.csv", header, row, rows)
    dataset = load(tmp_path)
    assert (dataset.classes, len(dataset.images)) == (["cat", "dog"], 16)


@pytest.mark.parametrize(("heading", "parts"), [("split", "abcd"), ("osa", ["train", *"bcd"])])
def test_many_parts_are_asked_about_if_a_name_speaks_of_a_split(tmp_path, heading, parts):
    rows = [row | {"part": parts[row["id"] // 4]} for row in write_set(tmp_path, "{name}")]
    write_table(tmp_path / "a.csv", f"file,label,{heading}", "{name},{label},{part}", rows)
    with pytest.raises(ValueError, match="could be your split"):
        load(tmp_path)


def test_a_spreadsheet_overrules_batch_folders(tmp_path):
    rows = write_set(tmp_path, "{batch}/{name}")
    cells = [[row["id"], row["label"]] for row in rows]  # without the ids' leading zeros
    header = ["image", "label"]
    write_xlsx(tmp_path / "a.xlsx", Train=[header, *cells[:12]], Test=[header, *cells[12:]])
    assert understood(load(tmp_path)) == TRUTH
    write_xlsx(tmp_path / "a.xlsx", About=[["Cats, dogs"]], Kuvat=[["kuva", "laji"], *cells])
    for dataset in (load(tmp_path), load(tmp_path / "a.xlsx")):
        assert dataset.classes == ["cat", "dog"]
        assert "Labels: from the column 'laji' of a.xlsx" in dataset.summary()


@pytest.mark.parametrize(
    "text", ["", "file,label", "file\nbatch0/000.png\nbatch1/002.png", "file,label\n000.png,"]
)
def test_a_failed_export_of_labels_does_not_make_batches_classes(tmp_path, text):
    write_set(tmp_path, "{batch}/{name}")
    (tmp_path / "labels.csv").write_text(text)
    with pytest.raises(ValueError, match=r"no class folders.*batch0/, batch1/|no labels in"):
        load(tmp_path)


@pytest.mark.parametrize("heading", ["label", "laji"])
def test_a_table_that_contradicts_the_folders_is_ambiguous(tmp_path, heading):
    rows = write_set(tmp_path, "{label}/{name}")
    rows[0]["label"] = "dog"
    write_table(tmp_path / "predictions.csv", f"file,{heading}", "{path},{label}", rows)
    with pytest.raises(ValueError, match=f"labels_from={heading}.*labels_from=1"):
        load(tmp_path)
    assert understood(load(tmp_path, labels_from=heading))["000.png"][0] == "dog"
    assert understood(load(tmp_path, labels_from="1"))["000.png"][0] == "cat"


def test_what_a_table_leaves_out_is_named(tmp_path):
    rows = write_set(tmp_path, "{label}/{name}")
    write_table(tmp_path / "chosen.csv", "file,label", "{name},{label}", rows[:14])
    with pytest.warns(UserWarning, match=r": cat/014\.png, dog/015\.png$"):
        check_images(load(tmp_path))


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["cat", "Cat"], "'Cat' .* and 'cat' .* differ only"),
        (["cat", "cat,", "dog"], "'cat' .* and 'cat,' .* differ only"),
        (["train/1", "train/2", "test/01", "test/2"], "'01' .* and '1' "),
        (["cat", "dog", "more/cat", "more/dog"], "ambiguous"),
        (["train/cat", "train/dog", "extra"], "ambiguous"),
        (["photos/a", "photos/b", "photos/c", "photos/d", "plots", "logos", "new"], "ambiguous"),
        (["train_cats", "train_dogs", "test_cats", "test_dogs"], "no class folders"),
    ],
)
def test_doubtful_folders_are_refused(tmp_path, folders, message):
    write_classes(tmp_path, *folders)
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    "folders",
    [
        ["test tube", "train station"],
        ["valid", "invalid"],
        ["cat/images", "dog/images"],
        ["cat/siamese", "cat/tabby", "dog/pug", "dog/husky"],
        ["cat/siamese", "cat/tabby", "dog", "emu", "fox"],
        ["cat", "cat/more", "cat/old", "dog"],
        ["A+", "A-", "A"],
    ],
)
def test_ordinary_folders_need_no_parameter(tmp_path, folders):
    write_classes(tmp_path, *folders)
    (tmp_path / "README.txt").write_text("Look at 0.png\nfirst.")
    (tmp_path / "classes.csv").write_text("id,label\n0,a\n1,b")
    (tmp_path / "notes.csv").write_text("café,crème\n1,2", encoding="cp1252")
    dataset = load(tmp_path)
    assert dataset.classes == sorted({folder.split("/")[0] for folder in folders})
    assert {"classes.csv", "notes.csv"} <= set(dataset.skipped)


def test_a_hidden_folder_of_images_is_named(tmp_path):
    write_classes(tmp_path, "9mm", "12 gauge", ".308")
    with pytest.warns(UserWarning, match=r"\.308/ \(hidden\)$"):
        check_images(load(tmp_path))


def test_a_class_name_in_another_unicode_form(tmp_path):
    write_classes(tmp_path, "crème", "b", "c")
    names = [unicodedata.normalize("NFD", "crème"), "b"]
    assert load(tmp_path, classes=names).classes == ["b", "crème"]


@pytest.mark.parametrize(
    ("file", "namesake"), [("license_plates.csv", "x.png"), ("split.csv", "split.png")]
)
def test_a_table_is_read_whatever_its_name_resembles(tmp_path, file, namesake):
    write_table(
        tmp_path / file, "file,part", "{path},{role}", write_set(tmp_path, "{label}/{name}")
    )
    write_images(tmp_path, namesake)
    assert understood(load(tmp_path)) == TRUTH


def test_a_file_for_each_image_is_no_table(tmp_path):
    for row in write_set(tmp_path, "{label}/{name}"):
        (tmp_path / row["path"]).with_suffix(".txt").write_text("0 .5 .5\n1 .2 .5\n1 .3 .5")
    assert len(load(tmp_path).images) == 16


def test_row_numbers_are_not_taken_for_the_files(tmp_path):
    rows = write_set(tmp_path, "{name}")
    rows = [row | {"n": n} for n, row in enumerate(reversed(rows))]
    write_table(tmp_path / "a.csv", "ID,Foto,label,part", "{n},{id},{label},{role}", rows)
    with pytest.raises(ValueError, match="head one column with 'file'"):
        load(tmp_path)
    for header in ("ID,file,label,part", ",id,label,part"):
        write_table(tmp_path / "a.csv", header, "{n},{id},{label},{role}", rows)
        assert understood(load(tmp_path)) == TRUTH


def test_a_file_that_agrees_with_the_class_folders_needs_no_parameter(tmp_path):
    rows = write_set(tmp_path, "{role}/{label}/{name}")
    (tmp_path / "about.json").write_text(json.dumps({r["path"]: r["label"] for r in rows}))
    assert understood(load(tmp_path)) == TRUTH


PLACES = ["", "{batch}/", "{label}/", "{role}/", "{role}/{label}/", "{label}/{role}/"]
PLACES += ["{role}/{batch}/", "{role}/{batch}/{label}/", "{batch}/{role}/{label}/"]
PLACES += ["{role}/images/{label}/", "{label}/{label}_{role}/", "{label}/{role}_", "{role}_"]
KNOWN = [("train", "test"), ("Training", "Validation"), ("x_train", "x_val")]


def write_layout(root, place, draw):
    """Put what `place` leaves unsaid in a column, in lists or in two tables. Return the truth."""
    words = draw.choice(KNOWN)
    trained = draw.choice([8, 12])
    rows = write_set(root, draw.choice(["", "data/"]) + place + "{name}", words, trained)
    names = ["{path}"] + ["{name}", "{id}"] * (not place.endswith("_"))
    columns = {draw.choice(["file", "kuva"]): draw.choice(names)}
    if "{label}" not in place or draw.random() < 0.5:
        columns[draw.choice(["label", "laji"])] = "{label}"
    split = draw.choice(["column", "tables", "lists"] + ["folders"] * 6 * ("{role}" in place))
    if split == "column":
        columns[draw.choice(["split", "osa"])] = "{role}"
    headings, delimiter = draw.sample(list(columns), len(columns)), draw.choice(",;\t")
    header, row = delimiter.join(headings), delimiter.join(map(columns.get, headings))
    folder = root / draw.choice(["", "meta"])
    for word, part in zip(words, (rows[:trained], rows[trained:]), strict=True):
        if split == "tables":
            write_table(folder / f"{word}.csv", header, row, part)
        if split == "lists":
            write_table(folder / f"{word}.txt", "", "{path}", part)
    if split != "tables" and len(columns) > 1:
        write_table(folder / "index.tsv", header, row, draw.sample(rows, len(rows)))
    return {r["name"]: (r["label"], "test" if r["id"] >= trained else "train") for r in rows}


@pytest.mark.parametrize("seed", range(4))
def test_any_layout_with_known_words_gives_the_same_set(tmp_path, seed):
    draw = random.Random(seed)
    for attempt, place in enumerate(PLACES * 3):
        truth = write_layout(tmp_path / str(attempt), place, draw)
        assert understood(load(tmp_path / str(attempt))) == truth, attempt
