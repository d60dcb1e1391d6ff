"""The shape of the source: who imports whom, and that a model is one row of a table."""

import ast
import graphlib
import json
import re
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import pytest

import egocache
import heads
from egocache.backbones import RELEASES, VISUAL_ENCODERS
from tests.support.commands import extract
from tests.support.imports import fresh_commands
from tests.support.media_files import noise_frames, write_media, write_text
from tests.support.modules import MODULES, imported_by
from tests.support.paths import RELEASED

SHARED = (
    "egocache.constants",
    "egocache.channels",
    "egocache.errors",
    "egocache.files",
    "egocache.terminal",
    "egocache.own_code",
)
READING = """
import json, sys
import egocache, heads
cache = egocache.open_cache(sys.argv[1])
values = 0
for recording in cache.recordings.values():
    recording.speech()
    values += sum(recording.read(array).size for array in recording.arrays)
run = heads.open_run(sys.argv[2])
print(json.dumps([values, len(run.metrics), list(sys.modules)]))
"""


def test_no_modules_import_each_other_in_a_circle():
    graph = {module: MODULES.keys() & set(imported_by(module)) for module in MODULES}
    assert "egocache.plan" in graph["egocache.recordings"]
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize("package", ["egocache", "heads"])
def test_no_folders_import_each_other_in_a_circle(package):
    """A top-level file counts as a folder."""
    graph = defaultdict(set)
    for module in MODULES:
        for imported in imported_by(module):
            if module.startswith(f"{package}.") and imported.startswith(f"{package}."):
                user = module.split(".")[1]
                used = imported.split(".")[1]
                if used != user:
                    graph[user].add(used)
    assert "commands" in graph["cli"]
    graphlib.TopologicalSorter(graph).prepare()


def test_heads_knows_only_the_public_api_and_egocache_knows_no_heads():
    for module in MODULES:
        imported = set(imported_by(module))
        if module.startswith("heads"):
            assert {
                name for name in imported if name.startswith("egocache.") and not name.startswith(SHARED)
            } == set(), module
        else:
            assert not any(name.startswith("heads") for name in imported), module


@pytest.mark.parametrize("package", [egocache, heads])
def test_no_file_or_folder_hides_a_public_function(package):
    files = {path.stem for path in Path(package.__file__).parent.iterdir()}
    assert files & set(package.__all__) <= {"constants"}


def test_reading_a_cache_and_a_run_imports_nothing_heavy():
    folder = RELEASED / "format-1"
    output = subprocess.check_output([sys.executable, "-c", READING, folder / "cache", folder / "run"], text=True)
    values, metrics, imported = json.loads(output)
    assert values > 0
    assert metrics > 0
    assert not {"torch", "av", "transformers", "zarr", "sklearn"} & set(imported)


def test_help_imports_nothing_heavy():
    commands = ["egocache --help", "egocache extract --help", "heads --help", "heads fit --help", "heads study --help"]
    for answer in fresh_commands(commands):
        assert not answer.error, answer.command
        assert not {"torch", "av", "transformers", "matplotlib"} & answer.imported, answer.command


def test_the_commands_that_only_read_import_no_pytorch(talks, deaf_and_keen, sample):
    deaf, keen = (run.path for run in deaf_and_keen)
    cache = RELEASED / "cache-format-3/cache"
    commands = [
        f"egocache info {talks}",
        f"egocache verify {cache}",
        f"egocache copy {cache} copied",
        f"egocache merge {cache} copied --out merged",
        f"egocache extract --dataset easycom --root {sample} --labels-only",
        f"heads info {keen}",
        f"heads eval {keen}",
        f"heads compare {deaf} {keen}",
        f"heads report {keen} --out report.html",
    ]
    for answer in fresh_commands(commands):
        assert not answer.error, answer.command
        assert not {"torch", "transformers"} & answer.imported, answer.command


def test_nothing_compares_a_model_s_name():
    for module, tree in MODULES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Compare) and module.startswith("egocache"):
                assert not set(re.findall(r"'([\w-]+)'", ast.unparse(node))) & RELEASES.keys(), module


def test_a_new_row_is_extracted_and_audited_on_its_own_grid(small_encoders, monkeypatch):
    resnet = VISUAL_ENCODERS["resnet50"]
    row = replace(resnet, architecture=replace(resnet.architecture, name="square", frame_size=lambda *_: (96, 96)))
    for table in (VISUAL_ENCODERS, RELEASES):
        monkeypatch.setitem(table, "square", row)
    manifest = write_text("m.csv", "video", write_media("v.mkv", noise_frames(1)))
    settings = {"backbone": None, "visual_encoder": "square", "weights": small_encoders["resnet50"]}
    recording = extract(manifest, "cache", {"audit": True}, **settings).recordings["v"]
    assert (recording.read("visual").shape, recording.audits) == ((2, 3, 3, 16), {"passed"})
