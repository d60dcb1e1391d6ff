"""`choose` picks on dev, and only the winner meets test."""

import csv
import shutil
from pathlib import Path

import pytest

import heads
from egocache import EgocacheError
from heads import fitting
from heads.studies.recipe import read_recipe
from tests.support.commands import fit, run
from tests.support.media_files import write_text
from tests.support.planted import forged, talking, write_cache

ARM = ("[defaults]", "seeds = [0]", "batch_size = 16", "[arms.A]", 'fusion = "audio"')
CHOOSE = "choose = { lr = [1e-6, 3e-3], epochs = [1, 2] }"
FRAGILE = """
import torch, heads

class Fragile(heads.Head):
    reads = ("audio",)

    def __init__(self, shapes):
        super().__init__(shapes)
        self.linear = torch.nn.Linear(16, 30)

    def forward(self, batch):
        return self.linear(batch["audio"]).exp().view(-1, 10, 3)
"""
pytestmark = pytest.mark.usefixtures("narrow", "standard_fonts")


def planted(root, splits=("train", "dev", "test")):
    return write_cache(root, {split: (split, *talking(len(split), 200)) for split in splits})


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return planted(tmp_path_factory.mktemp("choosing") / "cache")


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr("heads.studies.study.write_study_report", lambda *_: None)


def study(cache, *lines, **options):
    execution = heads.Execution(device="cpu")  # as the lone fits that it is compared with
    return heads.run_study(write_text("r.toml", *lines), features=cache, out="study", execution=execution, **options)


def candidates():
    return {path.parent.name: heads.open_run(path.parent) for path in Path("study/candidates").glob("*/*/run.json")}


def test_the_best_on_dev_is_scored_on_test_and_the_report_lists_them_all(cache):
    chosen = study(cache, *ARM, CHOOSE).runs["A"]
    by_hand = {
        (lr, epochs): fit(cache, None, "audio", eval="dev", batch_size=16, lr=lr, epochs=epochs).metrics["mean_map"]
        for lr in (1e-6, 3e-3)
        for epochs in (1, 2)
    }
    lr, epochs = max(by_hand, key=by_hand.get)
    assert (chosen.settings.lr, chosen.settings.epochs) == (lr, epochs) and lr == 3e-3
    alone = fit(cache, None, "audio", batch_size=16, lr=lr, epochs=epochs)
    assert chosen.metrics["mean_map"] == pytest.approx(alone.metrics["mean_map"], abs=0.01)

    stored = [heads.open_run(path.parent).record for path in Path("study").rglob("run.json")]
    uses = sorted((record.scored_on, record.trained_on) for record in stored)
    assert uses[:4] == [(["dev"], ["train"])] * 4 and [scored for scored, _ in uses[4:]] == [["test"]]
    with Path("study/report-files/candidates-1.csv").open(encoding="utf-8-sig") as file:
        rows = [row for row in csv.reader(file) if row and row[0].startswith("lr ")]
    assert [float(row[1]) for row in rows] == pytest.approx(list(by_hand.values()), abs=0.01)
    assert [row[0] for row in rows if "chosen" in row] == [f"lr {lr}, epochs {epochs}"]
    assert "fitted again on train and dev," in Path("study/report.html").read_text()


def test_the_choice_is_made_with_every_file_of_test_destroyed(cache, monkeypatch):
    """They are destroyed once the study's own checks are over, and the winner is the first to miss them."""
    copy = shutil.copytree(cache, Path("copy"))
    with forged(copy / "cache.json") as index:  # an adapter's training data is looked for in every split
        index["streams"]["global"]["settings"] |= {"adapter": "any", "adapter_saw": ["0" * 16]}

    def destroy(job):
        for path in (copy / "recordings/test").rglob("*"):
            if path.is_file() and path.name != "recording.json":
                path.unlink()

    monkeypatch.setattr("heads.studies.study.extract_caches", destroy)
    with pytest.raises(EgocacheError, match=r"^arm A: copy/recordings/test/.* is missing"):
        study(copy, *ARM[:-1], 'fusion = "global"', "calibrate = true", CHOOSE)
    assert len(candidates()) == 4


def test_a_diverging_candidate_loses_and_nothing_is_fitted_twice(cache, no_report, monkeypatch):
    Path("mine.py").write_text(FRAGILE)
    lines = (*ARM[:-1], 'fusion = "mine.py:Fragile"', "choose = { lr = [1000, 1e-3] }")
    assert "try 2 candidates" in study(cache, *lines, allow_code=True, dry_run=True).plan
    assert not Path("study").exists()
    assert study(cache, *lines, allow_code=True).runs["A"].settings.lr == 1e-3
    assert list(candidates()) == ["lr-0.001"]
    with pytest.raises(EgocacheError, match="every candidate diverged"):
        study(cache, *lines[:-1], "choose = { lr = [1000, 999] }", allow_code=True)

    monkeypatch.setattr(fitting, "train", None)
    again = study(cache, *lines, allow_code=True)
    assert again.tasks[-1].task == "is fitted" and again.runs["A"].path.name == "a"


