import re
from pathlib import Path

import typer

import egocache
import heads
import heads.cli
from heads.fusions import FUSIONS
from heads.studies.recipe import read_recipe, shipped

CHECKOUT = Path(__file__).parents[1]


def test_the_python_examples_run(capsys):
    for page in ("python.md", "cache-format.md"):
        (example,) = re.findall(r"```python\n(.*?)```", (CHECKOUT / "docs" / page).read_text(), re.DOTALL)
        exec(example, {})
    assert capsys.readouterr().out.endswith(" 65\n(4, 64)\n")


def test_the_example_recipe_is_valid():
    (example,) = re.findall(r"```toml\n(.*?)```", (CHECKOUT / "docs" / "studies.md").read_text(), re.DOTALL)
    Path("example.toml").write_text(example)
    assert read_recipe("example.toml", {}).pairs == [("G, 4 s", "G+A, 4 s"), ("G, 8 s", "G+A, 8 s")]


def test_the_flags_for_the_papers_rows_are_valid():
    page, fit = (CHECKOUT / "docs" / "papers.md").read_text(), typer.main.get_command(heads.cli.app).commands["fit"]
    named = set()
    for flags in re.findall(r"`(--fusion [^`]+)`", page):
        given = fit.make_context("fit", ["--features", "cache", *flags.split()]).params
        options = {key: value for key, value in given.items() if hasattr(heads.Settings, key) and key != "seeds"}
        named.add(heads.Settings(fusion=given["fusion"], **options).fusion)
    assert named == FUSIONS.keys() - {"egospeak-mamba", "egospeak-transformer"}
    assert all(f"`{recipe}`" in page for recipe in shipped())


def test_every_public_name_exists_and_is_documented():
    page = (CHECKOUT / "docs" / "python.md").read_text()
    for package in (egocache, heads):
        for name in package.__all__:
            assert getattr(package, name).__name__.rpartition(".")[2] == name
            assert re.search(rf"[`.]{name}[`(]", page), name


def test_links_between_pages_lead_somewhere():
    for page in (CHECKOUT / "README.md", *(CHECKOUT / "docs").glob("*.md")):
        for target in re.findall(r"\]\(([\w./-]+\.md)", page.read_text()):
            assert (page.parent / target).is_file(), (page, target)
