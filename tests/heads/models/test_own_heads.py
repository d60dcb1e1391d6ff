"""A user's own head: what it is handed, what it is checked for, and that a run never runs its code."""

import json
import pickle
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import egocache
import heads
from egocache import EgocacheError
from heads.fusions import FUSIONS
from heads.runs.folder import record_hashes
from tests.support.commands import fit, run
from tests.support.own_heads import MODELS_ARRAYS, ON_CPU, Everything
from tests.support.planted import talking, write_cache

MINE = """
from pathlib import Path
import torch
import heads

Path("imported").touch()

class Mine(heads.Head):
    reads, history = ("audio",), 1.0

    def __init__(self, shapes):
        super().__init__()
        self.linear = torch.nn.Linear(round(5 * self.history) * shapes["audio"][0], 30)

    def forward(self, batch):
        return self.linear(batch["audio"].flatten(1)).view(-1, 10, 3)
"""


@pytest.fixture
def mine():
    Path("mine.py").write_text(MINE)
    yield "mine.py:Mine"
    sys.modules.pop("mine", None)


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    recordings = {split: (split, *talking(number, 150)) for number, split in enumerate(("train", "dev", "test"))}
    return write_cache(tmp_path_factory.mktemp("short") / "cache", recordings)


def test_the_command_trains_it_and_the_run_is_judged_like_any_other(mine, talks, deaf_and_keen):
    flags = "--calibrate", "--seeds", "0,1", "--lr", "0.01", "--device", "cpu"
    result = run("heads", "fit", "--features", talks, "--fusion", mine, *flags)
    assert (result.status, result.out.splitlines()[-1]) == (0, "Wrote runs/cache-Mine"), result.err
    Path("imported").unlink()
    Path("mine.py").rename("away.py")
    assert heads.compare(deaf_and_keen[0], "runs/cache-Mine", resamples=100).measures["wearer_ap_0.2"].difference > 10
    assert "mine.py:Mine, with 2,430 trainable" in run("heads", "info", "runs/cache-Mine").out
    assert load_file("runs/cache-Mine/seed-1/head.safetensors").keys() == {"linear.weight", "linear.bias"}
    assert not Path("imported").exists()


def test_a_file_a_module_and_the_class_are_the_same_head(mine, short):
    by_file, by_module = fit(short, fusion=mine), fit(short, fusion="mine:Mine")
    by_class = fit(short, "by-class", fusion=sys.modules["mine"].Mine)
    assert len({heads.run_info(each)["code"] for each in (by_file, by_module, by_class)}) == 1
    assert by_file.predictions(0) == by_module.predictions(0) == by_class.predictions(0)
    assert pickle.loads(pickle.dumps(by_file)).settings == by_file.settings
    assert fit(short, fusion=mine, history=0.4).parameters == 33 * 30


def test_it_is_handed_exactly_the_stored_past(short):
    batches = []

    class Spy(Everything):
        def __init__(self, shapes):
            super().__init__(shapes)
            assert shapes == {
                "global": (4, 16),
                "audio": (16,),
                "pooled": (16,),
                "visual": (1, 2, 16),
                "person": (8, 16),
            }

        def forward(self, batch):
            batches.append(batch)
            return super().forward(batch)

    fit(short, fusion=Spy, epochs=1, batch_size=150)
    stored = egocache.open_cache(short).recordings["test"]
    batch = next(batch for batch in batches if np.array_equal(batch["audio"][:, -1], stored.read("audio")))
    read = {name: stored.read(name) for name in (*MODELS_ARRAYS, "slots", "person_valid")}
    for row in (0, 3, 77, 149):
        for step, source in enumerate(range(row - 6, row + 1)):
            got = {name: each[row, step].numpy() for name, each in batch.items()}
            if source < 0:
                assert not any(each.any() for each in got.values())
                continue
            slot = read["slots"][source, 1]
            for name in ("global", "audio", "pooled", "visual"):
                np.testing.assert_array_equal(got[name], read[name][slot if name == "visual" else source])
                assert (got[name].dtype, got[f"{name}_valid"].all()) == (np.float32, True)
            lanes = np.flatnonzero(got["person_valid"])
            people = (3 * got["person_box"][lanes, 0]).round().astype(int)  # they stand side by side
            assert sorted(people) == np.flatnonzero(read["person_valid"][slot]).tolist()
            np.testing.assert_array_equal(got["person"][lanes], read["person"][slot, people])
        lefts = torch.where(batch["person_valid"][row], batch["person_box"][row, ..., 0], torch.nan).numpy()
        assert all(len(set(lane[~np.isnan(lane)])) <= 1 for lane in lefts.T)


