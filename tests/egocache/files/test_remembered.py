"""Hashes and passed audits in the user's cache folder: when they spare the work, and when they must not."""

import os
import pwd
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

from egocache import EgocacheError, Settings
from egocache.auditing import conditions
from egocache.auditing import model as short_audit
from egocache.backbones.interface import open_weights
from egocache.backbones.qwen import thinker
from egocache.backbones.transformer.ops import Ops
from egocache.backbones.weights import hub
from egocache.backbones.weights.pretrained import Pretrained
from egocache.files import remembered
from tests.support.commands import SMALL, extract
from tests.support.media_files import noise_wav, write_text
from tests.support.paths import RELEASED

CPU = Ops(torch.device("cpu"), torch.float32)
ADAPTER = RELEASED / "format-2/adapter"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("EGOCACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(remembered, "IMPORTED_AT", time.time_ns())
    return tmp_path / "home"


@pytest.fixture
def settings(weights):
    return Settings(**SMALL, weights=shutil.copytree(weights, "weights"))


def spy(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, found := mock.Mock(wraps=getattr(owner, name)))
    return found


def identities(settings):
    return open_weights(settings).identities(settings.streams)


def flip_a_bit(path):
    """In place, keeping the file's size, inode and modification time."""
    before, content = path.stat(), bytearray(path.read_bytes())
    content[-2] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("model", ["backbone", "encoder", "hf"])
def test_weights_are_hashed_again_only_when_they_change(settings, small_encoders, monkeypatch, model):
    if model != "backbone":
        folder = shutil.copytree(small_encoders["resnet50"], "resnet")
        settings = Settings(visual_encoder="resnet50" if model == "encoder" else f"hf:{folder}", weights=folder)
    first, hashed = identities(settings), spy(monkeypatch, hub, "hash_tensor")
    assert (identities(settings), hashed.called) == (first, False)
    monkeypatch.setattr(hub, "HASH_RECIPE", 0)
    assert (identities(settings), hashed.called) == (first, True)
    flip_a_bit(max(Path(settings.weights).glob("*.safetensors")))
    assert identities(settings)["visual"] != first["visual"]


def test_a_hub_encoder_is_loaded_only_for_a_trial_that_it_has_not_passed(small_encoders, monkeypatch):
    folder, loaded = shutil.copytree(small_encoders["resnet50"], Path("resnet")), []
    monkeypatch.setattr(Pretrained, "model", lambda self, load=Pretrained.model: loaded.append(1) or load(self))

    def tried(layer="", picture=(36, 64)):
        loaded.clear()
        opened = open_weights(Settings(visual_encoder=f"hf:./{folder}{layer}"), [picture])
        return opened.width, opened.grid(picture), bool(loaded)

    last, early = tried(), tried(":layer=1")
    assert last[2] and early[2] and last[:2] != early[:2]
    assert (tried(), tried(":layer=1")) == ((*last[:2], False), (*early[:2], False))
    assert tried(picture=(64, 36))[2]
    flip_a_bit(folder / "model.safetensors")
    assert tried() == last
    monkeypatch.setattr(remembered, "version", lambda name: "later")
    assert tried() == last


def test_a_model_s_type_is_looked_up_again_for_another_type_or_version(small_encoders, monkeypatch):
    folder = shutil.copytree(small_encoders["resnet50"], Path("resnet"))
    settings, looked_up = Settings(visual_encoder="hf:./resnet"), mock.Mock()
    open_weights(settings)
    with monkeypatch.context() as patch:
        patch.setattr(Pretrained, "_require_known_type", looked_up)
        open_weights(settings)
        assert not looked_up.called
        patch.setattr(remembered, "version", lambda name: "later")
        open_weights(settings)
        assert looked_up.called
    (folder / "config.json").write_text('{"model_type": "later"}')
    for _ in range(2):
        with pytest.raises(EgocacheError, match="no model of the type 'later'"):
            open_weights(settings)


def test_an_open_checkpoint_hashes_each_part_once_without_the_folder(settings, monkeypatch):
    monkeypatch.setenv("EGOCACHE_HOME", os.devnull)
    checkpoint, hashed = open_weights(settings), spy(monkeypatch, hub, "hash_tensor")
    found = [checkpoint.identities(streams) for streams in (["audio"], settings.streams, ["global"])]
    assert hashed.call_count == len(checkpoint.sizes.needed_shapes())
    assert found[0] | found[1] | found[2] == identities(settings)


def test_a_file_that_changes_while_it_is_read_is_not_remembered(home):
    path = write_text("file", "old")
    assert remembered.once_for_file("kind", Path(path), "", lambda: Path(path).write_text("longer")) == 6
    assert not home.exists()


def test_a_fresh_file_is_read_only_once_a_further_write_would_show():
    (path := Path("file")).touch()
    assert remembered.once_for_file("kind", path, "", time.time_ns) >= path.stat().st_ctime_ns + remembered.FINE_TICK


def test_a_damaged_entry_is_ignored_and_replaced(home):
    remembered.remember("kind", "another key", "value")
    (other,) = home.glob("*/*")
    remembered.remember("kind", "key", "value")
    (entry,) = set(home.glob("*/*")) - {other}
    whole = entry.read_bytes()
    for damaged in (b"", b"\xff", b"7", b"[" * 10**5, whole[:-5], whole.replace(b"lue", b"lve"), other.read_bytes()):
        entry.write_bytes(damaged)
        assert remembered.recall("kind", "key") is None
    entry.unlink()
    entry.mkdir()
    remembered.remember("kind", "key", "value")
    assert (remembered.recall("kind", "key"), set(home.glob("*/*"))) == (None, {entry, other})
    entry.rmdir()
    remembered.remember("kind", "key", "value")
    assert remembered.recall("kind", "key") == "value"


def test_writers_at_the_same_time_never_show_half_an_entry(home):
    def write_and_read(_):
        remembered.remember("kind", "key", "x" * 100_000)
        return remembered.recall("kind", "key")

    with ThreadPoolExecutor(8) as pool:
        assert None not in list(pool.map(write_and_read, range(200)))
    assert len(list(home.glob("*/*"))) == 1


def test_where_the_folder_is(monkeypatch, tmp_path):
    monkeypatch.delenv("EGOCACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    for variable, folder in (("", ".cache"), (str(tmp_path / "xdg"), "xdg")):
        monkeypatch.setenv("XDG_CACHE_HOME", variable)
        remembered.remember("kind", "key", "value")
        assert Path(folder, "egocache", "kind").stat().st_mode & 0o777 == 0o700
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name)
    monkeypatch.setattr(pwd, "getpwuid", mock.Mock(side_effect=KeyError))  # a container's user may have no home
    remembered.remember("kind", "key", "value")
    assert {path.name for path in tmp_path.iterdir()} == {".cache", "xdg"}


def test_only_a_pass_is_remembered(settings, monkeypatch, home):
    manifest, right = write_text("m.csv", "audio", noise_wav("a.wav", 0.2)), thinker.prompt

    def audits(cache):
        return extract(manifest, cache, {"audit": True}, weights=settings.weights, context=2).recordings["a"].audits

    with monkeypatch.context() as patch, pytest.raises(EgocacheError, match="FAILED"):
        patch.setattr(thinker, "prompt", lambda *given: [(each, 2 * start) for each, start in right(*given)])
        audits("failed")
    with mock.patch("transformers.WhisperFeatureExtractor.pad", side_effect=AttributeError):
        assert audits("incomplete") == {"incomplete"}
    assert not (home / "audits").exists()
    checked = spy(monkeypatch, short_audit, "check_model")
    assert (audits("first"), audits("second"), checked.call_count) == ({"passed"}, {"passed"}, 1)


def test_whatever_could_change_the_verdict_is_among_the_conditions(settings, monkeypatch, tmp_path):
    source = Path(write_text("source.py", "pass")).absolute()
    monkeypatch.setattr(remembered, "SOURCE", tmp_path)
    monkeypatch.setattr(remembered, "IMPORTED_AT", 2**63)
    seen = []

    def are_new(ops=CPU, pictures=((90, 160), (160, 90)), **changes):
        own = replace(settings, **changes)
        seen.append(conditions.audit_conditions(open_weights(own), ops, own, pictures))
        return seen[-1] not in seen[:-1]

    assert are_new()
    assert not are_new(dtype="bfloat16", weights=shutil.copytree(settings.weights, "moved"))
    changes = {"refresh": "commit", "context": 2, "layers": 1, "frame_tokens": 9, "streams": ["audio"]}
    for name, value in (changes | {"adapter": ADAPTER}).items():
        assert are_new(**{name: value}), name
    assert are_new(weights=None)
    assert are_new(weights=None, query="Who?")
    assert are_new(pictures=[(160, 90), (90, 160)])
    assert are_new(pictures=[(90, 160), (160, 90), None])
    assert are_new(Ops(torch.device("meta"), torch.float32))
    assert are_new(type("Fused", (Ops,), {"name": "fused"})(CPU.device, CPU.dtype))
    for library in ("torch", "transformers", "triton"):
        monkeypatch.setattr(remembered, "version", lambda name, newer=library: str(name == newer))
        assert are_new(), library
    flip_a_bit(max(Path(settings.weights).glob("*.safetensors")))
    assert are_new()
    for path in (Path(settings.weights, "chat_template.jinja"), source):
        path.write_text("changed")
        assert are_new(), path
    monkeypatch.setattr(remembered, "IMPORTED_AT", source.stat().st_ctime_ns - 1)
    assert conditions.audit_conditions(open_weights(settings), CPU, settings, [None]) is None
