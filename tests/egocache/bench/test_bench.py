import json
import sys
from functools import partial
from pathlib import Path

import av
import pytest

from egocache import Settings, bench
from egocache.bench import stages, tabulate
from egocache.bench.files import write_easycom_like
from egocache.commands import bench as bench_command
from egocache.datasets import Inputs, read_dataset
from egocache.media.decoders import GPU_CODECS
from tests.support.commands import run
from tests.support.media_files import grey, write_media


@pytest.fixture(autouse=True)
def user_s_folders(monkeypatch):
    """A stage that runs in this process moves them. What it left here would shorten the next run's start-up."""
    monkeypatch.setenv("TRITON_CACHE_DIR", "kernels")
    monkeypatch.setenv("EGOCACHE_HOME", "remembered")


def test_the_generated_files_form_one_unbroken_recording(tmp_path):
    write_easycom_like(tmp_path, 3, height=72)
    (recording,) = read_dataset(Inputs(dataset="easycom", root=tmp_path)).recordings
    assert (recording.cutoffs, recording.picture) == (900, (72, 128))
    assert [(video.offset, video.start, video.end) for video in recording.video] == [
        (0, 0, 60),
        (60, 0, 60),
        (120, 0, 60),
    ]


def test_the_benchmark_runs_in_the_dtype_that_is_asked_for(monkeypatch):
    monkeypatch.setattr(bench, "_in_own_process", lambda *_: None)
    monkeypatch.setattr(bench, "measure", lambda _, settings, *__: sys.exit(settings.dtype))
    command = "egocache", "bench", "--backbone", "tiny", "--device", "cpu", "--scratch", "."
    assert run(*command).err == "float32"
    assert run(*command, "--dtype", "float16").err == "float16"


@pytest.mark.slow
def test_the_benchmark_also_times_video_that_the_cpu_must_decode(monkeypatch):
    formats = []

    def in_this_process(stage, *arguments):
        if stage is write_easycom_like:
            return stage(*arguments[:2], 72, *arguments[3:])
        if stage in (stages.decoding, stages.default_settings, stages.six_contexts):
            with av.open(str(next(arguments[0].root.rglob("*.mp4")))) as file:
                codec = file.streams.video[0].codec_context
                formats.append(f"{codec.name} {codec.pix_fmt}")
        return stage(*arguments)

    monkeypatch.setattr(bench, "_in_own_process", in_this_process)
    monkeypatch.setattr(stages, "TIMED_SECONDS", 0.1)
    monkeypatch.setattr(bench_command, "Settings", partial(Settings, frame_tokens=8))
    flags = "--backbone", "tiny", "--device", "cpu", "--minutes", 2, "--no-stock", "--scratch", ".", "--json"
    figures = json.loads(run("egocache", "bench", *flags).out)
    assert [each in GPU_CODECS for each in formats] == [True, True, False, False, False]
    assert figures["cpu_video_minutes"] == pytest.approx(2)
    printed = tabulate(figures).partition("which the CPU must decode")[2]
    for name in ("decode_ms", "files_to_cache_ms", "six_contexts_ms"):
        assert figures[f"cpu_video_{name}"] > 0
        assert f"{figures[f'cpu_video_{name}']:.1f} ms a block" in printed
    assert list(Path().iterdir()) == []


@pytest.mark.slow
def test_the_benchmark_measures_every_stage_and_cleans_up(monkeypatch):
    # Each new process spends ten seconds on imports, so only one stage gets its own.
    apart = bench._in_own_process
    monkeypatch.setattr(
        bench, "_in_own_process", lambda stage, *x: apart(stage, *x) if stage is stages.decoding else stage(*x)
    )
    monkeypatch.setattr(stages, "TIMED_SECONDS", 0.3)
    monkeypatch.setattr(bench_command, "Settings", partial(Settings, frame_tokens=8))
    video = write_media("v.mkv", [(ms, grey(ms % 251, (16, 4000))) for ms in range(0, 64_000, 500)])
    result = run(
        "egocache", "bench", "--backbone", "tiny", "--device", "cpu", "--video", video, "--scratch", ".", "--json"
    )
    figures = json.loads(result.out)
    for name in ("stock_ms", "model_ms", "decode_ms", "files_to_cache_ms", "six_contexts_ms", "tflop_a_block"):
        assert figures[name] > 0
    assert figures["host_memory_gb"] > 0
    assert figures["times_stock"] == pytest.approx(figures["stock_ms"] / figures["files_to_cache_ms"])
    assert (figures["video"]["width"], round(figures["minutes"], 1)) == (4000, 1.1)
    assert (figures["cpu_video_files_to_cache_ms"], "4:4:4" in tabulate(figures)) == (None, False)
    assert "RANDOM WEIGHTS" in tabulate(figures)
    assert list(Path().iterdir()) == [video]
