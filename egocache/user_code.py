"""Loads a function or class that the user names, and hashes its source. No other module imports users' code.

Call `load_code` only on the user's own option or argument, and never on a name that was read from a cache or run.
"""

import ast
import hashlib
import importlib
import importlib.util
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from egocache.errors import EgocacheError

STANDARD_LIBRARY = Path(ast.__file__).parent
CONSTANTS = (int, float, str, bytes, tuple, type(None))


@dataclass(frozen=True)
class Code:
    """A loaded function or class. `name` holds no folder, so it is safe to store and share."""

    name: str
    sha256: str
    value: Any = field(compare=False, repr=False)
    origin: Any = field(compare=False, repr=False)  # what another process loads it from

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_again, (self.origin, self.sha256)

    def __deepcopy__(self, memo: object) -> "Code":
        return self


def names_code(value: object) -> bool:
    """Whether a setting is a function, a class, `FILE:NAME` or `module:NAME`. This imports nothing."""
    return isinstance(value, Code) or callable(value) or bool(re.match(r"(?!hf:).*(:|\.py$)", str(value), re.S))


def load_code(given: Any) -> Code:
    """Import `FILE:NAME` or `module:NAME`, or take the function or class itself, and hash its source."""
    if isinstance(given, Code):
        return given
    if callable(given):
        return _from_object(given)
    where, _, name = str(given).rpartition(":")
    if not where or not name.isidentifier():
        raise EgocacheError(f"{given}: give a Python file and a name in it, as in mine.py:NAME")
    if is_file := where.endswith(".py") or not all(part.isidentifier() for part in where.split(".")):
        module = _run_file(path := Path(where).expanduser())
        where, given = path.name, f"{path.absolute()}:{name}"
    else:
        module = _import(where)
    if not callable(value := getattr(module, name, None)):
        own = [key for key, each in vars(module).items() if getattr(each, "__module__", 0) == module.__name__]
        raise EgocacheError(f"{where}: has no function or class {name}; it defines {', '.join(own) or 'none'}")
    if not is_file and not _is_source(module):
        raise EgocacheError(f"{where}: has no Python source to hash; call it from a function in a file of your own")
    return Code(f"{where}:{name}", _hash(list(_statements(module, {name}, set()))), value, given)


@contextmanager
def running(code: Code | str) -> Iterator[None]:
    """Wrap each call of the user's code in this, so that an exception there keeps its traceback."""
    note = f"This was raised while {getattr(code, 'name', code)} ran."
    try:
        yield
    except (EgocacheError, OSError) as error:  # a command would shorten these to one line
        raise RuntimeError(note) from error
    except Exception as error:
        error.add_note(note)
        raise


def _load_again(origin: Any, sha256: str) -> Code:
    if (code := load_code(origin)).sha256 != sha256:
        raise EgocacheError(f"{code.name}: was edited while the command ran; run it again")
    return code


def _run_file(path: Path) -> ModuleType:
    if not path.is_file() or path.suffix != ".py":
        raise EgocacheError(f"{path}: there is no such Python file")
    module = ModuleType(f"<{path.resolve()}>")
    module.__file__, sys.modules[module.__name__] = str(path.absolute()), module
    _search(path.absolute().parent)
    source = path.read_bytes()
    with running(path.name):  # an import could run stale byte code, which is not what we hash
        exec(compile(source, module.__file__, "exec"), vars(module))
    return module


def _import(name: str) -> ModuleType:
    _search(Path.cwd())
    with running(name):
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
    raise EgocacheError(f"{name}: there is no such module here or installed; for a file, write FILE.py:NAME")


