"""What holds for every system that `--fusion` names."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

import heads
from egocache import Speech, plan
from heads import Settings
from heads.batches.corpus import open_corpus
from heads.batches.counterfactuals import COUNTERFACTUALS, Counterfactual, arrays_for
from heads.batches.feed import Feed
from heads.batches.paths import CachePaths
from heads.batches.people import MAX_LANES, in_lanes, people_in
from heads.fusions import FUSIONS
from heads.losses import balanced
from heads.models import egospeak
from heads.settings import Splits
from tests.support.commands import fit, run
from tests.support.planted import build_head, noise, talking, write_cache

CPU, CUTOFFS, NOW = torch.device("cpu"), 120, 65
REAL_SHAPES = {"global": (4, 2048), "audio": (2048,), "person": (2048,)}
LADDER = ("temporal", "person-set", "tracks", "person-audio")


def chatter(seed):
    """Four people who each speak in half of all bins."""
    active = np.random.default_rng(seed).random((CUTOFFS, 4)) < 0.5
    return [Speech(int(who), 200_000 * int(b), 200_000 * int(b + 1)) for b, who in np.argwhere(active)]


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """`future` differs from `same` in all from NOW on, and `labels` in all of its speech. `before` comes first."""
    (rows, _), (other, _) = talking(0, CUTOFFS), talking(1, CUTOFFS)
    known = {name: NOW if len(values) == CUTOFFS else plan.count_slots(NOW) for name, values in rows.items()}
    future = {name: np.concatenate([rows[name][:count], other[name][count:]]) for name, count in known.items()}
    speech = [said for said in chatter(0) if said.end_us <= 200_000 * NOW]
    speech += [said for said in chatter(1) if said.start_us >= 200_000 * NOW]
    versions = {"same": (rows, chatter(0)), "future": (future, speech), "labels": (rows, chatter(1))}
    folder = tmp_path_factory.mktemp("twins")
    caches = {
        name: write_cache(folder / name, {"clip": ("test", own, tuple(said))}) for name, (own, said) in versions.items()
    }
    both = {"a": ("test", other, tuple(chatter(2))), "clip": ("test", rows, tuple(chatter(0)))}
    return caches | {"before": write_cache(folder / "before", both)}


def read(cache, settings, change=None, memory=8):
    corpus = open_corpus(CachePaths(cache), settings, Splits((), (), ("test",)), arrays_for(change))
    feed = Feed(corpus.scored, corpus.shapes, settings, CPU, memory, change)
    return corpus, (window.batch(torch.arange(len(window))) for window in feed.loads(1, False))


@torch.no_grad()
def logits(cache, settings, change=None, memory=8):
    corpus, batches = read(cache, settings, change, memory)
    torch.manual_seed(0)
    head = build_head(settings, corpus.shapes).eval()
    return torch.cat([head(batch) for batch in batches])[-CUTOFFS:]


def equal_rows(a, b):
    return torch.isclose(a, b, atol=1e-5).flatten(1).all(1)


@pytest.mark.parametrize("fusion", [name for name in FUSIONS if name != "prior"])
def test_the_future_other_recordings_and_labels_are_out_of_reach(twins, narrow, fusion):
    settings = Settings(fusion=fusion, history=1.5 if fusion in LADDER else None)
    same, future, labels, before = (logits(cache, settings) for cache in twins.values())
    assert equal_rows(same, future)[:NOW].all()
    assert not equal_rows(same, future)[NOW:].all()
    assert equal_rows(same, before).all()
    sees_speech = FUSIONS[fusion].reads_labels and fusion != "privileged-visibility"
    assert torch.equal(same, labels) != sees_speech


def test_the_active_speaker_loss_gives_the_head_no_label(twins):
    settings = Settings(fusion="tracks", history=1, asd_weight=1)
    assert torch.equal(logits(twins["same"], settings), logits(twins["labels"], settings))


@pytest.mark.parametrize("fusion", ["pooled", "tracks"])
@pytest.mark.parametrize("kind", COUNTERFACTUALS)
def test_counterfactuals_are_causal_too(twins, fusion, kind):
    settings = Settings(fusion=fusion, history=2 if fusion == "tracks" else None)
    change = Counterfactual(kind, COUNTERFACTUALS[kind].default)
    same, future = (logits(twins[name], settings, change) for name in ("same", "future"))
    assert equal_rows(same, future)[:NOW].all()
    harmless = kind == "rename" or (fusion == "pooled" and kind in ("break", "fragment", "switch"))
    assert torch.equal(same, logits(twins["same"], settings)) == harmless


@pytest.mark.parametrize(
    ("fusion", "memory"),
    {"person-audio": 2e-4, "privileged-shuffled": 1e-4, "egospeak-gru": 4e-5, "persistence": 1e-5}.items(),
)
def test_streaming_gives_the_same_rows(twins, narrow, fusion, memory):
    settings = Settings(fusion=fusion, history=FUSIONS[fusion].history and 2)
    assert len(list(read(twins["before"], settings, memory=memory)[1])) > 1
    assert equal_rows(logits(twins["before"], settings), logits(twins["before"], settings, memory=memory)).all()


def test_broken_continuity_changes_only_ids_and_only_at_whole_seconds(twins):
    example = read(twins["same"], Settings(fusion="tracks"))[0].scored[0]
    people = people_in(example.sources["person"], CUTOFFS)
    broken = Counterfactual("break", 1).changed_people(people, "clip")
    assert np.array_equal(broken.boxes, people.boxes)
    old, new = ([each.track[places[places >= 0]].tolist() for places in each.by_slot] for each in (people, broken))
    assert [sorted(ids) for ids in new] == old != new
    assert all(new[slot] == new[slot + 1] for slot in range(0, len(old), 2) if old[slot] == old[slot + 1])


@pytest.mark.parametrize("fusion", ["pooled", "tracks"])
def test_pooling_again_under_unmoved_boxes_gives_the_stored_vectors(sample_cache, fusion):
    settings, array = Settings(fusion=fusion), "pooled" if fusion == "pooled" else "person"
    changes = None, Counterfactual("jitter", 0)
    stored, again = (next(read(sample_cache.path, settings, change)[1]) for change in changes)
    valid = stored[f"{array}_valid"]
    assert torch.equal(valid, again[f"{array}_valid"])
    assert valid.any()
    torch.testing.assert_close(again[array][valid], stored[array][valid], atol=3e-3, rtol=3e-3)


def test_lanes_worked_by_hand():
    track = np.array([7, 3, 3, 9, 7])
    seen = np.array([[[3, 4], [2, -1], [0, 1]], [[2, -1], [0, 1], [-1, -1]]])
    assert in_lanes(seen, track).tolist() == [
        [[3, 4, -1], [-1, -1, 2], [-1, 0, 1]],
        [[2, -1, -1], [1, 0, -1], [-1, -1, -1]],
    ]
    assert in_lanes(np.arange(12)[None, None], np.arange(12)).tolist() == [[list(range(MAX_LANES))]]


@pytest.mark.parametrize("fusion", LADDER)
@torch.no_grad()
def test_lanes_have_no_order_and_masked_people_no_effect(twins, fusion):
    corpus, (batch,) = read(twins["same"], settings := Settings(fusion=fusion, history=1.5))
    head = build_head(settings, corpus.shapes).eval()
    clean, names = head(batch), ("person", "person_valid", "person_detail")
    assert equal_rows(clean, head(batch | {name: batch[name].roll(1, 2) for name in names})).all()
    for name, mask in (("person", "person_valid"), ("person_detail", "person_valid"), ("sound", "sound_valid")):
        assert not batch[mask].all()
        batch[name][~batch[mask]] = torch.nan
    assert torch.equal(head(batch), clean)


def parameters(shapes=REAL_SHAPES, **options):
    with torch.device("meta"):
        return sum(each.numel() for each in build_head(Settings(**options), shapes).parameters())


def test_a_recurrent_head_is_built_without_weights_after_transformers_has_loaded_a_model(monkeypatch):
    """If `from_pretrained` is the first to set a default device, `linspace` ignores that device ever after."""
    every = [{"fusion": name, "recurrent": True} for name, row in FUSIONS.items() if row.span]
    shapes = REAL_SHAPES | {"pooled": (2048,), "visual": (2048,)}
    expected = [parameters(shapes, **each) for each in every]
    monkeypatch.setattr(torch, "linspace", partial(torch.linspace, device="cpu"))
    assert [parameters(shapes, **each) for each in every] == expected


def test_capacities_match_and_egospeak_s_are_the_published_ones():
    assert len({parameters(fusion=fusion) for fusion in LADDER}) == 1
    assert parameters(fusion="global-matched") == parameters(fusion="global+audio") > parameters(fusion="global")
    theirs = {"audio": (5120,), "visual": (2048,)}
    assert parameters(theirs, fusion="egospeak-gru") == 34_628_611
    assert parameters(theirs, fusion="egospeak-mamba") == pytest.approx(83.1e6, abs=0.05e6)
    assert parameters(theirs, fusion="egospeak-transformer") == pytest.approx(67.2e6, rel=0.005)


@torch.no_grad()
def test_mamba_s_sum_equals_the_stock_block_s_scan(narrow):
    torch.manual_seed(0)
    mamba, steps, lengths = egospeak.Mamba(8).eval(), 3 * torch.randn(4, 20, 64), [20, 7, 2, 1]
    got = mamba.latest(steps, torch.arange(20) < torch.tensor(lengths)[:, None])
    expected = [mamba.block(own[:length].flip(0)[None])[0, -1] for own, length in zip(steps, lengths, strict=True)]
    torch.testing.assert_close(got, torch.stack(expected))


@torch.no_grad()
def test_a_fresh_adapter_passes_the_global_state_alone(twins):
    corpus, (batch,) = read(twins["same"], settings := Settings(fusion="pooled", gated=True))
    head = build_head(settings, corpus.shapes).eval()
    alone = head.mlp(head.branches["global"](head.normalised(batch)["global"], batch["global_valid"]))
    assert torch.equal(head(batch).flatten(1), alone)


def test_balanced_bce_worked_by_hand():
    scores, shares = torch.tensor([[[0.5, 0.8, 0.1], [0.9, 0.9, 0.9]]]), torch.tensor([0.5, 0.1, 0.75])
    truth = torch.tensor([[[0, 1, 0], [0, 0, 0]]], dtype=torch.bool)
    expected = -(1 * np.log(0.5) + 5 * np.log(0.8) + 2 * np.log(0.9)) / 3
    assert balanced(scores.logit(), truth, shares).item() == pytest.approx(expected)


def test_the_active_speaker_loss_finds_who_speaks(narrow):
    def recording(seed, cutoffs):
        rows, _ = talking(seed, cutoffs)
        speaking = np.random.default_rng(seed).random(rows["person_valid"].shape) < 0.5
        rows["person"][..., ::2] += 3 * speaking[..., None]
        return rows, tuple(Speech(int(k), 500_000 * int(j), 500_000 * int(j + 1)) for j, k in np.argwhere(speaking))

    cache = write_cache(Path("cache"), {"train": ("train", *recording(0, 900)), "test": ("test", *recording(1, 200))})
    trained = fit(cache, fusion="tracks", history=0.5, asd_weight=1, lr=3e-3, epochs=2)
    corpus, (batch,) = read(cache, trained.settings)
    head = build_head(trained.settings, corpus.shapes).eval()
    head.load_state_dict(load_file(trained.path / "seed-0/head.safetensors"))
    shown, now = batch["person_valid"][:, 0], batch["person"][:, 0].float()
    planted = (now[..., ::2] - now[..., 1::2]).mean(-1) > 1.5
    assert ((head.outputs(batch).speaking > 0) == planted)[shown].float().mean() > 0.9


def test_the_rules_worked_by_hand():
    rows = noise(np.random.default_rng(0), 12)
    speech = Speech(1, 0, 600_000), Speech(0, 1_200_000, 1_800_000)
    cache = write_cache(Path("cache"), {split: (split, rows, speech) for split in ("train", "test")})

    def scores(fusion):
        table = (fitted := fit(cache, fusion=fusion)).predictions(0)
        assert fitted.parameters == 0
        return table["p_wearer"].to_numpy()[table["horizon"].to_numpy() == 0.2]

    assert scores("persistence").tolist() == [0] * 6 + [1] * 3 + [0] * 2
    assert scores("prior") == pytest.approx([3 / 11] * 11)
    assert scores("silence-timeout") == pytest.approx([s / (1 + s) for s in (0, 0, *np.arange(9) / 5)])


def test_every_output_marks_a_probe(talks, deaf_and_keen, standard_fonts):
    flags = "--features", talks, "--fusion", "privileged-aggregate", "--calibrate", "--epochs", 1, "--out", "probe"
    printed = [run("heads", "fit", *flags), run("heads", "eval", "probe")]
    printed += [
        run("heads", "compare", deaf_and_keen[0].path, "probe", "--resamples", 100, *x) for x in ([], ["--json"])
    ]
    assert all("NOT DEPLOYABLE" in each.out for each in printed), printed
    assert not heads.open_run("probe").deployable
    assert [json.loads(Path("probe", name).read_text())["deployable"] for name in ("run.json", "metrics.json")] == [
        0,
        0,
    ]
    assert pq.read_schema("probe/seed-0/predictions.parquet").metadata[b"deployable"] == b"false"
    page = heads.write_report([deaf_and_keen[0], "probe"], resamples=100)
    naming = [path for path in (page, *Path("report-files").glob("*.[cmt]*")) if "probe" in path.read_text()]
    assert len(naming) > 20
    assert [path for path in naming if "not deployable" not in path.read_text().lower()] == []


def test_a_curve_from_the_command_line(talks, narrow, standard_fonts):
    fitted = fit(talks, "run", "pooled", calibrate=True, epochs=1)
    flags = "--features", talks, "--counterfactual", "dropout", "--amount", "0,0.5", "--out", "curve"
    assert "COUNTERFACTUAL" in run("heads", "eval", "run", *flags).out
    points = [heads.open_run(path) for path in sorted(Path("curve").iterdir())]
    assert [each.thresholds for each in points] == [fitted.thresholds] * 2
    assert "pooled under dropout" in heads.write_report([fitted, *points], resamples=100).read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("global --audio-delay 1", "--audio-delay has nothing to act on in global"),
        ("audio --audio-delay 0.3", "give a multiple of 0.2 s"),
        ("audio --audio-delay -0.2", "from 0 to 600"),
        ("audio --audio-delay nan", "give a multiple of 0.2 s"),
        ("audio --gated", "--gated has nothing to act on"),
        ("sva --history 2", "--history has nothing to act on"),
        ("tracks --history 31", "give 0.2 to 30 seconds"),
        ("temporal --asd-weight 1", "--asd-weight has nothing to act on"),
        ("egospeak-gru --modality smell", "choose from both, audio, visual"),
        ("prior --loss bce", "--loss has nothing to act on"),
        ("tracks", "no recording has boxes"),
    ],
)
def test_an_option_that_cannot_act_is_refused(flags, message):
    rows = noise(np.random.default_rng(0), 12), (Speech(0, 0, 600_000),)
    cache = write_cache(Path("cache"), {split: (split, *rows) for split in ("train", "test")})
    result = run("heads", "fit", "--features", cache, "--fusion", *flags.split())
    assert (result.status, message in result.err) == (1, True), result.err


@pytest.mark.parametrize(
    ("number", "flags", "message"),
    [
        (0, "--counterfactual remove", "which global doesn't read"),
        (1, "--counterfactual break", "sva reads no boxes"),
        (1, "--counterfactual blur", "choose from rename, break"),
        (1, "--counterfactual shift --amount -1", "from 0 to 600"),
        (1, "--counterfactual shift --amount 1,x", "give a number"),
        (1, "--counterfactual remove --amount 1", "takes no --amount"),
        (1, "--amount 1", "goes with --counterfactual"),
    ],
)
def test_a_counterfactual_that_cannot_act_is_refused(talks, deaf_and_keen, number, flags, message):
    result = run("heads", "eval", deaf_and_keen[number].path, "--features", talks, *flags.split())
    assert (result.status, message in result.err) == (1, True), result.err
    assert not Path("runs").exists()
