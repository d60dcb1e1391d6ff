"""What `fit`, `info`, `eval`, `compare` and `report` print."""

import json
import re
import shutil
from dataclasses import asdict, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

import egocache
import heads
from heads.reporting.terminal import describe_briefly, describe_info, describe_run
from tests.support.commands import extract, fit, run
from tests.support.paths import RELEASED

MARKS = "random_weights", "synthetic", "deployable"


def printed_json(*arguments):
    result = run("heads", *arguments, "--json")
    assert result.status == 0, result.err
    return json.loads(result.out, parse_constant=pytest.fail)


def fitting(cache, fusion="audio"):
    return "fit", "--features", cache, "--fusion", fusion, "--epochs", 1


@pytest.mark.parametrize("flags", ["--calibrate --seeds 0,1,2", "--folds 2", "--fusion persistence"])
def test_a_fit_prints_at_most_25_lines(talks, narrow, flags):
    result = run("heads", *fitting(talks), *flags.split(), "--out", "my run")
    assert (result.out + result.err).count("\n") <= 25
    assert re.search(r"This run +Prior +Best control\n(.*\n)+Verdict: Against the prior", result.out)
    assert result.out.endswith("heads eval 'my run'\nWrote my run\n")
    assert "(s)" not in result.out + result.err


def test_a_tuning_prints_at_most_25_lines_or_json(narrow):
    egocache.write_sample("data", 0.15, 144)
    fit(extract(egocache.Inputs(dataset="easycom", root="data"), "cache", streams=["global"]), "frozen", "global")
    command = "tune", "frozen", "--features", "cache", "--root", "data", "--upper", 1, "--no-audit"
    result = run("heads", *command)
    assert ("Verdict:" in result.out, (result.out + result.err).count("\n") <= 25) == (True, True)
    printed = printed_json(*command)
    assert all(Path(printed[folder]).is_dir() for folder in ("path", "adapter", "adapted_cache"))
    assert re.search("LoRA +rank=16 .*upper=1", run("heads", "info", printed["path"]).out)


def test_the_prior_shown_is_what_the_prior_fusion_scores(talks, deaf_and_keen):
    prior, shown = fit(talks, fusion="prior").metrics, heads.run_info(deaf_and_keen[1])["scores"]
    assert [shown[measure]["prior"] for measure in ("map_0.2", "wearer_ap_0.2", "mean_map")] == pytest.approx(
        [prior["map"][0], prior["ap"]["wearer"][0], prior["mean_map"]]
    )


def with_events(fitted, entries=2.0, recall=80.0, **counts):
    """The best control makes 5 false entries a minute at 75% recall, and every interval reaches 1 to each side."""
    metrics = json.loads(json.dumps(fitted.metrics))
    events = metrics["events"]
    events["counts"] |= {"onsets": 50, "exchange_minutes": 3} | counts
    for own, pair in zip(
        [events["mean"], *events["controls"].values()], [(entries, recall), (9, 95), (5, 75), (None, None)], strict=True
    ):
        own["false_entries_80"], own["onset_recall_80"] = pair
    changes = {"false_entries_80": entries and entries - 5, "onset_recall_80": recall - 75}
    for measure, found in metrics["against"]["recency"].items():
        change = changes.get(measure, 0)
        found |= {"difference": change, "low": change and change - 1, "high": change and change + 1}
    return replace(fitted, stored_metrics=metrics)


@pytest.mark.parametrize(
    ("changes", "verdict"),
    [
        ({}, " fewer false entries."),
        ({"recall": 40}, " fewer false entries, with lower onset recall."),
        ({"entries": 7}, " more false entries."),
        ({"entries": 4.5}, " no clear difference in false entries."),
        ({"entries": None}, "can't reach 80% recall"),
        ({"onsets": 1}, "too little data to judge false entries (1 onset, 3.0 minutes of exchange)"),
        ({"exchange_minutes": 0.5}, "too little data"),
    ],
)
def test_the_verdict_follows_the_intervals(deaf_and_keen, changes, verdict):
    assert verdict in heads.run_info(with_events(deaf_and_keen[1], **changes))["verdict"]


