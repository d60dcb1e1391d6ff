"""The order of the folders, and that a fusion is one row of a table."""

import ast
from pathlib import Path

import numpy as np
import pytest
import torch

import heads
from heads.batches.readers import HeadInputs, read_history
from heads.fusions import CUTOFF_ARRAYS, FUSIONS, Fusion
from heads.models.parts import FusionHead, normalised
from heads.models.rules import Rule
from tests.support.commands import fit, run
from tests.support.media_files import write_wav
from tests.support.modules import MODULES, imported_by

LAYERS = [
    *("notices", "fusions", "losses", "settings", "devices"),
    *("labels", "batches", "models", "training", "scores", "runs", "live"),
    *(
        "learning",
        "fitting",
        "evaluation",
        "comparison",
        "reporting",
        "prediction",
        "outside_predictions",
        "examples",
        "tuning",
        "benchmark",
        "studies",
    ),
    *("commands", "cli", "__main__"),
]
OURS = [module for module in MODULES if module.startswith("heads.")]


def test_each_layer_imports_only_from_those_before_it():
    for module in OURS:
        own = LAYERS.index(module.split(".")[1])
        for name in imported_by(module):
            assert not name.startswith("heads.") or LAYERS.index(name.split(".")[1]) <= own, (module, name)
            assert name != "heads" or own >= LAYERS.index("commands"), module


def branches_on_a_name(node):
    """Whether it compares, matches, indexes by or takes apart a fusion's name. Some are also names of arrays."""
    if isinstance(node, ast.Compare):
        parts = [node.left, *node.comparators]
        constants = {each.value for part in parts for each in ast.walk(part) if isinstance(each, ast.Constant)}
        if constants & (FUSIONS.keys() - set(CUTOFF_ARRAYS)):
            return True
    elif isinstance(node, ast.Match):
        parts = [node.subject]
    elif isinstance(node, ast.Subscript):
        parts = [node.slice] if ast.unparse(node.value) != "FUSIONS" else []
    else:
        parts = [node.value] if isinstance(node, ast.Attribute) else []
    return any(isinstance(part, ast.Attribute) and part.attr == "fusion" for part in parts)


@pytest.mark.parametrize(
    "code", ['s.fusion == "audio"', 'name in ("sva", "tsva")', "TABLE[s.fusion]", 's.fusion.startswith("ego")']
)
def test_the_search_finds_a_branch_on_a_name(code):
    assert any(map(branches_on_a_name, ast.walk(ast.parse(code))))


def test_nothing_outside_the_table_branches_on_a_fusion_s_name():
    found = [(module, node.lineno) for module in OURS for node in ast.walk(MODULES[module]) if branches_on_a_name(node)]
    assert found == []


class SumOfHistory(FusionHead):
    def __init__(self, settings, shapes):
        super().__init__(settings, shapes)
        self.linear = torch.nn.Linear(*shapes["audio"], 30)

    def forward(self, batch):
        return self.linear(normalised(batch["audio"], batch["audio_valid"]).sum(1)).view(-1, 10, 3)


def test_a_new_head_needs_only_its_row(sample, monkeypatch):
    monkeypatch.setitem(FUSIONS, "mine", Fusion("A sum.", ("audio",), read_history, SumOfHistory, history=1))
    Path("r.toml").write_text('[defaults]\nfusion = "mine"\n[arms."h {history}"]\nhistory = [0.2, 1]\nagainst = "h 1"')
    result = run("heads", "study", "r.toml", "--root", sample, "--backbone", "tiny", "--no-audit")
    assert (result.status, Path("studies/easycom-r/report.html").exists()) == (0, True), result.err
    short, fitted = map(heads.open_run, sorted(Path("studies/easycom-r/runs").iterdir()))
    assert fitted.parameters == 65 * 30
    assert heads.compare(short, fitted, resamples=100).measures["mean_map"].difference != 0
    assert heads.evaluate(fitted, "caches/easycom-tiny").predictions(0).equals(fitted.predictions(0))
    assert "--gated has nothing" in run("heads", "fit", "--features", ".", "--fusion", "mine", "--gated").err

    sound = np.random.default_rng(0).integers(-999, 999, 32_000, np.int16)
    write_wav("a.wav", sound, 16_000)
    offline, live = heads.predict(fitted, "a.wav"), heads.Live(fitted).add_sound(sound)
    np.testing.assert_allclose([each.forecast for each in live], [each.forecast for each in offline], atol=1e-3)


def test_a_new_rule_gives_its_own_scores(talks, monkeypatch):
    def read_constant(view):
        return HeadInputs({}, {"scores": lambda rows: np.full((len(rows), 3), 0.25, np.float32)})

    monkeypatch.setitem(FUSIONS, "constant", Fusion("Always a quarter.", (), read_constant, Rule, options=()))
    fitted = fit(talks, fusion="constant")
    np.testing.assert_allclose(fitted.predictions(0)["p_wearer"], 0.25)
    assert (fitted.parameters, fitted.deployable) == (0, True)
