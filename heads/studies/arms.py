"""Turns one `[arms.NAME]` table of a recipe into arms. An arm is one run of a study: see docs/studies.md."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, get_type_hints

import msgspec

import egocache
from egocache import Code, EgocacheError, names_code
from egocache.channels import as_channel
from heads.batches.counterfactuals import Counterfactual, arrays_for, choose_counterfactual
from heads.batches.requirements import require_castable
from heads.batches.voices import VOICES
from heads.labels.castings import refuse_tuning
from heads.models.own_code import with_head_loaded
from heads.settings import Settings, Tuning, require_tunable
from heads.studies.candidates import Candidate, combinations, require_scored_on_test

DEFAULT_BACKBONE = "qwen3b"
MAX_ARMS = 64
MODEL_KEYS = ("backbone", "audio_encoder", "visual_encoder")
FEATURE_KEYS = (*MODEL_KEYS, "audio_window", "refresh", "context", "frame_tokens", "query", "dtype")
CODE_KEYS = ("fusion", "audio_encoder", "visual_encoder")  # these may name the user's code
LIST_KEYS = ("seeds", "against", "also")  # a list in any other key makes an arm for each value
DERIVED_KEYS = {"of", "counterfactual", "amount"}
LORA_KEYS = {"lora", "rank", "alpha", "upper", "fixed_head", "seed"}
KEY_TYPES: dict[str, Any] = {
    **{key: get_type_hints(egocache.Settings)[key] for key in FEATURE_KEYS},
    **get_type_hints(Settings),
    **get_type_hints(Tuning),
    **dict.fromkeys(CODE_KEYS, str),
    "audio_backbone": str,
    "visual_backbone": str,
    "boxes": str,
    "channel": int | str,
    "of": str,
    "counterfactual": str,
    "amount": float,
    "lora": bool,
    "choose": dict,
    "also": str | list[str],
    "init": str,
}
TYPE_NAMES: dict[Any, str] = {
    str: "text in quotes",
    int: "a whole number",
    int | str: 'a whole number, or several in quotes, such as "1,2"',
    float: "a number",
    bool: "true or false",
    Sequence[int]: "whole numbers, such as [0, 1, 2]",
    str | list[str]: 'a folder in quotes, or several, such as ["a", "b"]',
    dict: "a [table]",
    list[str]: 'names, such as ["main"]',
}


@dataclass(frozen=True)
class Arm:
    name: str
    settings: Settings
    features: Mapping[str, Any]  # its other keys, which say what to extract
    against: tuple[str, ...]  # the arms that it is compared with
    of: str | None = None  # the arm whose heads it scores under the counterfactual, or tunes
    counterfactual: Counterfactual | None = None
    tuning: Tuning | None = None
    candidates: tuple[Candidate, ...] = ()  # of `choose`. Until one has won, `settings` are the first one's.
    also: tuple[str, ...] = ()  # other caches to train on
    init: str | None = None  # the run whose heads it starts from

    @property
    def possible_settings(self) -> list[Settings]:
        """The settings that its run may turn out to have."""
        return [candidate.settings for candidate in self.candidates] or [self.settings]

    @property
    def arrays(self) -> tuple[str, ...]:
        """What its head and its counterfactual read."""
        return (*self.settings.sources, *arrays_for(self.counterfactual))


def check_keys(given: Mapping[str, Any], types: Mapping[str, Any]) -> None:
    for key, value in given.items():
        if key not in types:
            raise EgocacheError(f"there is no key {key!r}; choose from {', '.join(sorted(types))}")
        kind = next(kind for kind in TYPE_NAMES if types[key] in (kind, kind | None))
        try:
            msgspec.convert(value, kind)
        except msgspec.ValidationError:
            raise EgocacheError(f"{key} = {value!r}: give {TYPE_NAMES[kind]}") from None


def read_arms(
    pattern: str,
    table: Mapping[str, Any],
    overrides: Mapping[str, Any],
    earlier: Sequence[Arm],
    load: Callable[[str], Code],
) -> list[Arm]:
    """An arm for each choice from the table's lists. `pattern` is their name, as in "G, {context} s"."""
    arms = []
    for keys in _choices(pattern, table):
        against = keys.pop("against", [])
        check_keys(keys, KEY_TYPES)
        if not isinstance(against, list):
            against = [against]
        name = _fill_in(pattern, keys)
        baselines = tuple(_fill_in(str(baseline), keys) for baseline in against)
        if keys.keys() & DERIVED_KEYS:
            arms.append(_derived_arm(name, keys, baselines, earlier))
        else:
            arms.append(_fitted_arm(name, keys, baselines, overrides, load))
    return arms


