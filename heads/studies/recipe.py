"""Reads a recipe's TOML file into a list of arms. An arm is one run of a study: see docs/studies.md."""

import functools
import itertools
import math
import tomllib
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

import msgspec

import egocache
from egocache import Code, EgocacheError, load_code, names_code
from egocache.errors import blaming
from heads.batches.corpus import require_castable
from heads.batches.counterfactuals import Counterfactual, choose_counterfactual
from heads.labels.castings import refuse_tuning
from heads.models.own_code import with_head_loaded
from heads.settings import Settings, Tuning, require_tunable
from heads.studies.recipes import shipped

DEFAULT_BACKBONE = "qwen3b"
MAX_ARMS, MAX_BYTES = 64, 1_000_000
FEATURE_KEYS = ("backbone", "audio_encoder", "visual_encoder", "refresh", "context", "frame_tokens", "query", "dtype")
CODE_KEYS = ("fusion", "audio_encoder", "visual_encoder")
KEY_TYPES: dict[str, Any] = {
    **{key: get_type_hints(egocache.Settings)[key] for key in FEATURE_KEYS},
    **get_type_hints(Settings),
    **get_type_hints(Tuning),
    **dict.fromkeys(CODE_KEYS, str),
    **{"audio_backbone": str, "visual_backbone": str, "boxes": str},
    **{"of": str, "counterfactual": str, "amount": float, "lora": bool},
}
TYPE_NAMES: dict[Any, str] = {str: "text in quotes", int: "a whole number", float: "a number", bool: "true or false"}
TYPE_NAMES |= {
    Sequence[int]: "whole numbers, such as [0, 1, 2]",
    dict: "a [table]",
    list[str]: 'names, such as ["main"]',
}
SCORE_TABLES = ("published", "historical")
SECTIONS = {"title": str, "source": str, "defaults": dict, "arms": dict, **dict.fromkeys(SCORE_TABLES, dict)}
INCLUDING = {"title": str, "include": list[str]}  # the sections of a recipe that is made of others


@dataclass(frozen=True)
class Arm:
    name: str
    settings: Settings
    features: Mapping[str, Any]  # its other keys, which say what to extract
    against: tuple[str, ...]  # the arms that it is compared with
    of: str | None = None  # the arm whose heads it scores under the counterfactual, or tunes
    counterfactual: Counterfactual | None = None
    tuning: Tuning | None = None


@dataclass(frozen=True)
class Recipe:
    path: Path
    title: str
    source: str  # where the published figures come from
    arms: tuple[Arm, ...]
    published: Mapping[str, Mapping[str, Any]]  # by "published" or "historical", then dataset, row and measure
    included: tuple["StudyTable", ...] = ()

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
    if not (path := Path(name) if Path(name).is_file() else shipped().get(str(name))):
        raise EgocacheError(f"{name}: is neither a file nor one of the recipes {', '.join(shipped())}")
    _check_keys({key: value for key, value in overrides.items() if not callable(value)}, KEY_TYPES)

    @functools.cache
    def load(named: str) -> Code:
        if not allow_code:
            raise EgocacheError(f"names the code {named!r}. If you have read that and trust it, give --allow-code")
        return load_code(str(path.parent / named) if named.rpartition(":")[0].endswith(".py") else named)

    with blaming(path):
        content = _parse(path)
        _check_keys(content, INCLUDING if "include" in content and not nested else SECTIONS)
        if "include" in content:
            names = (own if (own := path.parent / each).is_file() else each for each in content["include"])
            parts = [
                read_recipe(each, overrides, allow_code, nested=True) for each in itertools.islice(names, MAX_ARMS + 1)
            ]
            return _joined(path, content.get("title", path.stem), parts)
        arms: list[Arm] = []
        for pattern, own in content.get("arms", {}).items():
            with blaming(f"arm {pattern}"):
                if not isinstance(own, dict):
                    raise EgocacheError(f'start each arm with a line such as [arms."{pattern}"]')
                keys = own if "of" in own else content.get("defaults", {}) | own
                arms += [_arm(pattern, keys | chosen, overrides, arms, load) for chosen in _grid(pattern, keys)]
            _check_count(arms)
        _check_together(arms)
    scores = {kind: content.get(kind, {}) for kind in SCORE_TABLES}
    return Recipe(path, content.get("title", path.stem), content.get("source", ""), tuple(arms), scores)


