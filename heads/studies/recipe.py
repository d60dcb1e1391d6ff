"""Reads a recipe's TOML file, and joins the recipes that it includes."""

import functools
import tomllib
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import egocache
from egocache import Code, EgocacheError, load_code
from egocache.errors import blaming
from heads.studies.arms import DEFAULT_BACKBONE, FEATURE_KEYS, KEY_TYPES, MAX_ARMS, Arm, check_keys, read_arms
from heads.studies.candidates import with_defaults
from heads.studies.recipes import shipped

MAX_BYTES = 1_000_000
SCORE_TABLES = ("published", "historical")
SECTIONS = {"title": str, "source": str, "defaults": dict, "arms": dict, **dict.fromkeys(SCORE_TABLES, dict)}
INCLUDING = {"title": str, "include": list[str]}  # the sections of a recipe that is made of others


@dataclass(frozen=True)
class Recipe:
    path: Path
    title: str
    source: str  # where the published figures come from
    arms: tuple[Arm, ...]
    published: Mapping[str, Mapping[str, Any]]  # by "published" or "historical", then dataset, row and measure
    included: tuple["StudyTable", ...] = ()
    text: bytes = b""  # its file, as it was read
    code: Mapping[str, bytes] = field(default_factory=dict)  # the files that it names, by their path in its folder

    @property
    def tables(self) -> Sequence["StudyTable"]:
        return self.included or [StudyTable(self, {arm.name: arm.name for arm in self.arms})]

    @property
    def pairs(self) -> list[tuple[str, str]]:
        return [(baseline, arm.name) for arm in self.arms for baseline in arm.against]


class StudyTable(NamedTuple):
    recipe: Recipe
    rows: Mapping[str, str]  # for each of its arms, that arm's name in the whole study


def read_recipe(
    name: str | Path, overrides: Mapping[str, Any], allow_code: bool = False, nested: bool = False
) -> Recipe:
    """A file, or a shipped recipe by its name. The overrides replace those keys in every arm."""
    path = _find(name)
    check_keys({key: value for key, value in overrides.items() if not callable(value)}, KEY_TYPES)
    with blaming(path):
        if path.stat().st_size > MAX_BYTES:
            raise EgocacheError("is over the 1-MB limit for a recipe")
        text = path.read_bytes()
        content = _parse(text)
        check_keys(content, INCLUDING if "include" in content and not nested else SECTIONS)
        title = content.get("title", path.stem)
        if "include" in content:
            parts = []
            for included in content["include"][: MAX_ARMS + 1]:
                beside = path.parent / included
                parts.append(read_recipe(beside if beside.is_file() else included, overrides, allow_code, nested=True))
            return _joined(path, title, parts)
        code: dict[str, bytes] = {}
        arms = _all_arms(content, overrides, _code_loader(path.parent, allow_code, code))
    arms = [_with_sources_beside(arm, path.parent) for arm in arms]
    scores = {kind: content.get(kind, {}) for kind in SCORE_TABLES}
    return Recipe(path, title, content.get("source", ""), tuple(arms), scores, text=text, code=code)


def _find(name: str | Path) -> Path:
    if Path(name).is_file():
        return Path(name)
    recipes = shipped()
    if str(name) not in recipes:
        raise EgocacheError(f"{name}: is neither a file nor one of the recipes {', '.join(recipes)}")
    return recipes[str(name)]


