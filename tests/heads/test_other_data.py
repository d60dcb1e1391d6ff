"""`--also`, `--init` and `--hours`: what a head learns from, and what then counts as seen."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import egocache
import heads
from egocache import EgocacheError
from heads.batches.corpus import open_corpus
from heads.batches.hours import CUTOFFS_PER_HOUR, first_hours
from heads.batches.paths import CachePaths
from heads.runs.caveats import caveats
from heads.runs.other_data import starting_seeds
from heads.studies.choosing import Choice
from tests.support.commands import run
from tests.support.media_files import noise_wav, write_text
from tests.support.planted import forged, talking, write_cache
from tests.support.signal_files import write_table

ON_CPU = heads.Execution(device="cpu", progress=False)
SPLITS = ("train", "train", "train", "dev", "test", "test")
STILL = 1e-12  # a learning rate that leaves the weights where they were


def talk(number, split, name=None, **columns):
    """A conversation that its number decides, of a length that no other has."""
    edges = np.cumsum(np.random.default_rng(number).uniform(0.5, 3, 60)).round(3).tolist()
    turns = [(("me", "you")[turn % 2], edges[2 * turn], edges[2 * turn + 1]) for turn in range(15)]
    return {
        "id": name or f"talk{number}",
        "length": 80 + number,
        "labels": turns,
        "wearer": "me",
        "split": split,
        **columns,
    }


def labels_cache(path, recordings):
    egocache.extract(egocache.Inputs(recordings=recordings), egocache.Settings(labels_only=True), path)
    return path


def fit(cache, out=None, also=(), init=None, **options):
    settings = heads.Settings(**{"fusion": "timing", "seeds": (0,), "epochs": 1} | options)
    return heads.fit(cache, settings, out, also=also, init=init, execution=ON_CPU)


def weights(fitted, seed=0, fold=""):
    return load_file(fitted.path / f"seed-{seed}" / fold / "head.safetensors")


def alike(first, second):
    return all(torch.allclose(first[key], second[key], atol=1e-6) for key in first)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    recordings = [talk(number, split) for number, split in enumerate(SPLITS)]
    return labels_cache(tmp_path_factory.mktemp("small") / "small", recordings)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Other conversations under the same ids, in other splits."""
    recordings = [talk(10 + number, split, f"talk{5 - number}") for number, split in enumerate(SPLITS)]
    return labels_cache(tmp_path_factory.mktemp("large") / "large", recordings)


@pytest.fixture(scope="module")
def pretrained(large):
    return fit(large, large.with_name("pretrained"), seeds=(0, 1), wearer="each")


