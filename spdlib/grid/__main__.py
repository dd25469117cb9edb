"""The Makefile's side of the grid. Its variables arrive in the environment."""

import argparse
import os
import sys
from pathlib import Path

# Where JupyterLab is installed, nbformat's validator spends seconds building this parser of web
# addresses, which it never uses. It works without it.
sys.modules["rfc3987_syntax"] = None  # type: ignore[assignment]

from spdlib.grid.kernel import NotebookError, plain  # noqa: E402
from spdlib.grid.variables import Variables  # noqa: E402

parser = argparse.ArgumentParser("python -m spdlib.grid", description=__doc__)
steps = ["run", "train", "tables", "plan", "rehearse", "data", "gallery", "compare"]
parser.add_argument("step", choices=steps)
parser.add_argument("subject", help="a profile, or for `compare` the notebook")
arguments = parser.parse_args()
try:
    if arguments.step == "compare":
        from spdlib.grid.compare import compare

        compare(Path(arguments.subject), Variables(os.environ))
    elif arguments.step == "data":
        from spdlib.grid.command import download

        sys.exit(download(Variables(os.environ)))
    else:
        from spdlib.grid.command import main

        main(arguments.step, arguments.subject, os.environ)
except (ValueError, TypeError, OSError, NotebookError) as error:
    sys.exit(f"error: {plain(error)}")
except KeyboardInterrupt:
    sys.exit("Stopped. The same command goes on from here.")