def _joined(path: Path, title: str, parts: Sequence[Recipe]) -> Recipe:
    """One study for several recipes. An arm that two of them share is there once, under its first name."""
    arms: dict[str, Arm] = {}
    tables = []
    for part in parts:
        rows: dict[str, str] = {}
        for arm in (replace(each, against=(), of=each.of and rows[each.of]) for each in part.arms):
            same = (name for name, other in arms.items() if _what_it_is(other) == _what_it_is(arm))
            free = (name for name in (arm.name, f"{arm.name} ({part.path.stem})") if name not in arms)
            if not (name := next(itertools.chain(same, free), None)):
                raise EgocacheError(f"two arms are named {arm.name}")
            rows[arm.name], arms[name] = name, arms.get(name, replace(arm, name=name))
        for arm, name in zip(part.arms, rows.values(), strict=True):
            against = dict.fromkeys([*arms[name].against, *(rows[each] for each in arm.against)])
            arms[name] = replace(arms[name], against=tuple(each for each in against if each != name))
        tables.append(StudyTable(part, rows))
        _check_count(arms)
    _check_together(list(arms.values()))
    return Recipe(path, title, "", tuple(arms.values()), {}, tuple(tables))


def _what_it_is(arm: Arm) -> Arm:
    """The arm without its name, and without the keys that only repeat a default."""
    backbone = arm.features.get("backbone", DEFAULT_BACKBONE)
    defaults = {key: getattr(egocache.Settings, key) for key in FEATURE_KEYS}
    defaults |= {"backbone": DEFAULT_BACKBONE, "audio_backbone": backbone, "visual_backbone": backbone}
    features = {key: value for key, value in arm.features.items() if value != defaults.get(key)}
    return replace(arm, name="", against=(), features={**features, "code": arm.settings.row.source})


def _check_count(arms: Sized) -> None:
    if len(arms) > MAX_ARMS:
        raise EgocacheError(f"has more than {MAX_ARMS} arms")


