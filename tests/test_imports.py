"""Imports go one way: a part uses only its own layer and those listed before it."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).resolve().parents[1] / "spdlib"
LIBRARY = [
    {"reference"},
    {"functional", "linalg"},
    {"heads", "laws"},
    {"backbone", "model", "probe"},
    {"images"},
    {"store", "inference", "export"},
    {"datasets"},
    {"training"},
]
WORKBOOK = [{"report"}, {"compare", "grid", "notebook"}, {"benchmark", "cli"}]
LAYERS = LIBRARY + WORKBOOK
MAY_IMPORT = {
    part: {"__version__"}.union(*LAYERS[: level + 1])
    for level, layer in enumerate(LAYERS)
    for part in layer
}


def imported_parts(source):
    """The parts of spdlib that `source` imports anywhere, also inside functions."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "relative imports would escape this test"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return {name.split(".")[1] for name in names if name.startswith("spdlib.")}


def test_every_kind_of_import_is_seen():
    source = "import spdlib.a.b\nfrom spdlib import c\ndef f():\n    from spdlib.d.e import g"
    assert imported_parts(source) == {"a", "c", "d"}


@pytest.mark.parametrize("part", sorted(MAY_IMPORT))
def test_a_part_imports_only_what_is_listed_before_it(part):
    for file in [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]:
        assert imported_parts(file.read_text(encoding="utf-8")) <= MAY_IMPORT[part], file


def test_every_part_has_a_layer():
    files = [file.relative_to(PACKAGE) for file in PACKAGE.glob("**/*.py")]
    assert {file.parts[0].removesuffix(".py") for file in files} == {"__init__", *MAY_IMPORT}
