"""Keeps users' text as text, in a terminal and in a spreadsheet."""

import re

FORMULA_STARTS = "=+-@"  # a spreadsheet runs a cell that starts with one of these


def printable(text: str, instead: str = " ") -> str:
    """Replace control characters, which could drive a terminal or break a line."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else instead for character in text)


def not_a_formula(text: str) -> str:
    """Quote text that a spreadsheet would run as a formula. Some spreadsheets also start a cell at a semicolon."""
    return re.sub(rf"(^|;)(?=[\s\"]*[{re.escape(FORMULA_STARTS)}])", r"\1'", printable(text))
