"""Import this from `spdlib.functional.dtypes`."""

from spdlib.functional.dtypes import exact_compiled_backward

__all__ = ["exact_compiled_backward"]
