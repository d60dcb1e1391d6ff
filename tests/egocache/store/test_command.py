"""A cache keeps the commands that made it, and no private path."""

import shlex
import shutil
from pathlib import Path

import egocache
from tests.support.ami_files import MEETINGS, add_sound, write_ami
from tests.support.commands import assert_same_arrays, extract, run

LABELS = "egocache extract --dataset ami --root ami --labels-only"


def test_a_python_call_keeps_a_command_that_makes_the_same_cache():
    root = write_ami(seconds=4)
    for name in MEETINGS:
        add_sound(root, name, 4)
    inputs = egocache.Inputs(dataset="ami", root=root)
    options = {"streams": ["global"], "context": 2, "query": "Who's next; $me?"}
    extract(inputs, "cache", {"shard": (0, 2)}, **options)
    cache = extract(inputs, "cache", {"shard": (1, 2)}, **options)
    (command,) = cache.commands
    assert f"command   {command}\n" in run("egocache", "info", "cache").out

    assert run(*shlex.split(command), "--out", "again", "--no-audit").status == 0
    assert_same_arrays(egocache.open_cache("again"), cache, 1e-3)
    assert Path("again/cache.json").read_bytes() == Path("cache/cache.json").read_bytes()
    first, second = extract(inputs, "cache", streams=["audio"]).commands
    assert first == command and "--streams audio" in second


def test_commands_hold_no_absolute_path_and_go_with_copies_and_merges(tmp_path):
    write_ami()
    moved = shutil.copytree("ami", tmp_path / "private/corpus")
    for root, out in (("ami", "a"), (moved, "a"), (moved, "b")):
        assert run("egocache", "extract", "--dataset", "ami", "--root", root, "--labels-only", "--out", out).status == 0
    assert egocache.open_cache("a").commands == (LABELS,)  # the second one added nothing
    assert "private" not in Path("b/cache.json").read_text()
    assert egocache.copy("a", "copy", splits=["test"]).commands == (LABELS,)
    assert egocache.merge(["a", "b"], "both").commands == (LABELS, LABELS.replace("root ami", "root .../corpus"))
