"""Links hold in a folder from `spdlib init`, and a dead one fails the book's build."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from spdlib import cli


@pytest.fixture(autouse=True)
def workbook(tmp_path, monkeypatch):
    cli.main(["init", str(tmp_path)])
    monkeypatch.chdir(tmp_path)


def test_every_link_leads_to_a_file_of_the_workbook():
    pages = [*Path().glob("docs/*.md"), *Path().glob("notebooks/*.py"), Path("figures/README.md")]
    links = [
        page.parent / target
        for page in pages
        for target in re.findall(r"\]\(([\w./-]+\.[a-z]+)[#)]", page.read_text(encoding="utf-8"))
    ]
    assert any("gallery" in link.parts for link in links)
    assert [str(link) for link in links if not link.exists()] == []


def test_only_the_dead_links_fail_the_build():
    for file in [*Path().glob("docs/*"), *Path().glob("notebooks/*")]:
        file.unlink()
    for name in ("00_first", "07_accuracy_tables"):
        Path(f"notebooks/{name}.py").write_text("# %% [markdown]\n# # A title\n")
    Path("build/demo").mkdir(parents=True)
    Path("build/demo/another.ipynb").touch()
    targets = ["07_accuracy_tables_main.md", "07_accuracy_tables_gone.md"]
    links = [f"[table](../figures/gallery/{name})" for name in targets] + ["[part](page.md#none)"]
    Path("docs/page.md").write_text("\n\n".join(["# A page", *links]))
    built = subprocess.run([sys.executable, "book/build.py"], capture_output=True, text=True)
    told = [line for line in built.stderr.splitlines() if "page.md" in line]
    assert built.returncode and len(told) == 2
    assert "gone" in told[0] and "none" in told[1]
