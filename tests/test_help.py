import re
from importlib.metadata import version

import pytest
import typer

import heads.cli
from egocache.backbones import BACKBONES
from egocache.datasets import DATASETS
from egocache.settings import DTYPES
from heads.batches.counterfactuals import COUNTERFACTUALS
from heads.fusions import FUSIONS
from heads.studies.recipes import shipped
from tests.support.commands import run

COMMANDS = typer.main.get_command(heads.cli.app).commands


@pytest.mark.parametrize("name", COMMANDS)
def test_every_help_text_is_a_sentence_that_stands_alone(name):
    texts = {each.name: each.help for each in COMMANDS[name].params} | {name: COMMANDS[name].help}
    for subject, text in texts.items():
        assert re.fullmatch(r"[A-Z]\S*( \S+){4,}\.", text or ""), subject
        assert not re.match(r"(Likewise|Of|For|Default|Whose|Which|Without)\b", text), subject
    assert {"as_json", "quiet"} <= texts.keys()


@pytest.mark.parametrize(
    ("command", "table"),
    [("fit", FUSIONS), ("eval", COUNTERFACTUALS), ("study", [*shipped(), *DATASETS, *DTYPES]), ("bench", BACKBONES)],
)
def test_help_lists_the_choices_of_the_tables(command, table):
    assert set(table) <= set(re.findall(r"[\w+-]+", run("heads", command, "--help").out))


@pytest.mark.parametrize("option", ["--fusion", "--label-rule", "--eval", "--modality", "--loss"])
def test_a_bad_choice_is_refused_with_those_that_the_help_lists(option):
    result = run("heads", "fit", "--features", "cache", "--fusion", "global", option, "other")
    allowed = result.err.partition(f"{option} other: choose from ")[2]
    (text,) = (each.help for each in COMMANDS["fit"].params if option in each.opts)
    assert result.status == 1
    assert text.endswith(f". Choose from {allowed}.")


def test_version_and_completion(monkeypatch):
    assert run("heads", "--version").out == f"heads {version('egocache')}\n"
    for name, value in {"_HEADS_COMPLETE": "complete_bash", "COMP_WORDS": "heads fit --fusion ts"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("COMP_CWORD", "3")
    assert run("heads").out.split() == ["tsva"]
