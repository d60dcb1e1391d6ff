"""A recipe's TOML file to a list of arms: see docs/studies.md."""

import itertools
import math
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import charset_normalizer

import egocache
from egocache import EgocacheError
from heads.batches.counterfactuals import Counterfactual, choose_counterfactual
from heads.settings import Settings, Tuning
from heads.tuning import require_tunable

MAX_ARMS, MAX_BYTES = 64, 1_000_000
NUMBER = (int, float)
KINDS: dict[str, Any] = {
    **dict.fromkeys(
        ("backbone", "audio_backbone", "visual_backbone", "refresh", "query", "dtype", "fusion", "label_rule", "eval"),
        str,
    ),
    **dict.fromkeys(
        ("context", "frame_tokens", "layers", "epochs", "batch_size", "folds", "rank", "upper", "seed"), int
    ),
    **dict.fromkeys(("audio_encoder", "visual_encoder", "modality", "loss", "of", "counterfactual"), str),
    **dict.fromkeys(("hold", "calibrate", "adapter", "lora", "fixed_head"), bool),
    **dict.fromkeys(("lr", "audio_delay", "history", "asd_weight", "amount", "alpha"), NUMBER),
    "seeds": list,
}
KIND_NAMES = {str: "text in quotes", int: "a whole number", bool: "true or false", NUMBER: "a number", list: "a list"}
OF_AN_EVALUATION = {"of", "counterfactual", "amount"}
FIGURE_TABLES = ("published", "historical")
SECTIONS = {"title": str, "source": str, "defaults": dict, "arms": dict, **dict.fromkeys(FIGURE_TABLES, dict)}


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
    source: str  # of the figures
    arms: tuple[Arm, ...]
    figures: Mapping[str, Mapping[str, Any]]  # by "published" or "historical", then dataset, row and measure

    @property
    def pairs(self) -> list[tuple[str, str]]:
        return [(baseline, arm.name) for arm in self.arms for baseline in arm.against]


def shipped() -> dict[str, Path]:
    package = Path(egocache.__file__).parent
    # A wheel holds manifests/ inside the package; a checkout holds it beside.
    folders = (base / "manifests" / "studies" for base in (package.parent, package))
    return {path.stem: path for folder in folders for path in sorted(folder.glob("*.toml"))}


@contextmanager
def blaming(where: object) -> Iterator[None]:
    try:
        yield
    except EgocacheError as error:
        raise EgocacheError(f"{where}: {error}") from None


def read_recipe(name: str | Path, overrides: Mapping[str, Any]) -> Recipe:
    """A file, or a shipped recipe by its name. The overrides replace those keys in every arm."""
    if not (path := Path(name) if Path(name).is_file() else shipped().get(str(name))):
        raise EgocacheError(f"{name}: is neither a file nor one of the recipes {', '.join(shipped())}")
    _check_keys(overrides, KINDS)
    with blaming(path):
        content = _parse(path)
        _check_keys(content, SECTIONS)
        arms: list[Arm] = []
        for pattern, own in content.get("arms", {}).items():
            with blaming(f"arm {pattern}"):
                if not isinstance(own, dict):
                    raise EgocacheError(f'start each arm with a line such as [arms."{pattern}"]')
                keys = own if "of" in own else content.get("defaults", {}) | own
                arms += [_arm(pattern, keys | chosen, overrides, arms) for chosen in _grid(pattern, keys)]
            if len(arms) > MAX_ARMS:
                raise EgocacheError(f"has more than {MAX_ARMS} arms")
        _check_together(arms)
    figures = {kind: content.get(kind, {}) for kind in FIGURE_TABLES}
    return Recipe(path, content.get("title", path.stem), content.get("source", ""), tuple(arms), figures)


