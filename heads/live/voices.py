"""Runs whose head reads only who spoke when. On new media, the `voices` encoder tells them that."""

from dataclasses import replace

from egocache import Stream, voices_stream
from egocache.channels import SIDES
from heads.runs.run import Run
from heads.runs.weights import require_same_streams

BASELINE = "is a baseline that knows only when people spoke, and hears neither words nor tone"
ONE_MICROPHONE = (
    "ONE MICROPHONE can't say who the wearer is, so this forecasts only speech against silence, and gives no action."
)


def reads_only_voices(run: Run) -> bool:
    return run.settings.row.can_hear and not run.settings.arrays


def on_voices(run: Run) -> Run:
    """The run as it is used on media. If it learnt from labels, the detector stands in for them."""
    return replace(run, settings=run.settings.hearing(True)) if reads_only_voices(run) else run


def stream_for(run: Run, one_microphone: bool) -> Stream:
    trained_on = run.record.stream("audio")
    if trained_on:
        require_same_streams(run, {"audio": voices_stream(trained_on.channels)}, "this installation", quietly=True)
    return voices_stream(1 if one_microphone else SIDES)
