"""The Makefile's side of the grid. Its variables arrive in the environment."""

import argparse
import os
import sys
from contextlib import closing
from pathlib import Path

# Where JupyterLab is installed, nbformat's validator spends seconds building this parser of web
# addresses, which it never uses. It works without it.
sys.modules["rfc3987_syntax"] = None  # type: ignore[assignment]

from spdlib.grid.kernel import Kernel, NotebookError, plain  # noqa: E402
from spdlib.grid.variables import Variables  # noqa: E402


def compare(source: Path, variables: Variables) -> None:
    """Execute one notebook on the user's images, and pass on what it prints."""
    if not variables.data:
        raise ValueError("name your images: make compare DATA=folder")
    target = Path("build", f"{source.stem}.ipynb")
    if target.resolve().is_relative_to(Path(variables.data).resolve()):
        raise ValueError(f"{target} would lie among your images; give them a folder of their own")
    streams = {"stdout_file": sys.stdout, "stderr_file": sys.stderr if os.isatty(2) else None}
    try:
        with closing(Kernel()) as kernel:
            kernel.execute_whole(source, target, variables.of_comparison(), **streams)
    except NotebookError as error:
        raise NotebookError(f"the comparison stopped in {error}") from None
    print(f"The comparison is in {target}.")


parser = argparse.ArgumentParser("python -m spdlib.grid", description=__doc__)
steps = ["run", "train", "tables", "plan", "rehearse", "data", "gallery", "compare"]
parser.add_argument("step", choices=steps)
parser.add_argument("subject", help="a profile, or for `compare` the notebook")
arguments = parser.parse_args()
if arguments.subject == "demo":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The demo is the same on every machine.
try:
    if arguments.step == "compare":
        compare(Path(arguments.subject), Variables(os.environ))
    else:
        from spdlib.grid.command import main  # This imports torch.

        main(arguments.step, arguments.subject, Variables(os.environ))
except (ValueError, TypeError, OSError, NotebookError) as error:
    sys.exit(f"error: {plain(error)}")
except KeyboardInterrupt:
    sys.exit("Stopped. The same command goes on from here.")