def _parse(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_BYTES:
        raise EgocacheError("is over the 1-MB limit for a recipe")
    try:
        return tomllib.loads(path.read_bytes().decode("utf-8-sig"))  # some editors begin with a byte-order mark
    except UnicodeDecodeError:
        raise EgocacheError("is not UTF-8 text, as TOML must be; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise EgocacheError(f"is not TOML: {error}") from None


def _check_keys(given: Mapping[str, Any], types: Mapping[str, Any]) -> None:
    for key, value in given.items():
        if key not in types:
            raise EgocacheError(f"there is no key {key!r}; choose from {', '.join(sorted(types))}")
        kind = next(each for each in TYPE_NAMES if types[key] in (each, each | None))
        try:
            msgspec.convert(value, kind)
        except msgspec.ValidationError:
            raise EgocacheError(f"{key} = {value!r}: give {TYPE_NAMES[kind]}") from None


def _grid(pattern: str, keys: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Every way of choosing one value from each key that holds a list."""
    lists = {key: value for key, value in keys.items() if isinstance(value, list) and key not in ("seeds", "against")}
    if not 1 <= math.prod(map(len, lists.values())) <= MAX_ARMS:
        raise EgocacheError(f"its lists must make 1 to {MAX_ARMS} arms")
    if unnamed := [key for key, values in lists.items() if len(values) > 1 and f"{{{key}}}" not in pattern]:
        raise EgocacheError(f"{unnamed[0]} is a list, so put {{{unnamed[0]}}} in the arm's name")
    return [dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())]


def _arm(
    pattern: str, keys: dict[str, Any], overrides: Mapping[str, Any], earlier: list[Arm], load: Callable[[str], Code]
) -> Arm:
    against = keys.pop("against", [])
    _check_keys(keys, KEY_TYPES)

    def named(text: object) -> str:
        for key, value in keys.items():
            text = str(text).replace(f"{{{key}}}", str(value))
        return str(text)

    name, baselines = named(pattern), tuple(map(named, against if isinstance(against, list) else [against]))
    if keys.keys() & {"of", "counterfactual", "amount"}:
        return _derived(name, keys, baselines, earlier)
    if stray := keys.keys() & {"lora", "rank", "alpha", "upper", "fixed_head", "seed"}:
        raise EgocacheError(f"{min(stray)} is for an arm with `of` and `lora = true`")
    keys |= {key: load(keys[key]) for key in CODE_KEYS if key not in overrides and names_code(keys.get(key))}
    keys = keys | dict(overrides)
    if "backbone" in overrides:
        keys = {key: value for key, value in keys.items() if not key.endswith("_backbone")}
    if "fusion" not in keys:
        raise EgocacheError("give its fusion")
    settings = Settings(**{field.name: keys.pop(field.name) for field in fields(Settings) if field.name in keys})
    if not settings.is_loaded:
        settings = with_head_loaded(settings)
    require_castable(settings)
    return Arm(name, settings, keys, tuple(baseline for baseline in baselines if baseline != name))


def _derived(name: str, keys: Mapping[str, Any], against: tuple[str, ...], earlier: list[Arm]) -> Arm:
    """An arm that tunes an earlier arm, or scores it under a counterfactual."""
    options = {field.name for field in fields(Tuning)} - {"calibrate"}
    needed, allowed = ({"of", "lora"}, options) if keys.get("lora") else ({"of", "counterfactual"}, {"amount"})
    if not needed <= keys.keys() <= needed | allowed:
        raise EgocacheError(
            f"such an arm needs {' and '.join(sorted(needed))}, and may have against, {', '.join(sorted(allowed))}"
        )
    if not (fitted := next((arm for arm in earlier if arm.name == keys["of"] and not arm.of), None)):
        raise EgocacheError(f"is of {keys['of']!r}, and no fitted arm above it has that name")
    if fitted.settings.folds:
        raise EgocacheError("a run of folds can't be scored again")
    arm = replace(fitted, name=name, against=against or (fitted.name,), of=fitted.name)
    if keys.get("lora"):
        refuse_tuning(fitted.settings.wearer)
        require_tunable(fitted.settings)
        if keys.get("seed") not in (None, *fitted.settings.seeds):
            raise EgocacheError(f"seed = {keys['seed']}: {fitted.name} has no such seed")
        return replace(arm, tuning=Tuning(**{key: keys[key] for key in options & keys.keys()}))
    change = choose_counterfactual(keys["counterfactual"], keys.get("amount"), fitted.settings)
    return replace(arm, counterfactual=change)


def _check_together(arms: list[Arm]) -> None:
    if not (names := [arm.name for arm in arms]):
        raise EgocacheError('has no arm; add one such as [arms."G"] with fusion = "global"')
    for arm in arms:
        if names.count(arm.name) > 1:
            raise EgocacheError(f"two arms are named {arm.name}")
        if unknown := [name for name in arm.against if name not in names]:
            raise EgocacheError(f"arm {arm.name}: is against {unknown[0]!r}, and no arm has that name")
    shared = {(a.settings.label_rule, a.settings.eval, a.settings.folds, a.features.get("dtype")) for a in arms}
    if len(shared) > 1:
        raise EgocacheError("its arms share one table, so they need the same label_rule, eval, folds and dtype")
    if len({arm.settings.wearer for arm in arms}) > 1:
        raise EgocacheError("its arms share one table, so they need the same wearer; set it under [defaults]")
