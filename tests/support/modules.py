"""The source's modules and their imports."""

import ast

from tests.support.paths import CHECKOUT

MODULES = {
    ".".join(path.relative_to(CHECKOUT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_text())
    for package in ("egocache", "heads")
    for path in (CHECKOUT / package).rglob("*.py")
}


def imported_by(module):
    """Every import counts, including those inside functions and those that only a type checker follows."""
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.Import):
            yield from (name.name for name in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (full if (full := f"{node.module}.{n.name}") in MODULES else node.module for n in node.names)
