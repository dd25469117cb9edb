"""The `spdlib` command. Each of its commands imports only what it needs."""

import argparse
import sys
from pathlib import Path

from spdlib import __version__


def _init(options: argparse.Namespace) -> None:
    from spdlib.scaffold import init

    try:
        init(options.folder.expanduser())
    except OSError as error:
        raise OSError(f"can't write the workbook to {options.folder}: {error}") from None


def _predict(options: argparse.Namespace) -> None:
    from spdlib.labelling import label_images

    problems = label_images(
        options.run, options.images, options.output, options.head, options.device
    )
    if problems:
        raise ValueError("\n- ".join(["these files have no label:", *problems]))


def _check(options: argparse.Namespace) -> None:
    from spdlib.laws import check

    if not check(options.head):
        sys.exit(1)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="spdlib")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True)

    def add(name: str, about: str, function: object) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=about, description=about)
        command.set_defaults(function=function)
        return command

    init = add("init", "write the notebooks, the Makefile and the manual; overwrite nothing", _init)
    init.add_argument("folder", type=Path)

    predict = add("predict", "label image files and folders with a finished run", _predict)
    predict.add_argument("run", type=Path, help="the run's folder")
    predict.add_argument("images", type=Path, nargs="+", help="files, or folders to search")
    predict.add_argument("-o", "--output", type=Path, help="the CSV file; by default it is printed")
    predict.add_argument("--head", help="my_file.py:MyHead, if the run has a head of your own")
    predict.add_argument("--device", choices=["cpu", "cuda"], help="a GPU if there is one")

    check = add("check", "test that a head obeys the laws that every head must", _check)
    check.add_argument("head", help="my_file.py:MyHead, or the name of a built-in head")

    options = parser.parse_args(arguments)
    try:
        options.function(options)
    except (OSError, ValueError, TypeError) as error:
        sys.exit(f"spdlib: {error}")
