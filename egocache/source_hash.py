"""Hashes a user's function or class: its source, and the values and the other code of theirs that it refers to.

It starts from the loaded objects, so it also sees what a notebook or a loop has changed. It hashes source and not byte
code, so another version of Python gets the same hash. Runs and caches store it, so a released hash must never change.
"""

import ast
import hashlib
import importlib.machinery
import importlib.util
import inspect
import linecache
import os
import re
import sys
import textwrap
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from egocache.errors import EgocacheError

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
MUTATING = {"add", "append", "clear", "extend", "insert", "pop", "setdefault", "update"}
OF_THE_MACHINE = re.compile(rf"(cpu|mps|cuda(:\d+)?)$|.*{re.escape(os.sep)}")  # a device or a path
STANDARD_LIBRARY = Path(ast.__file__).parent


def hash_source(value: Any, module: ModuleType | None = None, name: str = "") -> str:
    """Give `module` and `name` if the value was looked up there, since an object's definition is found by its name."""
    walk, is_definition = _Walk(module.__name__ if module else value.__module__), isinstance(value, FunctionType | type)
    for _ in range(2):  # the first time finds what the code uses as its own state
        walk.seen.clear()
        parts = list(walk.value(value) if is_definition or not module else walk.named(vars(module), [name]))
    if not walk.has_source and not isinstance(value, type):
        raise EgocacheError(f"{name or value.__name__}: has no source to hash; call it from a function in a file")
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()


class _Source:
    """One file, or one cell of a notebook."""

    def __init__(self, file: str) -> None:
        self.file, is_file = file, Path(file).is_file()
        self.text = (
            importlib.util.decode_source(Path(file).read_bytes()) if is_file else "".join(linecache.getlines(file))
        )
        try:
            self.tree = ast.parse(self.text)
        except SyntaxError:
            raise self.outdated() from None

    def outdated(self) -> EgocacheError:
        return EgocacheError(f"{self.file}: was edited after it was imported; reload it, or start Python again")

    def of(self, node: Any) -> str:
        if isinstance(node, ast.Lambda):
            return str(ast.get_source_segment(self.text, node))
        return textwrap.dedent("\n".join(self.text.split("\n")[_first_line(node) - 1 : node.end_lineno]))

    @cached_property
    def compiled(self) -> list[CodeType]:
        return list(_nested(compile(self.text, self.file, "exec", dont_inherit=True)))

    @cached_property
    def statements(self) -> list[ast.AST]:
        """The assignments and imports outside every function and class."""

        def within(node: ast.AST) -> Iterator[ast.AST]:
            if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.ImportFrom):
                yield node
            elif not isinstance(node, (*DEFINITIONS, ast.ClassDef)):
                yield from (each for child in ast.iter_child_nodes(node) for each in within(child))

        return list(within(self.tree))