def test_the_first_of_equals_wins(cache, no_report):
    chosen = study(cache, "[arms.A]", 'fusion = "persistence"', "choose = { epochs = [3, 1, 2] }").runs["A"]
    assert chosen.settings.epochs == 3


def test_a_later_arm_builds_on_the_winner(cache, no_report):
    lines = (*ARM[:-1], 'fusion = "tracks"', "epochs = 1", "choose = { lr = [1e-9, 1e-2] }")
    runs = study(cache, *lines, "[arms.B]", 'of = "A"', 'counterfactual = "rename"').runs
    assert runs["B"].settings == runs["A"].settings and runs["A"].settings.lr == 1e-2


def test_a_study_without_dev_is_refused_before_any_work():
    with pytest.raises(EgocacheError, match=r"choose tries .* on dev: .* has no dev recording"):
        study(planted(Path("cache"), ("train", "test")), *ARM, CHOOSE)
    assert not Path("study").exists()


def test_an_arm_s_own_keys_and_the_overrides_win():
    defaults = ("[defaults]", 'fusion = "audio"', "batch_size = [8, 16]", CHOOSE)
    arms = ('[arms."A {batch_size}"]', "lr = 0.1", "[arms.B]", "choose = { batch_size = [1, 2] }")
    path = write_text("r.toml", *defaults, *arms)
    first, _, last = read_recipe(path, {}).arms
    assert [(settings.lr, settings.epochs) for settings in first.possible_settings] == [(0.1, 1), (0.1, 2)]
    assert [settings.batch_size for settings in last.possible_settings] == [1, 2]
    first, *_ = read_recipe(path, {"epochs": 7}).arms
    assert first.settings.epochs == 7 and not first.candidates


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (["choose = [1, 2]"], "give a table of lists"),
        (["choose = { lr = 0.1 }"], "give lr a list"),
        (["choose = { lr = [] }"], "give lr a list"),
        (["choose = { lr = [0.1, 1e-1] }"], "twice"),
        (['choose = { lr = [0.1, "fast"] }'], "give a number"),
        (["choose = { epochs = [1, 0] }"], "at least 1"),
        (["choose = { seeds = [[0], [1]] }"], "can't pick 'seeds'"),
        (["choose = { context = [4, 8] }"], "can't pick 'context'"),
        ([f"choose = {{ epochs = {[*range(1, 10)]}, batch_size = {[*range(1, 10)]} }}"], "81 candidates"),
        (["lr = 0.1", CHOOSE], "both given and in choose"),
        (['eval = "dev"', CHOOSE], "flatter the winner"),
        (["folds = 2", CHOOSE], "flatter the winner"),
    ],
)
def test_a_bad_choose_is_refused(cache, lines, cause):
    result = run("heads", "study", write_text("r.toml", *ARM, *lines), "--features", cache)
    assert result.status == 1 and "r.toml: arm A: " in result.err and cause in result.err


def test_the_folder_keeps_a_recipe_that_runs_again(cache, no_report):
    Path("mine").mkdir()
    Path("mine/head.py").write_text(FRAGILE)
    write_text("mine/part.toml", *ARM[:-1], 'fusion = "head.py:Fragile"')
    whole = write_text("whole.toml", 'title = "A \\"whole\\" é"', 'include = ["mine/part.toml"]')
    options = {"features": cache, "out": "study", "allow_code": True, "overrides": {"epochs": 1}}
    first = heads.run_study(whole, **options)
    assert "epochs = 1" in Path("study/command.txt").read_text()
    shutil.rmtree("mine")
    again = heads.run_study("study/recipe.toml", **options)
    assert again.tasks[-1].task == "is fitted" and again.runs["A"].path == first.runs["A"].path
    assert 'A "whole" é' in again.plan

    study(cache, *ARM, "epochs = 1")
    assert Path("study/recipe.toml").read_bytes() == Path("r.toml").read_bytes()
    assert not list(Path("study").rglob("part.toml"))
    write_text("study/recipe.toml", "# my notes")
    with pytest.raises(EgocacheError, match=r"recipe\.toml: has changes that would be lost"):
        study(cache, *ARM, dry_run=True)