@pytest.mark.parametrize(("options", "added"), [({}, 4), ({"calibrate": True}, 3), ({"eval": "dev"}, 3)])
def test_also_trains_as_one_cache_of_both_would(small, large, tmp_path, options, added):
    own = [talk(number, split) for number, split in enumerate(SPLITS)]
    others = [talk(10 + number, "train", f"then{5 - number}") for number in range(added)]
    # With whole-batch steps, the order of the recordings doesn't matter.
    options = {"batch_size": 10_000, "epochs": 3, "lr": 0.01, **options}
    both = fit(labels_cache(tmp_path / "both", own + others), **options)
    fitted = fit(small, also=large, **options)
    losses = [[epoch["loss"] for epoch in found.learning_curve] for found in (fitted, both)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    assert fitted.record.scored_on == both.record.scored_on


def test_also_joins_every_fold_and_is_never_scored(small, large):
    fitted = fit(small, also=large, folds=2)
    alone = fit(small, folds=2)
    assert fitted.record.folds == alone.record.folds
    for fold in ("fold-0", "fold-1"):
        assert not alike(weights(fitted, fold=fold), weights(alone, fold=fold))


@pytest.mark.parametrize(
    ("number", "options", "use"),
    [(4, {}, "scores"), (3, {"calibrate": True}, "calibrates on"), (0, {"folds": 2}, "scores")],
)
def test_held_out_speech_under_another_name_is_refused(small, tmp_path, number, options, use):
    leaky = labels_cache(tmp_path / "leaky", [talk(number, "train", "renamed"), talk(20, "test")])
    for source in ({"also": leaky}, {"init": fit(leaky, wearer="each")}):
        with pytest.raises(EgocacheError, match=f"--{next(iter(source))} .* of talk{number}, which this run {use}"):
            fit(small, **source, **options)


def test_a_shared_group_is_refused_unless_it_is_in_the_others_test(tmp_path):
    main = labels_cache(tmp_path / "main", [talk(0, "train"), talk(1, "test", group="family")])
    apart = labels_cache(tmp_path / "apart", [talk(2, "train"), talk(3, "test", group="family")])
    assert fit(main, also=apart).record.learnt_from[0].trained_on == ["talk2"]
    with pytest.raises(EgocacheError, match="of talk1, which this run scores"):
        fit(main, also=labels_cache(tmp_path / "tied", [talk(3, "train", group="family")]))


def test_what_was_learnt_from_stays_seen_through_later_runs(small, large, tmp_path):
    third = labels_cache(tmp_path / "third", [talk(30, "train"), talk(31, "test")])
    grandchild = fit(third, init=fit(third, init=fit(small, also=large)))
    for number in (0, 10):  # of the first run's own cache, and of its --also
        later = labels_cache(tmp_path / f"later{number}", [talk(40, "train"), talk(number, "test", "renamed")])
        with pytest.raises(EgocacheError, match="of renamed, which this run scores"):
            fit(later, init=grandchild)
        scored = heads.evaluate(grandchild, later, execution=ON_CPU)
        assert any("NOT HELD OUT: 1 of" in caveat for caveat in caveats([scored]))
    assert not heads.evaluate(grandchild, small, execution=ON_CPU).record.evaluation.seen.trained_on


def test_init_starts_each_seed_and_fold_from_its_own_head(small, pretrained, caplog):
    fitted = fit(small, init=pretrained, seeds=(1, 0), folds=2, lr=STILL)
    for seed in (0, 1):
        assert alike(weights(fitted, seed, "fold-1"), weights(pretrained, seed))
    assert "fewer seeds" not in caplog.text
    moved = fit(small, init=pretrained, seeds=(0, 1, 2))
    assert "fewer seeds" in caplog.text
    assert not alike(weights(moved, 0), weights(pretrained, 0))
    assert not alike(weights(moved, 0), weights(moved, 2))


def test_missing_seeds_take_the_unused_heads_first():
    assert starting_seeds((0, 1, 2), (5, 0, 6, 7)) == {5: 1, 0: 0, 6: 2, 7: 0}


class Gaze(heads.Head):
    reads = ("signals",)

    def __init__(self, shapes):
        super().__init__()
        self.linear = torch.nn.LazyLinear(30)

    def forward(self, batch):
        return self.linear(batch["signals"]).view(-1, 10, 3)


def signals_cache(path, first, column="gaze"):
    recordings = []
    for number, split in enumerate(("train", "test"), first):
        rows = [(time / 5, number + time % 3) for time in range(400)]
        table = write_table(path.with_name(f"{path.name}{number}.csv"), f"time,{column}", rows)
        sound = noise_wav(table.with_suffix(".wav"), 80, 8000, number)
        recordings.append(talk(number, split, signals=table, audio=sound, length=None))
    egocache.extract(egocache.Inputs(recordings=recordings), egocache.Settings(streams=["signals"]), path)
    return path


def test_an_own_head_starts_from_its_run_and_other_streams_are_named(tmp_path):
    start = fit(signals_cache(tmp_path / "first", 0), fusion=Gaze)
    second = signals_cache(tmp_path / "second", 10)
    assert alike(weights(fit(second, init=start, fusion=Gaze, lr=STILL)), weights(start))
    other = signals_cache(tmp_path / "other", 20, "pupil")
    for source in ({"init": start}, {"also": second}):
        with pytest.raises(EgocacheError, match=r"its signals stream is not .*columns"):
            fit(other, fusion=Gaze, **source)


def planted(path, first, scale=1, synthetic=True):
    recordings = {}
    for number, split in enumerate(("train", "test"), first):
        rows, speech = talking(number, 200)
        recordings[f"planted{number}"] = (split, rows | {"audio": scale * rows["audio"]}, speech)
    write_cache(path, recordings)
    with forged(path / "cache.json") as index:
        index["origin"]["synthetic"] = synthetic
        index["streams"]["audio"]["settings"]["code"] = "a function"
    return path


def test_init_keeps_the_scales_and_both_options_keep_the_warnings(tmp_path):
    first = planted(tmp_path / "first", 0)
    second = planted(tmp_path / "second", 10, scale=5, synthetic=False)
    start = fit(first, fusion="audio")
    alone = fit(second, fusion="audio")
    further = fit(second, init=start, fusion="audio")
    deviations = [weights(found)["scales.audio.deviation"] for found in (start, further, alone)]
    assert deviations[0].equal(deviations[1])
    assert not deviations[0].equal(deviations[2])
    assert further.synthetic
    assert fit(second, also=first, fusion="audio").synthetic
    assert not alone.synthetic


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--fusion", "timing-per-person"], "has the fusion timing, and this run has timing-per-person"),
        (["--fusion", "timing", "--history", "2"], "--history is 1.0 there and 2.0 here"),
        (["--fusion", "timing", "--recurrent"], "--recurrent is False there and True here"),
        (["--fusion", "timing", "--hours", "0"], "--hours 0.0: give a number"),
        (["--fusion", "timing", "--hours", "nan"], "--hours nan: give a number"),
        (["--fusion", "timing", "--also", "nowhere"], "--also: nowhere: is not a cache"),
    ],
)
def test_the_command_names_what_does_not_match(small, pretrained, options, cause):
    result = run("heads", "fit", "--features", small, "--init", pretrained.path, *options)
    assert result.status
    assert cause in " ".join(result.err.split())


