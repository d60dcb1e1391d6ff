"""The live controller gives the offline scores, however the media is cut up."""

import csv
import gc
import itertools
import json
import socket
import threading
import tracemalloc
from fractions import Fraction
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import heads
from egocache import EgocacheError, LiveFeatures, LiveSource
from egocache.backbones.checkpoint import RandomCheckpoint
from egocache.live.source import MediaPiece
from heads.live import pacing
from heads.live.controller import Controller
from tests.support.commands import extract, fit, run
from tests.support.media_files import noise_frames, noise_wav, rttm_line, write_media, write_text, write_wav
from tests.support.minicpm import SMALL
from tests.support.paths import RELEASED

RATE, SECONDS, PICTURE = 48_000, 9, (36, 64)
SOUND = np.random.default_rng(0).integers(-9000, 9000, RATE * SECONDS, np.int16)
# The camera drops out for a while, and the people come and go.
FRAMES = [(ms, picture) for ms, picture in noise_frames(SECONDS) if not 4000 < ms < 5900]
BOXES = [
    (ms, {name: (x + ms // 1000, 4, x + 20, 30) for name, x in (("a", 0), ("b", 20), ("c", 40)) if (ms // 900 + x) % 3})
    for ms in range(0, 1000 * SECONDS, 300)
]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("live")
    write_media(folder / "v.mkv", FRAMES, [(0, SOUND)])
    lines = (f"{ms / 1000},{name},{','.join(map(str, box))}" for ms, boxes in BOXES for name, box in boxes.items())
    write_text(folder / "b.csv", "time,person,x1,y1,x2,y2", *lines)
    # Splits with the very same speech times would be refused as a leak.
    for split, last_length in {"test": 1.5, "train": 1.51, "dev": 1.52}.items():
        turns = [("me", 1, 2), ("a", 3.5, 1), ("me", 5, 2), ("b", 7, last_length)]
        write_text(folder / f"{split}.rttm", *(rttm_line(*turn) for turn in turns))
    write_media(folder / "train.mkv", FRAMES, [(0, -SOUND)])
    write_media(folder / "dev.mkv", FRAMES, [(0, SOUND[::-1].copy())])
    videos = {"train": "train.mkv", "dev": "dev.mkv", "test": "v.mkv"}
    rows = (f"{split},{video},b.csv,{split}.rttm,me,{split}" for split, video in videos.items())
    return write_text(folder / "m.csv", "id,video,boxes,labels,wearer,split", *rows)


@pytest.fixture(scope="module")
def cache(study):
    return extract(study, study.with_name("cache"), context=4)


@pytest.fixture(scope="module")
def sva(cache):
    return fit(cache, cache.path.with_name("sva"), "sva", calibrate=True, batch_size=8)


def offline(run):
    """[cutoffs, horizons, classes], for the cutoffs that have every horizon."""
    table = run.predictions(0)
    return np.column_stack([table[f"p_{name}"] for name in ("background", "wearer", "others")])[:350].reshape(-1, 10, 3)


def forecasts(decisions):
    return np.stack([decision.forecast for decision in decisions])


def play(live, seed=0, start=0, boxes=False, skip=lambda _: False):
    """In pieces of one sample to three seconds."""
    random, frames, people = np.random.default_rng(seed), list(FRAMES), list(BOXES) * boxes
    at, decisions = 0, []
    while at < len(SOUND):
        stop = at + int(10 ** random.uniform(0, 5.2))
        while frames and frames[0][0] * RATE < 1000 * stop:
            live.add_frame(frames[0][1], start + frames.pop(0)[0] / 1000)
        while people and people[0][0] * RATE < 1000 * stop:
            live.add_boxes(people[0][1], start + people.pop(0)[0] / 1000)
        decisions += live.add_sound(SOUND[at:stop], start + at / RATE, skip=skip(at / RATE))
        at = stop
    return decisions


@pytest.mark.parametrize(
    "options",
    [
        {"fusion": "tsva", "layers": 2},
        {"fusion": "pooled", "hold": True, "audio_delay": 1.4, "loss": "bce"},
        {"fusion": "person-audio", "history": 1.5, "asd_weight": 1},
        {"fusion": "egospeak-gru", "history": 3},
        {"fusion": "sva", "recurrent": True, "span": 2},
        {"fusion": "egospeak-mamba", "recurrent": True, "epochs": 12},
    ],
    ids=lambda options: options["fusion"],
)
def test_live_and_predict_give_the_offline_scores(study, cache, narrow, options):
    fitted = fit(cache, **options, lr=3e-3)
    decisions = play(heads.Live(fitted, rate=RATE, picture=PICTURE, boxes=True), boxes=True)
    assert [(each.time, each.action) for each in decisions] == [(n / 5, None) for n in range(1, 46)]
    np.testing.assert_allclose(forecasts(decisions)[:35], offline(fitted), atol=2e-4)
    assert np.abs(np.diff(offline(fitted), axis=0)).mean() > 1e-3
    predicted = heads.predict(fitted, study.with_name("v.mkv"), boxes=study.with_name("b.csv"))
    np.testing.assert_allclose(forecasts(predicted)[:35], offline(fitted), atol=2e-4)


def test_another_backbone_with_lent_encoders(study, small_encoders, narrow, monkeypatch):
    monkeypatch.setattr("egocache.backbones.minicpm.sizes.FRAME_SIDE", 56)
    monkeypatch.setattr(
        "egocache.backbones.weights.hub.fetch", lambda release, file: small_encoders[release.architecture.name] / file
    )
    RandomCheckpoint(SMALL).save(Path("weights"))
    models = {"backbone": "minicpmo", "weights": "weights", "audio_encoder": "whisper", "visual_encoder": "resnet50"}
    fitted = fit(extract(study, "mixed", context=3, **models), fusion="sva", lr=3e-3)
    with pytest.raises(EgocacheError, match="give --weights"):
        heads.Live(fitted)
    decisions = play(heads.Live(fitted, rate=RATE, picture=PICTURE, weights="weights"))
    np.testing.assert_allclose(forecasts(decisions)[:35], offline(fitted), atol=2e-4)


def test_a_gap_resets_everything_and_the_cutting_changes_no_bit(sva):
    live = heads.Live(sva, rate=RATE, picture=PICTURE)
    first, later, earlier = (play(live, seed, start) for seed, start in enumerate((0, 1.7e9, 100)))
    np.testing.assert_allclose(forecasts(first)[:35], offline(sva), atol=2e-4)
    for decisions, start in ((later, 1.7e9), (earlier, 100)):
        assert np.array_equal(forecasts(decisions), forecasts(first))
        assert [(each.time, each.action) for each in decisions] == [(start + each.time, each.action) for each in first]
    assert {each.action for each in first} == {"listen", "enter", "yield"}


def test_skipping_leaves_the_other_scores_as_they_were(sva):
    decisions = play(heads.Live(sva, rate=RATE, picture=PICTURE), skip=lambda now: 1 < now < 6.5)
    rows = [round(5 * each.time) - 1 for each in decisions if each.time <= 7]
    assert {19, 29} <= set(rows) and len(rows) < 25
    np.testing.assert_allclose(forecasts(decisions)[: len(rows)], offline(sva)[rows], atol=2e-4)


def test_a_memory_is_reset_by_a_gap_and_takes_in_skipped_sound(cache, narrow):
    fitted = fit(cache, fusion="global+audio", hold=True, recurrent=True, lr=3e-3)
    live = heads.Live(fitted, rate=RATE, picture=PICTURE)
    play(live)
    decisions = play(live, start=100, skip=lambda now: 1 < now < 5)
    rows = [round(5 * (each.time - 100)) - 1 for each in decisions if each.time <= 107]
    assert 34 in rows and len(rows) < 30
    np.testing.assert_allclose(forecasts(decisions)[: len(rows)], offline(fitted)[rows], atol=2e-4)


def test_a_memory_of_a_refreshed_global_misses_skipped_cutoffs(cache, narrow):
    fitted = fit(cache, fusion="global+audio", recurrent=True, lr=3e-3)
    decisions = play(heads.Live(fitted, rate=RATE, picture=PICTURE), skip=lambda now: 1 < now < 5)
    errors = {
        each.time: np.abs(each.forecast - offline(fitted)[round(5 * each.time) - 1]).max()
        for each in decisions
        if each.time <= 7
    }
    assert errors[0.2] < 2e-4 and errors[6] > 2e-4


def test_memory_stays_constant(cache, narrow):
    live = heads.Live(fit(cache, fusion="tracks", history=0.5, epochs=1, recurrent=True), picture=PICTURE, boxes=True)
    steps = itertools.count()

    def held_after(count):
        for step in itertools.islice(steps, count):
            live.add_frame(FRAMES[0][1], step / 5)
            live.add_boxes({step: (0, 0, 9, 9)}, step / 5)
            live.add_sound(SOUND[:3200], skip=step % 10 != 3)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    held_after(40)
    tracemalloc.start()
    try:
        # Keeping only each cutoff's global row would take 100 kB.
        assert -held_after(60) + held_after(100) < 40_000
    finally:
        tracemalloc.stop()


def test_the_controller_worked_by_hand():
    thresholds = {"0": {"entry_80": 0.3, "yield": 0.6}}
    controller = Controller(SimpleNamespace(path="run", thresholds=thresholds), 0, 80)
    scores = [0.1, 0.3, 0.1, 0.1, 0.9, 0.9, 0.9, 0.6, 0.5, 0.9, 0.9, 0, 0, 0, 0, 0, 0]
    assert "".join(controller.act(n, q)[0] for n, q in enumerate(scores, 1)) == "leeeeeeeyleeeeeyl"


def lines_of(result):
    assert result.status == 0, result.err
    return [json.loads(line) for line in result.out.splitlines()]


def test_predict_writes_the_offline_scores_and_a_picture_and_overwrites_nothing_else(sva, study):
    for _ in range(2):
        assert "45 cutoffs to v-forecast.csv" in run("heads", "predict", sva.path, study.with_name("v.mkv")).out
    with Path("v-forecast.csv").open() as file:
        rows = list(csv.DictReader(file))
    np.testing.assert_allclose([float(row["others_0.6"]) for row in rows[:35]], offline(sva)[:, 2, 2], atol=2e-4)
    assert "RANDOM WEIGHTS" in rows[0]["caveat"]
    assert Path("v-forecast.png").read_bytes().startswith(b"\x89PNG")
    lines = lines_of(run("heads", "live", sva.path, study.with_name("v.mkv"), "--speed", 0))
    assert [(line["time"], line["action"]) for line in lines] == [(float(row["time"]), row["action"]) for row in rows]
    assert "left alone" in run("heads", "predict", sva.path, study.with_name("v.mkv"), "--out", study).err


def with_holes(_):
    frames = [(ms, picture) for ms, picture in noise_frames(7.2)[10:] if not 5000 < ms < 6900]
    sounds = [(0, SOUND[:100_000]), (130_000, SOUND[:30_000]), (260_000, SOUND[:50_000])]
    return write_media("holes.mkv", frames, sounds)


def compressed(_):
    return write_media("v.mp4", noise_frames(4.5), [(0, SOUND[:200_000])], 44_100, "libx264", "aac")


def at_an_odd_rate(_):
    """A cutoff falls between two samples. The picture ends on one, after the sound."""
    return write_media("odd.mkv", noise_frames(4.6), [(0, SOUND[:150_000])], 44_056)


def ending_just_short_of_a_cutoff(_):
    return noise_wav("odd.wav", 17_622 / 11_014, 11_014)


LONG = ["vfr_no_audio.mp4", "multistream_nasa.mp4", "no_duration_silent.webm"]
REAL = ["rotated_phone.mov", "mono_8k.wav", *(pytest.param(name, marks=pytest.mark.slow) for name in LONG)]


@pytest.mark.parametrize("media", [with_holes, compressed, at_an_odd_rate, ending_just_short_of_a_cutoff, *REAL])
def test_a_file_played_live_equals_its_prediction(request, sva, media):
    path = media(None) if callable(media) else request.getfixturevalue("data") / "media" / media
    expected = heads.predict(sva, path, execution=heads.Execution(progress=False))
    lines = lines_of(run("heads", "live", sva.path, path, "--speed", 0))
    np.testing.assert_allclose([line["forecast"] for line in lines], forecasts(expected), atol=2e-4)


def test_a_network_stream_and_a_device(sva, study):
    with socket.create_server(("127.0.0.1", 0)) as server:

        def serve():
            with server.accept()[0] as connection:
                connection.sendall(study.with_name("v.mkv").read_bytes())

        threading.Thread(target=serve, daemon=True).start()
        lines = lines_of(run("heads", "live", sva.path, f"tcp://127.0.0.1:{server.getsockname()[1]}", "--speed", 0))
    np.testing.assert_allclose([line["forecast"] for line in lines[:35]], offline(sva), atol=2e-4)
    assert len(lines_of(run("heads", "live", sva.path, "sine=duration=1", "--format", "lavfi", "--speed", 0))) == 5


def test_an_odd_rate_gives_the_cache_s_rows_as_soon_as_the_sound_reaches_each_cutoff():
    rate = 44_056
    cache = extract(write_text("m.csv", "audio", write_wav("a.wav", SOUND[: 3 * rate], rate)), "odd", streams=["audio"])
    live, ends = LiveFeatures(cache.streams, rate=rate), [-(-number * rate // 5) for number in range(16)]
    for row, (start, end) in zip(cache.recordings["a"].read("audio"), itertools.pairwise(ends), strict=True):
        assert live.add_sound(SOUND[start : end - 1]) == []
        (cutoff,) = live.add_sound(SOUND[end - 1 : end])
        np.testing.assert_allclose(cutoff.rows["audio"], row, 2e-3, 1e-4)
    assert [cutoff.time for cutoff in live.wait_until(3.2)] == [3.2]


@pytest.fixture
def clock(monkeypatch):
    """Time passes only by sleeping."""
    now = SimpleNamespace(seconds=0.0)

    def sleep(seconds):
        now.seconds += seconds

    monkeypatch.setattr(pacing, "time", SimpleNamespace(monotonic=lambda: now.seconds, sleep=sleep))
    return now


@pytest.mark.parametrize(("stall", "notice"), [(0, None), (1.5, "skipping decisions"), (6, "starting afresh")])
def test_a_file_plays_at_its_own_speed_and_a_stall_is_caught_up(sva, study, clock, caplog, stall, notice):
    source, seen = LiveSource(study.with_name("v.mkv")), []
    live = heads.Live(sva, rate=source.rate, picture=source.picture)
    for decision, lag in pacing.follow(live, pacing.Arrivals(source, 1)):
        seen.append((decision.time, lag, clock.seconds))
        clock.seconds += stall * (decision.time == 1.2)
    assert all(now >= cutoff - 1e-9 for cutoff, _, now in seen)
    assert seen[-1][0] > 8.7 and seen[-1][1] < 0.01
    assert (len(seen) == 45) == (stall == 0) == ("behind" not in caplog.text)
    assert notice is None or notice in caplog.text


def test_a_stall_skips_nothing_that_a_memory_needs(cache, study, clock, narrow):
    fitted = fit(cache, fusion="global+audio", recurrent=True, lr=3e-3, seeds=(0,))
    source = LiveSource(study.with_name("v.mkv"))
    live = heads.Live(fitted, rate=source.rate, picture=source.picture)
    decisions = []
    for decision, _ in pacing.follow(live, pacing.Arrivals(source, 1)):
        decisions.append(decision)
        clock.seconds += 1.5 if decision.time == 1.2 else 0
    assert len(decisions) == 45
    np.testing.assert_allclose(forecasts(decisions)[:35], offline(fitted), atol=2e-4)


def test_what_a_stream_sent_while_the_model_loaded_is_not_acted_on(sva, clock, caplog):
    sent = threading.Event()

    class Camera:
        is_file = False

        def __iter__(self):
            for step in range(40):
                clock.seconds = step / 5
                yield MediaPiece(Fraction(step, 5), Fraction(step + 1, 5), SOUND[:3200])
            sent.set()

    arrivals = pacing.Arrivals(Camera(), 1)
    sent.wait()
    assert [decision.time for decision, _ in pacing.follow(heads.Live(sva), arrivals)] == [7.8, 8]
    assert "7.8 s behind at 0.0 s: dropping" in caplog.text


def test_easycom_s_front_microphone_is_heard_without_being_named(sample, sample_cache):
    fitted = fit(sample_cache, fusion="audio", seeds=(0,))
    sound = next(sample.glob("Main/Glasses*/Session_1/*"))
    unnamed, front, mean = (forecasts(heads.predict(fitted, sound, channel=choice)) for choice in (None, 2, "mean"))
    assert np.array_equal(unnamed, front)
    assert not np.array_equal(unnamed, mean)


def test_bad_input_to_the_class(sva):
    live = heads.Live(sva, picture=PICTURE)
    for call, message in [
        (lambda: live.add_sound(np.full(9, np.nan)), "NaN"),
        (lambda: live.add_sound(np.zeros((9, 2, 2))), "give PCM bytes, or an array"),
        (lambda: live.add_sound(SOUND[:9], np.inf), "not a time"),
        (lambda: live.add_frame(np.zeros((9, 9, 3), np.uint8), 0), r"not uint8 \(36, 64, 3\)"),
        (lambda: live.add_boxes({1: (0, 0, 1, 1)}, 0), "boxes=True"),
        (lambda: heads.Live(sva, rate=44_100.5), "a whole number"),
    ]:
        with pytest.raises(EgocacheError, match=message):
            call()
    assert len(live.add_sound(SOUND[:3200])) == 1


@pytest.mark.parametrize("command", ["predict", "live"])
def test_bad_input_to_the_commands(sva, cache, study, command):
    video, probe = study.with_name("v.mkv"), fit(cache, fusion="persistence").path
    Path("cut.mkv").write_bytes(video.read_bytes()[:500_000])
    for arguments, message in [
        ((sva.path, "absent.mp4"), "absent.mp4: "),
        ((sva.path, write_text("notes.txt", "hello")), "notes.txt: "),
        ((sva.path, "cut.mkv"), "cut.mkv: is truncated"),
        ((sva.path, noise_wav("short.wav", 0.1)), "short.wav: "),
        ((sva.path, video, "--channel", 2), "no channel 2"),
        ((sva.path, video, "--seed", 4), "has only 0"),
        ((sva.path, video, "--recall", 75), "choose from 70, 80, 90"),
        ((probe, video), "is a control or probe"),
        ((RELEASED / "format-1/run", video), "fit it again"),
    ]:
        result = run("heads", command, *arguments)
        assert (result.status, message in result.err, result.out) == (1, True, ""), result.err


def test_a_slot_s_frame_is_resized_before_its_sound_comes_and_no_other_is(sva):
    live = heads.Live(sva, rate=RATE, picture=PICTURE)
    asked = []

    def frame(number):
        asked.append(number)
        return np.zeros((*PICTURE, 3), np.uint8)

    for step in range(6):
        for number in range(4 * step, 4 * step + 4):
            live.add_frame(partial(frame, number), number / 20)
        before = len(asked)
        assert len(live.add_sound(np.zeros(RATE // 5, np.float32))) == 1
        assert len(asked) == before
    assert asked == [0, 10, 20]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_every_call_is_replayed(sva):
    live = heads.Live(sva, rate=RATE, picture=PICTURE)
    ((_, model, _),) = live._features[0]._rows._models
    # The original holds the weights, so it has to stay alive.
    model.original, model._model = model._model, SimpleNamespace(summarise=model._model.summarise)
    np.testing.assert_allclose(forecasts(play(live))[:35], offline(sva), atol=2e-4)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_an_earlier_session_is_not_collected_while_a_graph_is_recorded(sva, monkeypatch):
    earlier, begin = [heads.Live(sva)], torch.cuda.CUDAGraph.capture_begin

    def begin_and_let_go(*arguments, **options):
        begin(*arguments, **options)
        earlier.clear()
        if gc.isenabled():  # as Python may do at any moment
            gc.collect()

    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", begin_and_let_go)
    assert len(heads.Live(sva).add_sound(SOUND[:3200])) == 1
