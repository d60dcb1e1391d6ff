"""Keeps a copy of the recipe in the study's folder, with what else it takes to run the study again."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from egocache.files import outputs
from egocache.terminal.text import printable
from heads.runs.provenance import typed_command
from heads.studies.recipe import Recipe

RECIPE_FILE = "recipe.toml"
COMMAND_FILE = "command.txt"
INCLUDED_FOLDER = "included"


class KeptRecipe:
    """Making one checks that no file of the user's is in the way, and writes nothing."""

    def __init__(self, recipe: Recipe, overrides: Mapping[str, Any], folder: Path) -> None:
        self._folder = folder
        self._listing = outputs.listing_beside(folder / RECIPE_FILE)
        self._files = dict(_copies(recipe))
        if recipe.path.resolve() == (folder / RECIPE_FILE).resolve():  # it is the kept recipe that is being run
            self._files = {name: (folder / name).read_bytes() for name in self._files if (folder / name).is_file()}
        self._files[COMMAND_FILE] = _how_it_was_run(recipe, overrides).encode()
        outputs.require_ours((folder / name for name in self._to_write()), self._as_written())

    def write(self) -> None:
        ours = self._as_written()
        # The user's own recipe or code may lie here. It is then left as it is, and never listed as ours.
        names = {*self._to_write(), *(name for name in self._files if outputs.is_as_written(self._folder / name, ours))}
        with outputs.reserve(self._folder / RECIPE_FILE) as reservation:
            drafts = {name: reservation.draft.parent / name for name in sorted(names)}
            for name, draft in drafts.items():
                draft.parent.mkdir(parents=True, exist_ok=True)
                draft.write_bytes(self._files[name])
            outputs.write_listing(outputs.listing_beside(reservation.draft), drafts)
            reservation.commit(ours)

    def _to_write(self) -> list[str]:
        return [name for name, content in self._files.items() if not _holds(self._folder / name, content)]

    def _as_written(self) -> outputs.Hashes:
        earlier = [f"{INCLUDED_FOLDER}/{name}" for name in outputs.files_in(self._folder / INCLUDED_FOLDER)]
        return outputs.read_listing(self._listing, {name: self._folder / name for name in (*self._files, *earlier)})


def _holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.read_bytes() == content


def _copies(recipe: Recipe) -> Iterator[tuple[str, bytes]]:
    """Each file's path in the study's folder, and its content."""
    if not recipe.included:
        yield RECIPE_FILE, recipe.text
        yield from recipe.code.items()
        return
    names = []
    for number, (part, _) in enumerate(recipe.included, 1):
        folder = f"{INCLUDED_FOLDER}/{number}"
        names.append(f"{folder}/{part.path.name}")
        yield names[-1], part.text
        for name, source in part.code.items():
            yield f"{folder}/{name}", source
    lines = [f"title = {_as_toml(recipe.title)}\n", f"include = {_as_toml(names)}\n"]
    yield RECIPE_FILE, "".join(lines).encode(errors="replace")


def _as_toml(value: str | list[str]) -> str:
    return json.dumps(value, ensure_ascii=False)  # JSON's strings and lists are TOML's too


def _how_it_was_run(recipe: Recipe, overrides: Mapping[str, Any]) -> str:
    lines = [f"# {RECIPE_FILE} is a copy of the recipe {recipe.path.name}."]
    if overrides:
        lines.append("# These overrides replaced its keys in every arm:")
        lines += [f"#   {key} = {getattr(value, '__name__', value)!r}" for key, value in overrides.items()]
    lines.append(typed_command() or "# It was run from Python, by heads.run_study.")
    return "".join(f"{printable(line)}\n" for line in lines)
