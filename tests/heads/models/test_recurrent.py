"""Heads that remember: what they can learn, and that their state is carried exactly."""

from pathlib import Path

import numpy as np
import pytest
import torch

from egocache import Speech, plan
from heads import Settings
from heads.batches.corpus import open_corpus
from heads.batches.feed import Feed
from heads.batches.paths import CachePaths
from heads.batches.spans import shuffled_spans, side_by_side
from heads.fusions import FUSIONS, MAX_OTHERS
from heads.models import egospeak, recurrent
from heads.models.recurrent import Carried
from heads.settings import Splits
from heads.training import inference
from heads.training.loop import SeedTrainer
from heads.training.objective import class_shares
from tests.support.commands import fit, run
from tests.support.planted import build_head, noise, speech_in_bins, talking, write_cache

RECURRENT = [name for name, row in FUSIONS.items() if row.span and name != "privileged-shuffled"]  # it draws by id
LENGTHS, PREFIX = {"a": 35, "b": 90, "c": 7}, 40


def cut(rows, speech, cutoffs):
    whole = len(rows["audio"])
    kept = {name: each[: cutoffs if len(each) == whole else plan.count_slots(cutoffs)] for name, each in rows.items()}
    end = 200_000 * cutoffs
    return kept, tuple(
        Speech(said.person, said.start_us, min(said.end_us, end)) for said in speech if said.start_us < end
    )


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    """Three recordings, and the start of the second, in which one person has not yet spoken."""
    made = {name: talking(seed, cutoffs) for seed, (name, cutoffs) in enumerate(LENGTHS.items())}
    late = Speech(9, 200_000 * (PREFIX + 3), 200_000 * (PREFIX + 20))
    made["b"] = made["b"][0], (*made["b"][1], late)
    made["prefix"] = cut(*made["b"], PREFIX)
    return write_cache(tmp_path_factory.mktemp("spans") / "cache", {name: ("test", *own) for name, own in made.items()})


def feed_of(cache, settings, memory=8, only=None):
    corpus = open_corpus(CachePaths(cache), settings, Splits((), (), ("test",)))
    chosen = [each for each in corpus.scored if only in (None, each.id)]
    return Feed(chosen, corpus.shapes, settings, torch.device("cpu"), memory)


@pytest.mark.parametrize("fusion", RECURRENT)
@torch.no_grad()
def test_a_prefix_in_gives_a_prefix_out_and_pieces_equal_the_whole(recordings, narrow, fusion, monkeypatch):
    settings = Settings(
        fusion=fusion, recurrent=True, span=2, batch_size=40, history=1 if "person" in FUSIONS[fusion].arrays else None
    )
    feed = feed_of(recordings, settings)
    torch.manual_seed(0)
    (head, other), expected = (build_head(settings, feed.shapes).eval() for _ in range(2)), {}
    for name in (*LENGTHS, "prefix"):
        (alone,) = feed_of(recordings, settings, only=name).loads(1, shuffle=False)
        expected[name] = head(alone.batch(slice(None))).softmax(-1).numpy()
        if name == "b":
            forgetful = head(alone.batch(slice(PREFIX, None))).softmax(-1).numpy()
            assert np.abs(forgetful - expected[name][PREFIX:]).max() > 1e-3
    np.testing.assert_allclose(expected["prefix"], expected["b"][:PREFIX], atol=1e-5)

    monkeypatch.setattr(inference, "RECORDINGS_AT_ONCE", 3)
    streaming = feed_of(recordings, settings, memory=sum(each.bytes for each in feed._chunks) * 1e-9)
    assert streaming.streamed
    for each in (feed, streaming):
        for name, got in inference.forecast([head, other], each).items():
            np.testing.assert_allclose(got.probabilities[0], expected[name], atol=1e-5)


def test_a_signal_30_s_old_is_used_only_by_the_recurrent_head(narrow, monkeypatch):
    """A short cue in the audio says who will speak from 30 s later until the end."""
    monkeypatch.setattr(recurrent, "MEMORY_WIDTH", 32)

    def recording(seed):
        rows, who = noise(np.random.default_rng(seed), 200), 1 + seed % 2
        rows["audio"][:5, who::3] += 6
        rows["audio"][5:] = np.random.default_rng(0).standard_normal((195, 16))
        speech = speech_in_bins([0] * 156 + [who] * 44)
        if seed >= 8:  # the same targets as one utterance, since the very same times would be refused as a leak
            speech = (Speech(speech[0].person, speech[0].start_us, speech[-1].end_us),)
        return rows, speech

    made = {f"{seed}": ("train" if seed < 8 else "test", *recording(seed)) for seed in range(12)}
    cache, options = (
        write_cache(Path("cache"), made),
        {"fusion": "audio", "lr": 0.003, "epochs": 120, "batch_size": 1200},
    )
    plain, remembering = (
        fit(cache, f"run-{on}", **options, recurrent=on).metrics["ap"]["wearer"][0] for on in (False, True)
    )
    assert plain < 60
    assert remembering > 90


