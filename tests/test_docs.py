"""The manual against the code: its examples run, and what it names or links to exists."""

import re
import shlex
import tomllib
from pathlib import Path
from unittest.mock import patch

import pytest
import typer
import yaml

import egocache
import egocache.cli
import heads
import heads.cli
from heads import fusions, losses
from heads.fusions import FUSIONS
from heads.scores import measures
from heads.studies.recipe import read_recipe
from heads.studies.recipes import shipped
from tests.support.commands import fit, run
from tests.support.paths import CHECKOUT

DOCS = CHECKOUT / "docs"
PAGES = [*CHECKOUT.glob("*.md"), *DOCS.glob("*.md")]
PROGRAMS = {"egocache": typer.main.get_command(egocache.cli.app), "heads": typer.main.get_command(heads.cli.app)}


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """The names that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_python_examples_run(capsys):
    for page in ("python.md", "formats.md"):
        (example,) = examples(DOCS / page, "python")
        exec(example, {})
    assert capsys.readouterr().out.endswith(" 65\n(4, 64)\n")


def add_the_example_row(module, table):
    """Runs the example that CONTRIBUTING.md gives for a table, as if it stood in the table's file."""
    (example,) = (code for code in examples(CHECKOUT / "CONTRIBUTING.md", "python") if table in code)
    exec(example, dict(vars(module)))


@pytest.fixture
def restored_tables():
    measures_before = list(measures.MEASURES)
    with patch.dict(FUSIONS), patch.dict(losses.LOSSES):
        yield
    measures.MEASURES[:] = measures_before


def test_the_example_fusion_trains(sample_cache, restored_tables):
    add_the_example_row(fusions, "FUSIONS")
    assert fit(sample_cache, fusion="audio+pooled").streams.keys() == {"audio", "people"}


def test_the_example_loss_trains(sample_cache, restored_tables):
    add_the_example_row(losses, "LOSSES")
    curve = fit(sample_cache, fusion="audio", loss="brier", epochs=3).learning_curve
    assert 0 < curve[-1]["loss"] < curve[0]["loss"] < 1


def test_the_example_measure_is_scored_and_shown(sample_cache, restored_tables):
    add_the_example_row(measures, "MEASURES")
    fitted = fit(sample_cache, fusion="audio")
    assert fitted.metrics["events"]["controls"]["random"]["eagerness"] == pytest.approx(50, abs=25)
    assert "Eagerness" in run("heads", "eval", fitted.path).out


def test_the_example_recipe_is_valid():
    example, choosing = examples(DOCS / "studies.md", "toml")
    Path("choosing.toml").write_text(choosing)
    assert len(read_recipe("choosing.toml", {}).arms[0].candidates) == 4
    Path("example.toml").write_text(example)
    assert read_recipe("example.toml", {}).pairs == [("G, 4 s", "G+A, 4 s"), ("G, 8 s", "G+A, 8 s")]


def test_the_flags_for_the_papers_rows_are_valid():
    page = (DOCS / "studies.md").read_text()
    command = PROGRAMS["heads"].commands["fit"]
    named = set()
    for flags in re.findall(r"`(--fusion [^`]+)`", page):
        given = command.make_context("fit", ["--features", "cache", *flags.split()]).params
        options = {key: value for key, value in given.items() if hasattr(heads.Settings, key) and key != "seeds"}
        named.add(heads.Settings(fusion=given["fusion"], **options).fusion)
    assert named == FUSIONS.keys() - {"egospeak-mamba", "egospeak-transformer"}
    assert all(f"`{recipe}`" in page for recipe in shipped())


def test_every_command_is_listed_and_every_example_uses_its_real_flags():
    table = (DOCS / "python.md").read_text().partition("## From Python")[0]
    listed = re.findall(r"`(egocache|heads) (\w+)`", table)
    assert set(listed) == {(name, command) for name, program in PROGRAMS.items() for command in program.commands}
    texts = [(CHECKOUT / "Makefile").read_text(), *(example for page in PAGES for example in examples(page, "sh"))]
    lines = re.findall(r"(?:^|/)(egocache|heads) (\w+) (.*)", "\n".join(texts).replace("\\\n", ""), re.MULTILINE)
    assert len(lines) > len(listed)
    for program, command, rest in lines:
        options = PROGRAMS[program].commands[command].params
        known = {flag for option in options for flag in option.opts + option.secondary_opts}
        used = {word for word in shlex.split(rest, comments=True) if word.startswith("--")}
        assert used <= known, rest


def test_every_public_name_exists_and_is_documented():
    page = (DOCS / "python.md").read_text()
    for package in (egocache, heads):
        for name in package.__all__:
            assert getattr(package, name).__name__.rpartition(".")[2] == name
            assert re.search(rf"[`.]{name}[`(]", page), name
    assert [name for name in vars(egocache.constants) if name.isupper() and f"`{name}`" not in page] == []


def test_links_lead_to_a_file_and_a_heading_in_it():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
            linked = page.parent / target if target else page
            assert linked.is_file(), (page.name, target)
            assert not anchor or anchor in anchors(linked), (page.name, target, anchor)


def test_the_readme_lists_every_page_and_the_source_names_only_real_ones():
    pages = {f"docs/{page.name}" for page in DOCS.glob("*.md")}
    assert set(re.findall(r"^\| \[.*?\]\((docs/.*?)\)", (CHECKOUT / "README.md").read_text(), re.MULTILINE)) == pages
    for source in (*CHECKOUT.glob("egocache/**/*.py"), *CHECKOUT.glob("heads/**/*.py")):
        assert set(re.findall(r"docs/[\w-]+\.md", source.read_text())) <= pages, source


@pytest.mark.parametrize("page", ["docs/architecture.md", "CONTRIBUTING.md"])
def test_the_paths_and_definitions_that_a_page_names_exist(page):
    text = (CHECKOUT / page).read_text()
    found = re.findall(r"(?:`(\w+)`\s+in\s+)?`((?:egocache|heads|tests|\.ci)/[\w./]*)`", text)
    assert any(name for name, _ in found)
    for name, path in found:
        assert (CHECKOUT / path).exists(), path
        if name:
            assert re.search(rf"^(def |class )?{name}\b", (CHECKOUT / path).read_text(), re.MULTILINE), (name, path)


def test_the_citation_agrees_with_the_package_and_the_readme():
    citation = yaml.safe_load((CHECKOUT / "CITATION.cff").read_text())
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    assert (citation["version"], citation["license"]) == (project["version"], project["license"])
    readme = " ".join((CHECKOUT / "README.md").read_text().split())
    assert [paper["title"] in readme for paper in citation["references"]] == [True, True]
