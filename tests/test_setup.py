"""make finds the right Python or says what to install. Scripts stand in for the interpreters."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
WANTED = (ROOT / ".python-version").read_text().strip()
#: Runs `-c` code under another version number, makes environments of itself, and notes installs.
PYTHON = """#!{executable}
import pathlib, shutil, sys

sys.version_info = {version}
if sys.argv[1] == "-c":
    exec(sys.argv[2])
elif sys.argv[2] == "venv":
    folder = pathlib.Path(sys.argv[-1])
    if "--clear" in sys.argv:
        shutil.rmtree(folder)
    (folder / "bin").mkdir(parents=True, exist_ok=True)
    (folder / "pyvenv.cfg").touch()
    if not (folder / "bin/python").exists():
        shutil.copy(__file__, folder / "bin/python")
elif sys.argv[3] == "install":
    print("installed for {version}")
"""


def installed(version=WANTED):
    return f"installed for {tuple(map(int, version.split('.')))}\n"


def python(path, version):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    numbers = tuple(map(int, version.split(".")))
    Path(path).write_text(PYTHON.format(executable=sys.executable, version=numbers))
    Path(path).chmod(0o755)


def make(*variables, **environment):
    environment |= {"PATH": str(Path("bin").resolve()), "HOME": str(Path("home").resolve())}
    command = [shutil.which("make"), "setup", *variables]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.fixture(autouse=True)
def checkout(tmp_path, monkeypatch):
    for folder in ("spdlib", "bin"):
        (tmp_path / "a clone's é" / folder).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "a clone's é")
    for name in ("Makefile", ".python-version"):
        shutil.copy(ROOT / name, ".")
    for name in ("pyproject.toml", "constraints.txt", "spdlib/__init__.py"):
        Path(name).touch()
    for tool in ("cat", "cmp"):
        Path("bin", tool).symlink_to(shutil.which(tool))


@pytest.mark.parametrize("first", ["3.9", "3.99"])
@pytest.mark.parametrize("folder", ["bin", "home/.local/bin"])
def test_the_right_python_is_found_behind_a_wrong_one(first, folder):
    python("bin/python3", first)
    python(f"{folder}/python{WANTED}", WANTED)
    assert make().stdout == installed()
    assert make().stdout == ""


def test_an_environment_of_another_python_is_replaced_only_when_it_can_be():
    python("bin/python3", "3.9")
    subprocess.run(["bin/python3", "-m", "venv", ".venv"], check=True)
    stopped = make()
    assert stopped.returncode and not stopped.stdout and Path(".venv/bin/python").exists()
    assert f"uv python install {WANTED}" in stopped.stderr
    python("my python", WANTED)
    assert make("PYTHON=./my python").stdout == installed()


def test_an_environment_follows_the_projects_version_and_its_pins():
    python("bin/python3", WANTED)
    python("bin/python3.99", "3.99")
    assert make().stdout == installed()
    Path(".venv/mine").touch()
    Path("constraints.txt").write_text("torch==9")
    assert make().stdout == installed() and Path(".venv/mine").exists()
    Path(".python-version").write_text("3.99\n")
    assert make().stdout == installed("3.99")


def test_a_conda_environment_is_never_replaced():
    python("bin/python3", WANTED)
    python("conda/bin/python", "3.9")
    stopped = make(SPDLIB_CONDA="1", CONDA_PREFIX="conda")
    assert stopped.returncode and "conda env update" in stopped.stderr
    python("conda/bin/python", WANTED)
    assert make(SPDLIB_CONDA="1", CONDA_PREFIX="conda").stdout == installed()
