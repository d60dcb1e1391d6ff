"""The `signals` stream through the life of a cache."""

import numpy as np
import pytest

import egocache
from egocache import EgocacheError, Execution, Inputs, Settings
from egocache.extraction import signals
from tests.support.commands import assert_same_arrays, run
from tests.support.media_files import write_text
from tests.support.signal_files import manifest_of, write_table

SECONDS = 61  # two shards
TIMES = np.arange(5 * SECONDS) / 5


def loudness(samples):
    return np.array([abs(samples).mean()])


def table(name, scale=1, header="time,x,y"):
    return write_table(f"{name}.csv", header, zip(TIMES, scale * 70_000 * TIMES, -TIMES, strict=True))


def extract(out, shard=(0, 1), **settings):
    execution = Execution(progress=False, audit=False, shard=shard)
    return egocache.extract(
        Inputs(manifest="m.csv"), Settings(**settings or {"streams": ["signals"]}), out, execution=execution
    )


def stored(cache, name="a"):
    return egocache.open_cache(cache).recordings[name].read("signals")


@pytest.fixture
def manifest():
    return manifest_of(SECONDS, a=table("a"), b=table("b", 2))


def test_the_command_needs_no_model(manifest):
    assert run("egocache", "extract", "--manifest", manifest, "--streams", "signals").status == 0
    expected = np.column_stack([70_000 * TIMES, -TIMES]).astype("f4")
    np.testing.assert_array_equal(stored("caches/m-signals"), expected)
    assert egocache.verify("caches/m-signals") == []
    assert "x, y, from tables: their causality is NOT CHECKED" in run("egocache", "info", "caches/m-signals").out
    assert extract("caches/m-signals").extracted == 0


def test_added_sharded_and_merged_signals_equal_those_of_one_command(manifest):
    extract("together", audio_encoder=loudness, streams=["audio", "signals"])
    extract("added", audio_encoder=loudness)
    assert list(egocache.open_cache("added").streams) == ["audio"]
    extract("apart", shard=(0, 2))
    assert egocache.open_cache("apart").unfinished() == ("b",)
    extract("apart", shard=(1, 2))
    egocache.merge(["added", "apart"], "merged")
    extract("added")
    for cache in ("added", "merged"):
        assert_same_arrays(egocache.open_cache(cache), egocache.open_cache("together"))
    assert extract("merged").extracted == 0
    assert_same_arrays(egocache.copy("merged", "copied", streams=["signals"]), egocache.open_cache("apart"))


def test_a_changed_table_outdates_only_its_own_signals(manifest):
    extract("cache", audio_encoder=loudness, streams=["audio", "signals"])
    egocache.copy("cache", "old")
    audio = next(egocache.open_cache("cache").path.glob("recordings/b/*/audio/c/0/0"))
    written = audio.stat().st_mtime_ns
    table("b", 1)
    assert extract("cache", shard=(0, 2)).outdated == {"b": "its signals changed"}
    assert egocache.open_cache("cache").unfinished() == ("b",)
    # A cache that has signals keeps them up to date, even if they are not named.
    assert extract("cache", audio_encoder=loudness).extracted == len(TIMES)
    np.testing.assert_array_equal(stored("cache", "b"), stored("cache", "a"))
    assert audio.stat().st_mtime_ns == written
    with pytest.raises(EgocacheError, match="b differs in its signals"):
        egocache.merge(["cache", "old"], "merged")


def test_a_table_that_changes_meanwhile_is_a_fault(manifest, monkeypatch):
    update_index = signals.update_index
    monkeypatch.setattr(signals, "update_index", lambda *given: (update_index(*given), table("b", 3)))
    assert "changed while it was being extracted" in extract("cache").faults["b"]
    assert egocache.open_cache("cache").unfinished() == ("b",)


def test_other_columns_are_another_stream(manifest):
    extract("cache")
    table("a", header="time,y,x")
    assert extract("cache").faults == {}
    assert egocache.open_cache("cache").streams["signals"].columns == ("x", "y")
    np.testing.assert_array_equal(stored("cache")[:, 0], -TIMES.astype("f4"))
    for name in "ab":
        table(name, header="time,x,z")
    with pytest.raises(EgocacheError, match="other columns than these tables, which differ in y, z"):
        extract("cache")
    extract("other")
    with pytest.raises(EgocacheError, match="the ids of signals differ"):
        egocache.merge(["cache", "other"], "merged")


def test_signals_need_a_table(manifest):
    extract("cache")
    write_text("m.csv", "audio", "a.wav", "b.wav")
    with pytest.raises(EgocacheError, match="--streams signals needs a manifest whose `signals` column"):
        extract("new")
    with pytest.raises(EgocacheError, match="cache: holds signals, and so needs a manifest"):
        extract("cache", audio_encoder=loudness)


def test_the_audit_holds_signals_to_their_tables(manifest):
    extract("cache")
    passed = run("egocache", "audit", "cache", "--manifest", manifest)
    assert passed.status == 0
    table("b", 3)
    (check,) = egocache.audit("cache", Inputs(manifest=manifest))
    assert (check.passed, check.error, check.where) == (False, len(TIMES) - 1, "b")
