"""`egocache view`, judged by decoding what it writes."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

import egocache
from egocache import EgocacheError, Inputs, Settings, plan
from egocache.constants import CLASSES, HORIZONS
from egocache.datasets import read_dataset
from egocache.files.outputs import listing_beside
from egocache.media.blocks import read_blocks
from egocache.media.decoders import Decoders
from egocache.settings import frame_size_of
from egocache.viewing import canvas, film, output, timeline
from egocache.viewing.drawing import Painter, cautions
from egocache.viewing.people import People
from egocache.viewing.playback import Playback
from egocache.viewing.scene import Forecasts, open_scene
from heads.labels import targets
from tests.support.commands import extract, run
from tests.support.flashes import CLICK_MS, FLASH_MS, click, flash, noise, write
from tests.support.media_files import grey, noise_frames, noise_wav, write_media, write_text


def described(**columns):
    return Inputs(recordings=[{"id": "clip", **columns}])


def labels_of(inputs, out="cache"):
    assert egocache.extract(inputs, Settings(labels_only=True), out).faults == {}
    return egocache.open_cache(out)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """A click, a flash, and the wearer's speech from the click on. Bo has a box on the flash alone."""
    folder = tmp_path_factory.mktemp("clip")
    video = write_media(folder / "v.mkv", flash(), click())
    labels, boxes = [("Ann", CLICK_MS / 1000, 3.0), ("Bo", 0.4, 1.0)], [(FLASH_MS / 1000, "Bo", 16, 9, 48, 27)]
    inputs = described(video=video, labels=labels, boxes=boxes, wearer="Ann")
    return extract(inputs, folder / "cache", context=2), inputs


class Parts:
    """Where the parts of a picture lie."""

    def __init__(self, cache, inputs, name="clip", forecasts=None, actions=None):
        self.scene = open_scene(cache, name, inputs)
        painter = Painter(self.scene, None, range(1), range(100), Forecasts(forecasts, actions), "")
        self.lanes = {row.name: slice(top, top + row.height) for row, top in painter.timeline.rows}
        left, top, right, bottom = painter.screen
        self.screen, self.bands = np.s_[top:bottom, left:right], painter.timeline.top - timeline.BANDS + 3

    def x(self, seconds):
        """On the first page."""
        steps = len(timeline.page_of(self.scene, range(100), 0))
        return timeline.LEFT + (timeline.RIGHT - timeline.LEFT) * seconds * plan.STEPS_PER_SECOND / steps

    def columns(self, picture, lane, colour, tolerance=0):
        """The columns of the timeline that have this colour in the lane."""
        rows = self.lanes[lane] if isinstance(lane, str) else lane
        return timeline.LEFT + np.flatnonzero(has(picture[rows, timeline.LEFT :], colour, tolerance).any(0))


def has(pixels, colour, tolerance=0):
    return (np.abs(pixels.astype(int) - colour) <= tolerance).all(-1)


def still(cache, inputs, at, name="clip", **options):
    egocache.view(cache, name, inputs, "still.png", at=at, **options)
    return np.asarray(Image.open("still.png"))


def frames_of(path):
    with av.open(path) as file:
        for frame in file.decode(video=0):
            yield frame.time, frame.to_ndarray(format="rgb24")


def sound_of(path):
    """Each sample's time and value."""
    with av.open(path) as file:
        frames = list(file.decode(audio=0))
    times = [each.time + np.arange(each.samples) / each.sample_rate for each in frames]
    return np.concatenate(times), np.concatenate([each.to_ndarray()[0] for each in frames])


