"""Scores a timing run on two-channel clips, beside the detector that it reads and beside itself on the true labels."""

import numpy as np

import egocache
import heads


def both_ways(clips, split="test"):
    """A manifest's rows, with each channel as the wearer in turn. A clip's RTTM calls its speakers 1 and 2."""
    return [
        {
            "id": f"{clip.stem}-{wearer}",
            "audio": str(clip),
            "labels": str(clip.with_suffix(".rttm")),
            "wearer": wearer,
            "channel": channel,
            "split": split,
            "group": clip.stem,
        }
        for clip in clips
        for wearer, channel in (("1", "1,2"), ("2", "2,1"))
    ]


def held_detector(cache, out):
    """The run that forecasts the detector's last bin at every horizon."""
    pairs = heads.pairs(cache).to_pydict()
    rows = {name: recording.read("audio") for name, recording in egocache.open_cache(cache).recordings.items()}
    last = [rows[name][round(time * 5) - 1] for name, time in zip(pairs["recording"], pairs["time"], strict=True)]
    wearer, others = np.array(last, float).T
    scores = {"p_wearer": wearer, "p_others": others, "p_background": (1 - wearer) * (1 - others)}
    return heads.score(pairs | scores, cache, out, fixed=True)


def runs_on_clips(run, clips, folder):
    inputs = egocache.Inputs(recordings=both_ways(clips))
    quietly = egocache.Execution(progress=False)
    egocache.extract(inputs, egocache.Settings(audio_encoder="voices"), folder / "voices", execution=quietly)
    egocache.extract(inputs, egocache.Settings(labels_only=True), folder / "labels", execution=quietly)
    return {
        "held": held_detector(folder / "voices", folder / "held"),
        "detector": heads.evaluate(run, folder / "voices", folder / "on-voices"),
        "labels": heads.evaluate(run, folder / "labels", folder / "on-labels", wearer="labelled"),
    }
