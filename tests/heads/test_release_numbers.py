"""Every fusion, option and counterfactual still gives the numbers of release d9feb76.

The expected numbers come from that release's code, and are never made again from newer code. They were written by

    PYTHONPATH=RELEASE python tests/heads/test_release_numbers.py CACHE > tests/released/head-numbers.json

where CACHE is what `write_talks` writes. The features are synthetic, so the numbers say nothing about accuracy.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import heads
from heads.fusions import FUSIONS
from heads.models import egospeak, fused, parts, people
from tests.support.paths import RELEASED

EXPECTED = RELEASED / "head-numbers.json"
FITS = {
    name: {"fusion": name, "history": row.history and (10 if row.history > 30 else 1)} for name, row in FUSIONS.items()
}
FITS |= {
    "gated": {"fusion": "sva", "gated": True, "calibrate": True},
    "held": {"fusion": "global+audio", "hold": True, "layers": 2, "audio_delay": 0.4},
    "folds": {"fusion": "audio", "folds": 2},
    "balanced": {"fusion": "tracks", "history": 1, "loss": "bce", "asd_weight": 1, "label_rule": "any"},
    "streamed": {"fusion": "tsva", "memory": 1e-4},
}
CHANGES = [("tracks", kind) for kind in ("rename", "break", "shift", "remove", "jitter", "fragment", "switch")]
CHANGES += [("pooled", "jitter"), ("pooled", "dropout")]


def write_talks(root):
    from tests.support.planted import talking, write_cache

    sizes = {"train": 70, "dev": 130, "test": 110}
    return write_cache(root, {split: (split, *talking([len(split), 0], cutoffs)) for split, cutoffs in sizes.items()})


def shrink(patch):
    """Narrow heads are quick. Dropout is off because its random numbers differ between kinds of CPU."""
    for module, sizes in {
        egospeak: {"WIDE": 32, "NARROW": 16, "ATTENTION_HEADS": 2, "DROPOUT": 0},
        fused: {"GLOBAL_WIDTH": 32, "LOCAL_WIDTH": 16, "HIDDEN_WIDTH": 32, "DROPOUT": 0},
        parts: {"LOCAL_WIDTH": 16},
        people: {"LOCAL_WIDTH": 16},
    }.items():
        for name, size in sizes.items():
            patch.setattr(module, name, size)


def measure(cache, folder):
    """Forecasts, which barely depend on the CPU, and scores, which move when two forecasts swap places."""
    runs = {}
    for name, options in FITS.items():
        execution = heads.Execution(device="cpu", progress=False, memory=options.get("memory", 8))
        given = {key: value for key, value in options.items() if key != "memory"}
        settings = heads.Settings(seeds=[0], epochs=1, lr=3e-3, **given)
        runs[name] = heads.fit(cache, settings, folder / name, execution=execution)
    for name, kind in CHANGES:
        out, execution = folder / f"{name}-{kind}", heads.Execution(device="cpu", progress=False)
        amount = 0.5 if kind in ("fragment", "switch") else None
        runs[out.name] = heads.evaluate(runs[name], cache, out, counterfactual=kind, amount=amount, execution=execution)
    forecasts = {name: run.predictions(0)["p_wearer"].to_numpy()[::181].tolist() for name, run in runs.items()}
    forecasts["thresholds"] = list(runs["gated"].thresholds["0"].values())
    scores = {name: [run.metrics["mean_map"]] for name, run in runs.items()}
    difference = heads.compare(runs["audio"], runs["sva"], resamples=100).measures["mean_map"]
    scores["comparison"] = [difference.a, difference.b, difference.difference]
    return {"forecasts": forecasts, "scores": scores}


def test_the_heads_give_the_release_s_numbers(monkeypatch, tmp_path):
    shrink(monkeypatch)
    found, expected = measure(write_talks(tmp_path / "cache"), tmp_path), json.loads(EXPECTED.read_text())
    for kind, tolerance in (("forecasts", 2e-5), ("scores", 0.05)):
        for name, values in expected[kind].items():
            np.testing.assert_allclose(
                np.array(found[kind][name], float), np.array(values, float), 0, tolerance, err_msg=name
            )


if __name__ == "__main__":
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as scratch:
        shrink(patch)
        numbers = json.dumps(measure(sys.argv[1], Path(scratch)))
        print(json.dumps(json.loads(numbers, parse_float=lambda text: round(float(text), 7))).replace("], ", "],\n"))
