"""A report's tables and figures, as one HTML page and as the files that go beside it."""

import base64
from collections.abc import Sequence
from importlib.resources import files

import jinja2

from egocache.terminal.text import printable
from heads.reporting.formats import TABLE_FORMATS
from heads.reporting.rendering import RenderedFigure
from heads.reporting.table import Table

PagePart = Table | RenderedFigure | str  # a string is a paragraph


class Page:
    """`sections` has each heading with its parts. Empty tables and sections are left out."""

    def __init__(
        self, title: str, about: str, caveats: Sequence[str], sections: Sequence[tuple[str, list[PagePart]]]
    ) -> None:
        self.title = title
        self.about = about
        self.caveats = caveats
        self.sections: dict[str, list[PagePart]] = {}
        self.files: dict[str, dict[str, bytes]] = {}  # by the part's name, then by the file's
        for heading, parts in sections:
            for part in parts:
                if isinstance(part, Table) and not part.rows:
                    continue
                self.sections.setdefault(heading, []).append(part)
                if not isinstance(part, str):
                    self.files[part.name] = self._files_of(part)

    def _files_of(self, part: Table | RenderedFigure) -> dict[str, bytes]:
        if isinstance(part, RenderedFigure):
            return {f"{part.name}.pdf": part.pdf}
        caveats = " ".join(self.caveats if part.caveats is None else part.caveats)
        contents = {}
        for suffix, (as_format, encoding) in TABLE_FORMATS.items():
            contents[f"{part.name}.{suffix}"] = as_format(part, caveats).encode(encoding)
        return contents

    def html(self) -> str:
        environment = jinja2.Environment(
            autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, finalize=_without_control_characters
        )
        environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
        template = files("heads.reporting").joinpath("page.html.jinja").read_text("utf-8")
        return environment.from_string(template).render(page=self)


def _without_control_characters(value: object) -> object:
    return printable(value) if type(value) is str else value  # a macro's HTML is a subclass of str
