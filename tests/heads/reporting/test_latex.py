"""Tables compile, and fit a two-column page."""

import random
import string

import pytest

from heads.reporting.latex import as_latex
from heads.reporting.latex_text import ALSO_PRINTED, ESCAPES, escape, spelled_out
from heads.reporting.table import Number, Table
from tests.support.latex import PAPERS, compile_in

ALPHABETS = [string.printable, string.ascii_lowercase + "  ", "WM", "ADGHOQ+=_", "0123456789-", "λΩ≤é会ß ", "il.r"]


def random_table(seed):
    rng = random.Random(seed)
    longest = rng.choice([4, 12, 40, 90])
    alphabet = rng.choice(ALPHABETS)
    spread = rng.choice([{}, {"sd": 12.345}, {"interval": (-88.8, -10.1), "signed": True}])

    def text():
        return "".join(rng.choices(alphabet, k=rng.randint(1, longest)))

    def value():
        return Number(rng.uniform(-99, 99), 2, best=rng.random() < 0.5, **spread)

    keys = rng.randint(1, 3)
    columns = rng.choice([1, 2, 3, 5, 12])
    count = rng.choice([2, 2, 5, 60]) if longest < 90 else 3
    rows = [[text() for _ in range(keys)] + [value() for _ in range(columns)] for _ in range(count)]
    return Table(f"t {seed}", text(), [text() for _ in range(keys + columns)], rows, text(), keys=keys)


@pytest.mark.parametrize("paper", PAPERS)
def test_any_table_fits(paper):
    tables = [as_latex(random_table(seed), "A WARNING: of some length.") for seed in range(40)]
    assert {table.partition("[")[0] for table in tables} == {r"\begin{table}", r"\begin{table*}"}
    assert compile_in(paper, "\\clearpage\n".join(tables)) == []


def test_the_check_notices_a_table_that_is_too_wide():
    (complaint,) = compile_in("article", r"\begin{table}\begin{tabular}{l}" + "W" * 40 + r"\end{tabular}\end{table}")
    assert complaint.startswith("Overfull")


def test_a_long_table_goes_on_in_more_floats_and_loses_no_row():
    rows = [[f"run{number}", Number(number, 0)] for number in range(3000)]
    code = as_latex(Table("long", "Long", ["Run", "AP"], rows), "NOT ACCURACY.")
    assert [line.split()[0] for line in code.splitlines() if line.startswith("run")] == [name for name, _ in rows]
    assert code.count(r"\label{tab:long}") == 1
    assert code.count(r"\caption") == code.count("NOT ACCURACY") > 60
    assert compile_in("article", code) == []
    shorter = [Table(f"t{number}", "T", ["Run", "AP"], rows[:400]) for number in range(6)]
    assert compile_in("article", "".join(as_latex(table, "") for table in shorter)) == []


def test_every_character_compiles():
    characters = [*map(chr, range(0x21, 0x7F)), *map(chr, range(0xA1, 0x400)), *ESCAPES, *ALSO_PRINTED, "会"]
    assert compile_in("article", "\n\n".join(escape(spelled_out(char)) for char in characters)) == []
    assert escape(spelled_out("λ=1, e\u0301 会 --gated")) == r"$\lambda$=1, é {[}U+4F1A{]} -{}-gated"
