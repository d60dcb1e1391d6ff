"""Tables and figures as one HTML file that runs no script and fetches nothing."""

import base64
import html
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from heads.reporting.figures import Picture
from heads.reporting.table import Table, as_csv, as_html, as_latex, as_markdown, printable

MARK = '<meta name="generator" content="heads report">'
POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
FOLDED_ROWS = 20  # a longer table starts closed
CSS = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1e21; background: #fff; max-width: 1200px; margin: 0 auto;
  padding: 1.5em 1.2em 4em; overflow-wrap: break-word }
h1 { font-size: 1.7em; margin: 0 0 .2em }
h2 { font-size: 1.25em; margin: 1.8em 0 .4em; padding-bottom: .2em; border-bottom: 2px solid #1c1e21 }
h3, summary { font-size: 1em; font-weight: 600; margin: 1.2em 0 .4em }
summary { cursor: pointer }
a { color: #0b5cad }
nav a { margin-right: 1em; display: inline-block }
.caveat { background: #fdecea; border-left: 4px solid #a40000; padding: .5em .9em; font-weight: 600 }
.note { color: #555; font-size: .87em; margin: .4em 0 }
.note a { margin-left: .5em }
.wide { overflow-x: auto }
table { border-collapse: collapse; font-size: .87em; font-variant-numeric: tabular-nums }
table + table { margin-top: 1.2em }
th, td { padding: .25em .5em; text-align: right }
td { white-space: nowrap; border-top: 1px solid #e3e5e8 }
th { vertical-align: bottom; border-bottom: 1px solid #1c1e21 }
.text { text-align: left }
#findings td.text, #runs td.text, #main td.text { white-space: normal; min-width: 9em }
tbody tr:hover { background: #f4f6f8 }
img { width: 100%; height: auto }
@media print { nav, .note a { display: none } .wide { overflow: visible } section > div { break-inside: avoid } }
"""

Part = Table | Picture | str


@dataclass(frozen=True)
class Page:
    title: str
    about: str
    caveats: Sequence[str]
    sections: Mapping[str, Sequence[Part]]  # by heading


def files_of(part: Part, caveats: Sequence[str]) -> dict[str, bytes]:
    if isinstance(part, Table):
        # Excel reads a CSV as UTF-8 only after a byte-order mark.
        forms = {"csv": (as_csv, "utf-8-sig"), "md": (as_markdown, "utf-8"), "tex": (as_latex, "utf-8")}
        said = " ".join(caveats)
        return {f"{part.name}.{kind}": form(part, said).encode(coding) for kind, (form, coding) in forms.items()}
    return {f"{part.name}.pdf": part.pdf} if isinstance(part, Picture) else {}


def render(page: Page) -> str:
    sections = {heading: parts for heading, parts in page.sections.items() if parts}
    head = (
        f'<!doctype html>\n<html lang="en"><head><meta charset="utf-8">{MARK}\n'
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{_text(page.title)}</title><style>{CSS}</style></head><body>"
    )
    links = " ".join(f'<a href="#part-{number}">{_text(heading)}</a>' for number, heading in enumerate(sections))
    lines = [head, f"<h1>{_text(page.title)}</h1><p>{_text(page.about)}</p>"]
    lines += [*(f'<p class="caveat">{_text(caveat)}</p>' for caveat in page.caveats), f"<nav>{links}</nav>"]
    for number, (heading, parts) in enumerate(sections.items()):
        lines += [f'<section id="part-{number}"><h2>{_text(heading)}</h2>']
        lines += [*(_part(part, page.caveats) for part in parts), "</section>"]
    return "\n".join([*lines, "</body></html>\n"])


def _part(part: Part, caveats: Sequence[str]) -> str:
    if isinstance(part, str):
        return f"<p>{_text(part)}</p>"
    downloads = "".join(
        f' <a download="{name}" href="{_data("application/octet-stream", content)}">{name.rpartition(".")[2]}</a>'
        for name, content in files_of(part, caveats).items()
    )
    title, note = _text(part.title), f'<p class="note">{_text(part.note)}{downloads}</p>'
    if isinstance(part, Picture):
        image = f'<img id="{part.name}" alt="{title}" src="{_data("image/svg+xml", part.svg)}">'
        return f"<div><h3>{title}</h3>{image}{note}</div>"
    body = as_html(part) + note
    if len(part.rows) > FOLDED_ROWS and part.name not in ("main", "findings"):
        return f"<details><summary>{title}</summary>{body}</details>"
    return f"<div><h3>{title}</h3>{body}</div>"


def _text(text: str) -> str:
    return html.escape(printable(text))


def _data(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