@pytest.mark.parametrize("start", [0, 2.2])
def test_click_flash_and_marks_coincide_in_the_film(clip, start):
    cache, inputs = clip
    assert egocache.view(cache, "clip", inputs, "f.mp4", start=start, stop=3.4)[1:] == (start, 3.4, 4)
    parts, (times, samples) = Parts(cache, inputs), sound_of("f.mp4")
    heard = start + times[np.argmax(np.abs(samples) > np.abs(samples).max() / 2)]
    assert heard == pytest.approx(CLICK_MS / 1000 + 0.004, abs=0.001)  # the model hears it 4 ms late too

    shown, flashing, boxed = [], [], []
    for time, picture in frames_of("f.mp4"):
        shown.append(now := round(start + time, 2))
        flashing += [now] * bool(picture[parts.screen].mean() > 128)
        boxed += [now] * bool(has(picture[parts.screen][::3], canvas.SPEAKERS[0], 30).sum() > 100)
        if now == 2.45:
            playhead = parts.columns(picture, slice(parts.lanes["Bo"].start, parts.lanes["Bo"].start + 2), 240, 45)
    assert shown == [round(start + n / 20, 2) for n in range(round((3.4 - start) * 20))]
    # The slot at 2.5 s is the latest for the cutoffs at 2.6, 2.8 and 3.0 s, and for no earlier one.
    assert flashing == boxed == [round(2.6 + n / 20, 2) for n in range(12)]
    assert playhead.max() == pytest.approx(parts.x(2.45), abs=1.5)

    sound, before_t = parts.lanes["sound"], parts.x(3.1)
    spike = parts.columns(picture, slice(sound.start + 12, sound.start + 14), canvas.INK, 60)
    assert spike[spike < before_t].tolist() == [pytest.approx(parts.x(CLICK_MS / 1000), abs=1.5)]
    speech = parts.columns(picture, "Ann", canvas.WEARER, 40)
    assert (speech.min(), speech.max()) == pytest.approx((parts.x(CLICK_MS / 1000), parts.x(3)), abs=2)
    thumbnail = parts.columns(picture, "frames", 255, 10)
    assert thumbnail.min() == pytest.approx(parts.x(FLASH_MS / 1000), abs=1.5)


def test_a_box_lies_where_the_cache_has_it(clip):
    screen = still(*clip, 2.6)[Parts(*clip).screen]
    rows, columns = np.nonzero(has(screen, canvas.SPEAKERS[0]))
    sides = columns.min() / screen.shape[1], columns.max() / screen.shape[1], rows.max() / screen.shape[0]
    assert sides == pytest.approx((0.25, 0.75, 0.75), abs=0.005)


@pytest.mark.parametrize(("at", "window_from"), [(1.2, 0), (3.6, 2)])
def test_the_window_and_the_horizons_move_with_t(clip, at, window_from):
    parts, picture = Parts(*clip), still(*clip, at)
    bands = {canvas.WINDOW: (window_from, at - 1), canvas.RECENT: (at - 1, at), canvas.AHEAD: (at, at + 2)}
    for colour, times in bands.items():
        found = parts.columns(picture, slice(parts.bands, parts.bands + 1), canvas.mix(colour, canvas.PAPER, 0.85))
        assert (found.min(), found.max()) == pytest.approx(tuple(map(parts.x, times)), abs=2.5)


def test_every_page_holds_the_window_and_the_horizons(sample, sample_cache):
    scene = open_scene(sample_cache, sample_cache.expected[0], Inputs(dataset="easycom", root=sample))
    for steps in (range(1, 400), range(133, 400), range(3, 4), range(277, 278)):
        for cutoff in steps:
            page = timeline.page_of(scene, steps, cutoff)
            assert page.start <= scene.reach(cutoff).window.start < cutoff + HORIZONS <= page.stop


def test_a_film_s_later_page_shows_its_own_sound():
    inputs = described(audio=write("a.wav", sounds=click(seconds=26, at=23_002)))
    parts = Parts(cache := labels_of(inputs), inputs)
    playback = Playback(parts.scene, range(50, 130))
    painted = Painter(parts.scene, playback, range(70, 130), range(200), Forecasts(None, None), "")
    picture = np.asarray([painted.paint(cutoff).image for cutoff in (70, 119, 125)][-1])
    playback.close()
    top = parts.lanes["sound"].start + 12
    assert parts.columns(picture, slice(top, top + 1), canvas.INK)[0] == pytest.approx(parts.x(23 - 20), abs=1.5)
    assert egocache.view(cache, "clip", inputs, "f.mp4", start=25.5, stop=99)[1:] == (25.4, 26, 26)


def test_changing_the_future_changes_no_pixel():
    pictures = []
    for name, change in (("same", None), ("later", 2.0), ("earlier", 1.5)):
        frames, ((_, samples),), boxes = noise_frames(3), noise(3), [(n / 2, "Bo", 8, 9, 40, 30) for n in range(6)]
        if change:
            frames = [(ms, grey(255) if ms >= 1000 * change else each) for ms, each in frames]
            samples[round(48_000 * change) :] = 30_000
            boxes = [(time, "Bo", 30, 2, 60, 20) if time >= change else (time, *rest) for time, *rest in boxes]
        inputs = described(video=write(f"{name}.mkv", frames, [(0, samples)]), boxes=boxes)
        pictures.append(still(labels_of(inputs, name), inputs, 2.0))
    assert np.array_equal(pictures[0], pictures[1]) and not np.array_equal(pictures[0], pictures[2])


