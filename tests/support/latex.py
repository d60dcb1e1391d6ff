"""Compiles LaTeX in two-column papers."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

# The class's options, and the widths that a conference's style sets.
PAPERS = {
    "article": ("10pt", ""),
    "icassp": ("10pt", r"\textwidth=178mm \columnsep=6mm \textheight=229mm"),
    "acl": ("11pt", r"\textwidth=160mm \columnsep=6mm \textheight=247mm"),
}


def compile_in(paper, body):
    """Give LaTeX's complaints about anything that doesn't fit or is missing. An error fails the test."""
    if not shutil.which("pdflatex"):
        pytest.skip("needs pdflatex")
    size, widths = PAPERS[paper]
    source = rf"\documentclass[twocolumn,{size}]{{article}}{widths}\usepackage{{graphicx}}\begin{{document}}Text."
    Path("paper.tex").write_text(f"{source}\n{body}\n\\end{{document}}\n", "utf-8")
    command = ["pdflatex", "-draftmode", "-interaction=batchmode", "-halt-on-error", "-no-shell-escape", "paper"]
    status = subprocess.run(command, capture_output=True).returncode
    log = Path("paper.log").read_text(errors="replace")
    assert status == 0, log[-1500:]
    return re.findall(r"^(?:Overfull|Missing character|LaTeX Warning: (?:Float too large|Label `)).*", log, re.M)
