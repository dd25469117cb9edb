"""This has moved to `limits`."""

from spdlib.training.limits import step_bytes

__all__ = ["step_bytes"]