def test_a_dataset_is_shown_as_it_was_extracted(sample):
    """The channel and the kind of box come from the cache, and the banner is cut."""
    made = Inputs(dataset="easycom", root=sample, channel=3, boxes="head")
    cache = extract(made, "cache", streams=["audio", "people"])
    scene = open_scene(cache, name := cache.expected[0], Inputs(dataset="easycom", root=sample))
    recording = next(each for each in read_dataset(made).recordings if each.id == name)
    size = frame_size_of(Settings(backbone="tiny", frame_tokens=8), recording.picture)
    (block,) = read_blocks(recording, range(1, 2), size, Decoders())
    playback = Playback(scene, range(10, 20))
    playback.advance(19, 10)
    playback.close()
    assert recording.video[0].banner and scene.names == recording.annotations.names
    assert np.array_equal(np.concatenate([playback.sound[step][:, 0] for step in range(10, 20)]), block.samples)
    np.testing.assert_allclose(np.array([playback.frames[slot] for slot in range(4, 8)], int), block.frames, atol=2)

    result = run("egocache", "view", "cache", name, "--root", sample, "--at", 3.3, "--json")
    assert json.loads(result.out) == {"path": f"{name}-view.png", "start": 3.2, "stop": 3.2, "length": 6}
    assert result.err == "" and cautions(scene, "")[0].startswith("Synthetic")


def test_a_cache_of_labels_is_shown_with_its_own_kind_of_box(sample):
    name = labels_of(Inputs(dataset="easycom", root=sample, channel=3, boxes="head")).expected[0]
    assert run("egocache", "view", "cache", name, "--root", sample, "--at", 3).err == ""


def test_a_model_that_takes_one_frame_a_second_is_shown_only_those(clip):
    cache, inputs = clip
    other = replace(cache, streams={"global": replace(cache.streams["global"], backbone="minicpmo")})
    scene = replace(open_scene(cache, "clip", inputs), cache=other)
    assert (scene.latest_slot(14), scene.reach(14).slots, scene.reach(14).window) == (4, [2, 4], range(5, 14))


def test_invalid_stretches_are_marked_and_their_boxes_are_not_drawn():
    frames = [(ms, grey(200)) for ms in (*range(0, 1000, 50), *range(3000, 4000, 50))]
    inputs = described(video=write("v.mkv", frames, click(start=1)), boxes=[(2.5, "Bo", 16, 9, 48, 27)])
    parts = Parts(cache := labels_of(inputs), inputs)
    for lane, times in (("frames", (2, 3)), ("sound", (0, 1))):
        found = parts.columns(still(cache, inputs, 3.6), lane, canvas.mix(canvas.INVALID, canvas.PAPER, 0.2))
        assert (found.min(), found.max()) == pytest.approx(tuple(map(parts.x, times)), abs=1.5)
    assert not still(cache, inputs, 2.6)[parts.screen][200:].any()


def test_detected_tracks_share_no_name_or_colour_with_a_speaker():
    labels, boxes = [("1", 0, 1), ("track 2", 1, 2)], [(0.5, "1", 4, 9, 24, 27), (0.5, "2", 34, 9, 54, 27)]
    files = {"video": write("v.mkv", flash(), click()), "labels": labels, "boxes": boxes, "wearer": "1"}
    inputs = described(**files, labels_by="a detector of speech", boxes_by="a detector of faces")
    parts = Parts(cache := labels_of(inputs), inputs)
    people = People(parts.scene, range(20))
    assert [each.name for each in people.lanes] == ["speaker 1", "speaker track 2"]
    assert [each.name for each in people.in_view[1]] == ["track 1", "track 2"]
    picture = still(cache, inputs, 0.6)
    assert has(picture[parts.screen], canvas.TRACK).any() and has(picture, canvas.CAUTION, 10).any()
    assert not any(has(picture[parts.screen], each.colour).any() for each in people.lanes)
    speech, faces = cautions(parts.scene, "")
    assert "machine-made, by a detector of speech" in speech and "not tied to speakers, by a detector of faces" in faces