def _choices(pattern: str, table: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The table, once for every way of choosing one value from each key that holds a list."""
    lists = {key: value for key, value in table.items() if isinstance(value, list) and key not in LIST_KEYS}
    if not 1 <= math.prod(map(len, lists.values())) <= MAX_ARMS:
        raise EgocacheError(f"its lists must make 1 to {MAX_ARMS} arms")
    for key, values in lists.items():
        if len(values) > 1 and f"{{{key}}}" not in pattern:
            raise EgocacheError(f"{key} is a list, so put {{{key}}} in the arm's name")
    return [{**table, **dict(zip(lists, chosen, strict=True))} for chosen in itertools.product(*lists.values())]


def _fill_in(pattern: str, keys: Mapping[str, Any]) -> str:
    for key, value in keys.items():
        pattern = pattern.replace(f"{{{key}}}", str(value))
    return pattern


def _fitted_arm(
    name: str, keys: dict[str, Any], against: tuple[str, ...], overrides: Mapping[str, Any], load: Callable[[str], Code]
) -> Arm:
    stray = keys.keys() & LORA_KEYS
    if stray:
        raise EgocacheError(f"{min(stray)} is for an arm with `of` and `lora = true`")
    for key in CODE_KEYS:
        if key not in overrides and names_code(keys.get(key)):
            keys[key] = load(keys[key])
    choices = combinations(keys, overrides)
    keys = {key: value for key, value in {**keys, **overrides}.items() if key != "choose"}
    if "backbone" in overrides:
        keys = {key: value for key, value in keys.items() if not key.endswith("_backbone")}
    if "fusion" not in keys:
        raise EgocacheError("give its fusion")

    also = keys.pop("also", [])
    init = keys.pop("init", None)
    head_keys = {field.name for field in fields(Settings)}
    given = {key: value for key, value in keys.items() if key in head_keys}
    features = {key: value for key, value in keys.items() if key not in head_keys}
    if "channel" in features:
        features["channel"] = as_channel(features["channel"], "channel")
    candidates = tuple(_candidate(given, values, features.get("audio_encoder") == VOICES) for values in choices)
    arm = Arm(name, candidates[0].settings, features, tuple(baseline for baseline in against if baseline != name))
    arm = replace(arm, also=(also,) if isinstance(also, str) else tuple(also), init=init)
    if len(candidates) == 1:
        return arm
    require_scored_on_test(arm.settings)
    return replace(arm, candidates=candidates)


def _candidate(given: Mapping[str, Any], values: Mapping[str, Any], has_voices: bool) -> Candidate:
    check_keys(values, KEY_TYPES)
    settings = Settings(**given, **values)
    if not settings.is_loaded:
        settings = with_head_loaded(settings)
    require_castable(settings)
    return Candidate(values, settings.hearing(has_voices))


def _derived_arm(name: str, keys: Mapping[str, Any], against: tuple[str, ...], earlier: Sequence[Arm]) -> Arm:
    """An arm that tunes an earlier arm, or scores it under a counterfactual."""
    if keys.get("lora"):
        needed = {"of", "lora"}
        allowed = {field.name for field in fields(Tuning)} - {"calibrate"}
    else:
        needed = {"of", "counterfactual"}
        allowed = {"amount"}
    if not needed <= keys.keys() <= needed | allowed:
        raise EgocacheError(
            f"such an arm needs {' and '.join(sorted(needed))}, and may have against, {', '.join(sorted(allowed))}"
        )
    fitted = next((arm for arm in earlier if arm.name == keys["of"] and not arm.of), None)
    if fitted is None:
        raise EgocacheError(f"is of {keys['of']!r}, and no fitted arm above it has that name")
    if fitted.settings.folds:
        raise EgocacheError("a run of folds can't be scored again")

    arm = replace(
        fitted, name=name, against=against or (fitted.name,), of=fitted.name, candidates=(), also=(), init=None
    )
    if not keys.get("lora"):
        change = choose_counterfactual(keys["counterfactual"], keys.get("amount"), fitted.settings)
        return replace(arm, counterfactual=change)
    refuse_tuning(fitted.settings.wearer)
    for settings in fitted.possible_settings:
        require_tunable(settings)
    if keys.get("seed") not in (None, *fitted.settings.seeds):
        raise EgocacheError(f"seed = {keys['seed']}: {fitted.name} has no such seed")
    return replace(arm, tuning=Tuning(**{key: keys[key] for key in allowed & keys.keys()}))
