"""Find heads by name, or in a user's file, and build them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from torch import nn

from spdlib.heads.base import Head, Layout
from spdlib.heads.options import Size, checked, complete_options, option_parameters
from spdlib.heads.pooling import Pooling
from spdlib.heads.user_files import class_source, execute, file_source

Dim = int | Literal["auto"] | None
_REGISTRY: dict[str, type[Pooling]] = {}
# The text of users' heads. It is read at registration: the file may change later, but the
# class in memory does not.
_SOURCES: dict[str, str] = {}


def built_in[Class: type[Pooling]](name: str) -> Callable[[Class], Class]:
    """`register_head` for spdlib's own heads, whose names no other class can take."""

    def register(pooling: Class) -> Class:
        _REGISTRY[name] = pooling
        return pooling

    return register


def register_head[Class: type[nn.Module]](name: str) -> Callable[[Class], Class]:
    """A class decorator that makes a pooling module available to `create_head` as `name`."""
    if not isinstance(name, str) or not name.isidentifier():
        raise ValueError(f'expected a name, as in @register_head("my_head"), got {name!r}')

    def register(pooling: Class) -> Class:
        # The same class may come again: notebook cells and edited files are rerun.
        if _is_built_in(name) or _REGISTRY.get(name, pooling).__name__ != pooling.__name__:
            raise ValueError(f"a head named {name!r} is already registered; choose another name")
        _REGISTRY[name], _SOURCES[name] = _as_pooling(pooling), class_source(pooling)
        return pooling

    return register


def list_heads() -> list[str]:
    """The registered heads' names, sorted."""
    return sorted(_REGISTRY)


def head_order(name: str) -> int:
    """A key that sorts a table's rows by family, from `gap` to `isice`, and then users' heads."""
    return list(_REGISTRY).index(name) if name in _REGISTRY else len(_REGISTRY)


def head_class(name: str) -> type[Pooling]:
    """The pooling class for a registered name or for "my_file.py:MyHead", which is executed."""
    if name in _REGISTRY:
        return _REGISTRY[name]
    file, _, class_name = str(name).rpartition(":")
    if not file.endswith(".py"):
        raise ValueError(
            f"unknown head {name!r}; choose from {', '.join(list_heads())}, "
            "or name your own as my_file.py:MyHead"
        )
    module = execute(Path(file))
    if not hasattr(module, class_name):
        raise ValueError(f"{file} defines no class {class_name!r}")
    return _as_pooling(getattr(module, class_name))


def head_source(name: str) -> str | None:
    """The text that defines a user's head as it will run, for run ids; None for a built-in one."""
    head_class(name)  # This refuses an unknown name.
    if _is_built_in(name):
        return None
    if name not in _SOURCES:
        return file_source(Path(name.rpartition(":")[0]))
    if not _SOURCES[name]:
        raise ValueError(
            f"head {name!r} has no source text, so a run could not tell when it is edited; "
            "save it in a file and name it as my_file.py:MyHead"
        )
    return _SOURCES[name]


def head_settings(name: str, dim: Dim = "auto", **options: Any) -> tuple[int | None, dict]:
    """Check `dim` and the options without building the head, and fill in their defaults."""
    pooling = head_class(name)
    if "redro" in options and "redro" not in option_parameters(pooling):
        able = [head for head in list_heads() if "redro" in option_parameters(_REGISTRY[head])]
        raise ValueError(f"head {name!r} can't take redro; these can: {', '.join(able)}")
    if dim == "auto":
        dim = pooling.default_dim
    width = None if dim is None else checked("dim", dim, Size)
    return width, complete_options(name, pooling, options)


def create_head(
    name: str, in_channels: int, dim: Dim = "auto", layout: Layout = "channels", **options: Any
) -> Head:
    """Build a head that maps (B, in_channels, H, W) to (B, head.out_features).

    `dim` is the width of the 1×1 convolution, batch norm and ReLU before the pooling. None leaves
    them out, and "auto" is the head's `default_dim`, which is 256 for most. With `layout="tokens"`
    the head takes (B, N, in_channels). docs/heads.md lists each head's options.
    """
    in_channels = checked("in_channels", in_channels, Size)
    width, options = head_settings(name, dim, **options)
    pooling = head_class(name)(width or in_channels, **options)
    if not isinstance(getattr(pooling, "out_features", None), int):
        raise TypeError(f"head {name!r} must set self.out_features to the length of its output")
    return Head(in_channels, width, pooling, checked("layout", layout, Layout))


def _is_built_in(name: str) -> bool:
    return name in _REGISTRY and name not in _SOURCES


def _as_pooling(candidate: Any) -> type[Pooling]:
    """Give a plain nn.Module the defaults that `Pooling` declares."""
    if not (isinstance(candidate, type) and issubclass(candidate, nn.Module)):
        raise TypeError(f"a head must be a subclass of torch.nn.Module, got {candidate!r}")
    if issubclass(candidate, Pooling):
        return candidate
    label = getattr(candidate, "label", candidate.__name__)
    attributes = {"__module__": candidate.__module__, "label": label}
    attributes["takes_weights"] = hasattr(candidate, "weighted")
    return type(candidate.__name__, (candidate, Pooling), attributes)
