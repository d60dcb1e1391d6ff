import json
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file
from sklearn.metrics import average_precision_score

import heads
from egocache import EgocacheError, Inputs, copy
from egocache.sample import write_sample
from heads.training.loop import AdamW
from tests.support.commands import SMALL_FLAGS, extract, fit, run
from tests.support.media_files import noise_wav, rttm_line, write_text
from tests.support.planted import noise, speech_in_bins, write_cache

CLASSES = ("background", "wearer", "others")
TEST, DEV = "session-01_00-00-000", "session-04_00-00-000"


@pytest.mark.parametrize("fusion", ["global", "audio", "global+audio", "pooled", "sva", "tsva", "person-audio"])
def test_the_run_folder_and_scikit_learn_s_map_on_its_predictions(sample_cache, narrow, fusion):
    result = run("heads", "fit", "--features", sample_cache.path, "--fusion", fusion, "--seeds", "0,5", "--out", "run")
    metrics, by_seed = json.loads(Path("run/metrics.json").read_text()), []
    for seed in (0, 5):
        table = pq.read_table(f"run/seed-{seed}/predictions.parquet")
        assert table.column_names == [
            "recording",
            "time",
            "horizon",
            *(f"{x}_{name}" for x in "py" for name in CLASSES),
        ]
        columns = {name: table[name].to_numpy() for name in table.column_names}
        pairs = list(zip(columns["recording"], columns["time"], columns["horizon"], strict=True))
        assert pairs == [(TEST, n / 5, k / 5) for n in range(1, 31) for k in range(1, 11) if n + k <= 30]
        truths, scores = (
            [[columns[f"{x}_{c}"][columns["horizon"] == k / 5] for c in CLASSES] for k in range(1, 11)] for x in "yp"
        )
        by_seed.append(
            [
                100 * np.mean([average_precision_score(y, p) for y, p in zip(*horizon, strict=True) if y.any()])
                for horizon in zip(truths, scores, strict=True)
            ]
        )
        assert (
            sum(tensor.numel() for tensor in load_file(f"run/seed-{seed}/head.safetensors").values())
            == heads.open_run("run").parameters
        )
    assert metrics["map"] == pytest.approx(np.mean(by_seed, 0))
    assert metrics["mean_map"] == pytest.approx(np.mean(by_seed))
    assert metrics["mean_map_std"] == pytest.approx(np.mean(by_seed, 1).std(ddof=1))
    assert f" {metrics['mean_map']:.1f} +/- {metrics['mean_map_std']:.1f} " in result.out
    assert "RANDOM WEIGHTS and SYNTHETIC DATA" in result.out


@pytest.mark.parametrize("memory", [8, 3e-4], ids=["resident", "streamed"])
def test_a_seed_gives_the_same_numbers_alone_or_among_others(sample_cache, narrow, memory):
    state = torch.get_rng_state()
    alone, together = (fit(sample_cache, fusion="tsva", seeds=seeds, memory=memory) for seeds in ([1], [0, 1]))
    assert alone.predictions(1).equals(together.predictions(1))
    assert not together.predictions(0).equals(together.predictions(1))
    assert torch.equal(torch.get_rng_state(), state)
    assert (json.loads((alone.path / "run.json").read_text())["provenance"]["streamed_within_gb"] is None) == (
        memory == 8
    )


@pytest.mark.parametrize(
    "option", [{"epochs": 2}, {"lr": 1e-3}, {"batch_size": 7}, {"layers": 1}, {"hold": True}, {"label_rule": "any"}]
)
def test_every_option_has_an_effect_and_is_recorded(sample_cache, narrow, option):
    default, changed = fit(sample_cache), fit(sample_cache, **option)
    assert not changed.predictions(0).equals(default.predictions(0))
    assert option.items() <= vars(heads.open_run(changed.path).settings).items()


def test_the_test_split_never_reaches_the_training(tmp_path):
    def trained(seed):
        parts = {split: np.random.default_rng([len(split), seed * (split == "test")]) for split in ("train", "test")}
        parts = {
            split: (split, noise(random, 99), speech_in_bins(random.integers(0, 3, 99)))
            for split, random in parts.items()
        }
        return (fit(write_cache(tmp_path / str(seed), parts)).path / "seed-0/head.safetensors").read_bytes()

    assert trained(1) == trained(2)


def test_eval_dev_never_reads_test(cache_copy):
    shutil.rmtree(cache_copy / "recordings" / TEST / "features.zarr")
    (cache_copy / "recordings" / TEST / "speech.parquet").unlink()
    result = fit(cache_copy, eval="dev")
    assert set(result.predictions(0)["recording"].to_pylist()) == {DEV}
    assert DEV not in json.loads((result.path / "run.json").read_text())["trained_on"]


