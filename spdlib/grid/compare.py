"""`make compare`: execute one notebook on the user's images, and pass on what it prints.

The notebook's kernel does all the work, so nothing here imports torch.
"""

import sys
from contextlib import closing
from pathlib import Path

from spdlib.grid.kernel import Kernel, NotebookError
from spdlib.grid.variables import Variables, given


def compare(source: Path, variables: Variables) -> None:
    if not variables.text("DATA"):
        raise ValueError("name your images: make compare DATA=folder")
    parameters = {
        "data_root": variables.path("DATA"),
        "runs_dir": variables.path("RUNS"),
        "heads": variables.text("HEADS"),
        "seeds": variables.count("SEEDS"),
        "dim": variables.count("DIM"),
        "backbone": variables.text("BACKBONES"),
        "classes": variables.text("CLASSES"),
    }
    parameters = given(parameters) | variables.pairs("SET")
    target = Path("build", f"{source.stem}.ipynb")
    unfinished = target.with_suffix(".unfinished.ipynb")
    progress_bars = sys.stderr if sys.stderr.isatty() else None
    try:
        with closing(Kernel()) as kernel:
            kernel.execute(
                source, unfinished, parameters, stdout_file=sys.stdout, stderr_file=progress_bars
            )
    except NotebookError as error:
        raise NotebookError(f"the comparison stopped; {unfinished} shows where.\n{error}") from None
    unfinished.replace(target)
    print(f"The comparison is in {target}.")
