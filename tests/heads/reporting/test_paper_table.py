"""`heads table`."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import pytest

import heads
from egocache import EgocacheError
from heads.reporting.paper_table import paper_table
from heads.reporting.table import as_markdown
from tests.support.commands import fit, run
from tests.support.latex import PAPERS, compile_in


@pytest.fixture(scope="module")
def paths(deaf_and_keen):
    return [fitted.path for fitted in deaf_and_keen]


@pytest.fixture(scope="module")
def persistence(talks, tmp_path_factory):
    return fit(talks, tmp_path_factory.mktemp("rule") / "persistence", "persistence", calibrate=True)


def with_means(fitted, **means):
    events = fitted.metrics["events"]
    changed = {**events, "mean": events["mean"] | means, "std": dict.fromkeys(events["std"])}
    return replace(fitted, stored_metrics={**fitted.metrics, "events": changed})


def test_each_format_has_the_chosen_columns_and_the_warning(deaf_and_keen, paths):
    command = "heads", "table", *paths, "--columns", "mean_map,onset_ap"
    deaf, keen = (fitted.metrics["mean_map"] for fitted in deaf_and_keen)
    assert keen > deaf + 1
    printed = run(*command).out
    assert f"*{keen:.2f}" in printed
    assert not list(Path().iterdir())
    for suffix in ("tex", "md", "csv"):
        assert run(*command, "--out", f"my table.{suffix}").status == 0
    latex, markdown, sheet = (Path(f"my table.{suffix}").read_text("utf-8-sig") for suffix in ("tex", "md", "csv"))
    assert all("not accuracy" in text for text in (printed, latex, markdown, sheet))
    assert rf"keen & \textbf{{{keen:.2f}}}$\pm$" in latex
    assert rf"deaf & {deaf:.2f}$\pm$" in latex
    assert r"\label{tab:my-table}" in latex
    assert r"\begin{table}" in latex
    assert "| Run | Mean mAP | Onset AP |" in markdown
    assert f"| keen | **{keen:.2f}** ±" in markdown
    assert [float(row["Mean mAP"]) for row in csv.DictReader(sheet.splitlines())] == [deaf, keen]
    assert [row[:2] for row in json.loads(run(*command, "--json").out)["rows"]] == [["deaf", deaf], ["keen", keen]]
    assert heads.write_table(paths, "again.md", columns=["mean_map", "onset_ap"]).read_text("utf-8") == markdown


@pytest.mark.parametrize(
    ("column", "values", "best"),
    [
        ("yield_recall", [50.0, 70.0, 60.0], [1]),
        ("false_yields", [50.0, 70.0, 60.0], [0]),
        ("yield_latency", [-0.1, -0.3, None], [1]),
        ("yield_recall", [70.04, 69.96, 69.94], [0, 1]),
        ("yield_recall", [70.04, 69.96, 70.0], []),
    ],
)
def test_the_best_follows_the_measure_and_the_digits_shown(deaf_and_keen, column, values, best):
    runs = [with_means(deaf_and_keen[0], **{column: value}) for value in values]
    rows = paper_table(runs, [column], list("abc")).rows
    assert [number for number, (_, cell) in enumerate(rows) if cell and cell.best] == best


def test_parameters_have_no_best(deaf_and_keen):
    table = paper_table(deaf_and_keen, ["parameters"], ())
    assert len({value for _, value in table.values()}) == 2
    assert as_markdown(table, "").count("**") == 2  # round the title


def test_an_empty_column_is_left_out(deaf_and_keen, caplog):
    runs = [with_means(fitted, yield_latency=None) for fitted in deaf_and_keen]
    assert paper_table(runs, ["yield_latency", "mean_map"], ()).header == ["Run", "Mean mAP"]
    assert "yield_latency" in caplog.text
    unreachable = with_means(runs[0], false_entries_80=None, false_entry_count_80=None)
    assert paper_table([unreachable], ["false_entries_80", "mean_map"], ()).header == ["Run", "Mean mAP"]
    assert paper_table([unreachable, runs[1]], ["false_entries_80"], ()).rows[0] == ["deaf", "unreachable"]
    with pytest.raises(EgocacheError, match="would be empty"):
        paper_table(runs, ["yield_latency"], ())


@pytest.mark.parametrize("paper", PAPERS)
def test_the_default_fits_with_long_names_which_stay_marked(paths, persistence, paper):
    names = ["=G+A, λ=0.5 \\input{x} 100% & more", "easycom-qwen3b-global+audio_lr0.003_" * 4, "Rule"]
    options = [word for name in names for word in ("--name", name)]
    for out in ("table.tex", "table.csv"):
        assert run("heads", "table", *paths, persistence.path, *options, "--out", out).status == 0
    rows = list(csv.DictReader(Path("table.csv").read_text("utf-8-sig").splitlines()))
    assert [row["Run"] for row in rows] == [f"'{names[0]}", names[1], "Rule (not deployable)"]
    assert compile_in(paper, r"\input{table}") == []


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--columns", "mean_mpa"], "'mean_mpa' is not one of mean_map"),
        (["--name", "a"], "1 name for 2 runs"),
        (["--name", "a", "--name", "a"], "a name of its own"),
        (["--out", "table.pdf"], "ends in .tex, .md or .csv"),
    ],
)
def test_bad_options_are_refused(paths, options, cause):
    result = run("heads", "table", *paths, *options)
    assert result.status
    assert cause in result.err


def test_runs_that_cannot_be_compared_are_refused(talks, paths):
    fit(talks, "other-rule", "prior", label_rule="any")
    assert "their label rules are" in run("heads", "table", paths[0], "other-rule").err
    fit(talks, "on-dev", "prior", eval="dev")
    assert "no recording was scored by both" in run("heads", "table", paths[0], "on-dev").err


def test_only_its_own_unedited_file_is_replaced(paths):
    Path("mine.tex").write_text("mine")
    assert "is not a file that this command wrote" in run("heads", "table", *paths, "--out", "mine.tex").err
    assert Path("mine.tex").read_text() == "mine"
    assert run("heads", "table", *paths, "--out", "table.tex").status == 0
    assert run("heads", "table", paths[0], "--out", "table.tex").status == 0
    assert "keen" not in Path("table.tex").read_text()
    Path("table.tex").write_text("edited")
    assert "has changes" in run("heads", "table", *paths, "--out", "table.tex").err
    assert Path("table.tex").read_text() == "edited"
