"""The usual ways of storing a microphone for each person, an eye tracker's folder, and files of any extension."""

import random
import shutil
import zlib
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from egocache import EgocacheError
from egocache.preparing.pairing import Pairing
from tests.support.headsets import RATE, read_clip
from tests.support.media_files import noise_frames, noise_wav, write_media, write_text, write_wav
from tests.support.raw_folders import column, fill, prepare


def write(names):
    """A name may end in a colon and the file's seconds. The default is 1."""
    for entry in names.split("|"):
        name, _, seconds = entry.partition(":")
        path = Path("raw", name if name.endswith(".mkv") else f"{name}.wav")
        path.parent.mkdir(parents=True, exist_ok=True)
        seed = zlib.crc32(name.encode())
        if path.suffix == ".mkv":
            write_media(path, noise_frames(int(seconds or 1), seed, (8, 8)))
        else:
            noise_wav(path, int(seconds or 1), 1000, seed)


def paired(source="raw"):
    """Each recording as its name, its columns and its people."""
    recordings = Pairing(Path(source), microphones=True).recordings
    assert not any(recording.doubt for recording in recordings)
    return sorted(f"{'+'.join([one.name, *one.files])}:{','.join(sorted(one.microphones))}" for one in recordings)


LAYOUTS = {
    "lunch_Ann Lee|lunch_Bo Kim": "lunch:Ann Lee,Bo Kim",
    "lunch_Ann Lee|lunch_Bo Lee|lunch_Ann Kim": "lunch:Ann Kim,Ann Lee,Bo Lee",
    "lunch - Ann Lee|lunch - Bo:3": "lunch:Ann Lee,Bo",
    "lunch-Ann-Lee|lunch-Bo-Kim|lunch-Cy": "lunch:Ann-Lee,Bo-Kim,Cy",
    "team lunch Ann Lee|team lunch Bo Kim": "team lunch:Ann Lee,Bo Kim",
    "lunch_Mary-Jane|lunch_Bo": "lunch:Bo,Mary-Jane",
    "Ann Lee - lunch|Bo Kim - lunch": "lunch:Ann Lee,Bo Kim",
    "lunch_Ann|lunch_Bo|tea_Ann|tea_Bo": "lunch:Ann,Bo|tea:Ann,Bo",
    "lunch_Ann|lunch_Bo|tea_Cy|tea_Di": "lunch:Ann,Bo|tea:Cy,Di",
    "Ann_lunch|Bo_lunch|Cy_tea|Di_tea": "lunch:Ann,Bo|tea:Cy,Di",
    "Ann_lunch|Bo_lunch|Ann_tea:4|Bo_tea:4": "lunch:Ann,Bo|tea:Ann,Bo",
    "p01_lunch|p02_lunch|p01_tea|p02_tea": "lunch:p01,p02|tea:p01,p02",
    "ann-ep1|bo-ep1|ann-ep2|bo-ep2": "ep1:ann,bo|ep2:ann,bo",
    "ann_ep_1|bo_ep_1|ann_ep_2|bo_ep_2": "ep_1:ann,bo|ep_2:ann,bo",
    "ann 2026-03-02|bo 2026-03-02|ann 2026-03-09|bo 2026-03-09": "2026-03-02:ann,bo|2026-03-09:ann,bo",
    "rs_ann_raw_0041|rs_bo_raw_0041|rs_ann_raw_0042|rs_bo_raw_0042": "rs_raw_0041:ann,bo|rs_raw_0042:ann,bo",
    "s_1_Ann|s_1_Bo|s_2_Cy|s_2_Di": "s_1:Ann,Bo|s_2:Cy,Di",
    "call_1|call_2|meeting_1|meeting_2": "call:1,2|meeting:1,2",
    "talk_Ann_part1|talk_Bo_part1|talk_Ann_part2|talk_Bo_part2": "talk_part1:Ann,Bo|talk_part2:Ann,Bo",
    "lunch.mkv|Ann Lee_lunch|Bo-lunch": "lunch+video:Ann Lee,Bo",
    "lunch|lunch_Ann|lunch_Bo": "lunch+audio:Ann,Bo",
    "lunch_mix|lunch_Ann|lunch_Bo": "lunch+audio:Ann,Bo",
    "lunch/Ann|lunch/Bo|tea/Ann|tea/Bo": "lunch:Ann,Bo|tea:Ann,Bo",
    "lunch/Ann Lee|lunch/Bo Lee|lunch/Cy Kim": "lunch:Ann Lee,Bo Lee,Cy Kim",
    "lunch/lunch|lunch/Ann|lunch/Bo": "lunch+audio:Ann,Bo",
    "lunch.mkv|lunch/Ann|lunch/Bo:3": "lunch+video:Ann,Bo",
    "lunch/camera.mkv|lunch/mic_1|lunch/mic_2": "camera+video:1,2",
    "lunch/camera.mkv|lunch/tracks/Ann|lunch/tracks/Bo": "camera+video:Ann,Bo",
    "lunch/audio/Ann|lunch/audio/Bo|tea/audio/Ann|tea/audio/Bo": "lunch:Ann,Bo|tea:Ann,Bo",
    "ann/lunch|bo/lunch|ann/tea:4|bo/tea:4": "lunch:ann,bo|tea:ann,bo",
    "lunch.mkv|ann/lunch|bo/lunch": "lunch+video:ann,bo",
    "craig-x/1-ann_0|craig-x/2-bo_0:4|craig-x/3-cy": "craig-x:ann_0,bo_0,cy",
    "craig-x/1-ann_0|craig-x/2-bo_0": "craig-x:ann_0,bo_0",
    "z/zoom_0.mkv|z/audio_only|z/Audio Record/audio_only_167_Ann Lee|z/Audio Record/audio_only_168_Bo:3": (
        "zoom_0+video+audio:Ann Lee,Bo"
    ),
    "video155.mkv|video255.mkv|Audio Record/audioAnn1155|Audio Record/audioBo2155|Audio Record/audioBo1255": (
        "video155+video:Ann,Bo|video255+video:Bo"
    ),
    "Ann_lunch|Bo_lunch|walk": "lunch:Ann,Bo|walk+audio:",
    "lunch/Ann Lee|lunch/Bo Lee|lunch/Cy Kim|lunch/Di Kim": "lunch:Ann Lee,Bo Lee,Cy Kim,Di Kim",
    "Lunch Ann|Lunch Bo|Tea Ann|Tea Bo": "Lunch:Ann,Bo|Tea:Ann,Bo",
    "ES2004a.Headset-0|ES2004a.Headset-1|ES2004b.Headset-0|ES2004b.Headset-1": (
        "ES2004a.Headset:0,1|ES2004b.Headset:0,1"
    ),
    "lunch_Ann|lunch_Bo|Cy_lunch": "lunch:Ann,Bo,Cy",
    "lunch_Ann|lunch_Bo|lunch_2_Ann|lunch_2_Bo": "lunch:Ann,Bo|lunch_2:Ann,Bo",
    "lunch.mkv|lunch_Ann|lunch_Bo|lunch_2_Ann|lunch_2_Bo": "lunch+video:Ann,Bo|lunch_2:Ann,Bo",
    "lunch.mkv|lunch_1_Ann|lunch_2_Bo": "lunch+video:1_Ann,2_Bo",
    "a/lunch_Ann|a/lunch_Bo|b/lunch_Cy|b/lunch_Di|c/lunch_Ed": "lunch:Ann,Bo|lunch:Cy,Di|lunch_Ed+audio:",
    "ann_ep1|bo_ep1:3": "ep1:ann,bo",
    "z/audio155|z/Audio Record/audioP011155|z/Audio Record/audioP022155": "audio155+audio:P01,P02",
    "z/Audio Record/audioAnn11555000111|z/Audio Record/audioBo21555000111": "z:Ann,Bo",
    "GMT20260302-100000_R_640x360.mkv|GMT20260302-100000_R|GMT20260302-100000_R_a1|GMT20260302-100000_R_a2": (
        "GMT20260302-100000_R_640x360+video+audio:a1,a2"
    ),
    # These are nobody's microphones.
    "lunch_Ann|tea_Ann:4": "lunch_Ann+audio:|tea_Ann+audio:",
    "smith/lunch|smith/tea:4": "lunch+audio:|tea+audio:",
    "talk_part1|talk_part2": "talk_part1+audio:|talk_part2+audio:",
    "ann_ep1|ann_ep2": "ann_ep1+audio:|ann_ep2+audio:",
}


