"""`predict` and `live` see a picture as the run's features did: without EasyCom's banner, and with tracked faces."""

from importlib.util import find_spec
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

import egocache
import heads
from egocache import EgocacheError, Inputs, LiveSource
from egocache.datasets import read_dataset
from egocache.faces.offline import MADE_BY, find_boxes, write_boxes
from tests.support.commands import extract, fit, run
from tests.support.media_files import noise_frames, noise_wav, rttm_line, write_media, write_text
from tests.support.playing import QUIET, assert_same, forecasts, play, played, scores_of

SOUND = np.random.default_rng(0).integers(-9000, 9000, 5 * 48_000, np.int16)


def joined(video, sound):
    """The picture of one file and the sound of another in one, as they are."""
    with av.open("both.nut", "w") as both, av.open(video) as seen, av.open(sound) as heard:
        streams = {
            each: both.add_stream_from_template(each) for each in (seen.streams.video[0], heard.streams.audio[0])
        }
        for source, target in streams.items():
            for packet in (packet for packet in source.container.demux(source) if packet.size):
                packet.stream = target
                both.mux(packet)
    return "both.nut"


def test_with_the_banner_cut_the_scores_are_those_of_eval(sample, sample_cache, narrow, caplog):
    fitted = fit(sample_cache, "run", "pooled", lr=3e-3)
    (recording,) = (
        each for each in read_dataset(Inputs(dataset="easycom", root=sample)).recordings if each.split == "test"
    )
    expected = scores_of(heads.evaluate(fitted, sample_cache.path, "eval", execution=QUIET), recording.id)
    (video,), (sound,) = recording.video, recording.audio
    boxes = [
        (time / 1e6, who, x1 + video.banner, y1, x2 + video.banner, y2)
        for time, who, x1, y1, x2, y2 in recording.annotations.boxes.tolist()
    ]
    table = write_text("b.csv", "time,person,x1,y1,x2,y2", *(",".join(map(str, box)) for box in boxes))
    options = {"audio": sound.path, "boxes": table, "execution": QUIET}
    assert_same(forecasts(heads.predict(fitted, video.path, **options)), expected)
    assert len(expected) == 20 and "banner" not in caplog.text

    both = joined(video.path, sound.path)
    live = heads.Live(fitted, rate=48_000, picture=(video.height, video.width), boxes=True)
    assert_same(forecasts(play(live, both, boxes=boxes, channel=2)), expected)
    boxless = fit(sample_cache, "sva", "sva", lr=3e-3)
    assert_same(played("sva", both), scores_of(boxless, recording.id))

    uncut = forecasts(heads.predict(fitted, video.path, cut_banner=False, **options))
    assert np.abs(uncut[:20] - expected).max() > 1e-3
    heads.Live(boxless, picture=(1080, 2560), cut_banner=True)
    assert "2560 x 1080 doesn't look like EasyCom's" in caplog.text
    with pytest.raises(EgocacheError, match="banner is 'yes'; give easycom"):
        read_dataset(Inputs(recordings=[{"video": both, "banner": "yes"}]))


@pytest.fixture
def model(data):
    pytest.importorskip("onnxruntime")
    return data / "models" / "face_detection_yunet_2023mar.onnx"