class _Walk:
    def __init__(self, home: str) -> None:
        self._home, self._sources = home.partition(".")[0], dict[str, _Source]()
        self.seen, self.has_source = dict[object, object](), False
        # What the hashed code itself changes, such as a counter or a cache. Its value at the moment means nothing.
        self._state_names, self._state_attributes = set[str](), set[str]()

    def value(self, value: Any, computed: bool = False) -> Iterator[str]:
        """A `computed` value comes from a statement that is hashed too, and may differ a little between machines."""
        if value is None or isinstance(value, int | float | complex | bytes | str | range | slice):
            if not (computed and isinstance(value, str) and OF_THE_MACHINE.match(value)):
                yield f"{value:.12g}" if isinstance(value, float) else repr(value)
        elif isinstance(value, np.ndarray | np.generic) or hasattr(type(value), "detach"):
            yield _array(value, computed)
        elif isinstance(value, set | frozenset):
            yield from sorted(part for each in value for part in self.value(each, computed))
        elif isinstance(value, tuple) or self._is_new(id(value), value):
            yield from self._object(value, computed)

    def _object(self, value: Any, computed: bool) -> Iterator[str]:
        is_own = self._is_own(getattr(value, "__module__", None))
        held: list[Any]
        if isinstance(value, FunctionType) and self._is_own(value.__globals__.get("__name__")):
            yield from self._function(value)
            return
        if isinstance(value, ModuleType):
            yield (
                self._source(value.__file__).text if self._is_own(value.__name__) and value.__file__ else value.__name__
            )
            return
        if isinstance(value, list | tuple | dict):
            held = [each for pair in value.items() for each in pair] if isinstance(value, dict) else list(value)
        elif isinstance(value, partial):
            held = [value.func, value.args, value.keywords]
        elif isinstance(value, MethodType):
            held = [value.__func__, value.__self__]
        elif isinstance(value, property | cached_property):
            held = [value.fget if isinstance(value, property) else value.func]
        elif "__wrapped__" in getattr(value, "__dict__", ()) or isinstance(value, staticmethod | classmethod):
            held = [value.__wrapped__]
        elif (is_own or isinstance(value, SimpleNamespace | Namespace)) and hasattr(value, "__dict__"):
            held = list(value.__bases__) if isinstance(value, type) else [type(value)]
            for key, each in vars(value).items():
                if key not in self._state_attributes and (not key.startswith("__") or self._is_written(each)):
                    held += [key, each]
        else:  # a library's, so only its name counts
            named = value if isinstance(getattr(value, "__name__", None), str) else type(value)
            held = [named.__name__.removeprefix("Posix").removeprefix("Windows")]
        yield f"{len(held)} things"
        yield from (part for each in held for part in self.value(each, computed))

    def _function(self, function: FunctionType) -> Iterator[str]:
        code, space = function.__code__, function.__globals__
        source = self._source(code.co_filename)
        is_imported = type(space.get("__loader__")) is importlib.machinery.SourceFileLoader
        if is_imported and Path(source.file).is_file() and code not in source.compiled:
            raise source.outdated()
        cells = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it may not be filled yet
                cells[name] = cell.cell_contents
        used = {name for each in _nested(code) for name in each.co_names}
        nodes = (each for each in ast.walk(source.tree) if isinstance(each, DEFINITIONS))
        for node in (each for each in nodes if _first_line(each) == code.co_firstlineno):
            self.has_source = True
            self._note_state(node)
            yield source.of(node)
            for chain in _chains(node):
                if chain[0] in cells:
                    yield from self.named(cells, chain)
                elif chain[0] in used:
                    yield from self.named(space, chain)
            for each in ast.walk(node):
                yield from self._imported(each, space)
        yield from self.value([function.__defaults__, function.__kwdefaults__], computed=True)

    def named(self, space: Mapping[str, Any], chain: list[str]) -> Iterator[str]:
        """A name such as `config.size`: the statements that assign to it, and its value now."""
        name, *attributes = chain
        if name not in space or name.startswith("__") or not self._is_new((id(space), *chain), space):
            return
        value, computed = space[name], False
        if isinstance(value, ModuleType) and attributes and self._is_own(value.__name__):
            yield from self.named(vars(value), attributes)
            return
        source = self._source(file) if (file := space.get("__file__") or "").endswith(".py") else None
        for statement in source.statements if source else ():
            if isinstance(statement, ast.ImportFrom):
                origin = _origin(statement, space)
                for alias in (each for each in statement.names if name == (each.asname or each.name)):
                    if self._is_own(origin) and alias.name in vars(sys.modules[origin]):
                        computed = True
                        yield from self.named(vars(sys.modules[origin]), [alias.name, *attributes])
            elif source and any(stored[0] == name for stored in _chains(statement, stored=True)):
                computed |= any(isinstance(each, ast.Call | ast.Attribute | ast.IfExp) for each in ast.walk(statement))
                yield source.of(statement)
                yield from (part for each in _chains(statement) if each[0] != name for part in self.named(space, each))
        if name in self._state_names:
            return
        for attribute in attributes:
            if callable(value) or isinstance(value, ModuleType) or attribute not in getattr(value, "__dict__", ()):
                break
            value = None if attribute in self._state_attributes else vars(value)[attribute]
        yield from self.value(value, computed)

    def _imported(self, node: ast.AST, space: Mapping[str, Any]) -> Iterator[str]:
        """A module of the user's that a function imports may not be loaded yet, so its whole file counts."""
        names = [each.name for each in node.names] if isinstance(node, ast.Import) else []
        for name in [_origin(node, space)] if isinstance(node, ast.ImportFrom) else names:
            for folder in sys.path:
                path = Path(folder, *name.split(".")).with_suffix(".py")
                if path.is_file() and name.partition(".")[0] not in ("egocache", "heads") and not _is_library(path):
                    yield self._source(str(path)).text
                    break

    def _note_state(self, function: Any) -> None:
        for node in ast.walk(function):
            if isinstance(node, ast.Global | ast.Nonlocal):
                self._state_names.update(node.names)
            changed = None
            if isinstance(node, ast.Attribute) and node.attr in MUTATING:
                changed = node.value
            elif isinstance(node, ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store):
                is_setup = getattr(function, "name", "") == "__init__"
                changed = node.value if isinstance(node, ast.Subscript) else None if is_setup else node
            if isinstance(changed, ast.Name):
                self._state_names.add(changed.id)
            elif isinstance(changed, ast.Attribute):
                self._state_attributes.add(changed.attr)

    def _is_new(self, key: object, keep: object) -> bool:
        is_new = key not in self.seen
        self.seen[key] = keep  # it is kept alive, or another object could take its id
        return is_new

    def _is_written(self, method: Any) -> bool:
        """Whether the user wrote it. What Python adds to a class, as for a dataclass, differs between versions."""
        if not (isinstance(method, FunctionType) and isinstance(method := inspect.unwrap(method), FunctionType)):
            return False
        is_generated = method.__code__.co_filename == "<string>" or method.__name__ == "__annotate__"
        return not is_generated and self._is_own(method.__globals__.get("__name__"))

    def _is_own(self, module: object) -> bool:
        if (top := str(module).partition(".")[0]) == self._home or top == "__main__":
            return True
        file = getattr(sys.modules.get(str(module)), "__file__", None) or ""
        return file.endswith(".py") and top not in ("egocache", "heads") and not _is_library(Path(file))

    def _source(self, file: str) -> _Source:
        if file not in self._sources:
            self._sources[file] = _Source(file)
        return self._sources[file]


