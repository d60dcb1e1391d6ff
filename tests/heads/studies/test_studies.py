import itertools
import json
import logging
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec import structs

import egocache
import heads
from egocache import EgocacheError, Inputs
from heads.fitting import PlannedFit
from heads.runs.comparable import load_runs
from heads.scores.average_precision import raw_boundary_measures
from heads.scores.bootstrap import Resamples
from heads.studies import published
from heads.studies.recipe import read_recipe
from heads.studies.running import time_left
from tests.support.commands import extract, run
from tests.support.media_files import noise_wav, rttm_line, write_text

SHRUNK = {"backbone": "tiny", "frame_tokens": 8, "epochs": 1, "seeds": [0]}
FLAGS = "--backbone", "tiny", "--frame-tokens", 8, "--seeds", 0, "--device", "cpu", "--no-audit"
RECIPE = """title = "Café"
[defaults]
epochs = 1
[arms."G {context}"]
fusion = "global"
context = [2, 8]
[arms."G+A {context}"]
fusion = "global+audio"
context = [2, 8]
against = "G {context}"
"""
pytestmark = pytest.mark.usefixtures("standard_fonts")


@pytest.fixture(scope="module")
def caches(tmp_path_factory):
    return tmp_path_factory.mktemp("caches")


def study(root, *flags, text=RECIPE):
    Path("mine.toml").write_text(text)
    return run("heads", "study", "mine.toml", "--root", root, *FLAGS, *flags)


def files(folder):
    return {path: path.stat().st_mtime_ns for path in Path(folder).rglob("*") if path.is_file()}


def test_only_what_differs_and_is_missing_is_extracted(sample):
    planned = study(sample, "--dry-run")
    assert [path.name for path in Path().iterdir()] == ["mine.toml"]
    assert planned.out.count("extract ") == 3
    inputs = Inputs(dataset="easycom", root=sample)
    size = heads.run_study("mine.toml", inputs, overrides=SHRUNK, dry_run=True).size
    assert "G+A 2" in study(sample).out
    assert {path.name: list(egocache.open_cache(path).streams) for path in Path("caches").iterdir()} == {
        "easycom-tiny": ["audio"],
        "easycom-tiny-tokens-8": ["global"],
        "easycom-tiny-context-2-tokens-8": ["global"],
    }
    arrays = (
        recording.read(array)
        for path in Path("caches").iterdir()
        for recording in egocache.open_cache(path).recordings.values()
        for array in recording.arrays
    )
    predictions = 4 * 30 * 160  # four arms score 30 cutoffs each
    assert sum(array.nbytes for array in arrays) + predictions == pytest.approx(size, rel=0.05)
    assert "It needs about 0.00 GB" in (planned := study(sample, "--dry-run").out)
    assert (planned.count("is fitted"), planned.count("extract ")) == (4, 0)


@pytest.mark.slow
def test_a_stopped_study_resumes_and_an_edited_one_loses_nothing(sample, caches, narrow, monkeypatch):
    fitting = PlannedFit.start

    def stop_at_audio(self, reservation, execution):
        if "audio" in self.record.streams:
            raise KeyboardInterrupt
        return fitting(self, reservation, execution)

    with monkeypatch.context() as patch:
        patch.setattr(PlannedFit, "start", stop_at_audio)
        assert study(sample, "--caches", caches).status != 0
    before = files(runs := "studies/easycom-mine/runs") | {p: t for p, t in files(caches).items() if "zarr" in str(p)}
    assert study(sample, "--caches", caches).err.count(", done") == 1
    assert study("gone", "--caches", caches, "--no-extract", "--epochs", 2).status == 0
    assert before.items() <= (files(runs) | files(caches)).items()
    assert len(list(Path(runs).iterdir())) == 8