@pytest.mark.parametrize("seed", range(5))
def test_spans_hold_every_row_once_and_never_join_two_recordings(seed):
    torch.manual_seed(seed)
    edges = np.cumsum([0, *np.random.default_rng(seed).integers(1, 40, 6)]).tolist()
    stretches, settings = list(map(range, edges, edges[1:])), Settings(fusion="audio", recurrent=True, span=2)
    for arrange in (shuffled_spans, side_by_side):
        spans = [span[span >= 0].tolist() for step in arrange(stretches, settings) for span in step]
        assert sorted(row for span in spans for row in span) == list(range(edges[-1]))
        assert all(span == list(range(span[0], span[-1] + 1)) and not set(span[1:]) & set(edges) for span in spans)


@pytest.mark.parametrize(
    "options", [{"fusion": "timing"}, {"fusion": "tracks", "history": 1, "asd_weight": 1}], ids=str
)
def test_padding_adds_nothing_to_the_loss(recordings, narrow, options):
    """Padding points at the load's last row, which has targets if the load ends inside a recording."""
    feed = feed_of(recordings, Settings(**options, recurrent=True))
    head, loaded = build_head(feed.settings, feed.shapes).eval(), feed.load([("b", range(30))])
    trainer, losses = SeedTrainer(head, 0, feed, class_shares(feed.recordings)), []
    for padding in (0, 20):
        trainer._step(loaded, torch.tensor([[*range(10), *[-1] * padding]]))
        losses.append(trainer.take_loss())
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)


def test_a_span_longer_than_the_recordings_changes_nothing(narrow, monkeypatch):
    monkeypatch.setattr(recurrent, "steps_in", lambda _: 100)  # which only sets how the memory starts
    cache = write_cache(
        Path("cache"), {name: (name, *talking(seed, 150)) for seed, name in enumerate(("train", "test"))}
    )
    short, long = (fit(cache, f"run-{span}", "audio", recurrent=True, span=span) for span in (30, 600))
    assert short.learning_curve == long.learning_curve


@torch.no_grad()
def test_mamba_on_spans_equals_the_stock_block(narrow):
    torch.manual_seed(0)
    mamba, steps, carried = egospeak.Mamba(8).eval(), 3 * torch.randn(2, 20, 64), Carried(2)
    pieces = [mamba.along(part.flatten(0, 1), carried).view_as(part) for part in steps.split([1, 12, 7], dim=1)]
    torch.testing.assert_close(torch.cat(pieces, dim=1), mamba.block(steps))


def timing_inputs(speech, cutoffs, **options):
    cache = write_cache(Path("cache"), {"clip": ("test", noise(np.random.default_rng(0), cutoffs), tuple(speech))})
    return next(feed_of(cache, Settings(fusion="timing-per-person", **options)).batches())


def test_the_timing_inputs_worked_by_hand():
    batch = timing_inputs(
        [Speech(0, 50_000, 300_000), Speech(2, 200_000, 500_000), Speech(1, 450_000, 550_000)], 4, history=0.4
    )
    assert batch["talk"].tolist() == [
        [[0.75, 0], [0, 0]],
        [[0.5, 1], [0.75, 0]],
        [[0, 0.75], [0.5, 1]],
        [[0, 0], [0, 0.75]],
    ]
    assert batch["each"][:, 0].tolist() == [[0, 0], [1, 0], [0.5, 0.5], [0, 0]]
    assert batch["heard"].tolist() == [[0, 0], [1, 0], [1, 1], [1, 1]]


def test_a_crowd_shares_the_last_track():
    batch = timing_inputs([Speech(40 - n, 200_000 * n, 200_000 * (n + 1)) for n in range(30)], 30)
    assert batch["each"][:, 0].argmax(1).tolist() == [min(n, MAX_OTHERS - 1) for n in range(30)]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("prior --recurrent", "--recurrent has nothing to act on in prior"),
        ("egospeak-transformer --recurrent", "--recurrent has nothing to act on"),
        ("egospeak-gru --recurrent --history 4", "with --recurrent; give --span"),
        ("audio --span 30", "goes with --recurrent"),
        ("audio --recurrent --span 0", "from 1 to 600"),
    ],
)
def test_an_option_that_cannot_act_is_refused(talks, flags, message):
    result = run("heads", "fit", "--features", talks, "--fusion", *flags.split())
    assert (result.status, message in result.err) == (1, True), result.err


def test_a_recurrent_run_is_not_tuned(talks, narrow):
    fit(talks, "run", "global", recurrent=True, epochs=1)
    assert (
        "can't start from a --recurrent run"
        in run("heads", "tune", "run", "--features", talks, "--dataset", "easycom").err
    )