def _is_library(file: Path) -> bool:
    return bool({"site-packages", "dist-packages"} & set(file.parts)) or file.is_relative_to(STANDARD_LIBRARY)


def _origin(node: ast.ImportFrom, space: Mapping[str, Any]) -> str:
    package = str(space.get("__package__") or "").split(".")
    return ".".join(filter(None, [*package[: len(package) + 1 - node.level] * bool(node.level), node.module]))


def _array(value: Any, computed: bool) -> str:
    array = np.asarray(value.detach().cpu().double() if hasattr(value, "detach") else value)
    if not (computed and array.dtype.kind in "fc"):
        content = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
        return f"{array.shape} {hashlib.sha256(content).hexdigest()}"
    sizes = abs(array.ravel()).astype(float)
    return f"{array.shape} {sizes.sum():.4g} {sizes @ np.arange(array.size):.4g}"  # coarse enough to ignore rounding


def _chains(node: ast.AST, stored: bool = False) -> Iterator[list[str]]:
    """The dotted names in a piece of code, or only those that it assigns to."""
    inner, attributes = node, list[str]()
    while isinstance(inner, ast.Attribute) or (stored and isinstance(inner, ast.Subscript)):
        attributes, inner = [getattr(inner, "attr", ""), *attributes], inner.value
    if not isinstance(inner, ast.Name):
        yield from (chain for child in ast.iter_child_nodes(inner) for chain in _chains(child, stored))
    elif not stored or isinstance(getattr(node, "ctx", None), ast.Store):
        yield [inner.id, *attributes]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    yield from (inner for each in code.co_consts if isinstance(each, CodeType) for inner in _nested(each))


def _first_line(node: Any) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
