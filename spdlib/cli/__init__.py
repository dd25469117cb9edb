"""The `spdlib` command. Each of its commands imports only what it needs."""

import argparse
import sys
import warnings
from pathlib import Path
from typing import Any

from spdlib import __version__


def main(arguments: list[str] | None = None) -> None:
    options = vars(_parser().parse_args(arguments))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            _run(options.pop("command"), options)
    except (OSError, ValueError, TypeError) as error:
        sys.exit(f"spdlib: {error}")
    except ModuleNotFoundError as error:
        sys.exit(f'spdlib: {error}. This needs more: pip install "spdlib[workbook]"')
    except KeyboardInterrupt:
        sys.exit(130)


def _run(command: str, options: dict[str, Any]) -> None:
    if command == "init":
        from spdlib.cli.workbook import init

        try:
            init(**options)
        except OSError as error:
            raise OSError(f"can't write the workbook to {options['folder']}: {error}") from None
    elif command == "predict":
        from spdlib.cli.predict import label_images

        label_images(**options)
    elif command == "evaluate":
        from spdlib.cli.evaluate import evaluate

        evaluate(**options)
    else:
        from spdlib.laws import check

        if not check(options["head"]):
            sys.exit(1)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="spdlib")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, dest="command")

    def add(name: str, about: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=about, description=about)

    init = add("init", "write the notebooks, the Makefile and the manual; overwrite nothing")
    init.add_argument("folder", type=_path)

    predict = add("predict", "label image files and folders with a finished run")
    predict.add_argument("run", type=_path, help="the run's folder")
    predict.add_argument("images", type=_path, nargs="+", help="files, or folders to search")
    predict.add_argument("-o", "--output", type=_path, help="the CSV file, else it is printed")

    evaluate = add("evaluate", "score a run, or compare two, on labelled images")
    evaluate.add_argument("runs", type=_path, nargs="+", metavar="run", help="one folder or two")
    evaluate.add_argument("folder", type=_path, help="class folders, or images with a table")
    evaluate.add_argument("-o", "--output", type=_path, help="a CSV file with a row for each image")
    evaluate.add_argument("--labels-from", help="the column or level of folders with the labels")
    evaluate.add_argument("--groups-from", help="the column or level that names a patient or scene")
    evaluate.add_argument("--exclude", action="append", help="a pattern of files to leave out")

    for command in (predict, evaluate):
        command.add_argument("--head", help="my_file.py:MyHead, if the run has a head of your own")
        command.add_argument("--device", default="auto", help="cpu, cuda or cuda:N")

    check = add("check", "test that a head obeys the laws that every head must")
    check.add_argument("head", help="my_file.py:MyHead, or the name of a built-in head")
    return parser


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"spdlib: {message}", file=sys.stderr)