def test_changing_the_future_changes_no_forecast(short, tmp_path):
    fitted, (rows, speech), other = fit(short, fusion=Everything, epochs=1), talking(2, 150), talking(9, 150)[0]
    for name, values in rows.items():
        start = 70 if len(values) == 150 else 28  # cutoff 70 is at 14 s, and slot 28 is the first that it can't see
        values[start:] = other[name][start:]
    changed = heads.evaluate(
        fitted, write_cache(tmp_path / "changed", {"test": ("test", rows, speech)}), execution=ON_CPU
    )
    before, after = (
        each.predictions(0)["p_wearer"].to_numpy().reshape(-1)[:1400].reshape(-1, 10) for each in (fitted, changed)
    )
    assert np.flatnonzero((before != after).any(1))[0] == 70


class Seeing(Everything):
    reads = ("visual", "person")


def test_folds_streaming_and_counterfactuals_work_with_it(short):
    assert len({entry["fold"] for entry in fit(short, fusion=Everything, folds=2, epochs=1).learning_curve}) == 2
    streamed = fit(short, "streamed", fusion=Seeing, memory=0.0003, epochs=1)
    assert json.loads((streamed.path / "run.json").read_text())["provenance"]["streamed_within_gb"]
    scores = {
        kind: heads.evaluate(streamed.path, short, fusion=Seeing, counterfactual=kind).predictions(0)["p_wearer"]
        for kind in (None, "rename", "remove", "shift", "jitter", "break")
    }
    same = {kind for kind in scores if np.allclose(scores[kind], streamed.predictions(0)["p_wearer"], atol=1e-6)}
    assert same == {None, "rename"}


def test_ordinary_pytorch_habits_work_and_load_again(short):
    class Habits(heads.Head):
        reads = "audio"

        def __init__(self, shapes):
            super().__init__()
            self.random = torch.randn(*shapes["audio"], 30)
            self.norm, self.first, self.unused = (
                torch.nn.BatchNorm1d(30),
                torch.nn.Linear(30, 30),
                torch.nn.Linear(1, 1),
            )
            self.tied, self.frozen = self.first, torch.nn.Linear(30, 30).requires_grad_(False)

        def forward(self, batch):
            return self.frozen(self.tied(self.first(self.norm(batch["audio"].mul_(2) @ self.random)))).view(-1, 10, 3)

    fitted = fit(short, fusion=Habits, eval="dev", batch_size=149, seeds=(3, 4))  # each epoch ends on one row
    assert fitted.parameters == 60 + 930 + 2
    assert heads.evaluate(fitted, short, execution=ON_CPU).predictions(4) == fitted.predictions(4)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("flatten(1))", "flatten(1).roll(-1, 0))", "could see the future"),
        ("flatten(1))", "flatten(1) - batch['audio'].flatten(1).mean(0))", "could see the future"),
        ("flatten(1))", "flatten(1).cumsum(0))", "could see the future"),
        ("flatten(1))", "flatten(1) + torch.rand(()))", "could see the future"),
        ("flatten(1))", "flatten(1).log())", "not finite"),
        (".view(-1, 10, 3)", "", "forward gave torch.float32 [64, 30]; return logits"),
        ("return self", "self", "forward gave NoneType"),
        ('("audio",), 1.0', '("speech",), 1.0', "name one or more of global"),
        ('("audio",), 1.0', '("audio",), 601', "give 0.2 to 600 seconds"),
        ("super().__init__()", "super().__init__(); self.history = 0.2", "in the class's body"),
        ("super().__init__()", "super().__init__(); self.spare = torch.nn.LazyLinear(1)", "lazy layer spare"),
        (".view(", ".detach().view(", "no gradient"),
        ("heads.Head", "torch.nn.Module", "must be a subclass of heads.Head"),
        ("(self, shapes)", "(self)", "must take one argument"),
        ("class Mine", "class Other", "has no function or class Mine; it defines Other"),
    ],
)
def test_a_mistaken_head_is_told_its_mistake(mine, short, old, new, message):
    Path("mine.py").write_text(MINE.replace(old, new))
    result = run("heads", "fit", "--features", short, "--fusion", mine)
    assert (result.status, message in result.err, "mine.py" in result.err) == (1, True, True), result.err
    assert not list(Path().glob("runs/*"))


def test_a_leak_that_only_training_opens_is_found(mine, short):
    leak = "flatten(1) + self.gate * batch['audio'].flatten(1).roll(-1, 0))"
    gate = "super().__init__(); self.gate = torch.nn.Parameter(torch.zeros(1))"
    Path("mine.py").write_text(MINE.replace("flatten(1))", leak).replace("super().__init__()", gate))
    with pytest.raises(EgocacheError, match="could see the future"):
        fit(short, fusion=mine, lr=0.01)


@pytest.mark.parametrize("line", ["1 / 0", "open('absent')", "import absent"])
@pytest.mark.parametrize("where", ['Path("imported").touch()', "super().__init__()", "return self"])
def test_an_exception_in_the_user_s_code_keeps_its_traceback(mine, short, line, where):
    Path("mine.py").write_text(MINE.replace(where, f"{line}; {where}"))
    with pytest.raises((ZeroDivisionError, RuntimeError, ImportError)) as raised:
        run("heads", "fit", "--features", short, "--fusion", mine)
    assert "mine.py" in str(raised.getrepr(style="short")) and line in str(raised.getrepr(style="short"))


