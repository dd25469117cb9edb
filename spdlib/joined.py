"""These have moved to `model`."""

from spdlib.model import Branch, JoinedHead

__all__ = ["Branch", "JoinedHead"]