@pytest.mark.parametrize("names", LAYOUTS)
def test_microphones_are_found_however_they_are_stored(names):
    write(names)
    assert paired() == LAYOUTS[names].split("|")


@pytest.mark.parametrize("seed", range(30))
def test_lengths_show_which_part_of_a_name_is_the_person(seed):
    draw = random.Random(seed)
    form = draw.choice(["{0}_{1}", "{1}_{0}", "{1} - {0}", "{0}-{1}", "{1} {0}", "{0}/{1}", "{1}/{0}", "x_{1}_{0}"])
    expected = set()
    for number, session in enumerate(draw.sample(["lunch", "walk", "ep7", "board game"], 3)):
        people = draw.sample(["Ann Lee", "Bo", "Mary-Jane", "Zoë"], draw.choice([2, 3]))
        names = [form.format(session, person) for person in people]
        write("|".join(f"{name}:{1 + 2 * number}" for name in names))
        expected.add(frozenset(Path("raw", f"{name}.wav") for name in names))
    recordings = Pairing(Path("raw"), microphones=True).recordings
    assert {frozenset(recording.microphones.values()) for recording in recordings} == expected


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("lunch_Ann_Lee|lunch_Ann_Kim|lunch_Bo_Ray", "lunch_Bo_Ray.wav is as long"),
        ("lunch_Ann_Lee|lunch_Ann_Kim|lunch_Bo|lunch_Cy", "lunch_Bo.wav is as long"),
        ("a/camera.mkv|a/Ann:4|a/Bo:4", "lack the name, length and sound"),
        ("video15.mkv|Audio Record/audioAnn115|Audio Record/audioAnn215", "both seem to be the microphone of Ann"),
        ("a.mkv|b.mkv|Audio Record/audioAnn115|Audio Record/audioBo215", "doesn't say which recording"),
    ],
)
def test_microphones_that_can_t_be_placed_are_a_fault(names, cause):
    pytest.importorskip("onnxruntime")
    if not find_spec("silero_vad"):
        pytest.skip("needs silero-vad, from the `labels` extra")
    write(names)
    done = prepare(labels="files")
    assert not done.recordings
    assert cause in " ".join(done.faults.values())


