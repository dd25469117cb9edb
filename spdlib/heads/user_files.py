"""Run a user's head from its file, and collect the text that defines it."""

import ast
import hashlib
import inspect
import linecache
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import cache_from_source, decode_source
from pathlib import Path
from types import ModuleType


def execute(file: Path) -> ModuleType:
    """Run `file` once for each content of it and of the user's files that it imports."""
    if not file.is_file():
        raise FileNotFoundError(f"the head's file {file.resolve()} does not exist")
    file = file.resolve()
    content = (str(file) + file_source(file)).encode()
    name = "spdlib_user_" + hashlib.sha256(content).hexdigest()[:16]
    if name in sys.modules:
        return sys.modules[name]
    for imported, path in _own_imports(_read(file), file.parent).items():
        # Python would keep the old module, and its bytecode cache misses an edit within a second.
        sys.modules.pop(imported, None)
        with suppress(OSError):
            Path(cache_from_source(path)).unlink()
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(file)
    sys.path.insert(0, str(file.parent))  # As for a script, its neighbours can be imported.
    try:
        exec(compile(file.read_bytes(), module.__file__, "exec"), module.__dict__)
    except BaseException:
        del sys.modules[name]
        raise
    finally:
        sys.path.remove(str(file.parent))
    return module


def file_source(file: Path) -> str:
    """The file's text, followed by that of the user's files that it imports."""
    return _with_imports(_read(file), file.resolve().parent)


def class_source(pooling: type) -> str:
    """The files or notebook cells that hold a class's methods and its own bases', with imports."""
    own = [c for c in pooling.__mro__ if not c.__module__.startswith(("torch.", "spdlib."))]
    methods = [f for c in own for f in vars(c).values() if inspect.isfunction(f)]
    files = [inspect.unwrap(method).__code__.co_filename for method in methods]
    files.append(getattr(sys.modules.get(pooling.__module__), "__file__", None) or "")
    texts = []
    for file in dict.fromkeys(files):
        linecache.checkcache(file)
        texts.append(_with_imports("".join(linecache.getlines(file)), Path(file).parent))
    return "".join(texts)


def _read(file: Path) -> str:
    return decode_source(file.read_bytes())


def _with_imports(text: str, folder: Path) -> str:
    return text + "".join(map(_read, _own_imports(text, folder).values()))


def _own_imports(text: str, folder: Path) -> dict[str, Path]:
    """The modules that `text` imports, directly or not, less those of installed libraries."""
    search = [str(folder), *sys.path]
    found: dict[str, Path] = {}
    waiting = [(text, folder, "")]
    while waiting:
        text, here, package = waiting.pop()
        for level, name in _import_statements(text):
            # A relative import is looked for from the importing file's own folder.
            roots = [str((here / "_").parents[level - 1])] if level else search
            prefix = ".".join(package.split(".")[: package.count(".") + 2 - level]) if level else ""
            for module, path in _locate(name, roots, prefix):
                if path not in found.values():
                    found[module] = path
                    parent = module if path.stem == "__init__" else module.rpartition(".")[0]
                    waiting.append((_read(path), path.parent, parent))
    return found


def _import_statements(text: str) -> Iterator[tuple[int, str]]:
    """(The number of leading dots, a dotted name) for all that `text` imports."""
    try:
        nodes = list(ast.walk(ast.parse(text)))
    except SyntaxError:  # Running the file will report it.
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = f"{node.module}." if node.module else ""
            yield from ((node.level, start + alias.name) for alias in node.names)


def _locate(name: str, roots: list[str], prefix: str) -> Iterator[tuple[str, Path]]:
    """The user's source files along a dotted name. Nothing is imported."""
    if not prefix and name.partition(".")[0] in {"spdlib", *sys.stdlib_module_names}:
        return
    for part in name.split("."):
        prefix = f"{prefix}.{part}" if prefix else part
        spec = PathFinder.find_spec(part, roots)
        if spec is None:
            return
        roots, path = list(spec.submodule_search_locations or []), Path(spec.origin or "")
        if {"site-packages", "dist-packages"} & set(path.parts):
            return
        if path.suffix == ".py":
            yield prefix, path
