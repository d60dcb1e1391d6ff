"""Hashes the source text of a user's function or class, which gives the code a name that holds on any machine.

The hash doesn't say what the code computes, since that also depends on files, settings and other code. Whoever reuses
the code's results must also try it on fixed inputs, as `egocache.store.behaviour` describes.
"""

import ast
import importlib.machinery
import inspect
import linecache
import sys
import sysconfig
import textwrap
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType
from typing import Any

from egocache.errors import EgocacheError
from egocache.files.hashes import hash_bytes

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
LIBRARY_FOLDERS = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]


def hash_source(value: Any, name: str) -> str:
    """A partial function or a method stands for its function, and any other callable object for its class.

    An object of a library's class, such as a `torch.nn.Sequential`, has only its class's name to go by.
    """
    value = inspect.unwrap(value)
    if isinstance(value, partial | MethodType):
        return hash_source(value.func if isinstance(value, partial) else value.__func__, name)
    if isinstance(value, FunctionType):
        text = _function_text(value)
    else:
        kind = value if isinstance(value, type) else type(value)
        # A library's text would change with its version. A class that is named itself counts wherever it is installed.
        written = [base for base in kind.__mro__ if base is value or not _is_from_a_library(base)]
        text = "\n".join(map(_class_text, written)) or kind.__qualname__
    if inspect.isroutine(value) and not (isinstance(value, FunctionType) and text):
        raise EgocacheError(f"{name}: has no source to hash; call it from a function in a file")
    return hash_bytes(text.encode())


def _function_text(function: FunctionType) -> str:
    code = function.__code__
    text, tree = _read(code.co_filename)
    is_imported = type(function.__globals__.get("__loader__")) is importlib.machinery.SourceFileLoader
    if is_imported and Path(code.co_filename).is_file():
        compiled = compile(text, code.co_filename, "exec", dont_inherit=True)
        if code not in _nested(compiled):
            raise _outdated(code.co_filename)
    nodes = [node for node in ast.walk(tree) if isinstance(node, DEFINITIONS)]
    return "\n".join(_text_of(node, text) for node in nodes if _first_line(node) == code.co_firstlineno)


def _class_text(kind: type) -> str:
    """A class doesn't know its notebook cell, so it is found through its methods, or else through its module."""
    places: list[tuple[str, int | None]] = [
        (method.__code__.co_filename, method.__code__.co_firstlineno) for method in _methods(kind)
    ]
    places.append((getattr(sys.modules.get(kind.__module__), "__file__", None) or "", None))
    for file, line in places:
        text, tree = _read(file)
        named = [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef) and node.name == kind.__name__]
        found = [node for node in named if line is None or node.lineno <= line <= (node.end_lineno or line)]
        if found:
            return _text_of(found[-1], text)
    return kind.__qualname__


def _methods(kind: type) -> list[FunctionType]:
    unwrapped = (inspect.unwrap(member) for member in vars(kind).values() if isinstance(member, FunctionType))
    return [method for method in unwrapped if isinstance(method, FunctionType)]


def _is_from_a_library(kind: type) -> bool:
    if kind.__module__.partition(".")[0] in ("egocache", "heads", *sys.stdlib_module_names):
        return True
    file = Path(getattr(sys.modules.get(kind.__module__), "__file__", None) or "")
    return "site-packages" in file.parts or any(file.is_relative_to(folder) for folder in LIBRARY_FOLDERS)


def _read(file: str) -> tuple[str, ast.Module]:
    """A file as it is now, or one cell of a notebook."""
    if Path(file).is_file():
        linecache.cache.pop(file, None)  # an edit may have kept the file's size and time
    text = "".join(linecache.getlines(file))
    try:
        return text, ast.parse(text)
    except SyntaxError:
        raise _outdated(file) from None


def _outdated(file: str) -> EgocacheError:
    return EgocacheError(f"{file}: was edited after it was imported; reload it, or start Python again")


def _text_of(node: Any, text: str) -> str:
    if isinstance(node, ast.Lambda):
        return str(ast.get_source_segment(text, node))
    return textwrap.dedent("\n".join(text.split("\n")[_first_line(node) - 1 : node.end_lineno]))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _first_line(node: Any) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
