import pytest
from image_trees import labelled, write_classes, write_images

from spdlib.datasets import check_images, load_dataset

pytestmark = pytest.mark.filterwarnings("error")

LABELS = {f"images/é {i}.png": ["NA", "007 b"][i % 2] for i in range(6)}


def sheet(header, row):
    rows = (row.format(path=p, name=p[7:], stem=p[7:-4], label=c) for p, c in LABELS.items())
    return "\n".join([header, *rows])


CLEAN = sheet("file,label", "{path},{label}")


def load(root, text, encoding="utf-8"):
    write_images(root, *LABELS)
    (root / "labels.csv").write_bytes(text.encode(encoding))
    return load_dataset("folder", root)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace("007 b", "007\xa0b", 1),
        CLEAN.replace("é 0", "é\xa00"),
        CLEAN.replace("/", "\\"),
        CLEAN.replace("é", "e\u0301"),
        "My photographs,\n,\n" + CLEAN + "\n,\n\n",
        "\n".join(["file,label", *reversed(CLEAN.splitlines()[1:])]),
        sheet("Class , Notes, File Name,,", '{label} , "a, b", "{name}",,'),
        sheet("image_id,category", "{stem},{label}"),
        sheet("", "./{path},{label}"),
        sheet("a,b,c", "{path},{label},x{label}"),
        sheet("Klasse;Bild", "{label};{path}"),
        sheet("Nr;Bild;Art;Notiz", "{stem}x;{path};{label};"),
        sheet("file,label", "C:\\Users\\Zoë\\Pictures\\{name},{label}"),
        sheet("file,label", "my_dataset/{path},{label}"),
        sheet("image,choice", "/data/local-files/?d={path},{label}").replace("é ", "%C3%A9%20"),
        sheet("image,choice", "/data/upload/1/02e74f01-{name},{label}").replace("é ", "é_"),
        sheet("url,label", "https://example.org/a/{name}?size=9,{label}").replace("é ", "é%20"),
    ],
)
def test_spreadsheets_give_the_same_dataset(tmp_path, text):
    dataset = load(tmp_path / "saved", text)
    check_images(dataset)
    assert labelled(dataset, "train") | labelled(dataset, "test") == LABELS
    assert dataset.fingerprint() == load(tmp_path / "clean", CLEAN).fingerprint()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "\nimages/x.png,1\nimages/y.png,01", r"'01' \(labels.csv, line 9\) and '1'"),
        (CLEAN + "\nimages/x.png,a,b", "line 8 has too many cells"),
        (CLEAN + "\né 0.png,007", "line 2 and labels.csv, line 8 give .* two labels"),
        (CLEAN + "\nimages/x.png,na", "differ only in letter case"),
        (CLEAN + "\nimages/x.png,NA", "images/x.png does not exist"),
        (
            sheet("file,class,category", "{path},{label},x"),
            "labels_from=class.*labels_from=category",
        ),
        (
            sheet("file,label,split", "{path},{label},train") + "\nx.png,a,test\ny.png,a,",
            "line 9: split",
        ),
        ("file,label", "no list of images in labels.csv"),
        (CLEAN + '\nimages/x.png,"{""choices"": [""a"", ""b""]}"', "line 8 has .* not one plain"),
        (CLEAN + "\nimages/x.png,['NA']", "line 8 has .* not one plain"),
        (CLEAN + "\nimages/x.png,NA|other", "line 8 has several labels"),
        (CLEAN + "\nimages/x.png,NA; 007 b", "line 8 has several labels"),
    ],
)
def test_ambiguity_is_named(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        check_images(load(tmp_path, text))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_the_encodings_that_excel_saves(tmp_path, encoding):
    assert load(tmp_path, CLEAN, encoding).fingerprint() == load(tmp_path, CLEAN).fingerprint()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize("names", ["é à", "Größe Öl", "niño año", "€ £", "Œil Æ", "µm °C", "Ã â"])
def test_short_labels_keep_their_accents(tmp_path, encoding, names):
    write_images(tmp_path, *(f"{n}.png" for n in range(6)))
    rows = "".join(f"{n}.png;{names.split()[n % 2]}\n" for n in range(6))
    (tmp_path / "a.csv").write_text(rows, encoding)
    assert load_dataset("folder", tmp_path).classes == sorted(names.split())


def test_unlisted_images_are_named(tmp_path):
    write_images(tmp_path, "images/forgotten.png")
    with pytest.warns(UserWarning, match=r"images/forgotten\.png$"):
        check_images(load(tmp_path, CLEAN))


def test_splits_from_a_column_or_from_two_tables(tmp_path):
    write_classes(tmp_path, "train", "test", count=2)
    rows = "file,label\n0.png,a\n1.png,b"
    (tmp_path / "train.csv").write_text(rows)
    (tmp_path / "test.csv").write_text(rows)
    two = load_dataset("folder", tmp_path)
    assert labelled(two, "test") == {"test/0.png": "a", "test/1.png": "b"}
    (tmp_path / "all.csv").write_text(
        "file,label,split\n0.png,a,Train\n1.png,b,Train\n0.png,a,test\n1.png,b,test"
    )
    assert load_dataset("folder", tmp_path / "all.csv").fingerprint() == two.fingerprint()
    assert load_dataset("folder", tmp_path).fingerprint() == two.fingerprint()


def test_a_name_that_fits_two_images_is_refused(tmp_path):
    write_images(tmp_path, "more/é 0.png")
    with pytest.raises(ValueError, match=r"could be images/é 0\.png, more/é 0\.png"):
        load(tmp_path, sheet("file,label", "{name},{label}"))


def test_a_table_without_labels_leaves_class_folders_alone(tmp_path):
    write_classes(tmp_path, "a", "b")
    (tmp_path / "sharpness.csv").write_text("file,sharpness\na/0.png,0.5")
    dataset = load_dataset("folder", tmp_path)
    assert (dataset.classes, dataset.skipped) == (["a", "b"], ["sharpness.csv"])