def _parse(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_BYTES:
        raise EgocacheError("is over the 1-MB limit for a recipe")
    text = charset_normalizer.from_path(path, 1, 1, threshold=10, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    if text is None:
        raise EgocacheError("is not text; save it as UTF-8")
    try:
        return tomllib.loads(str(text))
    except (ValueError, RecursionError) as error:
        raise EgocacheError(f"is not TOML: {error}") from None


def _check_keys(given: Mapping[str, Any], kinds: Mapping[str, Any]) -> None:
    for key, value in given.items():
        if key not in kinds:
            raise EgocacheError(f"there is no key {key!r}; choose from {', '.join(sorted(kinds))}")
        value = list(value) if isinstance(value, tuple) else value
        if not isinstance(value, kinds[key]) or isinstance(value, bool) != (kinds[key] is bool):
            raise EgocacheError(f"{key} = {value!r}: give {KIND_NAMES.get(kinds[key], 'a [table]')}")
        if key == "seeds" and any(type(seed) is not int for seed in value):
            raise EgocacheError(f"seeds = {value!r}: give whole numbers, such as [0, 1, 2]")


def _grid(pattern: str, keys: Mapping[str, Any]) -> list[dict[str, Any]]:
    """One choice from each list."""
    lists = {key: value for key, value in keys.items() if isinstance(value, list) and key not in ("seeds", "against")}
    if not 1 <= math.prod(map(len, lists.values())) <= MAX_ARMS:
        raise EgocacheError(f"its lists must make 1 to {MAX_ARMS} arms")
    if unnamed := [key for key, values in lists.items() if len(values) > 1 and f"{{{key}}}" not in pattern]:
        raise EgocacheError(f"{unnamed[0]} is a list, so put {{{unnamed[0]}}} in the arm's name")
    return [dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())]


def _arm(pattern: str, keys: dict[str, Any], overrides: Mapping[str, Any], earlier: list[Arm]) -> Arm:
    against = keys.pop("against", [])
    _check_keys(keys, KINDS)

    def named(text: object) -> str:
        for key, value in keys.items():
            text = str(text).replace(f"{{{key}}}", str(value))
        return str(text)

    name, baselines = named(pattern), tuple(map(named, against if isinstance(against, list) else [against]))
    if keys.keys() & OF_AN_EVALUATION:
        return _derived(name, keys, baselines, earlier)
    if stray := keys.keys() & {"lora", "rank", "alpha", "upper", "fixed_head", "seed"}:
        raise EgocacheError(f"{min(stray)} is for an arm with `of` and `lora = true`")
    keys |= overrides
    if "backbone" in overrides:
        keys = {key: value for key, value in keys.items() if not key.endswith("_backbone")}
    if "fusion" not in keys:
        raise EgocacheError("give its fusion")
    settings = Settings(**{field.name: keys.pop(field.name) for field in fields(Settings) if field.name in keys})
    return Arm(name, settings, keys, tuple(baseline for baseline in baselines if baseline != name))


def _derived(name: str, keys: Mapping[str, Any], against: tuple[str, ...], earlier: list[Arm]) -> Arm:
    options = {field.name for field in fields(Tuning)} - {"calibrate"}
    needed, allowed = ({"of", "lora"}, options) if keys.get("lora") else ({"of", "counterfactual"}, {"amount"})
    if not needed <= keys.keys() <= needed | allowed:
        raise EgocacheError(
            f"such an arm has {' and '.join(sorted(needed))}, and perhaps against, {', '.join(sorted(allowed))}"
        )
    if not (fitted := next((arm for arm in earlier if arm.name == keys["of"] and not arm.of), None)):
        raise EgocacheError(f"is of {keys['of']!r}, and no fitted arm above it has that name")
    if fitted.settings.folds:
        raise EgocacheError("a run of folds can't be scored again")
    arm = replace(fitted, name=name, against=against or (fitted.name,), of=fitted.name)
    if keys.get("lora"):
        require_tunable(fitted.settings)
        if keys.get("seed") not in (None, *fitted.settings.seeds):
            raise EgocacheError(f"seed = {keys['seed']}: {fitted.name} has no such seed")
        return replace(arm, tuning=Tuning(**{key: keys[key] for key in options & keys.keys()}))
    return replace(
        arm, counterfactual=choose_counterfactual(keys["counterfactual"], keys.get("amount"), fitted.settings)
    )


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