def test_forecasts_and_actions_are_drawn_at_their_own_cutoff(clip):
    assert (targets.HORIZONS, tuple(targets.CLASSES)) == (HORIZONS, CLASSES)
    forecasts, actions = np.zeros((20, HORIZONS, 3)), ["listen"] * 20
    forecasts[4, 0, 1] = forecasts[9, 3, 1] = 1  # made at 1 s about the next step, and at 2 s about the fourth
    actions[4] = "enter"
    parts, picture = Parts(*clip, "clip", forecasts, actions), still(*clip, 2, forecasts=forecasts, actions=actions)
    top = parts.lanes["forecast"].start
    peaks = parts.columns(picture, slice(top, top + 4), canvas.WEARER)
    edges = peaks.min(), peaks[peaks < parts.x(2)].max(), peaks[peaks > parts.x(2)].min(), peaks.max()
    assert edges == pytest.approx(tuple(map(parts.x, (1, 1.2, 2.6, 2.8))), abs=2)
    entered = parts.columns(picture, "action", timeline.ACTIONS["enter"])
    assert (entered.min(), entered.max()) == pytest.approx((parts.x(1), parts.x(1.2)), abs=1.5)
    forecasts[10:], actions[10:] = 1, ["yield"] * 10
    assert np.array_equal(still(*clip, 2, forecasts=forecasts, actions=actions), picture)
    noted = still(*clip, 2, note="$x$ {y}\n" + "W" * 5000)
    assert has(noted, canvas.CAUTION, 10).any() and not has(picture, canvas.CAUTION, 10).any()


@pytest.mark.parametrize(
    ("kind", "streams", "lanes"),
    [
        ("sound", ["video", "audio"], ["sound", "speech"]),
        ("picture", ["video"], ["frames", "sound", "speech"]),
        ("labels", ["video"], [*(f"person #{n}" for n in range(7)), "everyone else"]),
    ],
)
def test_a_recording_may_lack_sound_picture_or_both(kind, streams, lanes):
    columns = {
        "sound": {"audio": noise_wav("a.wav", 1)},
        "picture": {"video": write("v.mkv", noise_frames(1, size=(64, 36)))},
        "labels": {"labels": [(f"p{n}", n / 20, 1) for n in range(12)], "length": 1},
    }[kind]
    cache = (extract if kind == "sound" else labels_of)(described(**columns), "cache")
    inputs = None if kind == "labels" else described(**columns)
    egocache.view(cache, "clip", inputs, "f.mp4", stop=0.4)
    with av.open("f.mp4") as file:
        assert ([each.type for each in file.streams], file.streams.video[0].frames) == (streams, 8)
    assert list(Parts(cache, inputs).lanes) == lanes


def test_other_media_are_refused_and_edited_labels_are_announced():
    noise_wav("a.wav", 1), write_text("a.csv", "speaker,start,end", "Ann,0.2,0.6")
    labels_of(Inputs(manifest=write_text("m.csv", "audio,labels,wearer", "a.wav,a.csv,Ann")))
    command = "egocache", "view", "cache", "a", "--out", "a.png"
    assert run(*command, "--manifest", "m.csv") == (0, "Wrote a.png: the cutoff at 1 s of a, which lasts 1 s\n", "")
    assert "give --manifest" in run(*command).err and "in place of --root" in run(*command, "--root", ".").err
    longer = write_text("longer.csv", "id,audio,labels,wearer", "a,a.wav,a.csv,Ann", "b,a.wav,lost.csv,Ann")
    assert run(*command, "--manifest", longer).err == ""
    other = write_text("other.csv", "id,audio", "b,a.wav")
    assert "other.csv: has no media for a recording 'a'" in run(*command, "--manifest", other).err
    write_text("a.csv", "speaker,start,end", "Ann,0.2,0.9")
    assert "made with other labels" in (result := run(*command, "--manifest", "m.csv")).err and result.status == 0
    before = Path("a.png").read_bytes()
    noise_wav("a.wav", 1, seed=1)
    assert "made from other media" in (result := run(*command, "--manifest", "m.csv")).err and result.status == 1
    Path("a.wav").unlink()
    assert "a.wav" in run(*command, "--manifest", "m.csv").err and Path("a.png").read_bytes() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recording": "lunch"}, "has no recording 'lunch'; it has clip"),
        ({"out": "f.gif"}, "ends in .mp4"),
        ({"start": -1}, "--start -1: give a number of seconds"),
        ({"stop": float("nan")}, "--stop nan: give a number of seconds"),
        ({"start": 4}, "--start 4: clip ends at 4 s"),
        ({"start": 1.1, "stop": 1.1}, "give a time after the start"),
        ({"stop": 0}, "give a time after the start"),
        ({"at": 1}, "--at chooses the cutoff of a still"),
        ({"out": "f.png", "at": 0.1}, "the first cutoff is at 0.2 s"),
        ({"out": "f.png", "at": 4.2}, "clip ends at 4 s"),
        ({"out": "f.png", "start": 1, "stop": 2}, "a still shows one cutoff"),
        ({"forecasts": np.zeros((19, 10, 3))}, r"needs \(20, 10, 3\)"),
        ({"forecasts": np.full((20, 10, 3), np.nan)}, "scores from 0 to 1"),
        ({"actions": ["listen"]}, "has 20 cutoffs"),
    ],
)
def test_a_bad_request_is_refused(clip, options, message):
    with pytest.raises(EgocacheError, match=message):
        egocache.view(**{"cache": clip[0], "recording": "clip", "inputs": clip[1], "out": "f.mp4"} | options)
    assert not any(Path().iterdir())


