"""Auditing in other processes and loading in a thread, on a CPU that is given a card's room."""

import subprocess
import threading
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

import egocache
from egocache import EgocacheError, Execution, Inputs, Settings, open_cache
from egocache.auditing import model as short_audit
from egocache.auditing.checks import Check
from egocache.backbones.checkpoint import RandomCheckpoint
from egocache.extraction import ahead, worker
from egocache.extraction.passes import plan_passes
from egocache.features.placement import place
from egocache.files import remembered
from tests.support.commands import SMALL, assert_same_arrays
from tests.support.media_files import noise_frames, noise_wav, write_media, write_text

QUIET = Execution(progress=False)
FIRST = Settings(**SMALL | {"frame_tokens": 2, "streams": ["global"]})
SECOND = replace(FIRST, frame_tokens=3)  # which makes it another pass


@pytest.fixture
def inputs(monkeypatch):
    monkeypatch.setenv("EGOCACHE_HOME", str(Path("home").absolute()))
    monkeypatch.setattr(remembered, "IMPORTED_AT", time.time_ns())
    video = write_media("v.mkv", noise_frames(3)[::5])
    return Inputs(manifest=write_text("m.csv", "id,video,audio", f"v,{video},{noise_wav('a.wav', 3)}"))


def give(monkeypatch, memory, processes):
    monkeypatch.setattr(ahead, "free_memory", lambda *_: memory)
    monkeypatch.setattr(ahead, "usable_cores", lambda: processes * ahead.AUDIT_CORES)


def spy(monkeypatch, owner, name):
    watched = mock.Mock(wraps=getattr(owner, name))
    monkeypatch.setattr(owner, name, watched)
    return watched


def started_processes(monkeypatch, command=None):
    """Collects the audits' processes. With `command`, each runs that instead."""
    started = []

    def start(given, popen=subprocess.Popen, **options):
        is_audit = given[-1] == "egocache.extraction.audit_process"
        process = popen(command if command and is_audit else given, **options)
        started.extend([process] * is_audit)
        return process

    monkeypatch.setattr(subprocess, "Popen", start)
    return started


def test_the_second_backbone_is_audited_and_loaded_elsewhere_and_gives_the_same_bits(inputs, monkeypatch):
    egocache.extract(inputs, [FIRST, SECOND], ["a", "b"], execution=replace(QUIET, audit=False))
    give(monkeypatch, 80e9, processes=1)
    audited = spy(monkeypatch, short_audit, "check_model")
    loaded = spy(monkeypatch, worker, "load_model")
    stored = spy(monkeypatch, worker, "audit_model")
    egocache.extract(inputs, [FIRST, SECOND], ["c", "d"], execution=QUIET)
    assert [call.args[2].frame_tokens for call in audited.call_args_list] == [2]
    assert [call.args[1].frame_tokens for call in loaded.call_args_list] == [2]
    assert [call.args[2].frame_tokens for call in stored.call_args_list] == [3]
    assert_same_arrays(open_cache("a"), open_cache("c"))
    assert_same_arrays(open_cache("b"), open_cache("d"))


@pytest.mark.parametrize("failing", [FIRST, SECOND])
def test_a_process_that_ends_without_a_pass_vouches_for_nothing(inputs, monkeypatch, failing):
    def check(_checkpoint, _ops, settings, _pictures):
        yield Check("planted", int(settings.frame_tokens == failing.frame_tokens), 0, "")

    give(monkeypatch, 80e9, processes=2)
    started = started_processes(monkeypatch, ["true"])
    monkeypatch.setattr(short_audit, "check_model", check)
    with pytest.raises(EgocacheError, match="disagrees with stock"):
        egocache.extract(inputs, [FIRST, SECOND], ["a", "b"], execution=QUIET)
    assert len(started) == 2
    assert bool(open_cache("a").unfinished()) == (failing is FIRST)
    assert open_cache("b").unfinished()


def test_an_interrupt_stops_the_processes_and_the_loading(inputs, monkeypatch):
    loading = threading.Event()
    closing = threading.Event()
    read_ahead = []
    tensor = RandomCheckpoint.tensor
    close = ahead.AuditProcess.close

    def slow_tensor(self, key):
        if threading.current_thread() is not threading.main_thread() and featurizing.is_set():
            read_ahead.append(key)
            loading.set()
            assert closing.wait(60)
        return tensor(self, key)

    def interrupt(*_):
        assert loading.wait(60)
        raise KeyboardInterrupt

    featurizing = threading.Event()
    give(monkeypatch, 80e9, processes=1)
    started = started_processes(monkeypatch, ["sleep", "600"])
    monkeypatch.setattr(short_audit, "check_model", lambda *_: featurizing.set() or [])
    monkeypatch.setattr(ahead.AuditProcess, "close", lambda self: closing.set() or close(self))
    monkeypatch.setattr(RandomCheckpoint, "tensor", slow_tensor)
    monkeypatch.setattr(worker, "Featurizer", interrupt)
    with pytest.raises(KeyboardInterrupt):
        egocache.extract(inputs, [FIRST, SECOND], ["a", "b"], execution=QUIET)
    assert [process.poll() is not None for process in started] == [True]
    assert read_ahead and not any(".layers.1." in key for key in read_ahead)


def test_only_what_fits_beside_the_running_model_is_done_ahead(monkeypatch):
    passes = plan_passes({Path("a"): FIRST, Path("b"): SECOND})
    one = 1.001 * ahead.MARGIN * place(SECOND, "cpu", QUIET).memory
    monkeypatch.setattr(ahead, "AuditProcess", mock.Mock())

    def planned(memory, processes=4, execution=QUIET):
        give(monkeypatch, memory, processes)
        made = ahead.Ahead(passes, ["cpu"], execution)
        return len(made._audits), bool(made._to_load)

    assert planned(one / 2) == planned(one) == (0, False)
    assert planned(one + ahead.AUDIT_BYTES) == (1, False)
    assert planned(2 * one + 2 * ahead.AUDIT_BYTES) == (2, True)
    assert planned(80e9, processes=0) == planned(80e9, execution=replace(QUIET, audit=False)) == (0, True)
    for name in "ab":
        Path(name).mkdir()
        Path(name, "cache.json").touch()
    assert planned(80e9) == (0, False)


def test_nothing_is_done_ahead_under_a_cap_on_several_cards_or_beside_a_function(monkeypatch):
    monkeypatch.setattr(ahead.torch.cuda, "mem_get_info", lambda _: (80e9, 80e9))
    assert ahead.free_memory(["cuda:0"], QUIET) == 80e9
    assert ahead.free_memory(["cuda:0"], replace(QUIET, gpu_memory=70)) == 0
    assert ahead.free_memory(["cuda:0", "cuda:1"], QUIET) == ahead.free_memory(["cpu"], QUIET) == 0
    give(monkeypatch, 80e9, processes=4)
    function = Settings(audio_encoder=lambda samples: samples[:4])
    made = ahead.Ahead(plan_passes({Path("a"): FIRST, Path("b"): SECOND, Path("c"): function}), ["cpu"], QUIET)
    assert not made._audits and not made._to_load