def test_a_run_s_own_verdict_rests_on_the_intervals_of_compare(talks, deaf_and_keen):
    keen = deaf_and_keen[1]
    compared = heads.compare(fit(talks, fusion="prior", calibrate=True), keen).measures["mean_map"]
    assert keen.metrics["against"]["constant"]["mean_map"] == pytest.approx(asdict(compared), abs=1e-3)


def test_a_rate_over_too_little_time_is_a_dash_and_a_count_is_whole(deaf_and_keen):
    enough, brief = (with_events(deaf_and_keen[1], 300, exchange_minutes=minutes) for minutes in (3, 0.004))
    for describe in (describe_briefly, describe_run):
        assert ("300.0" in describe(enough), "300.0" in describe(brief)) == (True, False)
    count = enough.metrics["events"]["controls"]["random"]["false_entry_count_80"]
    assert re.search(rf"80% +control: random +9\.00 +{count:.0f} ", describe_run(enough))


def test_info_gives_the_command_and_date_and_no_private_path(talks, narrow, monkeypatch):
    monkeypatch.setenv("USER", "ann")
    command = "heads", *fitting(talks), "--out=ann/run"
    assert run(*command).status == 0
    info = printed_json("info", "ann/run")
    assert info == json.loads(json.dumps(heads.run_info("ann/run")))
    assert info["command"] == "heads fit --features .../cache --fusion audio --epochs 1 --out=.../run"
    assert datetime.now(UTC) - datetime.fromisoformat(info["created"]) < timedelta(minutes=10)
    assert not re.search(f"ann|{re.escape(str(talks.parent))}", Path("ann/run/run.json").read_text())
    assert all(words in run("heads", "info", "ann/run").out for words in (info["command"], info["created"], "epochs=1"))

    # Another command, on another day, still makes the same run.
    assert printed_json(*fitting(talks), "--out", "./ann/run", "--quiet")["command"].endswith("--quiet --json")
    assert "Command    a Python call" in describe_info(fit(talks, "ann/run", "audio", epochs=1, seeds=[0, 1, 2]))


@pytest.mark.parametrize("version", [1, 2, 3])
def test_info_on_a_released_run_needs_no_cache(version):
    folder = shutil.copytree(RELEASED / f"format-{version}/run", "run")
    text, info = run("heads", "info", folder).out, printed_json("info", folder)
    assert re.search("Command +not recorded.*\nDate +not recorded", text)
    assert (info["command"], info["created"], info["counts"] is None) == (None, None, version == 1)
    assert info["scores"]["mean_map"]["mean"] == heads.open_run(folder).metrics["mean_map"]


def test_the_gate_s_flag_is_stored(sample_cache, narrow):
    printed = printed_json(*fitting(sample_cache.path, "global+audio"), "--gated")
    assert heads.open_run(printed["path"]).settings == heads.Settings(
        fusion="global+audio", epochs=1, layers=4, gated=True
    )


def test_json_is_strict_and_carries_the_marks(talks, deaf_and_keen):
    deaf, keen = (each.path for each in deaf_and_keen)
    probe = printed_json(*fitting(talks, "persistence"))
    assert [probe[mark] for mark in MARKS] == [False, True, False]
    saved = printed_json("eval", keen)
    curve = printed_json("eval", keen, "--features", talks, "--counterfactual", "shift", "--amount", "0,1")
    compared = printed_json("compare", deaf, keen, "--resamples", 100)
    for printed in (saved, curve, compared):
        assert [printed[mark] for mark in MARKS] == [True] * 3
        assert "not accuracy" in printed["caveats"][0]
    assert saved["metrics"] == deaf_and_keen[1].metrics
    assert [each["counterfactual"]["amount"] for each in curve["runs"].values()] == [0, 1]


def test_quiet_hides_notices_and_keeps_the_result(sample_cache):
    command = "heads", *fitting(sample_cache.path, "prior")
    loud, quiet = (run(*command, "--calibrate", *flags) for flags in ([], ["--quiet"]))
    assert (loud.err.startswith("note: "), quiet.err, quiet.out) == (True, "", loud.out)