@pytest.mark.parametrize(
    ("folder", "expected"),
    [
        ("per-speaker-exports", ["video1555000111+video+audio:AnnLee,BoKim"]),
        ("person-before-session", ["riverside_raw-audio_ep41:ann,bo", "riverside_raw-audio_ep42:ann,bo"]),
        ("two-word-names", ["lunch:Ann Lee,Bo Kim"]),
        ("unlisted-extension", ["sw0001+audio:"]),
        ("eye-tracker-folder", ["world+video+audio:"] * 2),
    ],
)
def test_real_exports(data, folder, expected):
    assert paired(data / "folders" / folder / "raw") == expected


@pytest.mark.parametrize(
    ("form", "cut"),
    [("{1}_{0}", 0), ("{0}_{1}", 0), ("{1}/{0}", 0), ("{0}/{1}", 0), ("{0}/{1}", 2), ("{1}_{0}", 2)],
)
def test_where_names_and_lengths_don_t_decide_the_sound_does(data, form, cut):
    clips = sorted((data / "ami" / "headsets").glob("*.flac"))
    for number, session in enumerate(("lunch", "tea")):
        samples, _ = read_clip(clips[number])
        for channel, person in enumerate(("ann", "bo")):
            path = Path("raw", f"{form.format(session, person)}.wav")
            path.parent.mkdir(parents=True, exist_ok=True)
            seconds = 9 - cut * (channel != number)
            write_wav(path, samples[: seconds * RATE, channel].copy(), RATE)
    assert paired() == ["lunch:ann,bo", "tea:ann,bo"]


def test_files_with_labels_of_their_own_are_not_microphones():
    fill("lunch.wav", "lunch.rttm", "tea.wav", "tea.rttm")
    assert paired() == ["lunch+audio+labels:", "tea+audio+labels:"]


