"""Users' text in LaTeX: how it is written so that it stays text in pdflatex, and how wide it is then."""

import re
import unicodedata
from functools import lru_cache


def _greek(letter: str) -> str:
    """Its command, such as `lambda` or `Delta`."""
    name = unicodedata.name(letter).split()[-1].replace("LAMDA", "LAMBDA")
    return name.title() if letter.isupper() else name.lower()


SYMBOLS = {letter: _greek(letter) for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"}
SYMBOLS |= {"±": "pm", "\N{MULTIPLICATION SIGN}": "times", "≤": "leq", "≥": "geq", "≈": "approx", "→": "to", "µ": "mu"}
ESCAPES = {
    **{char: "\\" + char for char in "#$%&_{}"},
    **{char: "{" + char + "}" for char in "[]*"},  # after a row's end these would be its arguments
    **{char: f"$\\{name}$" for char, name in SYMBOLS.items()},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "\N{MINUS SIGN}": "$-$",
}
# Besides ASCII, these are what LaTeX's default fonts have.
ALSO_PRINTED = "ßæÆœŒøØłŁ°\N{EN DASH}\N{EM DASH}\u2018\u2019\u201c\u201d"
ACCENTS = "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327"
LAST_ACCENTED = "ž"
# The most that a character takes, in ems. All others are as wide as a W.
WIDTHS = {
    **dict.fromkeys(".,:;!'|[]il", 0.28),
    **dict.fromkeys(" -fj", 0.34),
    **dict.fromkeys("()rstI", 0.4),
    **dict.fromkeys("cez", 0.45),
    **dict.fromkeys("0123456789ago/*?$_{}\\`^", 0.5),
    **dict.fromkeys('bdhknpquvxyJS"~', 0.56),
    **dict.fromkeys("BCEFLPTZw", 0.73),
    **dict.fromkeys("ADGHKNOQRUVXY+=<>&", 0.79),
    **dict.fromkeys("m%#", 0.84),
}
WIDEST = 1.03


def spelled_out(text: str) -> str:
    """A character that would stop pdflatex is replaced by its code, such as U+4F1A."""
    if text.isascii():
        return text
    composed = unicodedata.normalize("NFC", text)
    return "".join(char if _can_be_printed(char) else f"[U+{ord(char):04X}]" for char in composed)


def _can_be_printed(char: str) -> bool:
    if char.isascii() or char in ESCAPES or char in ALSO_PRINTED:
        return True
    parts = unicodedata.normalize("NFD", char)
    return char <= LAST_ACCENTED and parts[0].isascii() and parts[1:2] in ACCENTS


@lru_cache(maxsize=4096)
def escape(text: str) -> str:
    escaped = "".join(ESCAPES.get(char, char) for char in text)
    return re.sub(r"([-',])(?=\1)", r"\1{}", escaped)  # two in a row would join into one sign


@lru_cache(maxsize=4096)
def width_of(text: str) -> float:
    return sum(WIDTHS.get(char, WIDEST) for char in text)
