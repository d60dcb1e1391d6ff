"""Holds what a command prints against a page of the manual."""

import re

VARYING = re.compile(r"[+-]?\d[\d,]*(\.\d+)?|\b(listen|enter|yield)\b|\((random|recency|silence timeout)\)")


def wording(text):
    return " ".join(VARYING.sub("#", text).split())


def assert_as_shown(shown, out, err):
    for note in re.findall(r"^note: .*", shown, re.MULTILINE):
        assert wording(note) in wording(err)
    excerpts = re.split(r"^\.\.\.$", re.sub(r"^note: .*", "", shown, flags=re.MULTILINE), flags=re.MULTILINE)
    assert re.fullmatch(".*".join(re.escape(wording(each)) for each in excerpts), wording(out)), out