def test_a_shard_from_another_recording_stops_the_fit(cache_copy):
    shard = "features.zarr/audio/c/0/0"
    shutil.copy(cache_copy / "recordings" / DEV / shard, cache_copy / "recordings" / TEST / shard)
    with pytest.raises(EgocacheError, match=f"{TEST}/{shard}: doesn't match its recorded hash"):
        fit(cache_copy)
    assert not list(Path("runs").iterdir())


def test_an_unfinished_cache_or_an_absent_stream_stops_the_fit(sample):
    extract(Inputs(dataset="easycom", root=sample), "cache", {"shard": (0, 2)}, streams=["audio"])
    with pytest.raises(EgocacheError, match="is unfinished or out of date in 2 recording"):
        fit("cache", fusion="audio")
    with pytest.raises(EgocacheError, match="has no global stream, only audio"):
        fit("cache")


def test_caches_of_the_same_media_join(sample, sample_copy, sample_cache, narrow):
    parts = {stream: copy(sample_cache.path, stream, streams=[stream]).path for stream in ("global", "visual")}
    parts["audio"] = extract(Inputs(dataset="easycom", root=sample), "audio", streams=["audio"]).path
    joined = fit(parts["global"], fusion="sva", audio_from=parts["audio"], visual_from=parts["visual"])
    whole = fit(sample_cache, fusion="sva")
    assert joined.streams == whole.streams
    np.testing.assert_allclose(joined.predictions(0)["p_wearer"], whole.predictions(0)["p_wearer"], atol=1e-3)

    first, second = (next(sample_copy.glob(f"Main/Glasses*/Session_{n}/*")) for n in (1, 4))
    shutil.copy(first, second)
    other = extract(Inputs(dataset="easycom", root=sample_copy), "other", streams=["audio"])
    with pytest.raises(EgocacheError, match=f"{DEV} was made from other media"):
        fit(sample_cache, audio_from=other.path)


def test_another_run_is_never_overwritten(cache_copy):
    paths = [fit(cache_copy, epochs=epochs).path.as_posix() for epochs in (1, 2, 1)]
    assert paths == ["runs/cache-global+audio", "runs/cache-global+audio-2", "runs/cache-global+audio"]
    with pytest.raises(EgocacheError, match=r"holds a different run \(epochs is 3, and was 1\)"):
        fit(cache_copy, paths[0], epochs=3)
    with pytest.raises(EgocacheError, match="holds other files"):
        fit(cache_copy, cache_copy)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["a.rttm,me,train"], "has no test recording, only train"),
        (["a.rttm,me,test"], "has no train or dev recording, only test"),
        (["a.rttm,me,train", ",,test"], "no test recording has speech labels"),
    ],
)
def test_a_cache_with_nothing_to_train_or_score(rows, message):
    write_text("a.rttm", rttm_line("me", 0, 0.5))
    lines = (f"{number},{noise_wav('a.wav', 1)},{row}" for number, row in enumerate(rows))
    with pytest.raises(EgocacheError, match=re.escape(message)):
        fit(extract(write_text("m.csv", "id,audio,labels,wearer,split", *lines), "cache"))


@pytest.mark.slow
def test_speech_against_background_is_learned_from_real_meetings(data):
    flags = "--manifest", data / "ami/clips/manifest.csv", "--context", 2, "--out", "cache", *SMALL_FLAGS
    assert run("egocache", "extract", *flags).status == 0
    for fusion, margin in (("audio", 25), ("global+audio", 15)):
        metrics = fit("cache", fusion=fusion).metrics
        assert metrics["ap"]["background"][0] > metrics["share"]["background"][0] + margin


def test_a_run_on_other_boxes_is_another_run(sample_copy, cache_copy):
    first = fit(cache_copy, fusion="pooled")
    next(sample_copy.glob("Main/Face*/Session_4/*")).write_text("[]")
    assert fit(extract(Inputs(dataset="easycom", root=sample_copy), cache_copy), fusion="pooled").path != first.path


@pytest.mark.slow
def test_the_sample_s_voices_can_be_learned(tmp_path):
    write_sample(tmp_path / "sample", 2, 144)
    cache = extract(Inputs(dataset="easycom", root="sample"), "cache", streams=["audio"])
    metrics = fit(cache, fusion="audio", epochs=12).metrics
    assert metrics["ap"]["wearer"][0] > metrics["share"]["wearer"][0] + 25


@pytest.mark.parametrize("schedule", ["constant", "cosine"])
def test_a_constant_schedule_takes_every_step_at_the_rate(talks, narrow, monkeypatch, schedule):
    rates, step = [], AdamW.step
    monkeypatch.setattr(AdamW, "step", lambda self, loss: (rates.append(float(self.lr)), step(self, loss)))
    fit(talks, fusion="audio", epochs=1, lr=1e-4, schedule=schedule)
    assert (rates == pytest.approx([1e-4] * 19)) == (schedule == "constant")