@pytest.mark.parametrize(
    "names",
    [
        "ann_lunch|bo_lunch",
        "lunch_Ann|lunch_Bo",
        "1-ann|2-bo:3",
        "ann-x.mkv|bo-x.mkv",
        "r_ann_raw-audio_ep1|r_bo_raw-audio_ep1|r_ann_raw-synced-video_ep1.mkv",
    ],
)
def test_one_conversation_s_files_share_a_group_when_no_labels_are_made(names):
    write(f"{names}|other/walk")
    groups = column(prepare(), "group")
    assert len(groups) == len(names.split("|")) + 1
    assert len(set(groups.values())) == 2


@pytest.mark.parametrize(
    ("scene", "others"),
    [
        ("world", "eye0|eye1|exports/000/world"),
        ("PI world v1 ps1", "PI left v1 ps1|PI right v1 ps1"),
        ("Neon Scene Camera v1 ps1", "Neon Sensor Module v1 ps1"),
        ("fullstream", "eyesstream"),
        ("eye_contact", "left_eye|p1_eye_right"),
    ],
)
def test_an_eye_tracker_s_folder_is_one_recording(scene, others):
    for session in ("000", "001"):
        write("|".join(f"{session}/{name}.mkv" for name in (scene, *others.split("|"))) + f"|{session}/audio")
    done = prepare()
    assert list(column(done, "video").values()) == [f"000/{scene}.mkv", f"001/{scene}.mkv"]
    assert list(column(done, "audio").values()) == ["000/audio.wav", "001/audio.wav"]
    assert len(done.left_out) == 2 * len(others.split("|"))


def test_media_is_known_by_its_content_and_other_files_are_left_out():
    fill("lunch.wav", "walk.wav", "tea.mkv", "chess.mkv")
    for old, new in (("lunch.wav", "lunch.rec"), ("walk.wav", "walk"), ("tea.mkv", "tea.cam")):
        Path("raw", old).rename(Path("raw", new))
    shutil.copy("raw/chess.mkv", "raw/chess.bak")
    Image.new("RGB", (16, 16)).save("raw/cover.thm", "JPEG")
    np.save("raw/times.npy", np.arange(9000.0))
    write_text("raw/playback.m3u", "lunch.rec")
    others = ["noise.dat", "noise.raw", "noise.bin", "noise.pldata", "noise.yuv"]
    for name in others:
        Path("raw", name).write_bytes(random.Random(name).randbytes(50_000))
    done = prepare()
    media = {cells.get("video") or cells["audio"] for cells in done.recordings.values()}
    assert media == {f"../raw/{name}" for name in ("lunch.rec", "walk", "tea.cam", "chess.mkv")}
    assert {Path(path).name for path in done.left_out} == {
        "chess.bak",
        "cover.thm",
        "times.npy",
        "playback.m3u",
        *others,
    }
    assert done.faults == {}


def test_a_column_that_the_user_adds_is_kept():
    fill("lunch.mkv")
    prepare()
    manifest = Path("study/manifest.csv")
    header, row = manifest.read_text().splitlines()
    write_text(manifest, f"{header},rotate", f"{row},90")
    fill("lunch.rttm", "walk.mkv")
    assert column(prepare(), "rotate") == {"lunch": "90", "walk": ""}


def test_a_label_table_is_known_by_any_heading_that_extract_takes():
    fill("lunch.wav", "walk.wav")
    write_text("raw/lunch.csv", "speaker_id,begin,stop", "Ann,0.1,0.4")
    write_text("raw/walk.csv", "speaker,start,text", "Ann,0.1,Hello")
    done = prepare()
    assert column(done, "labels") == {"lunch": "lunch.csv", "walk": ""}
    assert "lacks end" in done.left_out["raw/walk.csv"]


def test_a_folder_of_raw_sound_is_refused_with_the_cause():
    Path("raw").mkdir()
    Path("raw/call.pcm").write_bytes(bytes(16_000))
    with pytest.raises(EgocacheError, match=r"call\.pcm: is raw sound, which doesn't state its rate"):
        prepare()
