"""Which changes to a user's code change its hash."""

import importlib
import linecache
import runpy
import sys
from pathlib import Path

import pytest

from egocache import EgocacheError, load_code

FILE = """
import functools
from pathlib import Path
from types import SimpleNamespace
import numpy as np
import near
from near import GAIN, WINDOW

BANDS, SIZE = [1, 2], 100
BANDS.append(3)
CONFIG = SimpleNamespace(size=4, unused=5)
HERE, CALLS, KEPT = str(Path(__file__).parent), 0, {}

@functools.cache
def table():
    return {band: SIZE for band in BANDS}

class Filter:
    kind = np.sin
    def __init__(self, width):
        self.width = width
    def __call__(self, samples):
        return self.kind(samples[: self.width])

FILTER = Filter(7)

def feature(samples, floor=0.5):
    global CALLS
    import late
    CALLS += 1
    KEPT[CALLS] = HERE
    return FILTER(samples) * GAIN * WINDOW.sum() + near.offset() + len(table()) + CONFIG.size + floor + late.LATE

def other():
    return 1
"""
NEAR = (
    "import numpy as np\nGAIN = 2\nWINDOW = np.hanning(8)\ndef offset():\n    return 10\ndef spare():\n    return 11\n"
)


@pytest.fixture
def write(monkeypatch):
    """Writes the three files into a new folder, with one replacement, and forgets what was imported."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    before = list(sys.path)

    def write(old="", new=""):
        (folder := Path(f"f{len(list(Path().iterdir()))}").absolute()).mkdir()
        texts = {"edited": FILE, "near": NEAR, "late": "LATE = 20"}
        assert any(old in text for text in texts.values())
        for name, text in texts.items():
            (folder / f"{name}.py").write_text(text.replace(old, new) if old else text)
            sys.modules.pop(name, None)
        monkeypatch.setattr(sys, "path", [str(folder), *before])
        return f"{folder}/edited.py:feature"

    yield write
    for name in ("edited", "near", "late"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [
        ("return 1\n", "return 2\n", True),
        ("def other", "print(np.__version__, feature)\nimport os\ndef other", True),
        ("import functools", "# A comment.\nimport functools", True),
        ("return 11", "return 12", True),
        ("+ floor", "- floor", False),
        ("floor=0.5", "floor=0.6", False),
        ("100", "101", False),
        ("append(3)", "append(4)", False),
        ("size=4", "size=6", False),
        ("np.sin", "np.cos", False),
        ("Filter(7)", "Filter(8)", False),
        ("[: self.width]", "[self.width :]", False),
        ("band: SIZE", "-band: SIZE", False),
        ("GAIN = 2", "GAIN = 3", False),
        ("hanning", "hamming", False),
        ("return 10", "return 9", False),
        ("LATE = 20", "LATE = 21", False),
    ],
)
def test_an_edit_changes_the_hash_only_if_the_function_depends_on_it(write, old, new, same):
    assert (load_code(write()).sha256 == load_code(write(old, new)).sha256) == same


def test_the_loaded_function_has_its_file_s_hash_until_a_value_changes(write):
    by_file, module = load_code(write()).sha256, importlib.import_module("edited")
    module.feature(module.np.ones(9))
    assert load_code(module.feature).sha256 == load_code("edited:feature").sha256 == by_file
    hashes = {by_file}
    for change in (
        "SIZE = 1",
        "BANDS[0] = 5",
        "CONFIG.size = 0",
        "FILTER.width = 2",
        "Filter.kind = np.exp",
        "WINDOW[2] = 9",
    ):
        exec(change, vars(module))
        hashes.add(load_code(module.feature).sha256)
    assert len(hashes) == 7
    module.CONFIG.unused = 0
    assert load_code(module.feature).sha256 in hashes


def test_the_hash_is_the_same_in_every_version_of_python():
    Path("m.py").write_text(
        "import dataclasses\n@dataclasses.dataclass\nclass C:\n    n: int = 3\n"
        "    def __call__(self): return [f'{x!r}' for x in range(self.n)]\ndef f(s): return (lambda: C())()()\n"
    )
    assert load_code("m.py:f").sha256[:16] == "2dd7d0a095cddb55"


def test_a_module_that_was_edited_after_its_import_is_refused_until_it_is_reloaded(write):
    path, module = Path(write().rpartition(":")[0]), importlib.import_module("edited")
    path.write_text(FILE.replace("+ floor", "- floor"))
    with pytest.raises(EgocacheError, match="was edited after it was imported"):
        load_code(module.feature)
    assert load_code(importlib.reload(module).feature).sha256 == load_code(f"{path}:feature").sha256


def test_a_script_s_main_block_and_loops_count():
    script = """
from egocache import load_code
if __name__ == "__main__":
    def feature(samples):
        return samples[:size] + 1
    hashes = []
    for size in (1, 2):
        hashes.append(load_code(feature).sha256)
"""
    hashes = []
    for text in (script, script.replace("+ 1", "+ 2"), script + "    print(load_code(feature))"):
        Path("script.py").write_text(text)
        hashes.append(runpy.run_path("script.py", run_name="__main__")["hashes"])
    assert len({*hashes[0], *hashes[1]}) == 4 and hashes[2] == hashes[0]


def test_a_notebook_s_cells_count(monkeypatch):
    space, hashes = {"__name__": "__main__"}, set()
    first = """
import types, math
config = types.SimpleNamespace(n=1)
class Head:
    act = math.sin
    def size(self):
        return config.n
"""
    for number, cell in enumerate(
        [first, "config.n = 2", "Head.act = math.cos", first.replace("config.n", "-config.n")]
    ):
        name = f"<cell {number}>"
        monkeypatch.setitem(linecache.cache, name, (len(cell), None, cell.splitlines(keepends=True), name))
        exec(compile(cell, name, "exec"), space)
        hashes.add(load_code(space["Head"]).sha256)
    assert len(hashes) == 4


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
