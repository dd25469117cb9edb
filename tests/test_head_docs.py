"""docs/heads.md and docs/own-head.md describe the heads as they are, and their code runs."""

import re
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from spdlib import reference
from spdlib.heads import create_head, head_class, head_settings, list_heads, registry

ROOT = Path(__file__).resolve().parents[1]
HEADS_PAGE, OWN_PAGE, EXAMPLE = (
    (ROOT / path).read_text(encoding="utf-8")
    for path in ("docs/heads.md", "docs/own-head.md", "examples/my_head.py")
)
SECTIONS = dict(re.findall(r"^##+ ([^\n]+)\n(.*?)(?=^#|\Z)", HEADS_PAGE, re.M | re.S))
BUILT_IN = list_heads()
MY_HEAD = f"{ROOT / 'examples/my_head.py'}:MyHead"


def test_the_page_has_a_section_for_each_head_and_no_other():
    assert sorted(title.strip("`") for title in SECTIONS if title[0] == "`") == BUILT_IN


@pytest.mark.parametrize("name", BUILT_IN)
def test_the_page_gives_the_options_the_size_and_marks_a_caveat(name):
    section, (_, options) = SECTIONS[f"`{name}`"], head_settings(name)
    marks = " †" * bool(head_class(name).caveat) + " ‡" * head_class(name).needs_training
    assert f"(#{name}){marks} |" in HEADS_PAGE
    assert ("redro" in options) == (f"`{name}`" in SECTIONS["ReDro"])
    if "redro" in options:
        section = SECTIONS["ReDro"] + section
    documented = dict(re.findall(r"`(?!dim=)(\w+)=([^`]+)`", section))
    assert documented == {key: repr(value).replace("'", '"') for key, value in options.items()}
    size = create_head(name, 256).out_features
    assert re.search(rf"^\| \[`{name}`\].* \| {size:,} \|", HEADS_PAGE, re.M)


@pytest.mark.parametrize("page", [HEADS_PAGE, OWN_PAGE], ids=["heads", "own-head"])
def test_the_pages_code_runs(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(sys, "path", [str(ROOT), *sys.path])
    monkeypatch.setattr(registry, "_REGISTRY", dict(registry._REGISTRY))
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)), names)
    assert names["head"](torch.randn(2, 512, 3, 3)).shape == (2, 64 * 65 // 2)


def test_the_page_shows_the_whole_example_in_under_30_lines():
    assert f"```python\n{EXAMPLE}```" in OWN_PAGE
    assert len(EXAMPLE.splitlines()) < 30


def test_the_example_pools_correlations():
    x = torch.randn(2, 5, 3, 4, dtype=torch.float64)
    correlations = torch.stack([torch.corrcoef(image.flatten(1)) for image in x])
    output = create_head(MY_HEAD, 5, dim=None, ridge=1e-12)(x)
    assert_close(output, reference.upper_triangle(correlations))


def test_the_example_checks_its_option():
    with pytest.raises(ValueError, match="ridge must be a finite number > 0, got -1"):
        create_head(MY_HEAD, 5, ridge=-1)
