"""Loads a function or class that the user names. No other module imports users' code.

Call `load_code` only on the user's own option or argument, and never on a name that was read from a cache or run.
"""

import importlib
import importlib.util
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from egocache.errors import EgocacheError
from egocache.own_code.source_hash import hash_source

_searched: set[str] = set()  # the folders that we have added to sys.path


@dataclass(frozen=True)
class Code:
    """A loaded function or class. `name` holds no folder, so it is safe to store and share."""

    name: str
    sha256: str  # of its source text alone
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
    if where.endswith(".py") or not all(part.isidentifier() for part in where.split(".")):
        path = Path(where).expanduser()
        module = _run_file(path)
        where = path.name
        given = f"{path.absolute()}:{name}"
    else:
        module = _import(where)
    value = getattr(module, name, None)
    if not callable(value):
        defined = [key for key, member in vars(module).items() if getattr(member, "__module__", 0) == module.__name__]
        raise EgocacheError(f"{where}: has no function or class {name}; it defines {', '.join(defined) or 'none'}")
    return Code(f"{where}:{name}", hash_source(value, name), value, given)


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
    code = load_code(origin)
    if code.sha256 != sha256:
        raise EgocacheError(f"{code.name}: was edited while the command ran; run the same command again")
    return code


def _run_file(path: Path) -> ModuleType:
    if not path.is_file() or path.suffix != ".py":
        raise EgocacheError(f"{path}: there is no such Python file")
    source = path.read_bytes()
    if re.search(rb"^from +\.", source, re.MULTILINE):
        raise EgocacheError(f"{path}: has a relative import, so name it as a module, as in package.{path.stem}:NAME")
    module = ModuleType(f"<{path.resolve()}>".replace(".", "_"))
    module.__file__ = str(path.absolute())
    sys.modules[module.__name__] = module
    _search(path.absolute().parent)
    with running(path.name):  # an import could run stale byte code, which is not what we hash
        exec(compile(source, module.__file__, "exec", dont_inherit=True), vars(module))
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
    """Let code import its neighbours, as a script can. They come after the libraries, and before earlier code's."""
    if str(folder) in _searched or str(folder) not in sys.path:
        _searched.add(str(folder))
        libraries = [entry for entry in sys.path if entry not in _searched]
        earlier = [entry for entry in sys.path if entry in _searched and entry != str(folder)]
        sys.path[:] = [*libraries, str(folder), *earlier]
    importlib.invalidate_caches()


def _from_object(value: Any) -> Code:
    if not isinstance(value, FunctionType | type):
        raise EgocacheError(f"{value!r:.80}: has no source of its own to hash; call it from a function, and give that")
    file = getattr(sys.modules.get(value.__module__), "__file__", None)
    name = f"{Path(file).name if file else value.__module__}:{value.__name__}"
    return Code(name, hash_source(value, name), value, value)
