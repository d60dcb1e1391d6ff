"""The hash of a user's code is that of its own source text. `test_behaviour.py` covers what lies behind the text."""

import hashlib
import importlib
import linecache
import sys
from pathlib import Path

import pytest

from egocache import EgocacheError, load_code

FILE = """
import functools
SIZE = 100

def other():
    return 1

def feature(samples, floor=0.5):
    return samples[:SIZE] + floor

class Base:
    reads = "audio"

class Filter(Base):
    def __call__(self, samples):
        return samples[:7]

FILTER = Filter()
PARTIAL = functools.partial(feature, floor=2)
CACHED = functools.cache(feature)
"""


@pytest.mark.parametrize(
    ("name", "old", "new", "same"),
    [
        ("feature", "return 1", "return 2", True),
        ("feature", "import functools", "# A comment.\nimport functools", True),
        ("feature", "100", "101", True),
        ("feature", "+ floor", "- floor", False),
        ("feature", "floor=0.5", "floor=0.6", False),
        ("PARTIAL", "+ floor", "- floor", False),
        ("CACHED", "+ floor", "- floor", False),
        ("FILTER", "[:7]", "[:8]", False),
        ("Filter", "[:7]", "[:8]", False),
        ("Filter", '"audio"', '"visual"', False),
        ("Filter", "+ floor", "- floor", True),
    ],
)
def test_only_an_edit_of_the_code_s_own_text_changes_its_hash(name, old, new, same):
    Path("edited.py").write_text(FILE)
    before = load_code(f"edited.py:{name}").sha256
    Path("edited.py").write_text(FILE.replace(old, new))
    assert (load_code(f"edited.py:{name}").sha256 == before) == same


def test_the_hash_is_that_of_the_text():
    Path("m.py").write_text("if True:\n    def f(s):\n        return s\n")
    assert load_code("m.py:f").sha256 == hashlib.sha256(b"def f(s):\n    return s").hexdigest()


def test_a_module_that_was_edited_after_its_import_is_refused_until_it_is_reloaded(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(Path.cwd())
    Path("edited.py").write_text(FILE)
    module = importlib.import_module("edited")
    assert load_code(module.Filter).sha256 == load_code("edited.py:Filter").sha256
    Path("edited.py").write_text(FILE.replace("+ floor", "- floor"))
    with pytest.raises(EgocacheError, match="was edited after it was imported"):
        load_code(module.feature)
    assert load_code(importlib.reload(module).feature).sha256 == load_code("edited.py:feature").sha256
    del sys.modules["edited"]


@pytest.mark.parametrize("name", ["Filter", "feature"])
def test_a_notebook_s_cell_has_the_hash_of_the_same_text_in_a_file(monkeypatch, name):
    text = FILE.replace("(Base)", "")
    Path("m.py").write_text(text)
    monkeypatch.setitem(linecache.cache, "<cell>", (len(text), None, text.splitlines(keepends=True), "<cell>"))
    exec(compile(text, "<cell>", "exec"), space := {"__name__": "__main__"})
    assert load_code(space[name]).sha256 == load_code(f"m.py:{name}").sha256


def test_code_without_source_and_relative_imports_are_refused():
    Path("inner.py").write_text("from .near import GAIN")
    for given, message in (
        ("math:sin", "no source"),
        (eval("lambda s: s"), "no source"),
        ("inner.py:f", "as a module"),
    ):
        with pytest.raises(EgocacheError, match=message):
            load_code(given)


def test_a_module_here_wins_over_one_beside_a_file_that_was_loaded_earlier(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("earlier").mkdir()
    for path, number in (("earlier/twin.py", 1), ("twin.py", 2)):
        Path(path).write_text(f"def f():\n    return {number}")
    assert [load_code(name).value() for name in ("earlier/twin.py:f", "twin:f")] == [1, 2]
    del sys.modules["twin"]