@pytest.mark.usefixtures("narrow")
def test_the_time_left_comes_from_the_arms_that_were_fitted_just_now(talks, monkeypatch, caplog):
    monkeypatch.setattr("heads.studies.report.RESAMPLES", 100)
    monkeypatch.setattr("heads.studies.running.time", SimpleNamespace(monotonic=itertools.count(step=600).__next__))
    caplog.set_level(logging.INFO, "heads")

    def arm_lines(*learning_rates):
        caplog.clear()
        arms = '[arms."{lr}"]', 'fusion = "audio"', "epochs = 1", "seeds = [0]", f"lr = {list(learning_rates)}"
        heads.run_study(write_text("r.toml", *arms), features=talks)
        return [line for line in caplog.messages if line.startswith("arm ")]

    arm_lines(0.1, 0.4)
    lines = arm_lines(0.1, 0.2, 0.3, 0.4, 0.5)
    assert ["left" in line for line in lines] == [False, False, True, False, True]
    assert "20 minutes" in lines[2] and "10 minutes" in lines[4]


@pytest.mark.parametrize(
    ("durations", "length"), [([10, 20], "45 seconds"), ([100], "5 minutes"), ([3000], "2.5 hours")]
)
def test_the_time_left_is_the_mean_pace_for_each_arm(durations, length):
    assert length in time_left(durations, arms_left=3)


def test_the_audit_s_advice_works_in_a_study(sample, monkeypatch):
    monkeypatch.setattr("egocache.backbones.transformer.whisper.EPSILON", 0.1)
    assert "With --no-audit" in study(sample, "--audit", text=(text := '[arms.A]\nfusion = "audio"')).err
    assert study(sample, "--no-audit", "--plain", text=text).status == 0


def test_corrected_labels_are_refitted(sample_copy):
    text = '[arms.A]\nfusion = "audio"'
    study(sample_copy, text=text)
    next(sample_copy.glob("Main/Speech*/Session_4/*")).write_text("[]")
    study(sample_copy, text=text)
    assert sorted(path.name for path in Path("studies/easycom-mine/runs").iterdir()) == ["a", "a-2"]


def test_a_study_and_an_extraction_name_a_cache_alike(sample):
    asked = {"backbone": "tiny", "refresh": "commit", "context": 4, "layers": 5, "frame_tokens": 8, "query": "Who?"}
    write_text("r.toml", "[arms.G]", 'fusion = "global"', *(f"{key} = {value!r}" for key, value in asked.items()))
    inputs = Inputs(dataset="easycom", root=sample)
    listed = egocache.extract(inputs, [egocache.Settings(**asked), egocache.Settings(backbone="tiny")], dry_run=True)
    names = heads.run_study("r.toml", inputs, dry_run=True).tasks[0].name, str(listed[0].cache)
    assert names == ("caches/easycom-tiny-refresh-commit-context-4-layers-5-tokens-8-query-d991a24e",) * 2


def test_the_7b_arms_borrow_the_3b_s_audio(sample):
    plan = heads.run_study("backbones", Inputs(dataset="easycom", root=sample), dry_run=True).plan
    assert [line.split()[:-1] for line in plan.splitlines() if "extract" in line] == [
        ["caches/easycom-qwen3b", "extract", "audio,", "global"],
        ["caches/easycom-qwen7b", "extract", "global"],
    ]


