import csv
import json
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from praatio import textgrid
from pympi import Eaf

import heads
from egocache import Speech
from heads.labels.events import find_events
from heads.labels.timelines import SIGHTING, Timeline
from heads.labels.truth import Truth
from heads.reporting import error_tables, event_files, figures, rendering
from heads.reporting.attention import read_attention
from heads.reporting.hours import curves_by_hours
from heads.reporting.latex import as_latex
from heads.reporting.moments import choose_moments
from heads.reporting.table import Number, Table, as_csv, as_markdown
from heads.reporting.thresholded import ThresholdedScores
from heads.runs.comparable import load_runs
from heads.runs.folder import record_hashes
from tests.support.commands import fit, run
from tests.support.latex import PAPERS, compile_in
from tests.support.planted import noise, speech_in_bins, talking, write_cache

RUN_NAME, GROUP = '=1+1 <img src=x onerror="document.title=1"> $x^_$', "@a|b <script>\\input{x}& é 会"


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """Of runs and recordings whose names would do harm if they didn't stay text."""
    folder = tmp_path_factory.mktemp("report")
    names = {"train": "train", "dev": "dev", GROUP: "test", "other": "test"}
    seeds = {name: len(name) for name in names} | {"train": 6}  # equal speech in two splits would be refused
    cache = write_cache(folder / "cache", {name: (split, *talking(seeds[name], 450)) for name, split in names.items()})
    fusions = {"base": "global", RUN_NAME: "tsva"}
    runs = [fit(cache, folder / name, fusion, calibrate=True, epochs=1, lr=2e-3) for name, fusion in fusions.items()]
    shutil.rmtree(cache)
    return heads.write_report(runs, folder / "report.html", resamples=100)


@pytest.mark.slow
def test_the_page_alone_in_a_browser(page):
    browser, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (browser and driver):
        pytest.skip("needs chromium and chromedriver")
    webdriver = pytest.importorskip("selenium.webdriver")

    options = webdriver.ChromeOptions()
    options.binary_location = browser
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync window-size=1280,900" + " no-sandbox" * (os.geteuid() == 0)
    for flag in (*flags.split(), f"user-data-dir={Path('profile').absolute()}"):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        chrome.get(Path(shutil.copy(page, "sent.html")).absolute().as_uri())

        def each(selector, expression):
            return chrome.execute_script(f"return [...document.querySelectorAll('{selector}')].map(e => {expression})")

        assert chrome.get_log("browser") == []
        assert chrome.title == "Speech forecasts and interruptions"
        assert "not accuracy" in each(".caveat", "e.innerText")[0]
        assert each("#main td:first-child", "e.textContent")[:2] == ["base", RUN_NAME]
        assert GROUP in each("#conversations td", "e.textContent")
        assert each("img", "e.naturalWidth > 250 && e.id") == [
            "ap-by-horizon",
            "entries-by-recall",
            "learning",
            *(f"timeline-{name}" for name in ("largest-gain", "median-gain", "failure", "kept-onset")),
            "attention-1",
        ]
        assert all(each("nav a", "document.querySelector(e.hash) !== null"))
        assert all(each("[src], [download]", "(e.src || e.href).startsWith('data:')"))
        assert each("script", "1") == []
        assert each("html, .wide", "e.scrollWidth - e.clientWidth") == [0] * (1 + len(each(".wide", "1")))


def test_the_files_hold_the_runs_numbers_and_no_path(page):
    files, keen = page.with_name("report-files"), heads.open_run(page.with_name(RUN_NAME))
    row = read_csv(files / "main.csv")[1]
    assert (row["Run"], float(row["Mean mAP"])) == (f"'{RUN_NAME}", keen.metrics["mean_map"])
    assert float(row["False entries a minute"]) == keen.metrics["events"]["mean"]["false_entries_80"]
    assert "not accuracy" in row["Caveat"]
    assert all((files / f"{path.stem}.{kind}").is_file() for path in files.glob("*.csv") for kind in ("md", "tex"))
    assert [path.read_bytes()[:5] for path in files.glob("*.pdf")] == [b"%PDF-"] * 8
    assert str(page.parent) not in page.read_text()


@pytest.mark.parametrize("paper", PAPERS)
def test_the_tables_fit_a_two_column_page_and_the_figures_a_column(page, paper):
    files = page.with_name("report-files")
    tables = [path.read_text("utf-8") for path in files.glob("*.tex")]
    pictures = [rf"\par\noindent\includegraphics{{{path}}}" for path in files.glob("*.pdf")]
    assert len(tables) > 10
    assert compile_in(paper, "\n".join([*tables, *pictures])) == []