def _parse(text: bytes) -> dict[str, Any]:
    try:
        return tomllib.loads(text.decode("utf-8-sig"))  # some editors begin with a byte-order mark
    except UnicodeDecodeError:
        raise EgocacheError("is not UTF-8 text, as TOML must be; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise EgocacheError(f"is not TOML: {error}") from None


def _with_sources_beside(arm: Arm, folder: Path) -> Arm:
    """The folders of `also` and `init` are looked for beside the recipe first, as included recipes are."""

    def found(name: str) -> str:
        return str(folder / name) if (folder / name).is_dir() else name

    return replace(arm, also=tuple(map(found, arm.also)), init=found(arm.init) if arm.init else None)


def _code_loader(folder: Path, allow_code: bool, sources: dict[str, bytes]) -> Callable[[str], Code]:
    """Loads the code that a recipe names, once. A file's path is taken from the recipe's folder.

    Each file that lies within that folder is entered in `sources`.
    """

    @functools.cache
    def load(name: str) -> Code:
        if not allow_code:
            raise EgocacheError(f"names the code {name!r}. If you have read that and trust it, give --allow-code")
        file = Path(name.rpartition(":")[0])
        if file.suffix != ".py":
            return load_code(name)
        code = load_code(str(folder / name))
        if not file.is_absolute() and ".." not in file.parts:
            sources[file.as_posix()] = (folder / file).read_bytes()
        return code

    return load


def _all_arms(content: Mapping[str, Any], overrides: Mapping[str, Any], load: Callable[[str], Code]) -> list[Arm]:
    arms: list[Arm] = []
    for pattern, table in content.get("arms", {}).items():
        with blaming(f"arm {pattern}"):
            if not isinstance(table, dict):
                raise EgocacheError(f'start each arm with a line such as [arms."{pattern}"]')
            if "of" not in table:
                table = with_defaults(table, content.get("defaults", {}))
            arms += read_arms(pattern, table, overrides, arms, load)
        _check_count(arms)
    _check_together(arms)
    return arms


def _joined(path: Path, title: str, parts: Sequence[Recipe]) -> Recipe:
    """One study for several recipes. An arm that two of them share is there once, under its first name."""
    arms: dict[str, Arm] = {}
    tables = []
    for part in parts:
        rows: dict[str, str] = {}
        for written in part.arms:
            arm = replace(written, against=(), of=written.of and rows[written.of])
            name = _name_among(arms, arm, part)
            rows[written.name] = name
            arms.setdefault(name, replace(arm, name=name))
        # An arm may be against a later one, so the comparisons wait until all are named.
        for written in part.arms:
            name = rows[written.name]
            baselines = dict.fromkeys([*arms[name].against, *(rows[baseline] for baseline in written.against)])
            baselines.pop(name, None)
            arms[name] = replace(arms[name], against=tuple(baselines))
        tables.append(StudyTable(part, rows))
        _check_count(arms)
    _check_together(list(arms.values()))
    return Recipe(path, title, "", tuple(arms.values()), {}, tuple(tables))


def _name_among(arms: Mapping[str, Arm], arm: Arm, recipe: Recipe) -> str:
    """The name of the same arm if the study has it already, and else a name that is free."""
    essence = _essence(arm)
    for name, other in arms.items():
        if _essence(other) == essence:
            return name
    for name in (arm.name, f"{arm.name} ({recipe.path.stem})"):
        if name not in arms:
            return name
    raise EgocacheError(f"two arms are named {arm.name}")


def _essence(arm: Arm) -> Arm:
    """The arm without its name, and without the keys that only repeat a default."""
    backbone = arm.features.get("backbone", DEFAULT_BACKBONE)
    defaults = {key: getattr(egocache.Settings, key) for key in FEATURE_KEYS}
    defaults |= {"backbone": DEFAULT_BACKBONE, "audio_backbone": backbone, "visual_backbone": backbone}
    features = {key: value for key, value in arm.features.items() if value != defaults.get(key)}
    return replace(arm, name="", against=(), features={**features, "code": arm.settings.row.source})


def _check_count(arms: Sized) -> None:
    if len(arms) > MAX_ARMS:
        raise EgocacheError(f"has more than {MAX_ARMS} arms")


def _check_together(arms: list[Arm]) -> None:
    if not arms:
        raise EgocacheError('has no arm; add one such as [arms."G"] with fusion = "global"')
    names = [arm.name for arm in arms]
    for arm in arms:
        if names.count(arm.name) > 1:
            raise EgocacheError(f"two arms are named {arm.name}")
        for baseline in arm.against:
            if baseline not in names:
                raise EgocacheError(f"arm {arm.name}: is against {baseline!r}, and no arm has that name")
    shared = {
        (arm.settings.label_rule, arm.settings.eval, arm.settings.folds, arm.features.get("dtype")) for arm in arms
    }
    if len(shared) > 1:
        raise EgocacheError("its arms share one table, so they need the same label_rule, eval, folds and dtype")
    if len({arm.settings.wearer for arm in arms}) > 1:
        raise EgocacheError("its arms share one table, so they need the same wearer; set it under [defaults]")