def test_published_figures_need_the_real_dataset_and_weights(deaf_and_keen):
    theirs = published.read_scores(read_recipe("main", {}))
    real = replace(deaf_and_keen[0], random_weights=False, synthetic=False)

    def shown(run=real, count=24, source="Qwen/Qwen2.5-Omni-3B@f75b40e", changed=False, boxes_by="", name="G"):
        recordings = dict.fromkeys(range(count), SimpleNamespace(cutoffs=3980, boxes_by=boxes_by))
        cache = SimpleNamespace(dataset="easycom", recordings=recordings, streams={0: SimpleNamespace(source=source)})
        return published.beside_ours(theirs, "Them", [cache], {name: run}, changed)[0]

    lines = shown().lines(str)
    assert ["G", "Mean mAP", "60.85", "published"] in [line[:2] + line[3:] for line in lines]
    assert ["G", "Wearer AP, 0.2 s", "77.87", "historical"] in [line[:2] + line[3:] for line in lines]
    assert next(line[2] for line in lines if line[1] == "Mean mAP").startswith(f"{real.metrics['mean_map']:.2f}")
    (loaded,) = load_runs([real])
    raw = [raw_boundary_measures(loaded.truth, q, Resamples.plain(len(q)))["raw_onset_ap"] for q in loaded.scores]
    (beside,) = (line for line in shown(name="G+A").lines(str) if line[:2] == ["G+A", "Raw onset AP"])
    assert (beside[2].split()[0], beside[3]) == (f"{np.mean(raw):.2f}", "25.96")
    assert "raw_" not in json.dumps(real.metrics)
    for part, cause in (
        (shown(replace(real, random_weights=True)), "random"),
        (shown(replace(real, synthetic=True)), "synthetic"),
        (shown(count=23), "missing"),
        (shown(source="a local folder"), "local folder"),
        (shown(changed=True), "changed"),
        (shown(boxes_by="a tracker"), "detected"),
        (shown(replace(real, record=structs.replace(real.record, labels_by=["a diariser"]))), "machine-made"),
    ):
        assert cause in part


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-8", "\n")])
def test_a_recipe_as_editors_save_it(encoding, newline):
    Path("r.toml").write_text(RECIPE, encoding, newline=newline)
    recipe = read_recipe("r.toml", {})
    assert (recipe.title, recipe.pairs) == ("Café", [("G 2", "G+A 2"), ("G 8", "G+A 8")])


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_recipe_in_another_encoding_is_refused(encoding):
    Path("r.toml").write_text(RECIPE, encoding)
    with pytest.raises(EgocacheError, match=r"r\.toml: .*not UTF-8"):
        read_recipe("r.toml", {})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("epochs = 1", "epoch = 1", "arm G {context}: there is no key 'epoch'"),
        ("epochs = 1", 'epochs = "1"', "epochs = '1': give a whole number"),
        ("epochs = 1", "epochs = true", "give a whole number"),
        ("epochs = 1", "seeds = [0.5]", "give whole numbers"),
        ("epochs = 1", "lr = [0.1, 0.2]", "put {lr} in the arm's name"),
        ("epochs = 1", "lr = []", "must make 1 to 64 arms"),
        ("epochs = 1", "epochs: 1", "is not TOML"),
        ("epochs = 1", 'backbone = "huge"\nrefresh = "never"', "arm G 2: --refresh never: choose from"),
        ("[2, 8]", "[2, 2]", "two arms are named G 2"),
        ('"G {context}"\n', '"H"\n', "is against 'H', and no arm has that name"),
        ('fusion = "global"', "", "give its fusion"),
        ('fusion = "global"', 'fusion = "global"\neval = "dev"', "need the same label_rule, eval"),
        ("[defaults]", "[default]", "there is no key 'default'"),
        ("[defaults]", "[published.easycom]\nG = { map_0.2 = 1 }\n[defaults]", "'map_0' is not one of 'map_0.2'"),
        (RECIPE, "", "has no arm"),
    ],
)
def test_a_bad_recipe_is_refused_before_any_work(sample, old, new, message):
    result = study(sample, text=RECIPE.replace(old, new))
    assert (result.status, "mine.toml: " in result.err, message in result.err) == (1, True, True), result.err
    assert [path.name for path in Path().iterdir()] == ["mine.toml"]


