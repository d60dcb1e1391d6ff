"""A user's own loss, timing inputs and state, and that none of them lets the future into a forecast."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

import heads
from egocache import EgocacheError, Speech
from tests.support.commands import fit, run
from tests.support.own_heads import ON_CPU
from tests.support.planted import talking, write_cache

CUTOFFS = {"train": 200, "dev": 45, "test": 70, "other": 31}
FUTURE = {"targets", "targets_valid", "future", "future_per_person"}
MINE = """
import torch
import heads

KEPT = {"mean": 0}
WEIGHT = 1

class Mine(heads.Head):
    reads, history = ("timing",), 2.0

    def __init__(self, shapes):
        super().__init__()
        self.gru = torch.nn.GRU(20, 8, batch_first=True)
        self.norm, self.out, self.extra = torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 30), torch.nn.Linear(8, 20)
        self.buffer, self.plain = torch.nn.Buffer(torch.zeros(())), 0

    def forward(self, batch):
        hidden = self.norm(batch["timing"].flatten(1)[:, -8:])
        return self.out(hidden).view(-1, 10, 3), hidden

    def loss(self, output, batch):
        mean = batch["future"].mean()
        return super().loss(output, batch) + WEIGHT * (self.extra(output[1]) - batch["future"].flatten(1)).abs().mean()
