"""What a notebook needs to know of how it is run: by papermill, or in place."""

import ast
import os
from pathlib import Path
from typing import Any

from IPython.core.getipython import get_ipython
from IPython.display import Image, display
from pydantic import TypeAdapter, ValidationError

_INJECTED = "# Parameters\n"  # how papermill begins the cell that it inserts


def check_parameters() -> None:
    """Refuse unknown papermill parameters, and make relative paths start at the project's root.

    A parameter whose default is a literal bool, int or float is converted to that type, so that
    `-p amp false` is False and `-p seed many` is an error. papermill does none of this.
    """
    if Path.cwd().name in ("notebooks", "examples") and not Path("notebooks").is_dir():
        os.chdir("..")
    shell = get_ipython()
    cells = shell.user_ns["In"] if shell else []
    injected = [i for i, cell in enumerate(cells) if cell.startswith(_INJECTED)]
    if shell is None or not injected:
        return
    defaults = _assignments(cells[injected[-1] - 1])
    for name in _assignments(cells[injected[-1]]):
        if name not in defaults:
            accepted = ", ".join(defaults)
            raise ValueError(f"unknown parameter {name!r}; this notebook accepts: {accepted}")
        kind = type(getattr(defaults[name], "value", None))
        if kind in (bool, int, float) and name in shell.user_ns:
            shell.user_ns[name] = _converted(name, shell.user_ns[name], kind)


def given_parameters() -> set[str]:
    """The names of the parameters that papermill gave this notebook."""
    shell = get_ipython()
    cells = [cell for cell in (shell.user_ns["In"] if shell else []) if cell.startswith(_INJECTED)]
    return set(_assignments(cells[-1])) if cells else set()


def show_photographs(png: Path, public: bool) -> None:
    """Show a saved figure. Only papermill's copy of a notebook embeds photographs that aren't
    `public`: run in place, the notebook is a file that git tracks, so it links to them."""
    embed = public or is_papermill_copy()
    display(Image(png) if embed else Image(url=os.path.relpath(png, "notebooks")))


def is_papermill_copy() -> bool:
    """Whether papermill is running this notebook, and has given it parameters."""
    shell = get_ipython()
    return shell is not None and any(cell.startswith(_INJECTED) for cell in shell.user_ns["In"])


def _assignments(cell: str) -> dict[str, ast.expr | None]:
    found: dict[str, ast.expr | None] = {}
    for statement in ast.parse(cell).body:
        if isinstance(statement, ast.Assign):
            found |= dict.fromkeys(map(ast.unparse, statement.targets), statement.value)
        elif isinstance(statement, ast.AnnAssign):
            found[ast.unparse(statement.target)] = statement.value
    return found


def _converted(name: str, value: Any, kind: type) -> Any:
    try:
        return TypeAdapter(kind).validate_python(value, strict=isinstance(value, bool))
    except ValidationError:
        raise TypeError(f"{name} must be of type {kind.__name__}, got {value!r}") from None
