"""Imports go one way: notebooks use the workbook's machinery, and both use the core."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).resolve().parents[1] / "spdlib"
MATHEMATICS = {"functional", "linalg", "reference", "heads"}
CORE = MATHEMATICS | {"backbone", "model", "probe", "training", "store", "inference"}
CORE |= {"joined", "preprocessing"}
MAY_IMPORT = {
    **dict.fromkeys(CORE, CORE | {"datasets"}),  # Fitting and predicting read images.
    **dict.fromkeys(MATHEMATICS, MATHEMATICS),
    "datasets": {"datasets"},
    "grid": CORE | {"datasets", "laws", "grid"},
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
def test_a_part_imports_only_what_lies_below_it(part):
    for file in [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]:
        assert imported_parts(file.read_text(encoding="utf-8")) <= MAY_IMPORT[part], file