def test_sources_that_would_add_nothing_are_refused(small, large):
    with pytest.raises(EgocacheError, match="give each cache once"):
        fit(small, also=[large, small])
    with pytest.raises(EgocacheError, match="no weights to start from"):
        fit(small, fusion="prior", init=fit(large, fusion="prior"))


def test_runs_from_other_starts_are_other_runs(small, large, pretrained):
    scratch = fit(small, "run", seeds=(0, 1))
    for source in ({"init": pretrained}, {"also": large}):
        with pytest.raises(EgocacheError, match="--also or the heads of --init differ"):
            fit(small, "run", seeds=(0, 1), **source)
    further = fit(small, init=pretrained, seeds=(0, 1))
    assert heads.compare(scratch, further, resamples=100).warnings == ("the runs were trained on different recordings",)


def test_hours_are_exact_and_nested_and_count_a_recording_once(small):
    settings = heads.Settings(fusion="timing", wearer="each")
    training = open_corpus(CachePaths(small), settings, settings.splits).training
    whole = sum(casting.cutoffs for casting in training) // 2
    before = {}
    for cutoffs in sorted(np.random.default_rng(0).integers(18, 1.2 * whole, 30)):
        kept = {casting.id: casting.cutoffs for casting in first_hours(training, cutoffs / CUTOFFS_PER_HOUR)}
        assert sum(kept.values()) == 2 * min(cutoffs, whole)
        assert all(kept[name] >= rows for name, rows in before.items())
        reordered = first_hours(training[::-1], cutoffs / CUTOFFS_PER_HOUR)
        assert kept == {casting.id: casting.cutoffs for casting in reordered}
        before = kept


