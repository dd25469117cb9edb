"""One run: a dataset, a backbone and a head. docs/training.md describes it.

`config` has the parameters, and `run` is the way from them to a finished folder. It calls on
`limits` to refuse what can't work, on `features` for a frozen backbone, and on `loop` for gradient
steps.
"""

from spdlib.training.config import RunConfig
from spdlib.training.run import Run, run_id, train

__all__ = ["Run", "RunConfig", "run_id", "train"]
