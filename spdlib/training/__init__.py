"""One run: a dataset, a backbone and a head. docs/training.md describes it."""

from spdlib.training.config import RunConfig
from spdlib.training.identity import run_id
from spdlib.training.run import train

__all__ = ["RunConfig", "run_id", "train"]