def test_a_run_never_imports_its_code_and_refuses_changed_code(mine, short):
    path = fit(short, fusion=mine).path
    Path("imported").unlink()
    for command in (("eval", path, "--features", short), ("predict", path, "mine.py")):
        assert "name it with --fusion mine.py:Mine" in run("heads", *command).err
    stored = heads.open_run(path)
    for call in (lambda: heads.Live(path), lambda: heads.fit(short, replace(stored.settings, epochs=1))):
        with pytest.raises(EgocacheError, match="name it with --fusion"):
            call()
    record = json.loads((path / "run.json").read_text())
    (forged := Path("forged")).mkdir()
    (forged / "run.json").write_text(json.dumps(record | {"code": None}))
    (forged / "metrics.json").write_bytes((path / "metrics.json").read_bytes())
    record_hashes(forged)
    assert "has no fusion 'mine.py:Mine'" in run("heads", "eval", forged, "--features", short).err
    assert not Path("imported").exists()

    Path("mine.py").write_text(MINE + "\n\nclass Later(Mine):\n    history = 2\n")
    assert heads.evaluate(path, short, fusion=mine, execution=ON_CPU).predictions(0) == stored.predictions(0)
    Path("mine.py").write_text(MINE.replace("flatten(1)", "flatten(1).relu()"))
    assert "it has changed" in run("heads", "eval", path, "--features", short, "--fusion", mine).err
    assert "the head's code differs" in run("heads", "fit", "--features", short, "--fusion", mine, "--out", path).err


def test_a_recipe_sweeps_it_on_a_cache_only_if_code_is_allowed(mine, short):
    Path("ideas").mkdir()
    Path("mine.py").rename("ideas/mine.py")
    Path("ideas/r.toml").write_text(
        '[arms.A]\nfusion = "audio"\n[arms."h {history}"]\nfusion = "mine.py:Mine"\nhistory = [0.2, 1]\nagainst = "A"'
    )
    command = "heads", "study", "ideas/r.toml", "--features", short
    for flags in ((), ("--dry-run",)):
        assert "give --allow-code" in run(*command, *flags).err
    assert not Path("imported").exists()
    assert run(*command, "--allow-code").status == 0
    assert [heads.open_run(f"studies/cache-r/runs/h-{h}").parameters for h in (0.2, 1)] == [510, 2430]
    assert "Training by epoch" in Path("studies/cache-r/report.html").read_text()
    assert run(*command, "--allow-code", "--dry-run").out.count("is fitted") == 3
    assert (
        "asks for the model 'qwen7b', and the audio stream" in run(*command, "--allow-code", "--backbone", "qwen7b").err
    )
    assert "give either --features" in run(*command, "--allow-code", "--dataset", "easycom").err


@pytest.mark.parametrize("fusion", ["global+audio", "prior"])
def test_the_built_in_heads_are_heads_too(fusion, short):
    settings, examples = heads.Settings(fusion=fusion), heads.Examples(short, ("global", "audio"))
    head = FUSIONS[fusion].model(settings, examples.shapes)
    batch = torch.utils.data.default_collate([examples[0], examples[1]]) | {"row": torch.arange(2)}
    del batch["targets_valid"]
    assert (isinstance(head, heads.Head), head.reads, head(batch).shape) == (True, settings.arrays, (2, 10, 3))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_ordinary_layers_pass_the_check_on_a_gpu(talks):
    class Layers(heads.Head):
        reads, history = ("audio",), 2

        def __init__(self, shapes):
            super().__init__()
            self.convolution, self.gru = torch.nn.Conv1d(16, 64, 3), torch.nn.GRU(64, 64, batch_first=True)
            self.attention, self.out = (
                torch.nn.TransformerEncoderLayer(64, 4, 64, batch_first=True),
                torch.nn.Linear(64, 30),
            )

        def forward(self, batch):
            return self.out(self.attention(self.gru(self.convolution(batch["audio"].mT).mT)[0])[:, -1]).view(-1, 10, 3)

    fitted = heads.fit(talks, heads.Settings(fusion=Layers, eval="dev", lr=3e-3))
    assert fitted.learning_curve[-1]["dev_mean_map"] == pytest.approx(fitted.metrics["mean_map"], abs=0.1)
    assert fitted.metrics["ap"]["wearer"][0] > fitted.metrics["share"]["wearer"][0] + 20
    # A step that is replayed as a graph must add to the loss too.
    on_gpu, on_cpu = (
        heads.fit(talks, heads.Settings(fusion="audio", batch_size=32), name, execution=heads.Execution(device=name))
        for name in ("cuda", "cpu")
    )
    assert on_gpu.learning_curve[-1]["loss"] == pytest.approx(on_cpu.learning_curve[-1]["loss"], rel=0.03)
