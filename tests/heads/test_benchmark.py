"""`heads bench`, on the tiny model."""

import json
from functools import partial
from pathlib import Path

import pytest

import egocache
import heads
from tests.support.commands import run


@pytest.mark.slow
def test_the_benchmark(narrow, monkeypatch):
    monkeypatch.setattr(egocache, "write_sample", partial(egocache.write_sample, height=144))
    figures = json.loads(run("heads", "bench", "--backbone", "tiny", "--minutes", 0.2, "--scratch", ".", "--json").out)
    assert 0 < figures["live"]["p50_ms"] <= figures["live"]["p95_ms"] <= figures["live"]["worst_ms"]
    assert (figures["live"]["decisions"], figures["tuning"]["blocks"]) == (20, 4.8)
    assert "RANDOM WEIGHTS" in heads.benchmark.tabulate(figures)
    assert list(Path().iterdir()) == []
