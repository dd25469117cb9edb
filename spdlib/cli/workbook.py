"""`spdlib init`: write the workbook that the package carries into a folder."""

import re
import sys
from importlib import metadata
from pathlib import Path

# Sorted, a notebook's .py is written after its .ipynb: jupytext refuses a newer .ipynb.
WORKBOOK = [
    "Makefile",
    ".gitignore",
    "notebooks/[0-9][0-9]_*",
    "data/published/*",
    "book/*.*",
    "docs/*.md",
    "figures/README.md",
    "figures/gallery/*",
    "examples/*.ipynb",
    "examples/*.py",
]
PAIRING = """formats = "ipynb,py:percent"
notebook_metadata_filter = "kernelspec,-jupytext.text_representation.jupytext_version"
"""


def workbook_files() -> dict[Path, bytes]:
    """The workbook's files, with a Makefile that uses this interpreter, activated or not."""
    package = Path(__file__).parents[1]
    # A wheel has them inside the package, and an editable checkout beside it.
    source = package / "workbook" if (package / "workbook").is_dir() else package.parent
    found = [file for pattern in WORKBOOK for file in sorted(source.glob(pattern))]
    files = {file.relative_to(source): file.read_bytes() for file in found}
    # Escaped for the shell's double quotes, then for make.
    python = re.sub(r'([$`"\\])', r"\\\1", sys.executable).replace("$", "$$").replace("#", r"\#")
    files[Path("Makefile")] = files[Path("Makefile")].replace(
        b"\nPYTHON ?= python3\n", f"\nPYTHON ?= {python}\n".encode()
    )
    return files | {Path("jupytext.toml"): PAIRING.encode()}


def missing_packages() -> list[str]:
    """The packages of the extra `workbook` that are not installed."""
    lines = [line for line in metadata.requires("spdlib") or [] if "workbook" in line]
    names = [re.split(r"[^\w.-]", line)[0] for line in lines]
    return [name for name in names if not any(metadata.distributions(name=name))]


def init(folder: Path) -> None:
    """Write the files that `folder` lacks, and name those that it has in another version."""
    written = 0
    for name, content in workbook_files().items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            file = path.open("xb")
        except FileExistsError:
            if not path.is_file() or path.read_bytes() != content:
                print(f"Kept your {path}, which differs from this release's.")
            continue
        try:
            with file:
                file.write(content)
        except OSError:
            path.unlink()  # or the next attempt would keep half a file
            raise
        written += 1
    print(f"Wrote {written} files to {folder}.")
    if missing := missing_packages():
        print(f"The notebooks need the extra `workbook` ({len(missing)} packages are missing):")
        print(f'  "{sys.executable}" -m pip install "spdlib[workbook]"')
    print("In that folder, run `make demo`, `make compare DATA=your_images` or `make help`.")
