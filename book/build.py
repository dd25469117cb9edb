"""Build the site in build/book from the executed notebooks: python book/build.py [PROFILE].

Any warning fails the build, and so does a link that leads nowhere.
"""

import re
import shutil
import sys
from pathlib import Path

import jupytext
import nbformat
from sphinx.cmd.build import build_main

BOOK, SOURCE, SITE = Path(__file__).parent, Path("build/book-source"), Path("build/book")
GALLERY = Path("figures/gallery")


def chapter(script: Path, profile: str, has_results: bool) -> nbformat.NotebookNode:
    """The notebook as `profile` executed it, else as the demo did, else with no outputs."""
    executed = [Path("build", name, f"{script.stem}.ipynb") for name in (profile, "demo")]
    file = next(filter(Path.exists, executed), script)
    notebook = jupytext.read(file)
    title, _, text = notebook.cells[0].source.partition("\n")
    notice = ""
    if file == script:
        notebook.metadata.language_info = {"name": "python"}
        notice = "This notebook is shown without outputs. "
    elif has_results and file.parent.name == "demo":
        notice = "The outputs here come from the demo, which only shows that the code runs. "
    if has_results:
        notice += f"See [the results on real data](../{GALLERY}/{script.stem}.md)."
    notice = notice and f"```{{important}}\n{notice}\n```"
    notebook.cells[0].source = f"# {script.stem[:2]} · {title[2:]}\n\n{notice}\n{text}"
    for cell in notebook.cells:
        tags = cell.metadata.setdefault("tags", [])
        if cell.cell_type == "markdown":
            cell.source = linked_to_results(cell.source)
        elif "injected-parameters" in tags:
            tags.append("remove-cell")  # It holds the paths of whoever built the book.
        elif cell.metadata.get("jupyter", {}).get("source_hidden"):  # folded in JupyterLab
            fold, what = ("hide-cell", "solution") if "solution" in tags else ("hide-input", "code")
            tags.append(fold)
            prompts = {"code_prompt_show": f"Show the {what}", "code_prompt_hide": "Hide"}
            cell.metadata.mystnb = prompts
    return notebook


def results_page(script: Path) -> str:
    """A notebook's tables and figures in the gallery, with the summary first; empty if no table."""
    files = list(GALLERY.glob(f"{script.stem}_*"))
    if not any(file.suffix == ".md" for file in files):
        return ""
    title = jupytext.read(script).cells[0].source.partition("\n")[0][2:]
    method = f"[Notebook {script.stem[:2]}](../../{script.with_suffix('.ipynb')})"
    parts = [f"# {script.stem[:2]} · {title}", f"{method} explains how these results were made."]
    names = {file.stem for file in files}
    for name in sorted(names, key=lambda name: (not name.endswith(("summary", "main")), name)):
        heading = name.removeprefix(f"{script.stem}_").replace("_", " ").capitalize()
        parts.append(f"({name})=\n## {heading}")
        if (GALLERY / f"{name}.png").exists():
            parts.append(f"![{heading}]({name}.png)")
        if (table := GALLERY / f"{name}.md").exists():
            parts.append(table.read_text(encoding="utf-8"))
    return "\n\n".join(parts)


def linked_to_results(text: str) -> str:
    """A link to a table of the gallery becomes a link to its section of a results page."""
    return re.sub(r"\]\([\w./]*gallery/(\w+)\.md\)", _section, text)


def _section(link: re.Match) -> str:
    return f"](#{link[1]})" if (GALLERY / f"{link[1]}.md").exists() else link[0]


def main(profile: str = "demo") -> int:
    if not any(Path("build", profile).glob("*.ipynb")):
        sys.exit(f"build/{profile} has no executed notebooks: make demo, quick or reproduce first")
    for folder in (SOURCE, SITE):
        shutil.rmtree(folder, ignore_errors=True)
    # The pages keep the project's layout, so that their relative links hold.
    for folder in (Path("docs"), Path("examples"), Path("data/published"), GALLERY):
        shutil.copytree(folder, SOURCE / folder, ignore=shutil.ignore_patterns("*.md"))
    pages = [
        *Path("docs").glob("*.md"),
        Path("figures/README.md"),
        Path("data/published/README.md"),
    ]
    texts = {page: linked_to_results(page.read_text(encoding="utf-8")) for page in pages}
    findings = (GALLERY / "12_findings_summary.md").read_text(encoding="utf-8")
    index = (BOOK / "index.md").read_text(encoding="utf-8").replace("{findings}", findings)
    texts[Path("index.md")] = linked_to_results(index)
    (SOURCE / "notebooks").mkdir()
    for script in Path("notebooks").glob("[0-9][0-9]_*.py"):
        if results := results_page(script):
            texts[GALLERY / f"{script.stem}.md"] = results
        notebook = chapter(script, profile, has_results=bool(results))
        nbformat.write(notebook, SOURCE / script.with_suffix(".ipynb"))
    for page, text in texts.items():
        (SOURCE / page).write_text(text, encoding="utf-8")
    options = ["--quiet", "--fail-on-warning", "-c", f"{BOOK}", "-d", f"{SOURCE}/.doctrees"]
    status = build_main([*options, f"{SOURCE}", f"{SITE}"])
    if status == 0:
        print(f"The book is {SITE / 'index.html'}")
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