LORA = '[arms.G]\nfusion = "global"\n[arms.L]\nof = "G"\nlora = true\n'


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("rank = 0", "a rank from 1 to 512"),
        ("alpha = nan", "a positive alpha"),
        ("upper = 999", "the model's 5 layers"),
    ],
)
def test_a_dry_run_refuses_an_adapter_that_cannot_be_tuned(sample, line, message):
    result = study(sample, "--dry-run", text=LORA + line)
    assert (result.status, "arm L: " in result.err, message in result.err) == (1, True, True), result.err


@pytest.mark.parametrize(
    ("mine", "flags", "message"),
    [
        ("out", (), "out: is not a folder"),
        ("out/runs", (), "runs: is not a folder"),
        ("out/report-files", (), "report-files: is not a folder"),
        ("out/report.html", (), "report.html: is not a report"),
        ("out/report.html/a", (), "give a file name"),
        ("out/report-files/main.csv", (), "main.csv: is not a file that this command wrote"),
        ("notes", ("--caches", "notes/caches"), "notes: is not a folder"),
        ("notes", ("--out", "caches/easycom-tiny/study"), "lies in the cache"),
    ],
)
def test_a_dry_run_refuses_a_folder_that_the_study_could_not_write(sample, mine, flags, message):
    Path(mine).parent.mkdir(parents=True, exist_ok=True)
    Path(mine).write_text("mine")
    result = study(sample, "--dry-run", "--out", "out", *flags, text='[arms.A]\nfusion = "audio"')
    assert (result.status, message in result.err) == (1, True), result.err


@pytest.mark.parametrize("extracted", [False, True])
def test_a_dry_run_refuses_labels_that_an_arm_cannot_use(extracted):
    write_text("a.rttm", rttm_line("me", 0, 0.5))
    sounds = {"train": noise_wav("a.wav", 1), "dev": noise_wav("b.wav", 1, seed=1)}
    rows = (f"{split},{sound},a.rttm,me,{split}" for split, sound in sounds.items())
    inputs = Inputs(manifest=write_text("m.csv", "id,audio,labels,wearer,split", *rows, "test,a.wav,,,test"))
    if extracted:
        extract(inputs, "caches/m-tiny", frame_tokens=144)
    for keys, message in [
        ('fusion = "audio"', "test recordings? (with|has) speech labels"),
        ('fusion = "audio"\nfolds = 3', "has only 2 groups"),
        ('fusion = "audio"\neval = "dev"\ncalibrate = true', "needs a wearer onset in dev"),
        ('fusion = "person-audio"\neval = "dev"', "no recording has boxes"),
    ]:
        Path("r.toml").write_text(f'[arms.A]\nbackbone = "tiny"\n{keys}')
        with pytest.raises(EgocacheError, match=message):
            heads.run_study("r.toml", inputs, extract=not extracted, dry_run=True)


def test_what_would_stop_a_study_later_stops_it_first(sample_copy):
    assert "has no finished global stream" in study(sample_copy, "--no-extract").err
    assert "no arm of mine.toml uses qwen7b" in study(sample_copy, "--weights", "qwen7b=.").err
    for folder in sample_copy.glob("Main/*/Session_1"):
        shutil.rmtree(folder)
    assert "no test recording has speech labels" in study(sample_copy).err
    assert not Path("caches").exists()
    with pytest.raises(EgocacheError, match="neither a file nor one of the recipes backbones"):
        read_recipe("mian", {})


def test_the_detected_arm_is_left_out_by_name_where_no_faces_can_be_found(sample, sample_cache, monkeypatch, caplog):
    def arms(*inputs, **options):
        caplog.clear()
        planned = heads.run_study("track-quality", *inputs, overrides={"backbone": "tiny"}, dry_run=True, **options)
        names = {task.name for task in planned.tasks}
        assert "Given tracks" in names and ("Detected tracks" in names) != ("the arm Detected tracks" in caplog.text)
        return names

    inputs = Inputs(dataset="easycom", root=sample)
    assert "Detected tracks" in arms(inputs)
    assert "Detected tracks" not in arms(features=sample_cache.path)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "Detected tracks" not in arms(inputs)