def test_a_figure_warns_only_of_stand_ins_and_a_curve_shows_the_hours(talks, narrow, standard_fonts, monkeypatch):
    printed_on_figures = []

    def render_all(drawings, style, warning):
        printed_on_figures.append(warning)
        return rendering.render_all(drawings, style, warning)

    monkeypatch.setattr("heads.reporting.contents.render_all", render_all)
    runs = {f"timing-{hours}": fit(talks, f"timing-{hours}", "timing", epochs=1, hours=hours) for hours in (0.01, 0.02)}
    page = heads.write_report(runs.values(), resamples=100).read_text()
    assert printed_on_figures == ["SYNTHETIC DATA: these scores show that the pipeline works. They are not accuracy."]
    assert "NOT DEPLOYABLE" in page
    assert 'id="by-hours"' in page

    small, large = runs.values()
    curves = curves_by_hours(runs | {"other": replace(large, settings=replace(large.settings, lr=0.1))})
    assert list(curves) == ["timing (not deployable)"]
    (line,) = figures.by_hours(curves, list(curves)).axes[0].lines
    assert line.get_xydata().tolist() == [[run.record.trained_hours, run.metrics["mean_map"]] for run in (small, large)]
    assert re.search(r"Hours +trained on 0.01 ", run("heads", "info", small.path).out)


def test_each_split_of_the_errors_adds_up_to_the_whole(page):
    events = heads.open_run(page.with_name("base")).metrics["events"]
    for name, size, whole in (
        ("entries", "Exchange min", events["mean"]["false_entries_80"]),
        ("onsets", "Onsets", 100 - events["mean"]["onset_recall_80"]),
    ):
        rows = read_csv(page.with_name("report-files") / f"errors-{name}.csv")
        splits = {row["Split"] for row in rows}
        assert len(splits) == 5 + (name == "onsets")
        for split in splits:
            rates, sizes = ([float(row[key]) for row in rows if row["Split"] == split] for key in ("base", size))
            assert np.average(rates, weights=sizes) == pytest.approx(whole)


def test_names_stay_text_in_every_form():
    table = Table("t", "T", ["Run", "AP"], [["=a;+b|*c* \\d{e}_%\n<f>", Number(-1.5, sd=0.25)]])
    assert as_csv(table, "").splitlines() == ["Run,AP,AP SD", "'=a;'+b|*c* \\d{e}_% <f>,-1.5,0.25"]
    assert r"| =a;+b\|\*c\* \\d{e}\_% \<f\> | -1.5 ± 0.2 |" in as_markdown(table, "")
    escaped = r"=a;+b\textbar{}{*}c{*} \textbackslash{}d\{e\}\_\% \textless{}f\textgreater{} & $-$1.5$\pm$0.2 \\"
    assert escaped in as_latex(table, "")


def test_the_events_open_in_praat_s_and_elan_s_formats(page):
    folder = page.with_name("report-files") / "events"
    rows, truth = read_csv(folder / "events.csv"), load_runs([heads.open_run(page.with_name("base"))])[0].truth
    assert len(rows) == sum(truth.counts()[kind] for kind in ("onsets", "yields", "exchanges"))
    own = [row for row in rows if row["recording"] == "other" and row["kind"] == "onset"]
    expected = [each.time for each in truth.events[1].onsets]
    grid = textgrid.openTextgrid(str(folder / f"{own[0]['file']}.TextGrid"), False)
    assert [round(1000 * each.start) for each in grid.getTier("onset").entries] == expected
    marks = Eaf(str(folder / f"{own[0]['file']}.eaf")).get_annotation_data_for_tier("onset")
    assert [(start, text) for start, _, text in marks] == [
        (time, f"onset {row['number']}") for time, row in zip(expected, own, strict=True)
    ]


def test_the_sample_of_events_is_seeded():
    truth = Truth([Timeline("r", "r", 4000, 3, talking(0, 4000)[1])], "half")

    def sample(name, seed):
        Path(name).mkdir()
        event_files.write_events(Path(name), truth, seed)
        return read_csv(Path(name, "events-sample/events.csv"))

    first = sample("a", 0)
    assert sample("b", 0) == first != sample("c", 1)
    assert len(first) == 100
    assert all(row in read_csv(Path("a/events/events.csv")) for row in first)


