"""Several caches in one pass. Each is held to its lone extraction, which other tests hold to stock transformers."""

import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import egocache
from egocache import EgocacheError, Execution, Inputs, Settings, open_cache
from egocache.backbones.checkpoint import RandomCheckpoint
from egocache.backbones.qwen.thinker import Thinker
from egocache.backbones.transformer.language import LanguageModel
from egocache.extraction import resume, worker
from egocache.files.locks import lock
from egocache.store import format
from tests.support.commands import SMALL, SMALL_FLAGS, arrays, assert_same_arrays, run
from tests.support.media_files import noise_frames, noise_wav, write_media, write_text, write_wav
from tests.support.minicpm import SMALL as SMALL_MINICPM

ROUNDING, QUIET = 2e-3, Execution(progress=False, audit=False)  # some arrays are stored in float16
BASE = Settings(**SMALL | {"frame_tokens": 2})
VARIANTS = [
    replace(BASE, context=2, streams=["global"], layers=1),
    replace(BASE, context=5, streams=["global", "people"], refresh="commit"),
    replace(BASE, context=6),
]


def filmed(seconds, name="m.csv", frames=None, sound=None):
    video = write_media(f"{name}.mkv", frames or noise_frames(seconds)[::5])
    return Inputs(manifest=write_text(name, "id,video,audio", f"v,{video},{sound or noise_wav('a.wav', seconds)}"))


def extract(inputs, settings, out, **execution):
    summaries = egocache.extract(inputs, settings, out, execution=replace(QUIET, **execution))
    assert not any(each.faults for each in summaries)
    return [open_cache(each.cache) for each in summaries]


def assert_each_equals_its_lone_extraction(inputs, settings, caches):
    for number, (own, cache) in enumerate(zip(settings, caches, strict=True)):
        alone = open_cache(egocache.extract(inputs, own, f"alone{number}", execution=QUIET).cache)
        assert (cache.streams, cache.unfinished(), egocache.verify(cache.path, progress=False)) == (
            alone.streams,
            (),
            [],
        )
        assert_same_arrays(cache, alone, ROUNDING)
        if "global" in own.streams:
            np.testing.assert_allclose(*(each.recordings["v"].read("global") for each in (cache, alone)), 1e-4, 1e-4)


def counting(monkeypatch, owner, name, size=lambda *_: 1):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(size(*given)) or real(*given))
    return calls


def test_one_decoding_and_one_model_give_every_cache(small_encoders, monkeypatch):
    inputs, encoders = filmed(9.3), {"audio": "whisper", "visual": "resnet50"}
    local = [Settings(**{f"{sense}_encoder": name}, weights=small_encoders[name]) for sense, name in encoders.items()]
    settings = [*VARIANTS, local[0], replace(local[1], frame_tokens=6)]
    decodings, loads = counting(monkeypatch, resume, "read_blocks"), counting(monkeypatch, worker, "load_model")
    caches = extract(inputs, settings, [f"c{number}" for number in range(5)], batch=3)
    assert (len(decodings), len(loads)) == (1, 3)
    assert_each_equals_its_lone_extraction(inputs, settings, caches)


def test_minicpm_shares_a_pass_too():
    RandomCheckpoint(SMALL_MINICPM).save(Path("weights"))
    first = Settings(backbone="minicpmo", weights="weights", streams=["global"], context=2, dtype="float32")
    settings = [first, replace(first, context=3)]
    inputs = Inputs(manifest=write_text("m.csv", "id,audio", f"v,{noise_wav('a.wav', 5.5)}"))
    assert_each_equals_its_lone_extraction(inputs, settings, extract(inputs, settings, "c"))


def test_the_contexts_share_their_tokens_and_no_call_is_larger_than_a_lone_one(monkeypatch):
    inputs = Inputs(manifest=write_text("m.csv", "audio", noise_wav("a.wav", 30)))
    settings = [replace(BASE, context=each, streams=["global"]) for each in (4, 8, 12)]
    tokens = counting(monkeypatch, LanguageModel, "__call__", lambda _, embeddings, *rest: len(embeddings))
    for number, own in enumerate(settings):
        extract(inputs, [own], [f"alone{number}"])
    apart, largest = sum(tokens), max(tokens)
    tokens.clear()
    extract(inputs, settings, "together")
    assert sum(tokens) < 0.85 * apart and max(tokens) <= largest