"""
REMEMBERING = MINE.replace('batch["timing"].flatten(1)[:, -8:]', 'self.carry(self.gru, batch["timing"].flatten(1))')


def speech_of(seed, cutoffs):
    """Person 3 is the wearer. The times are whole milliseconds, and some run past the end."""
    random = np.random.default_rng(seed)
    starts = random.integers(0, 200 * cutoffs, 14)
    ends = starts + random.integers(30, 1500, 14)
    return tuple(
        Speech(number % 4, 1000 * int(start), 1000 * int(end))
        for number, (start, end) in enumerate(zip(starts, ends, strict=True))
    )


def shares_of(speech, people, cutoffs):
    speaking = np.zeros(200 * cutoffs)
    for said in speech:
        if said.person in people:
            speaking[said.start_us // 1000 : said.end_us // 1000] = 1
    return speaking.reshape(cutoffs, 200).mean(1)


def recording(name, speech=None):
    seed = list(CUTOFFS).index(name)
    split = "test" if name == "other" else name
    return split, talking(seed, CUTOFFS[name])[0], speech or speech_of(seed, CUTOFFS[name])


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return write_cache(tmp_path_factory.mktemp("objectives") / "cache", {name: recording(name) for name in CUTOFFS})


def saved(text):
    Path("mine.py").write_text(text)
    return "mine.py:Mine"


def wearer_scores(fitted, name="test"):
    table = fitted.predictions(0)
    return table["p_wearer"].to_numpy()[np.array(table["recording"].to_pylist()) == name]


def test_a_timing_head_is_fitted_on_labels_alone_and_marked_as_the_control_is(tmp_path):
    labels = write_cache(tmp_path / "labels", {name: recording(name) for name in ("train", "test")})
    flags = "--wearer", "each", "--seeds", "0", "--epochs", "1", "--out", "mine"
    result = run("heads", "fit", "--features", labels, "--fusion", saved(MINE), *flags)
    assert result.status == 0, result.err
    stored = heads.open_run("mine")
    assert (stored.deployable, stored.streams, stored.record.code.reads) == (False, {}, ["timing"])
    assert "SAME FEATURES" not in result.out + result.err
    if find_spec("silero_vad"):  # on sound, the detector stands in for the labels
        (decision,) = heads.Live("mine", fusion="mine.py:Mine", channel=(1, 2)).add_sound(np.zeros((3200, 2)))
        assert np.isfinite(decision.forecast).all()
    again = heads.evaluate("mine", labels, fusion="mine.py:Mine")
    assert again.metrics["mean_map"] == pytest.approx(stored.metrics["mean_map"], abs=0.01)


@pytest.mark.parametrize("memory", [8, 5e-5])
def test_forward_gets_exactly_the_past_and_loss_exactly_the_future_of_train(cache, memory):
    forward_keys, shown = set(), []

    class Spy(heads.Head):
        reads, history = ("audio", "timing", "timing_per_person"), 0.6

        def __init__(self, shapes):
            super().__init__()
            assert shapes == {"audio": (16,), "timing": (2,), "timing_per_person": (16,)}
            self.out = torch.nn.Linear(6, 30)

        def forward(self, batch):
            forward_keys.update(batch)
            return self.out(batch["timing"].flatten(1)).view(-1, 10, 3)

        def loss(self, output, batch):
            shown.append(batch)
            return super().loss(output, batch)

    fitted = fit(cache, fusion=Spy, epochs=1, calibrate=True, batch_size=30, memory=memory)
    assert bool(fitted.record.provenance.streamed_within_gb) == (memory < 1)
    assert forward_keys == shown[0].keys() - FUTURE and shown[0].keys() > FUTURE

    row_of = {
        vector.astype("f2").astype("f4").tobytes(): (name, row)
        for name in CUTOFFS
        for row, vector in enumerate(recording(name)[1]["audio"])
    }
    speech = recording("train")[2]
    others = dict.fromkeys(said.person for said in sorted(speech, key=lambda said: said.start_us) if said.person != 3)
    groups = [{3}, set(others), *({person} for person in others), *[()] * 13]
    # Two bins lie before the recording, and ten after it.
    shares = np.pad(np.column_stack([shares_of(speech, people, 200) for people in groups]), [(2, 10), (0, 0)])
    rows_seen = set()
    for batch in shown:
        for place, vector in enumerate(batch["audio"][:, -1].numpy()):
            if vector.tobytes() not in row_of:  # a made-up row
                continue
            name, row = row_of[vector.tobytes()]
            assert name == "train"
            got = {key: values[place].numpy() for key, values in batch.items()}
            past = np.hstack([got["timing"], got["timing_per_person"]])
            np.testing.assert_allclose(past, shares[row : row + 3], atol=1e-3)
            future = np.hstack([got["future"], got["future_per_person"]])
            is_true = np.allclose(future, shares[row + 3 : row + 13], atol=1e-3)  # the checks make some futures up
            if is_true and got["targets_valid"].tolist() == [row + ahead < 200 for ahead in range(1, 11)]:
                assert np.array_equal(got["targets"][:, 1:], shares[row + 3 : row + 13, :2] >= 0.5)
                rows_seen.add(row)
    assert rows_seen == set(range(200))


@pytest.mark.parametrize("loss", ["ce", "bce"])
def test_the_inherited_loss_is_the_run_s_and_what_is_added_to_it_is_learnt(cache, loss):
    options = {"loss": loss, "batch_size": 122, "lr": 0.01}  # each epoch ends on one row
    without = fit(cache, "without", saved(MINE.partition("    def loss")[0]), **options)
    nothing_added = fit(cache, "nothing", saved(MINE.replace("WEIGHT = 1", "WEIGHT = 0")), **options)
    np.testing.assert_allclose(wearer_scores(nothing_added), wearer_scores(without), atol=1e-6)
    added = fit(cache, "added", saved(MINE), **options)
    assert np.abs(wearer_scores(added) - wearer_scores(without)).max() > 1e-4
    with pytest.raises(EgocacheError, match="another loss"):  # the weight lies outside the class's source
        fit(cache, "nothing", saved(MINE), **options)


@pytest.mark.parametrize(
    ("keep", "use"),
    [
        ("self.buffer.copy_(mean)", "self.buffer"),
        ("self.buffer.lerp_(mean, 0.01)", "self.buffer"),
        ("self.plain = mean", "self.plain"),
        ("self.plain = mean", "self.plain * self.training"),
        ("KEPT['mean'] = mean", "KEPT['mean']"),
        ("self.out.bias.data[0] = mean", "0"),
    ],
)
def test_what_loss_keeps_of_the_future_may_not_reach_forward(cache, keep, use):
    keeping = MINE.replace("        return super()", f"        {keep}\n        return super()")
    with pytest.raises(EgocacheError, match="its loss keeps something of the future"):
        fit(cache, fusion=saved(keeping.replace("self.out(hidden)", f"self.out(hidden + {use})")))


def test_loss_may_keep_what_forward_never_reads_and_may_run_the_head_again(cache):
    keeping = MINE.replace("        return super()", "        self.buffer += mean; self(batch)\n        return super()")
    assert fit(cache, fusion=saved(keeping), epochs=1).head().buffer > 0


@pytest.mark.parametrize(
    ("text", "old", "new", "message"),
    [
        (MINE, "return super()", "super()", "loss gave NoneType"),
        (MINE, ".abs().mean()", ".abs()", "loss gave torch.float32 [6, 20]"),
        (MINE, "return super()", "return mean  # ", "its loss has no gradient"),
        (MINE, "return self.out", "return hidden, self.out", "or a tuple that starts with them"),
        (MINE, "", "", "doesn't call self.carry"),
        (REMEMBERING, "batch_first=True", "batch_first=False", "in pieces"),
        (REMEMBERING, "20, 8, ", "20, 4, bidirectional=True, ", "in pieces"),
        (REMEMBERING, "self.out(hidden)", "self.out(hidden + hidden.roll(-1, 0))", "in pieces"),
        (REMEMBERING, "carry(self.gru,", "carry(lambda steps, state: self.gru(steps.flip(0), state),", "other rows"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_a_mistaken_loss_or_state_is_told_its_mistake(cache, text, old, new, message):
    flags = ["--recurrent"] if text is REMEMBERING or not old else []
    result = run("heads", "fit", "--features", cache, "--fusion", saved(text.replace(old, new)), *flags)
    assert (result.status, message in result.err, "mine.py" in result.err) == (1, True, True), result.err


def test_state_needs_recurrent(cache):
    with pytest.raises(EgocacheError, match="so give --recurrent"):
        fit(cache, fusion=saved(REMEMBERING))


def test_state_is_carried_exactly_and_starts_afresh_in_each_recording(cache):
    fitted = fit(cache, fusion=saved(REMEMBERING), recurrent=True, span=2, batch_size=40, lr=0.01, epochs=2)
    streamed = heads.evaluate(fitted, cache, execution=heads.Execution(device="cpu", memory=1e-5))
    assert streamed.record.provenance.streamed_within_gb
    head = fitted.head(0)
    items = list(heads.Examples(cache, ("timing",), "test", 2.0))
    for name in ("test", "other"):
        batch = torch.utils.data.default_collate([item for item in items if item["recording"] == name])
        with torch.no_grad():
            states, _ = head.gru(batch["timing"].flatten(1))
            logits = head.out(head.norm(states)).view(-1, 10, 3)
            torch.testing.assert_close(head(batch)[0], logits)
        expected = logits.softmax(-1)[..., 1][batch["targets_valid"]]
        for scored in (fitted, streamed):
            np.testing.assert_allclose(wearer_scores(scored, name), expected, atol=1e-5)
    assert len(fit(cache, "folds", "mine.py:Mine", recurrent=True, span=2, epochs=1, folds=2).learning_curve) == 2


@pytest.mark.parametrize("text", [MINE, REMEMBERING], ids=["plain", "recurrent"])
def test_changing_later_speech_changes_no_earlier_forecast(cache, tmp_path, text):
    fitted = fit(cache, fusion=saved(text), recurrent=text is REMEMBERING, epochs=1)
    end = 200_000 * 40
    early = [
        Speech(said.person, said.start_us, min(said.end_us, end))
        for said in recording("test")[2]
        if said.start_us < end
    ]
    scores = []
    for person in (3, 1):
        speech = (*early, Speech(person, end, 2 * end))
        changed = write_cache(tmp_path / f"changed-{person}", {"test": recording("test", speech)})
        scores.append(wearer_scores(heads.evaluate(fitted, changed, execution=ON_CPU))[:500].reshape(-1, 10))
    assert np.flatnonzero((scores[0] != scores[1]).any(1))[0] == 40


def test_a_head_with_a_loss_starts_from_one_without_and_takes_other_data(cache, tmp_path):
    first = fit(cache, "first", saved(MINE.partition("    def loss")[0]), epochs=1, loss="bce")
    more = write_cache(tmp_path / "more", {"more": ("train", talking(8, 50)[0], speech_of(8, 50))})
    settings = heads.Settings(fusion=saved(MINE), seeds=(0,), epochs=1, loss="bce", lr=1e-6, hours=0.01)
    second = heads.fit(cache, settings, init=first, also=more, execution=ON_CPU)
    torch.testing.assert_close(second.head().out.weight, first.head().out.weight, atol=1e-4, rtol=0)
    assert second.learning_curve[0]["loss"] > first.learning_curve[0]["loss"] + 0.2


def test_a_run_gives_its_trained_module_but_imports_nothing_unasked(cache):
    fitted = fit(cache, fusion=saved(MINE), seeds=(3, 4), epochs=1)
    stored = heads.open_run(fitted.path)
    with pytest.raises(EgocacheError, match="name it with"):
        stored.head(4)
    head = stored.head(4, fusion="mine.py:Mine")
    assert (type(head).__name__, head.training) == ("Mine", False)
    assert torch.equal(head.out.weight, fitted.head(4).out.weight)
    assert not torch.equal(head.out.weight, fitted.head().out.weight)
    with pytest.raises(EgocacheError, match="has only 3, 4"):
        fitted.head(0)
    built_in = heads.open_run(fit(cache, "timing", "timing", epochs=1).path)
    assert sum(weight.numel() for weight in built_in.head(0).parameters()) == built_in.parameters
