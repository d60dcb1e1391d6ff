"""The shape of the source: who imports whom, and that a model is one row of a table."""

import ast
import graphlib
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import egocache
import heads
from egocache.backbones import RELEASES, VISUAL_ENCODERS
from tests.support.commands import extract
from tests.support.media_files import noise_frames, write_media, write_text
from tests.support.modules import MODULES, imported_by

SHARED = ("egocache.constants", "egocache.errors", "egocache.files", "egocache.terminal", "egocache.own_code")


def test_no_modules_import_each_other_in_a_circle():
    graph = {module: MODULES.keys() & set(imported_by(module)) for module in MODULES}
    assert "egocache.plan" in graph["egocache.recordings"]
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


def test_reading_a_cache_or_a_run_imports_nothing_heavy():
    code = "import sys, egocache.cli, heads.cli; egocache.open_cache, heads.open_run; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "av", "transformers", "zarr", "sklearn"} & set(imported)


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
