"""`--boxes detect`, with the real detector on a real face."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import egocache
import heads
from egocache import EgocacheError, Inputs, Settings
from egocache.faces import offline
from egocache.features.origin import find_origin
from heads.runs.caveats import caveats
from tests.support.commands import SMALL, assert_same_arrays, extract, fit, run, summary
from tests.support.ego4d_files import TRAIN, busy_clip, write_labels
from tests.support.face_films import LABELS, frames
from tests.support.media_files import write_media, write_text


@pytest.fixture
def model(data):
    pytest.importorskip("onnxruntime")
    return data / "models" / "face_detection_yunet_2023mar.onnx"


@pytest.fixture
def looked_at(monkeypatch):
    """The recordings that the real tracker is run on. It is interrupted at one called "stop", the first time."""
    ids, track_faces = [], offline.track_faces

    def counting(recording, model):
        ids.append(recording.id)
        if ids[-1] == "stop" and ids.count("stop") == 1:
            raise KeyboardInterrupt
        return track_faces(recording, model)

    monkeypatch.setattr(offline, "track_faces", counting)
    return ids


def described(model, *names, lefts=range(40, 100, 5)):
    Path("raw").mkdir(exist_ok=True)
    rows = [
        {"video": write_media(f"raw/{name}.mkv", frames(lefts)), "labels": [(0, 0, 0.5), (1, 0.6, 1)], "wearer": 0}
        | {"split": "test" if name == "test" else "train"}
        for name in names
    ]
    return Inputs(recordings=rows, boxes="detect", face_model=model)


def test_faces_are_found_once_and_equal_those_of_a_box_file(model, looked_at):
    inputs = described(model, "a")
    assert "to detect" in egocache.extract(inputs, Settings(**SMALL), "cache", dry_run=True).overview
    assert looked_at == []
    cache = extract(inputs, "cache")
    own = cache.recordings["a"]
    assert (own.read("person_valid").tolist(), own.wearer, own.pooling) == ([[True]] * 2, 1, "boxes")
    assert list(Path("raw").iterdir()) == [Path("raw/a.mkv")]

    plain = Inputs(recordings=inputs.recordings)
    assert summary(replace(inputs, face_model=None), "cache").extracted == 0
    with pytest.raises(EgocacheError, match=r"nothing\.onnx"):  # although no face is left to find
        summary(replace(inputs, face_model="nothing.onnx"), "cache")
    assert all(check.passed for check in egocache.audit("cache", plain, samples=1))
    again, dataset = find_origin(plain, cache)  # as tuning extracts its second cache
    assert_same_arrays(extract(again, "tuned"), cache)
    assert looked_at == ["a"]

    offline.write_boxes("boxes.csv", dataset.recordings[0], offline.find_boxes(dataset.recordings[0], model))
    filed = extract(Inputs(recordings=[inputs.recordings[0] | {"boxes": "boxes.csv", "box_unit": "pixels"}]), "filed")
    assert filed.recordings["a"].boxes_id == own.boxes_id
    assert [name for name, each in cache.streams.items() if each.id != filed.streams[name].id] == ["people"]
    with pytest.raises(EgocacheError, match=r"people\.boxes: 'detect' in the cache, None now"):
        extract(plain, "cache")


def test_a_changed_video_is_searched_again_and_its_past_is_the_same(model, looked_at):
    before = extract(described(model, "a"), "cache").recordings["a"].boxes()
    changed = described(model, "a", lefts=[*range(40, 70, 5), *[None] * 6])
    with pytest.raises(EgocacheError, match="other media"):
        egocache.audit("cache", changed, samples=1)
    after = extract(changed, "cache").recordings["a"].boxes()
    assert looked_at == ["a", "a"]
    assert 0 < len(after["x1"]) < len(before["x1"])
    for column, values in after.items():
        np.testing.assert_array_equal(values, before[column][before["time_us"] < 600_000])


def test_an_interrupted_search_keeps_the_recordings_that_were_done(model, looked_at, monkeypatch):
    monkeypatch.setenv("EGOCACHE_HOME", str(Path("home").absolute()))
    inputs = described(model, "a", "stop")
    with pytest.raises(KeyboardInterrupt):
        egocache.extract(inputs, LABELS, "cache")
    egocache.extract(inputs, LABELS, "cache")
    recalled, found = egocache.open_cache("cache").recordings.values()
    assert (looked_at, recalled.boxes_id) == (["a", "stop", "stop"], found.boxes_id)


def test_easycom_needs_no_box_files_and_the_faces_in_its_banner_are_not_found(model, sample_copy):
    for path in {*sample_copy.glob("Main/*/Session_[45]/*"), *sample_copy.glob("Main/*Boxes/*/*")}:
        path.unlink()
    (video,) = sample_copy.glob("Main/Video_Compressed/*/*.mp4")
    write_media(video, frames([5] * 5 + [180] * 5, 192 + 80), codec="libx264")
    flags = "--dataset", "easycom", "--root", sample_copy, "--boxes", "detect", "--face-model", model
    assert run("egocache", "extract", *flags, "--labels-only", "--out", "cache").status == 0
    (own,) = egocache.open_cache("cache").recordings.values()
    boxes = own.boxes()
    assert (boxes["time_us"].min(), set(boxes["person"])) == (500_000, {0})
    assert 100 < boxes["x1"].min() < boxes["x2"].max() < 170
    assert 0 not in {own.wearer, *(said.person for said in own.speech())}


def test_ego4d_s_own_boxes_give_way(model):
    for folder in ("clips", "annotations"):
        Path("ego4d", folder).mkdir(parents=True)
    write_media(f"ego4d/clips/{TRAIN[0]}.mp4", frames([40] * 20), codec="libx264")
    write_labels("ego4d/annotations/av_train.json", busy_clip())
    egocache.extract(Inputs(dataset="ego4d", root="ego4d", boxes="detect", face_model=model), LABELS, "cache")
    (own,) = egocache.open_cache("cache").recordings.values()
    assert (set(own.boxes()["person"]), own.wearer, [said.person for said in own.speech()]) == ({0}, 1, [1, -1, 2])


def test_a_cache_without_a_face_trains_and_says_so(model, narrow):
    cache = extract(described(model, "train", "test", lefts=[None] * 12), "cache")
    assert not cache.recordings["test"].read("pooled_valid").any()
    assert json.loads(run("egocache", "info", "cache", "--json").out)["splits"]["test"]["boxes"]["coverage"] == 0
    assert any(each.startswith("NO FACES") for each in caveats([fit(cache, fusion="tracks", epochs=1)]))


def test_a_study_s_plan_detects_nothing_and_only_people_get_another_cache(model, looked_at):
    inputs = replace(described(model, "train", "test"), boxes=None)
    recipe = write_text("r.toml", "[arms.A]", 'backbone = "tiny"', 'fusion = "tracks"', 'boxes = "detect"')
    planned = heads.run_study(recipe, inputs, dry_run=True)
    assert [(Path(task.name).name, task.task) for task in planned.tasks[:2]] == [
        ("recordings-tiny", "extract audio, global"),
        ("recordings-tiny-boxes-detect", "find faces, and extract people"),
    ]
    assert looked_at == []
    for boxes, cause in (('boxes = "../x"', "choose from face, head, detect"), ("", "--face-model: no arm")):
        with pytest.raises(EgocacheError, match=cause):
            heads.run_study(write_text("r.toml", "[arms.A]", 'fusion = "tracks"', boxes), inputs, dry_run=True)


def test_mistakes_are_refused_before_any_work(model, data):
    inputs = described(model, "a")
    for wrong, cause in (
        (replace(inputs, boxes=None), "--face-model goes with --boxes detect"),
        (replace(inputs, face_model="raw/a.mkv"), "a.mkv: is damaged, or is another model"),
        (replace(inputs, recordings=[{"audio": data / "media/mono_8k.wav"}]), "no recording of recordings has video"),
    ):
        with pytest.raises(EgocacheError, match=cause):
            egocache.extract(wrong, LABELS, "cache", dry_run=True)