def test_a_film_has_a_default_length_and_a_limit():
    cache = labels_of(described(labels=[("Ann", 1, 900)], length=1000))
    assert egocache.view(cache, "clip", None, "f.png").start == 10
    assert film._steps("clip", 5000, None, None, None) == range(150)
    assert film._steps("clip", 5000, None, 100, None) == range(350, 500)
    with pytest.raises(EgocacheError, match=r"600\.2 s; the limit is 600 s"):
        egocache.view(cache, "clip", None, "f.mp4", start=0, stop=600.1)
    shutil.rmtree("cache/recordings/clip")
    with pytest.raises(EgocacheError, match="is unfinished in clip"):
        egocache.view("cache", "clip", None, "f.mp4")


@pytest.mark.parametrize("name", ["f.mp4", "f.PNG"])
def test_only_its_own_unchanged_file_is_replaced(clip, name):
    def view(out, stop=0.2):
        return egocache.view(clip[0], "clip", clip[1], out, stop=stop).path.read_bytes()

    first = view(path := Path("new", name))
    assert view(path, 0.4) != first and set(path.parent.iterdir()) == {path, listing_beside(path)}
    if output.is_still(path):
        Image.open(path).verify()
    Path(f"link-{name}").symlink_to(path)
    for content in (b"my film", first):
        Path(name).write_bytes(content)
        with pytest.raises(EgocacheError, match="is not a file that this command wrote"):
            view(name)
        assert Path(name).read_bytes() == content
    with pytest.raises(EgocacheError, match="is not a file that this command wrote"):
        view(f"link-{name}")
    edited = first[:100] + b"edited" + first[106:]
    path.write_bytes(edited)
    with pytest.raises(EgocacheError, match="has changes that would be lost"):
        view(path)
    assert path.read_bytes() == edited
    with pytest.raises(EgocacheError, match="is not a folder"):
        view(path / name)


def test_an_interrupt_leaves_the_earlier_film_and_nothing_else(clip):
    class Interrupting(list):
        def __getitem__(self, index):
            if index == 2:
                raise KeyboardInterrupt
            return "listen"

    egocache.view(clip[0], "clip", clip[1], "f.mp4", stop=0.2)
    before = {path.name: path.read_bytes() for path in Path().iterdir()}
    with pytest.raises(KeyboardInterrupt):
        egocache.view(clip[0], "clip", clip[1], "f.mp4", actions=Interrupting(["listen"] * 20))
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == before


def test_a_film_needs_no_torch(sample, sample_cache):
    code = "import atexit, sys, egocache.cli; atexit.register(lambda: print(*sys.modules)); egocache.cli.main()"
    command = "view", sample_cache.path, sample_cache.expected[0], "--root", sample, "--stop", "0.4"
    printed = subprocess.check_output([sys.executable, "-c", code, *command], text=True).split()
    assert printed[0] == "Wrote" and not {"torch", "transformers"} & set(printed)
