"""The order of the folders, and that a fusion, a loss and a counterfactual are each one row of a table."""

import ast
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import typer

import heads
from egocache import EgocacheError
from heads.batches.counterfactuals import COUNTERFACTUALS, CounterfactualKind
from heads.batches.people import People
from heads.batches.readers import HeadInputs, read_history
from heads.fusions import CUTOFF_ARRAYS, FUSIONS, Fusion
from heads.losses import LOSSES, Loss, masked_mean
from heads.models.parts import FusionHead, normalised
from heads.models.rules import Rule
from tests.support.commands import fit, run
from tests.support.media_files import write_wav
from tests.support.modules import MODULES, imported_by
from tests.support.own_heads import ON_CPU
from tests.support.paths import CHECKOUT

LAYERS = [
    *("notices", "fusions", "losses", "settings", "devices"),
    *("labels", "batches", "models", "scores", "training", "runs", "live"),
    *("fitting", "evaluation", "comparison", "reporting", "prediction", "outside_predictions"),
    *("examples", "tuning", "benchmark", "studies"),
    *("commands", "cli", "__main__"),
]
OURS = [module for module in MODULES if module.startswith("heads.")]


def test_each_layer_imports_only_from_those_before_it():
    for module in OURS:
        layer = LAYERS.index(module.split(".")[1])
        for name in imported_by(module):
            assert not name.startswith("heads.") or LAYERS.index(name.split(".")[1]) <= layer, (module, name)
            assert name != "heads" or layer >= LAYERS.index("commands"), module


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


def help_of(module, command, option):
    """An option's help text, from a fresh copy of the module that builds it from the tables."""
    app = typer.Typer()
    app.command()(runpy.run_path(CHECKOUT / "heads/commands" / f"{module}.py")[command])
    (text,) = (parameter.help for parameter in typer.main.get_command(app).params if option in parameter.opts)
    return text


def test_a_new_loss_needs_only_its_row(talks, narrow, monkeypatch):
    def squared_error(logits, targets, shares):
        """Pulls every logit to 0.5, whatever its target."""
        return masked_mean(((logits - 0.5) ** 2).mean(-1), targets.any(-1))

    monkeypatch.setitem(LOSSES, "mine", Loss(summary="A pull.", compute=squared_error, scores=torch.square))
    fitted = fit(talks, fusion="audio", loss="mine", lr=0.01)
    # A softmax would give a third, and a sigmoid 0.62.
    assert np.median(fitted.predictions(0)["p_wearer"]) == pytest.approx(0.25, abs=0.02)
    again = heads.evaluate(heads.open_run(fitted.path), talks, execution=ON_CPU)
    assert again.predictions(0).equals(fitted.predictions(0))
    offered = help_of("training", "fit", "--loss")
    assert "A pull." in offered
    assert offered.endswith(", mine.")


def test_a_new_counterfactual_needs_only_its_row(talks, narrow, monkeypatch):
    def keep_the_first(people, count, random):
        return People.sorted(people.boxes[people.track < count], people.slots)

    row = CounterfactualKind(
        "Hides people.", keep_the_first, arrays=("person",), unit="people kept", default=0, highest=9
    )
    monkeypatch.setitem(COUNTERFACTUALS, "mine", row)
    fitted = fit(talks, fusion="pooled", epochs=1)

    def scores(**options):
        return heads.evaluate(fitted, talks, **options).predictions(0)["p_wearer"].to_numpy()

    nobody = scores(counterfactual="mine")
    everybody = scores(counterfactual="mine", amount=9)
    np.testing.assert_array_equal(nobody, scores(counterfactual="remove"))
    np.testing.assert_array_equal(everybody, scores(counterfactual="dropout", amount=0))
    assert not np.allclose(nobody, everybody)
    with pytest.raises(EgocacheError, match="people kept, from 0 to 9"):
        scores(counterfactual="mine", amount=10)
    with pytest.raises(EgocacheError, match="reads no boxes"):
        heads.evaluate(fit(talks, fusion="sva", epochs=1), talks, counterfactual="mine")
    assert help_of("results", "evaluate", "--counterfactual").endswith(", mine.")
