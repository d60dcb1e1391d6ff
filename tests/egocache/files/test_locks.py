"""File systems whose `flock` fails, as Lustre's does without its mount option."""

import errno
import os
import shutil
import threading
from pathlib import Path

import filelock
import pytest

from egocache import EgocacheError
from egocache.files import locks
from tests.support.commands import SMALL_FLAGS, run
from tests.support.media_files import noise_wav, write_text

fcntl = pytest.importorskip("fcntl")
pytestmark = pytest.mark.filterwarnings("ignore:flock not supported")
from_the_floor_on = pytest.mark.skipif(
    tuple(map(int, filelock.__version__.split(".")[:2])) < (4, 1), reason="needs filelock 4.1, which egocache requires"
)


def break_flock(monkeypatch, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)


def run_extract():
    manifest = write_text("m.csv", "audio", noise_wav("a.wav", 1))
    return run("egocache", "extract", "--manifest", manifest, "--out", "cache", "--streams", "audio", *SMALL_FLAGS)


@from_the_floor_on
def test_a_marker_keeps_a_second_writer_out(monkeypatch):
    break_flock(monkeypatch, errno.ENOSYS)
    second = locks.lock(Path(), "a")
    with locks.lock(Path(), "a"):
        assert not second.take()
    assert second.take()
    second.release()


@from_the_floor_on
@pytest.mark.parametrize("name", ["_index", "a"])
def test_a_killed_job_s_marker_is_an_error_whose_cure_works(monkeypatch, name):
    monkeypatch.setattr(locks, "PATIENCE", 0.2)
    break_flock(monkeypatch, errno.ENOSYS)
    marker = Path("cache/.locks", name)
    with locks.lock(Path("cache"), name):
        held = marker.read_bytes()
    marker.write_bytes(held)
    result = run_extract()
    assert result.status == 1
    assert f"{marker}: is another job's lock" in result.err and "delete cache/.locks" in result.err
    shutil.rmtree("cache/.locks")
    assert run_extract().status == 0


def test_a_lock_that_the_system_keeps_is_awaited():
    held = locks.lock(Path(), "a")
    assert held.take()
    threading.Timer(0.3, held.release).start()
    with locks.lock(Path(), "a"):
        assert not held.take()


def test_a_lock_that_is_held_for_too_long_is_an_error(monkeypatch):
    monkeypatch.setattr(locks, "PATIENCE", 0.1)
    with locks.lock(Path(), "a"), pytest.raises(EgocacheError, match="is another job's lock"), locks.lock(Path(), "a"):
        pass


@from_the_floor_on
def test_no_locks_at_all_is_an_error_with_the_cure(monkeypatch):
    break_flock(monkeypatch, errno.ENOLCK)
    assert "can't be locked; put the cache on a file system with working locks" in run_extract().err