def test_changing_the_future_changes_no_cache_s_past():
    frames, sound = noise_frames(7)[::5], np.random.default_rng(0).integers(-9000, 9000, 7 * 16_000, np.int16)
    found = []
    for name, sign in (("a", 1), ("b", -1)):
        write_wav(f"{name}.wav", np.concatenate([sound[:73_600], sound[73_600:][::sign]]), 16_000)  # from 4.6 s
        shown = [(ms, picture if ms < 4600 or sign > 0 else ~picture) for ms, picture in frames]
        caches = extract(filmed(7, f"{name}.csv", shown, f"{name}.wav"), VARIANTS, name)
        found.append([each.recordings["v"].read("global") for each in caches])
    for before, after in zip(*found, strict=True):
        assert np.flatnonzero((before != after).any((1, 2)))[0] == 23


def test_each_cache_resumes_from_where_it_stands(monkeypatch):
    inputs = Inputs(manifest=write_text("m.csv", "id,audio", f"v,{noise_wav('a.wav', 63)}"))
    settings = [replace(BASE, context=2, streams=["global"]), replace(BASE, context=5, streams=["global", "audio"])]
    whole = [arrays(each) for each in extract(inputs, settings, ["a", "b"])]
    Path("b/recordings/v", format.shard_file("global", 1, 3)).unlink()
    summaries = egocache.extract(inputs, settings, ["a", "b"], execution=QUIET)
    assert [each.extracted for each in summaries] == [0, 15]
    for key, values in whole[1].items():
        np.testing.assert_allclose(arrays(open_cache("b"))[key].astype(float), values, 1e-4, 1e-4)
    monkeypatch.setattr(worker, "load_model", lambda *_: pytest.fail("the model was loaded"))
    extract(inputs, settings, ["a", "b"])


def test_running_out_of_memory_shrinks_the_pass(monkeypatch, caplog):
    inputs, think = filmed(9), Thinker.__call__

    def cramped(self, windows, *rest):
        if len(windows) > 30:
            raise torch.OutOfMemoryError
        return think(self, windows, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(Thinker, "__call__", cramped)
        caches = extract(inputs, VARIANTS, "c")
    assert "out of GPU memory; going on" in caplog.text
    assert_each_equals_its_lone_extraction(inputs, VARIANTS, caches)


def test_a_recording_that_is_held_in_one_cache_is_let_go_in_the_others(monkeypatch):
    inputs, (free, held) = filmed(1), (lock(Path(name), "v") for name in "ab")
    assert held.take()

    def wait(_):
        assert free.take()
        free.release(), held.release()

    monkeypatch.setattr(worker, "time", SimpleNamespace(sleep=wait))
    assert [each.unfinished() for each in extract(inputs, VARIANTS[:2], ["a", "b"])] == [(), ()]


def test_the_command_names_the_caches_as_a_study_does():
    command = "egocache", "extract", "--manifest", filmed(1).manifest, *SMALL_FLAGS, "--streams", "global"
    result = run(*command, "--context", "8, 2,8", "--refresh", "ptr,commit")
    names = [f"caches/m-tiny{end}" for end in ("", "-context-2", "-refresh-commit", "-refresh-commit-context-2")]
    assert result.out.splitlines()[1:] == [f"Extracted 5 cutoffs to {name}" for name in names], result.err
    assert [open_cache(name).streams["global"].settings["context"] for name in names] == [8, 2, 8, 2]
    shutil.rmtree("caches")
    for text, message in (("2;4", "several such as 2,4,8"), ("2,13", "--context 13: give"), ("", "give a whole")):
        assert message in run(*command, "--context", text).err
    assert not Path("caches").exists()
    for out, message in (("c", "two of the settings would go into this one cache"), (["c"], "give as many folders")):
        with pytest.raises(EgocacheError, match=message):
            egocache.extract(Inputs(manifest="m.csv"), [BASE, replace(BASE, dtype="bfloat16")], out)