def test_cutoffs_described_by_hand():
    speech = [Speech(0, 0, 1_000_000, (2,)), Speech(1, 600_000, 1_400_000, (), True)]
    sightings = np.array([(slot, 0, 0, 0, 1, 1) for slot in (0, 1, 2, 4)], SIGHTING)
    timeline = Timeline("r", "r", 20, 2, speech, sightings, (200 * np.arange(1, 21) - 1) // 500)
    places = error_tables.describe_cutoffs(timeline, find_events(timeline))
    assert {
        row: [error_tables.LEVELS[split][places[split][row]] for split in error_tables.LEVELS] for row in (1, 4, 8, 19)
    } == {
        1: ["1", "in view", "under 1 s", "one", "the wearer"],
        4: ["1", "out of view", "no track", "two or more (overlap)", "the group"],
        8: ["0", "out of view", "no track", "none", "the group"],
        19: ["0", "no speaker", "no track", "none", "no speaker"],
    }
    assert error_tables.track_ages(timeline)[[0, 3, 5, 8, 10], 0].tolist() == [0, 0.5, 1, -1, 0]


def test_the_rule_that_chooses_timelines():
    """Each 20 s holds an exchange from 2 to 12 s, and an onset at 16 s."""
    turns = (0, 2, 7), (1, 7, 12), (2, 16, 17)
    speech = [Speech(who, (20 * n + a) * 10**6, (20 * n + b) * 10**6) for n in range(5) for who, a, b in turns]

    def scores(false_entries, peaks):
        q = np.zeros((5, 100))
        for row, count in zip(q, false_entries, strict=True):
            row[10 : 10 + 5 * count] = 1
        q[:, 78] = peaks
        return ThresholdedScores(q.reshape(1, -1), np.array([0.5]))

    a, b = scores([3, 6, 1, 4, 0], [1, 1, 1, 1, 0]), scores([2, 1, 3, 1, 1], [0.9, 0.6, 0.1, 0.7, 0.8])
    chosen = choose_moments(Truth([Timeline("r", "r", 500, 2, speech)], "half"), a, b)
    assert [moment.span.start // 20_000 for moment in chosen.values()] == [1, 3, 2, 3]


def test_attention_is_credited_to_whoever_is_under_it():
    rows = noise(np.random.default_rng(0), 50) | {
        "person": np.ones((20, 2, 16)),
        "person_valid": np.ones((20, 2), bool),
    }
    recordings = {split: (split, rows, (Speech(1, 0, 10**7),)) for split in ("train", "test")}
    fitted = fit(write_cache(Path("cache"), recordings), "run", "sva", epochs=1)
    table = pq.read_table(path := "run/seed-0/attention.parquet")
    np.testing.assert_allclose(table["null"].to_numpy() + np.sum(table["tokens"].to_pylist(), 1), 1, atol=2e-3)
    planted = {"null": [0.1] * 50, "tokens": [[0.2, 0.7]] * 50}
    pq.write_table(pa.table(table.to_pydict() | planted).cast(table.schema), path)
    record_hashes(fitted.path)
    (row,) = read_attention(load_runs([heads.open_run("run")])[0]).rows
    assert [cell.value for cell in row[1:]] == pytest.approx([50, 10, 70, 50, 20, 50], abs=0.05)


def test_a_band_of_the_seeds_spread_stays_between_0_and_100(deaf_and_keen):
    wide = replace(
        deaf_and_keen[0], stored_metrics={**deaf_and_keen[0].metrics, "map": [50] * 10, "map_std": [70] * 10}
    )
    (band,) = figures.ap_by_horizon({"run": wide}, ["run"]).axes[0].collections
    assert set(band.get_paths()[0].vertices[:, 1]) == {0, 100}


def test_a_figure_is_drawn_once_for_each_format():
    figure, draws = Figure(layout="constrained"), []
    figure.add_artist(counter := Artist())
    counter.draw = draws.append
    rendered = rendering.render_all([rendering.Drawing(figure, "name", "Title", "")], figures.STYLE, "")["name"]
    assert (len(draws), rendered.svg[:5], rendered.pdf[:5]) == (2, b"<?xml", b"%PDF-")


def test_a_run_with_no_events_still_gets_a_page(narrow, standard_fonts):
    recordings = {
        split: (split, noise(np.random.default_rng(0), 4), speech_in_bins([2])) for split in ("train", "test")
    }
    fit(write_cache(Path("cache"), recordings), "run", "sva")
    printed = json.loads(run("heads", "report", "run", "run", "--resamples", 100, "--json").out)
    assert (printed["report"], printed["files"], printed["synthetic"]) == ("report.html", "report-files", True)
    assert "it needs an exchange and an onset" in Path("report.html").read_text()
    assert not re.search(r">-?nan\b", Path("report.html").read_text())


def test_nothing_of_the_user_s_is_overwritten(standard_fonts):
    recordings = {
        split: (split, noise(np.random.default_rng(0), 20), speech_in_bins([0] * onset + [1] * 5))
        for split, onset in (("train", 9), ("test", 10))
    }
    fit(write_cache(Path("cache"), recordings), "run", "prior")
    command = "heads", "report", "run", "--resamples", 100
    Path("mine.html").write_text("mine")
    assert "is not a report" in run(*command, "--out", "mine.html").err
    assert run(*command).status == run(*command).status == 0
    (marked := next(Path("report-files/events").glob("*.TextGrid"))).write_text("checked by ear")
    assert f"{marked}: has changes" in run(*command).err
    assert (marked.read_text(), Path("mine.html").read_text()) == ("checked by ear", "mine")
    marked.unlink()
    Path("report.html").write_text(edited := Path("report.html").read_text() + "<p>My own remark</p>")
    assert "report.html: has changes" in run(*command).err
    assert Path("report.html").read_text() == edited

    # Only the listing shows that a page is ours.
    listing = Path("report-files/.written.json")
    listing.write_text(json.dumps([entry for entry in json.loads(listing.read_text()) if "report.html" not in entry]))
    assert "is not a report" in run(*command).err
    assert Path("report.html").read_text() == edited
