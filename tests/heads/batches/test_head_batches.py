import numpy as np
import pytest
import torch

from egocache import open_cache
from egocache.store.reader import CachedRecording
from heads import Settings
from heads.batches.corpus import open_corpus, verify
from heads.batches.feed import FEATURE_SHARE, Feed
from heads.batches.paths import CachePaths
from tests.support.planted import noise, speech_in_bins, write_cache

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    """Two grids and a recording without video. `audio[:, :2]` says which recording and row it is."""
    random, recordings = np.random.default_rng(0), {}
    for number, (cutoffs, grid) in enumerate([(333, (2, 3)), (651, (2, 2)), (101, None), (40, (1, 1))]):
        rows = noise(random, cutoffs, 8, grid or (1, 1))
        rows["audio"][:, 0], rows["audio"][:, 1] = number, np.arange(cutoffs)
        rows["frame_valid"] = (random.random(len(rows["frame_valid"])) < 0.7) & bool(grid)
        if grid is None:
            del rows["visual"]
        recordings[f"r{number}"] = (
            "test" if number == 3 else "train",
            rows,
            speech_in_bins(random.integers(0, 3, cutoffs)),
        )
    return write_cache(tmp_path_factory.mktemp("batches") / "cache", recordings)


def feed_of(cache, memory=8, **options):
    corpus = open_corpus(CachePaths(cache), settings := Settings(**options), settings.splits)
    return corpus, Feed(corpus.training, corpus.shapes, settings, CPU, memory)


def batches(feed, epochs=1):
    return [
        window.batch(every := torch.arange(len(window))) | window.labels(every) for window in feed.loads(epochs, True)
    ]


def origins(batch):
    return [tuple(pair) for pair in batch["audio"][:, :2].long().tolist()]


@pytest.mark.parametrize("memory", [8, 2e-4], ids=["resident", "streamed"])
@pytest.mark.parametrize("hold", [False, True])
def test_every_row_comes_once_with_its_own_features_and_targets(cache, memory, hold):
    corpus, feed = feed_of(cache, memory, fusion="tsva", hold=hold, layers=3)
    assert feed.streamed == (memory < 1)
    stored = [{array: each.read(array) for array in each.arrays} for each in open_cache(cache).recordings.values()]
    seen = []
    for batch in batches(feed):
        seen += origins(batch)
        for at, (number, row) in enumerate(origins(batch)):
            own, cutoff = stored[number], row + 1
            assert (batch["targets"][at].numpy() == corpus.training[number].targets[row]).all()
            source = cutoff // 10 * 10 if hold else cutoff
            assert batch["global_valid"][at] == (source > 0)
            assert source == 0 or (batch["global"][at].numpy() == own["global"][source - 1, 1:]).all()
            latest = (200 * cutoff - 1) // 500
            for place, slot in enumerate((latest - 1, latest)):
                tokens = batch["visual"][at, place][batch["visual_valid"][at, place]].numpy()
                shown = slot >= 0 and own["frame_valid"][slot]
                assert tokens.tolist() == (own["visual"][slot].reshape(-1, 8).tolist() if shown else [])
    assert sorted(seen) == [(number, row) for number, size in enumerate((333, 651, 101)) for row in range(size)]


def test_streamed_windows_keep_to_the_budget_and_mix_anew_each_epoch(cache):
    windows = batches(feed_of(cache, 2e-4, fusion="global+audio")[1], epochs=2)
    assert max(batch["global"].nbytes + batch["audio"].nbytes for batch in windows) < FEATURE_SHARE * 2e5 / 2
    assert all(len({number for number, _ in origins(batch)}) > 1 for batch in windows)
    assert len({frozenset(origins(batch)) for batch in windows}) == len(windows) > 4


@pytest.mark.parametrize(
    ("fusion", "expected"),
    [
        ("audio", {"audio"}),
        ("pooled", {"global", "audio", "pooled"}),
        ("sva", {"global", "audio", "visual", "slots", "frame"}),
    ],
)
def test_a_fusion_opens_only_the_arrays_it_uses(cache, monkeypatch, fusion, expected):
    opened, original = set(), CachedRecording._open
    monkeypatch.setattr(CachedRecording, "_open", lambda self, array: opened.add(array) or original(self, array))
    corpus, feed = feed_of(cache, fusion=fusion)
    verify(corpus)
    batches(feed)
    assert {array.removesuffix("_valid") for array in opened} == expected
