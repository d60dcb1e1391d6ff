"""Ordinary files from other programs, through the command."""

from pathlib import Path

import numpy as np
import pytest

import egocache
from tests.support.commands import SMALL_FLAGS, run
from tests.support.flashes import decode, flashes

OUTCOMES = {  # the exit status, and what the user is told
    "tsv-open-quote": (1, "q.tsv, line 4: opens a quote"),
    "blank-speaker": (0, "names no speaker in 1 row"),
    "csv-milliseconds": (1, "They look like milliseconds, not seconds"),
    "rttm-other-recording": (0, "says that it is for 'monday', but it is used for 'tuesday'"),
    "vtc-speech-class": (0, "the speaker 'SPEECH' covers nearly all"),
    "textgrid-item-bracket": (0, "took the tiers A, B"),
    "group-no-break-space": (0, "digital silence"),
    "boxes-fractions": (1, "They look like fractions"),
    "boxes-frame-numbers": (1, "They look like frame numbers"),
    "boxes-larger-picture": (1, "reach 450 x 300, and their picture is taken to be 160 x 120"),
    "second-audio-track": (0, "only the first of its 2 audio tracks"),
    "antiphase-stereo": (0, "Choose one with the manifest's `channel`"),
    "wav-header-too-short": (1, "declares 2.0 s, but about 4.0 s more follow"),
    "webm-clock-restarts": (1, "its clock restarts after 6.0 s"),
    "ogg-empty-last-page": (0, ""),
    "rare-colour-matrix": (1, "cs10.mp4: FFmpeg can't convert its colours"),
}


@pytest.mark.parametrize("name", OUTCOMES)
def test_the_user_is_told(data, name):
    result = run(
        "egocache", "extract", "--manifest", data / "cases" / name / "manifest.csv", *SMALL_FLAGS, "--out", "c"
    )
    assert (result.status, OUTCOMES[name][1] in result.err) == (OUTCOMES[name][0], True), result.err
    if not result.status:
        assert egocache.verify(Path("c")) == []
        (recording,) = egocache.open_cache("c").recordings.values()
        assert recording.wearer is None or len(recording.speech()) == (20 if name.startswith("vtc") else 10)
        assert recording.read("audio_valid").sum() == recording.cutoffs >= 26


def test_a_camcorder_s_flash_meets_its_wav_s_click(data):
    _, blocks = decode(*(data / "cases/camcorder-and-wav" / name for name in ("cam.m2ts", "cam.wav")))
    loudness = np.abs(np.concatenate([block.samples for block in blocks]))
    assert (flashes(blocks)[0], round(np.argmax(loudness > loudness.max() / 2) / 16_000, 2)) == (4, 2)


def test_hdr_comes_out_near_its_standard_range_colours(data):
    frames = decode(path := data / "cases/hdr/hlg.mov")[1][0].frames
    expected = [(200, 40, 40), (40, 200, 40), (224, 172, 140), (235, 235, 235)]
    assert np.abs(frames[0, 64, 32::64].astype(int) - expected).max() < 20
    assert np.array_equal(next(iter(egocache.LiveSource(path))).picture(), frames[0])


def test_anamorphic_and_mirrored_pictures(data):
    assert decode(data / "cases/anamorphic/sar.mp4")[0].picture == (128, 341)
    frame = decode(data / "cases/mirrored/hflip.mp4")[1][0].frames[0]
    assert (frame[32::64, 64::128].mean(2) > 128).tolist() == [[False, True], [False, False]]


def test_live_use_reads_an_ogg_with_an_empty_last_page(data):
    pieces = list(egocache.LiveSource(data / "cases/ogg-empty-last-page/vorbis-eos.ogg"))
    assert int(5 * pieces[-1].end) == 26