def _search(folder: Path) -> None:
    """Let code import its neighbours, as a script can."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()


def _is_source(module: ModuleType | None) -> bool:
    file = Path(getattr(module, "__file__", None) or "")
    return file.suffix == ".py" and file.is_file()


def _from_object(value: Any) -> Code:
    if not isinstance(value, FunctionType | type):
        raise EgocacheError(f"{value!r:.80}: has no source of its own to hash; call it from a function, and give that")
    module, name = sys.modules.get(value.__module__), value.__name__
    if module and _is_source(module) and vars(module).get(name) is value:
        sources = list(_statements(module, {name}, set()))
    else:
        sources = list(_loose_sources(value, value.__module__, set()))
    where = Path(str(module.__file__)).name if module and _is_source(module) else value.__module__
    return Code(f"{where}:{name}", _hash(sources), value, value)


def _loose_sources(value: Any, home: str, seen: set[int]) -> Iterator[str]:
    """For code in a notebook or inside another function: its source, and the functions and constants that it uses."""
    if isinstance(value, CONSTANTS):
        yield repr(value)
    elif home == "__main__" and isinstance(value, list | dict | np.ndarray):
        yield repr(value.tolist() if isinstance(value, np.ndarray) else value)
    elif isinstance(value, FunctionType | type) and value.__module__ == home and id(value) not in seen:
        seen.add(id(value))
        if isinstance(value, type):
            used = [*value.__bases__, *(each for key, each in vars(value).items() if not _is_automatic(key, each))]
        else:
            try:
                yield (source := textwrap.dedent(inspect.getsource(value)))
            except OSError:
                raise EgocacheError(f"{value.__name__}: Python kept no source to hash; put it in a file") from None
            used = [*(value.__defaults__ or ()), *inspect.getclosurevars(value).nonlocals.values()]
            used += [value.__globals__[key] for key in re.findall(r"(?<![.\w])\w+", source) if key in value.__globals__]
        for each in used:
            yield from _loose_sources(each, home, seen)


def _is_automatic(key: str, value: object) -> bool:
    return key.startswith("__") and not callable(value)


def _statements(module: ModuleType, names: set[str] | None, seen: set[object]) -> Iterator[str]:
    """The top-level statements that these names depend on, or all for None. Others may be edited freely."""
    if (key := (module.__name__, names and frozenset(names))) in seen:
        return
    seen.add(key)
    source = importlib.util.decode_source(Path(str(module.__file__)).read_bytes())
    body = [each for each in ast.parse(source).body if not ast.unparse(each).startswith("if __name__ == '__main__'")]
    kept = set(body) if names is None else set()
    names = {"*", *(names or ())}
    while added := [each for each in body if each not in kept and _changes(each) & names]:
        kept |= set(added)
        names |= {node.id for each in added for node in ast.walk(each) if isinstance(node, ast.Name)}
    for each in filter(kept.__contains__, body):
        first = min(node.lineno for node in (each, *getattr(each, "decorator_list", ())))
        yield "\n".join(source.split("\n")[first - 1 : each.end_lineno])
        for neighbour, taken in _neighbours(module, each):
            yield from _statements(neighbour, taken, seen)


def _changes(statement: ast.AST) -> set[str]:
    """The names that a statement defines, or whose values it may alter, as `table[0] = 1` and `table.sort()` do."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.alias):
        return {statement.asname or statement.name.partition(".")[0]}
    if isinstance(statement, ast.Expr) or isinstance(getattr(statement, "ctx", None), ast.Store):
        return {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
    return {name for child in ast.iter_child_nodes(statement) for name in _changes(child)}


def _neighbours(module: ModuleType, statement: ast.AST) -> Iterator[tuple[ModuleType, set[str] | None]]:
    """The user's own modules that a statement imports, with the names that it takes. Libraries are not hashed."""
    package = module.__package__ or ""
    for node in (node for node in ast.walk(statement) if isinstance(node, ast.Import | ast.ImportFrom)):
        taken = {alias.name for alias in node.names}
        wanted: dict[str, set[str] | None] = dict.fromkeys(sorted(taken))
        if isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            wanted = {base: None if "*" in taken else taken} | {f"{base}.{name}": None for name in wanted}
        for name, names in wanted.items():
            top, folder = name.partition(".")[0], Path(str(module.__file__)).parent
            is_library = folder.name in ("site-packages", "dist-packages") or folder == STANDARD_LIBRARY
            beside = not is_library and any((folder / f"{top}{end}").exists() for end in (".py", ""))
            is_own = top == package.partition(".")[0] if package else beside
            if is_own and top not in ("egocache", "heads") and (found := _unloaded(name)):
                yield found, names


def _unloaded(name: str) -> ModuleType | None:
    """A module's place, whether or not it has been imported yet."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
    return found if spec and _is_source(found := importlib.util.module_from_spec(spec)) else None


def _hash(sources: list[str]) -> str:
    return hashlib.sha256("\n".join(sources).encode()).hexdigest()
