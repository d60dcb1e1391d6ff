"""A user's head is judged by what it does: its rows are apart, its state is saved, and it is still the same code."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import heads
from egocache import EgocacheError, Inputs
from heads.runs.caveats import marked
from heads.runs.folder import record_hashes
from tests.support.commands import extract, fit, run
from tests.support.media_files import noise_wav
from tests.support.planted import forged, talking, write_cache

ON_CPU = heads.Execution(device="cpu", progress=False)
HEAD = """
import os
import numpy as np
import torch
import heads

SHARED = {{"mean": 0}}

def helper(x):
    return x

class Mine(heads.Head):
    reads = ("audio",)

    def __init__(self, shapes):
        super().__init__()
        self.linear, self.kept, self.calls = torch.nn.Linear(shapes["audio"][0], 30), 0, 0
        self.gate = torch.nn.Parameter(torch.zeros(1))
        {made}

    def forward(self, batch):
        x = batch["audio"]
        {line}
        return self.linear(x).view(-1, 10, 3)
"""


def write_head(line="pass", made="pass"):
    Path("mine.py").write_text(HEAD.format(line=line, made=made))
    return "mine.py:Mine"


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    recordings = {split: (split, *talking(number, 150)) for number, split in enumerate(("train", "test"))}
    return write_cache(tmp_path_factory.mktemp("short") / "cache", recordings)


def fit_mine(cache, callback=None, **options):
    settings = heads.Settings(fusion="mine.py:Mine", **{"seeds": (0,), "lr": 0.01} | options)
    return heads.fit(cache, settings, "run", callback=callback, execution=ON_CPU)


@pytest.mark.parametrize(
    "line",
    [
        *(f"x = torch.cat([x[{ahead}:], x[-{ahead}:]])" for ahead in (2, 4, 6, 16, 100)),
        "x = x.clone(); x[:-2:2] = x[2::2].clone()",
        "x = x.clone(); x[3:4] += x[99:100].sum(0)",  # one pair of rows, which only a whole batch has
        "x = x - x[::2].mean(0) * (torch.arange(len(x)) % 2 == 0)[:, None]",
        "x = x / x.abs().max()",
        "x = torch.nn.functional.batch_norm(x, None, None, training=True)",
        "x = x + self.gate * x.roll(-2, 0)",
        "self.kept, x = x[-1].detach(), x + self.kept",
    ],
)
def test_a_head_whose_rows_are_not_apart_is_refused(short, line):
    write_head(line)
    with pytest.raises(EgocacheError, match="could see the future"):
        fit_mine(short)
    assert not Path("run").exists()


def test_state_between_calls_is_found_where_each_batch_is_one_row(short):
    """The state is read only after some training, so no trial of the untrained head shows it."""
    made = "self.steps = torch.nn.Buffer(torch.zeros(()))"
    write_head("self.steps += self.training; self.kept, x = x[-1].detach(), x + (self.steps > 9) * self.kept", made)
    with pytest.raises(EgocacheError, match="could see the future"):
        fit_mine(short, batch_size=1, epochs=1)


def test_a_head_that_learns_from_what_it_scores_is_refused(short):
    made = "self.peak = torch.nn.Buffer(torch.ones(()))"
    write_head("self.peak = self.peak.maximum(x.max()); x = x / self.peak", made)
    with pytest.raises(EgocacheError, match="changes its peak while it is scored"):
        fit_mine(short)


def test_mixing_rows_only_in_training_is_allowed(short):
    write_head("x = self.norm(x + self.training * x.roll(2, 0))", "self.norm = torch.nn.BatchNorm1d(16)")
    fitted = fit_mine(short)
    assert heads.evaluate(fitted, short, execution=ON_CPU).predictions(0) == fitted.predictions(0)


LEARN = "\n        if self.training: {0} = 0.5 * {0} + x.mean(0).detach() + 1\n        x = x - {0}"


@pytest.mark.parametrize(
    ("line", "made", "epochs_ended"),
    [
        (LEARN.format("self.kept"), "pass", 0),
        (LEARN.format("self.mean"), "self.register_buffer('mean', torch.zeros(16), persistent=False)", 0),
        (LEARN.format("self.mean"), "self.register_buffer('mean', None); self.mean = torch.zeros(())", 0),
        (LEARN.format("SHARED['mean']"), "pass", 0),
        ("x = x * self.signs", "self.signs = torch.tensor(np.random.default_rng().normal(size=16)).float()", 0),
        ("self.calls += self.training; x = x + (self.calls > 5)", "pass", 2),  # an epoch has two steps
    ],
)
def test_state_that_is_not_saved_is_refused_as_soon_as_it_shows(short, line, made, epochs_ended):
    write_head(line, made)
    epochs = []
    with pytest.raises(EgocacheError, match="so a saved run would not repeat its scores"):
        fit_mine(short, epochs.append)
    assert len(epochs) == epochs_ended
    assert not Path("run").exists()


@pytest.fixture
def heard():
    speech = {"labels": [("me", 0.5, 1), ("you", 1.2, 1.6)], "wearer": "me"}
    sounds = {split: noise_wav(f"{split}.wav", 2, seed=seed) for seed, split in enumerate(("train", "test"))}
    return Inputs(recordings=[speech | {"audio": sound, "split": split} for split, sound in sounds.items()])


def test_a_change_outside_the_class_s_source_is_found_wherever_the_head_is_loaded(heard):
    cache = extract(heard, "cache", streams=["audio"]).path
    mine = write_head("x = helper(x)")
    fit_mine(cache)
    commands = [("eval", "run", "--features", cache), ("predict", "run", "test.wav"), ("live", "run", "test.wav")]
    assert run("heads", *commands[1], "--fusion", mine).status == 0
    Path("mine.py").write_text(Path("mine.py").read_text().replace("    return x\n", "    return x.relu()\n"))
    for command in commands:
        result = run("heads", *command, "--fusion", mine)
        assert (result.status, "other logits for the batch that the run stores" in result.err) == (1, True), result.err


@pytest.mark.parametrize(
    "line",
    [
        "x = x * float(os.environ['AMOUNT'])",
        "x = x + self.gate * float(os.environ['AMOUNT'])",
        "x = torch.nn.functional.dropout(x, float(os.environ['AMOUNT']), self.training)",
    ],
)
def test_a_run_of_a_head_that_behaves_otherwise_is_not_the_same_run(short, monkeypatch, standard_fonts, line):
    mine = write_head(line)
    Path("r.toml").write_text(f'[arms.A]\nfusion = "{mine}"\nseeds = [0]\nepochs = 1')
    monkeypatch.setenv("AMOUNT", "0.1")
    settings, folder = heads.Settings(fusion=mine, seeds=(0,), epochs=1), "studies/cache-r/runs/a"
    for _ in range(2):
        heads.fit(short, settings, folder, execution=ON_CPU)

    def task():
        return heads.run_study("r.toml", features=short, allow_code=True, execution=ON_CPU, dry_run=True).tasks[-1].task

    assert task() == "is fitted"
    monkeypatch.setenv("AMOUNT", "0.5")
    assert task().startswith("fit ")
    with pytest.raises(EgocacheError, match="gives other logits for the same inputs"):
        heads.fit(short, settings, folder, execution=ON_CPU)


def test_the_stored_logits_reveal_no_data_and_allow_for_rounding(short):
    write_head("x = x * (1 + float(os.environ.get('ERROR', 0)))")
    stored = json.loads((fit_mine(short).path / "run.json").read_text())["behaviour"]
    other = write_cache(Path("other"), {split: (split, *talking(7, 20)) for split in ("train", "test")})
    again = json.loads((fit(other, fusion="mine.py:Mine", seeds=(0,)).path / "run.json").read_text())["behaviour"]
    assert (again["scoring"], again["training"]) == (stored["scoring"], stored["training"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ERROR", "1e-5")
        heads.evaluate("run", short, fusion="mine.py:Mine", execution=ON_CPU)
        patch.setenv("ERROR", "1e-2")
        with pytest.raises(EgocacheError, match="other logits"):
            heads.evaluate("run", short, fusion="mine.py:Mine", execution=ON_CPU)


def test_an_earlier_run_takes_the_named_code_with_a_notice_and_is_never_finished(short, caplog):
    mine = write_head()
    fitted = fit_mine(short)
    record = json.loads(Path("run/run.json").read_text())
    del record["behaviour"]
    record["code"]["sha256"] = "an earlier kind of hash"
    Path("run/run.json").write_text(json.dumps(record))
    record_hashes(Path("run"))
    assert heads.evaluate("run", short, fusion=mine, execution=ON_CPU).predictions(0) == fitted.predictions(0)
    assert "mine.py:Mine is taken for that head without a check" in caplog.text
    with pytest.raises(EgocacheError, match="doesn't record what its head returns"):
        fit_mine(short)


FEATURE = "import numpy as np\n\ndef level(samples):\n    return np.load('gain.npy') * samples.std()\n"
ONLY_FUNCTION = {"backbone": None, "frame_tokens": 144, "dtype": None, "audio_encoder": "feature.py:level"}


def test_a_run_is_not_reused_on_a_function_whose_file_has_changed(heard, narrow):
    Path("feature.py").write_text(FEATURE)
    np.save("gain.npy", [1.0, 2.0])
    first = extract(heard, "first", **ONLY_FUNCTION)
    fitted = fit(first, "run", "audio", seeds=(0,))
    assert marked("run", fitted) == "run"
    np.save("gain.npy", [3.0, -2.0])
    second = extract(heard, "second", **ONLY_FUNCTION)
    for call, message in [
        (lambda: fit(second, "run", "audio", seeds=(0,)), "holds a different run (the audio stream's"),
        (lambda: heads.evaluate(fitted, second.path), "is not the one that run was trained on"),
        (lambda: heads.predict(fitted, "test.wav", audio_encoder="feature.py:level"), "is not the code that made"),
    ]:
        with pytest.raises(EgocacheError, match=re.escape(message)):
            call()


def test_a_run_on_a_function_that_was_never_checked_is_marked(heard, narrow):
    Path("feature.py").write_text(FEATURE)
    np.save("gain.npy", [1.0, 2.0])
    cache = extract(heard, "cache", **ONLY_FUNCTION).path
    with forged(cache / "cache.json") as index:  # as an earlier release wrote it
        del index["streams"]["audio"]["behaviour"]
    fitted = fit(cache, "run", "audio", seeds=(0,))
    assert fitted.metrics["causality_checked"] is False
    assert marked("run", fitted) == "run (causality not checked)"
    assert "NOT CHECKED FOR CAUSALITY: an earlier release" in run("heads", "info", "run").out


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_head_that_was_trained_on_one_device_is_known_on_another(short):
    write_head("x = self.gru(x[:, None])[0][:, 0]", "self.gru = torch.nn.GRU(16, 16, batch_first=True)")
    settings = heads.Settings(fusion="mine.py:Mine", seeds=(0,))
    on_gpu = heads.fit(short, settings, "run")
    on_cpu = heads.evaluate(on_gpu, short, execution=ON_CPU)
    np.testing.assert_allclose(on_cpu.predictions(0)["p_wearer"], on_gpu.predictions(0)["p_wearer"], atol=2e-3)
    assert heads.fit(short, settings, "run", execution=ON_CPU).path == on_gpu.path


def test_a_head_that_seeds_itself_is_refused_where_it_would_narrow_an_interval(talks):
    head = write_head(made="torch.manual_seed(0)")
    with pytest.raises(EgocacheError, match="sets PyTorch's seed itself"):
        fit(talks, fusion=head, seeds=[0, 1], epochs=1)
    assert fit(talks, fusion=head, seeds=[0], epochs=1).metrics["mean_map"]


def test_a_shared_frozen_part_is_allowed_and_left_as_it_was(talks):
    frozen = torch.nn.Linear(16, 16).requires_grad_(False)
    before = frozen.weight.clone()

    class OnFrozen(heads.Head):
        reads = ("audio",)

        def __init__(self, shapes):
            super().__init__()
            self.frozen, self.linear = frozen, torch.nn.Linear(16, 30)

        def forward(self, batch):
            return self.linear(self.frozen(batch["audio"])).view(-1, 10, 3)

    fit(talks, fusion=OnFrozen, epochs=1)
    assert torch.equal(frozen.weight, before)


def test_a_scale_stays_positive_while_a_head_is_tried(talks):
    made = "self.scale = torch.nn.Parameter(torch.full((16,), 0.3))"
    head = write_head("x = torch.distributions.Normal(0, self.scale).cdf(x)", made)
    assert fit(talks, fusion=head, epochs=1).metrics["mean_map"]