def film_two_faces(data, name, sound):
    """A man moves to the right, and his mirror image is there from 1 to 3 s. The banner shows him too."""
    phone = next(each for each in LiveSource(data / "media/rotated_phone.mov") if each.picture)
    face, frames = Image.fromarray(phone.picture()).resize((48, 85)), []
    for ms in range(0, 5000, 67):
        picture = np.full((108, 216, 3), 120, np.uint8)
        picture[:42, :24] = face.resize((24, 42))
        picture[10:95, 30 + ms // 100 :][:, :48] = face
        if 1000 < ms < 3000:
            picture[15:100, 160:208] = np.asarray(face)[:, ::-1]
        frames.append((ms, picture))
    return write_media(name, frames, [(0, sound)])


def test_predict_and_live_give_the_scores_of_a_cache_of_the_same_tracks(data, model, narrow, caplog):
    media = film_two_faces(data, "faces.mkv", SOUND)
    videos = {"train": film_two_faces(data, "train.mkv", -SOUND), "test": media}
    row = {"labels": [("me", 0.5, 1.5), ("you", 2, 3), ("me", 3.5, 4.5)], "wearer": "me", "banner": "easycom"}
    rows = [row | {"id": split, "split": split, "video": video} for split, video in videos.items()]
    cache = extract(Inputs(recordings=rows, boxes="detect", face_model=model), "cache", context=2)
    assert set(cache.recordings["test"].read("person_valid").sum(1)) >= {1, 2}
    fitted = fit(cache, "run", "tracks", history=2, lr=3e-3)
    expected, options = scores_of(fitted, "test"), {"face_model": model}
    assert_same(whole := forecasts(heads.predict(fitted, media, execution=QUIET, **options)), expected)

    live = heads.Live(fitted, rate=48_000, picture=(108, 216), **options)
    play(live, media, until=0.9)  # too short for the tracker to see for itself that its clock went back
    live.reset(2.03)  # the tracker's ticks and the slots both move
    assert_same(forecasts(play(live, media, start=2.03)), whole)
    for start in (100.11, 50):  # the clock jumps forwards, and then backwards
        assert_same(whole, forecasts(play(live, media, start=start, until=2.5)))
    assert_same(forecasts(play(live, media, start=200, skip=True)), whole[[9, 19]])
    assert "trained on" not in caplog.text
    assert_same(played("run", media, "--face-model", model), whole)
    assert np.abs(np.array(played("run", media, "--no-faces")) - whole).max() > 1e-3

    phone = data / "media/rotated_phone.mov"
    (upright,) = read_dataset(Inputs(recordings=[{"video": phone}])).recordings
    write_boxes("b.csv", upright, find_boxes(upright, model))
    from_file = forecasts(heads.predict(fitted, phone, boxes="b.csv", execution=QUIET))
    assert "trained on detected tracks, and now gets your boxes" in caplog.text
    assert_same(played("run", phone, "--faces", "--face-model", model), from_file)


def test_a_run_of_other_boxes_or_of_none_gets_a_notice(sample_cache, model, narrow, caplog):
    for fusion, notice in [
        ("pooled", f"not trained on the tracks that --faces finds ({MADE_BY})"),
        ("audio", "no score"),
    ]:
        heads.Live(fit(sample_cache, fusion=fusion, epochs=1), picture=(36, 64), faces=True, face_model=model)
        assert notice in caplog.text


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """A video, and beside it a calibrated run."""
    folder = tmp_path_factory.mktemp("film")
    write_media(folder / "my clip.mkv", noise_frames(5), [(0, SOUND)])
    write_text(folder / "s.rttm", rttm_line("me", 1, 1), rttm_line("you", 2.2, 0.6), rttm_line("me", 3.4, 1))
    for seed, split in enumerate(("train", "dev"), 1):
        write_media(folder / f"{split}.mkv", noise_frames(5, seed), [(0, np.roll(SOUND, 1000 * seed))])
    videos = {"train": "train.mkv", "dev": "dev.mkv", "test": "my clip.mkv"}
    rows = (f"{split},{video},s.rttm,me,{split}" for split, video in videos.items())
    cache = extract(write_text(folder / "m.csv", "id,video,labels,wearer,split", *rows), folder / "cache", context=2)
    fit(cache, folder / "run", "pooled", calibrate=True, epochs=1)
    return folder / "my clip.mkv"


def test_the_film_is_view_s_with_the_forecasts_the_actions_and_the_caveats(clip):
    fitted = heads.open_run(clip.with_name("run"))
    result = run("heads", "predict", fitted.path, clip, "--video", "f.mp4", "--start", 1, "--stop", 1.6)
    assert "Wrote the film to f.mp4" in result.out and "the film shows 1 to 1.6 s of 5 s" in result.err
    with av.open("f.mp4") as file:
        assert file.streams.audio and sum(1 for _ in file.decode(video=0)) == 12
    first = Path("f.mp4").read_bytes()
    decisions = heads.predict(fitted, clip, video="f.mp4", start=1, stop=1.6, execution=QUIET)
    inputs = Inputs(recordings=[{"id": "my_clip", "video": clip}])
    drawn = {"forecasts": forecasts(decisions), "actions": [each.action for each in decisions]}
    note = "RANDOM WEIGHTS: these scores show that the pipeline works. They are not accuracy."
    egocache.view(extract(inputs, "c", context=2), "my_clip", inputs, "v.mp4", start=1, stop=1.6, note=note, **drawn)
    assert all(drawn["actions"]) and Path("v.mp4").read_bytes() == Path("f.mp4").read_bytes() == first


def test_an_earlier_film_is_not_replaced_while_it_is_the_input(clip):
    heads.predict(fitted := clip.with_name("run"), clip, video="f.mp4", stop=0.4, execution=QUIET)
    with pytest.raises(EgocacheError, match=r"--video \./f\.mp4: is one of the inputs"):
        heads.predict(fitted, "f.mp4", video="./f.mp4", execution=QUIET)


@pytest.mark.parametrize("command", [["predict"], ["live", "--speed", 0]])
def test_a_video_without_sound_gets_a_notice(clip, command):
    for media, silent in ((write_media("mute.mkv", noise_frames(1)), True), (clip, False)):
        result = run("heads", *command, clip.with_name("run"), media)
        assert (result.status, "the media has no sound" in result.err) == (0, silent)


def test_a_file_with_two_tracks_is_heard_on_the_run_s_without_a_notice(clip, data, caplog):
    heads.predict(clip.with_name("run"), data / "media/multistream_nasa.mp4", video="f.mp4", stop=0.2, execution=QUIET)
    assert Path("f.mp4").is_file() and "audio tracks" not in caplog.text


def test_mistakes_are_found_before_any_model_is_loaded(clip, monkeypatch):
    monkeypatch.setattr("egocache.extraction.running.fill_caches", lambda *_, **__: pytest.fail("it extracted"))
    fitted, sound, mine = clip.with_name("run"), noise_wav("a.wav", 1), write_text("mine.mp4", "my own")
    shared = [
        ((sound, "--faces"), "--faces needs a picture"),
        ((sound, "--cut-banner"), "--cut-banner needs a picture"),
        ((clip, "--face-model", mine), "--face-model goes with --faces"),
        ((clip, "--faces", "--face-model", mine), "the face model" if find_spec("onnxruntime") else "onnxruntime"),
    ]
    for command, (arguments, message) in [
        *(("live", each) for each in shared),
        *(("predict", each) for each in shared),
        ("predict", ((clip, "--faces", "--boxes", mine), "give either")),
        ("predict", ((clip, "--start", 1), "give --video")),
        ("predict", ((clip, "--video", "f.png"), "--video f.png: give a name that ends in .mp4")),
        ("predict", ((clip, "--video", mine), "so it is left alone; move it, or choose another --video")),
        ("predict", ((clip, "--video", "a.wav/f.mp4"), "a.wav: is not a folder")),
        ("predict", ((clip, "--video", "f.mp4", "--start", 9), "--start 9: my_clip ends at 5 s")),
        ("predict", ((clip, "--video", "f.mp4", "--start", 2, "--stop", 1), "after the start")),
        ("predict", ((clip, "--video", "f.mp4", "--stop", "nan"), "--stop nan")),
    ]:
        result = run("heads", command, fitted, *arguments)
        assert (result.status, message.lower() in result.err.lower()) == (1, True), result.err
    assert sorted(Path().iterdir()) == [sound, mine] and mine.read_text() == "my own\n"
