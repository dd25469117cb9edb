"""The heads, by family. Importing a family registers its heads."""

from spdlib.heads import average, bilinear, factorised, matrix, partial, sketch  # noqa: F401
from spdlib.heads.base import Head
from spdlib.heads.pooling import Pooling
from spdlib.heads.registry import (
    create_head,
    head_class,
    head_order,
    head_settings,
    head_source,
    list_heads,
    register_head,
)

__all__ = [
    "Head",
    "Pooling",
    "create_head",
    "head_class",
    "head_order",
    "head_settings",
    "head_source",
    "list_heads",
    "register_head",
]