def test_hours_leave_the_rest_unlearnt(small, tmp_path, caplog):
    fitted = fit(small, hours=0.005)  # 18 s
    (name,) = fitted.record.trained_on
    assert fitted.record.trained_hours == 0.005
    kept = talk(int(name.removeprefix("talk")), "train")
    kept["labels"] = [turn for turn in kept["labels"] if turn[1] < 20]  # the targets reach 2 s further
    changed = labels_cache(tmp_path / "changed", [kept, talk(4, "test")])
    assert alike(weights(fit(changed, hours=0.005)), weights(fitted))
    assert "has only" not in caplog.text
    assert alike(weights(fit(small, hours=4)), weights(fit(small)))
    assert "has only 0.0906 h" in caplog.text


def test_each_fold_draws_its_own_hours(small):
    fitted = fit(small, hours=0.005, folds=2)
    assert fitted.record.trained_hours == 0.005
    assert len(fitted.record.scored_on) == 4


@pytest.mark.parametrize("fusion", ["tracks", "privileged-shuffled", "egospeak-gru"])
def test_a_cut_recording_suits_readers_of_people_and_history(talks, narrow, fusion):
    assert fit(talks, fusion=fusion, hours=0.002, history=None if "priv" in fusion else 1).record.trained_hours == 0.002


def test_a_recipe_draws_a_curve_and_finds_its_sources_beside_it(small, large, pretrained, standard_fonts):
    recipe = f"""
        [defaults]
        fusion = "timing"
        seeds = [0]
        epochs = 1
        [arms."{{hours}} h"]
        hours = [0.01, 0.02]
        init = "{pretrained.path.name}"
        [arms.Both]
        also = ["{large.name}"]
    """
    path = write_text(large.with_name("curve.toml"), recipe)
    runs = heads.run_study(path, features=small, execution=ON_CPU).runs
    assert [found.record.trained_hours for found in runs.values()] == [0.01, 0.02, None]
    assert [found.record.learnt_from[0].name for found in runs.values()] == ["pretrained", "pretrained", "large"]
    again = heads.run_study(path, features=small, dry_run=True, execution=ON_CPU)
    assert [task.task for task in again.tasks[1:]] == ["is fitted"] * 3


@pytest.mark.parametrize("is_extracted", [True, False])
def test_a_study_refuses_to_choose_on_a_dev_that_init_saw_before_it_fits_any_arm(small, is_extracted):
    fit(small, "start")
    arms = "[arms.First]", "[arms.Second]", 'init = "start"', "choose = { lr = [1e-3, 3e-3] }"
    recipe = write_text("r.toml", "[defaults]", 'fusion = "timing"', "seeds = [0]", *arms)
    recordings = [talk(number, split) for number, split in enumerate(SPLITS)]
    data = {"features": small} if is_extracted else {"inputs": egocache.Inputs(recordings=recordings)}
    with pytest.raises(EgocacheError, match=r"Second: choose tries lr 0.001 on dev: .* talk3, .* fit it with --calib"):
        heads.run_study(recipe, out="study", execution=ON_CPU, **data)
    assert not list(Path("study").rglob("run.json"))


def test_a_curve_keeps_the_points_for_which_dev_chose_other_settings(small, monkeypatch, standard_fonts):
    monkeypatch.setattr(Choice, "winner", property(lambda choice: int(choice.arm.settings.hours > 0.01)))
    arm = "hours = [0.01, 0.02]", "choose = { lr = [1e-3, 3e-3] }", "seeds = [0]", "epochs = 1"
    recipe = write_text("r.toml", '[arms."{hours} h"]', 'fusion = "timing"', *arm)
    study = heads.run_study(recipe, features=small, out="study", execution=ON_CPU)
    assert [found.settings.lr for found in study.runs.values()] == [1e-3, 3e-3]
    assert Path("study/report-files/by-hours.pdf").exists()
