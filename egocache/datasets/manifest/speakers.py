"""Which tiers are speakers, and which hold the turns of several."""

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from egocache.datasets.manifest.marks import is_nobody
from egocache.datasets.manifest.tiers import Tier
from egocache.datasets.manifest.turns import Texts, count_people, is_named_for_turns, judge_texts, people_in
from egocache.datasets.text import as_name, as_person
from egocache.errors import EgocacheError, log
from egocache.recordings import covered
from egocache.terminal.wording import some_of

MAX_TIERS = 256
NOT_A_SPEAKER = re.compile(
    r"(?<![a-z])(phone|phoneme|word|syllable|tone|pitch|gloss|translation|comment|note|remember|code|context|topic"
    r"|gesture|gaze|noise|event)s?(?![a-z])",
    re.IGNORECASE,
)
ALIGNER_WORDS = " - words"  # the Montreal Forced Aligner writes "A - words" and "A - phones" for speaker A
BOTH = ("both", "all", "overlap")
SAME_SPEECH = 0.8  # the share of their time that two tiers have in common


def choose_speakers(files: Sequence[list[Tier]], named: Sequence[str], wearer: str = "") -> list[Tier]:
    """The tiers that are speakers, each under its speaker's name."""
    for tiers in files:
        if len(tiers) > MAX_TIERS:
            raise EgocacheError(f"{tiers[0].path}: has {len(tiers)} tiers; the limit is {MAX_TIERS}")
    everything = [tier for tiers in files for tier in tiers]
    where = ", ".join(str(tiers[0].path) for tiers in files)
    people = [name for name in named if all(tier.name != name for tier in everything)]
    listing = _tier_that_names(people, everything, where) if people else None
    chosen = []
    from_turns = []
    for tiers in files:
        if named:
            taken = [tier for tier in tiers if tier.name in named or tier is listing]
        else:
            taken = _turn_tiers(tiers) or _guess(tiers)
        if not taken:
            raise EgocacheError(f"{tiers[0].path}: `tiers` names none of its tiers: {_names(tiers)}")
        is_alone = len(files) == len(taken) == 1
        of_turns = [tier for tier in taken if tier is listing or _holds_turns(tier, is_alone, bool(named), wearer)]
        for tier in taken:
            if tier in of_turns or any(_repeats_names(tier, other) for other in of_turns):
                from_turns += _split(tier, only=people if tier is listing else ())
            else:
                chosen.append(tier)
    speakers = [replace(tier, name=tier.name.removesuffix(ALIGNER_WORDS)) for tier in chosen]
    if len({tier.name for tier in speakers}) < len(speakers):
        # One file a speaker, all from one template.
        if len({tier.path.stem for tier in speakers}) < len(speakers):
            raise EgocacheError(f"{where}: two speaker tiers have one name ({_names(speakers)}); rename one")
        speakers = [replace(tier, name=as_name(tier.path.stem)) for tier in speakers]
    speakers += from_turns
    for tier in speakers:
        if any(end < start for start, end in tier.spans):
            raise EgocacheError(f"{tier.path}: tier {tier.name!r} has an interval that ends before it starts")
    return speakers


def _tier_that_names(people: Sequence[str], tiers: Sequence[Tier], where: str) -> Tier:
    """The tier of turns whose texts hold these names, which are no tier's own."""
    wanted = set(map(as_person, people))
    holding = [tier for tier in tiers if wanted <= count_people(tier.texts).keys()]
    holding = [tier for tier in holding if is_named_for_turns(tier.name)] or holding
    if not holding:
        absent = [name for name in people if all(name not in count_people(tier.texts) for tier in tiers)] or people
        raise EgocacheError(f"{where}: no tier with times is named {absent[0]!r}; there are: {_names(tiers)}")
    if len(holding) > 1:
        raise EgocacheError(
            f"{where}: the tiers {_names(holding)} all hold the names in `tiers`; rename the one that says who speaks "
            "to `speaker`"
        )
    return holding[0]


def _judge(tier: Tier, is_alone: bool) -> Texts:
    return Texts.OTHER if tier.participant else judge_texts(tier.name, tier.texts, is_alone)


def _turn_tiers(tiers: list[Tier]) -> list[Tier]:
    """The tier that is headed as turns and seems to hold names, or else the tiers that those people have."""
    turns = [tier for tier in tiers if _judge(tier, is_alone=False) is not Texts.OTHER]
    if not turns:
        return []
    others = [tier for tier in tiers if tier not in turns]
    has_own_tiers = count_people(turns[0].texts).keys() <= {as_person(tier.name) for tier in others}
    if has_own_tiers or any(tier.participant for tier in others):
        return _guess(others)
    turns = [tier for tier in turns if _judge(tier, is_alone=False) is Texts.NAMES][:1] or turns[:1]
    main = turns[0]
    # One tier can't hold two people at once, so overlapping turns may have another.
    prefixes = (main.name.casefold(), "overlap")
    turns += [tier for tier in others if tier.name.casefold().startswith(prefixes) and _repeats_names(tier, main)]
    spans = tuple(span for tier in turns for span in tier.spans)
    left = [tier for tier in tiers if not (tier in turns or tier.dependent or _is_no_speaker(tier))]
    for other in left:
        outside = covered(spans + other.spans) - covered(spans)
        if outside > (1 - SAME_SPEECH) * covered(other.spans):
            raise EgocacheError(
                f"{other.path}: tier {main.name!r} seems to say who speaks, but {other.name!r} marks other times. "
                f"Name the speaker tiers in the manifest's `tiers` column, from: {_names(tiers)}"
            )
    if left:
        log.warning(f"{main.path}: left out the tiers {_names(left)}; the manifest's `tiers` column can say otherwise")
    return turns


def _repeats_names(tier: Tier, turns: Tier) -> bool:
    people = count_people(tier.texts)
    return bool(people) and people.keys() <= count_people(turns.texts).keys()


def _holds_turns(tier: Tier, is_alone: bool, is_named: bool, wearer: str) -> bool:
    verdict = _judge(tier, is_alone)
    if verdict is Texts.OTHER or (verdict is Texts.MAYBE_NAMES and wearer == as_person(tier.name)):
        return False
    people = list(count_people(tier.texts))
    if verdict is Texts.NAMES or wearer in people:
        log.warning(f"{tier.path}: took the texts of tier {tier.name!r} for speakers' names: {some_of(people)}")
        return True
    doubt = f"{tier.path}: the texts of tier {tier.name!r} ({some_of(people)}) may be speakers' names"
    cure = f"If they are, list them in the manifest's `tiers` column, as in {'|'.join(people[:2])}"
    if not is_named:
        raise EgocacheError(f"{doubt}. {cure}. If the tier is one person's, put {tier.name} there")
    log.warning(f"{doubt}, but it counts as one speaker. {cure}")
    return False


def _split(tier: Tier, only: Sequence[str] = ()) -> list[Tier]:
    """A tier for each person whom the texts name, and one for the turns that name nobody."""
    everyone = [name for name in count_people(tier.texts) if not is_nobody(name)]
    kept = list(map(as_person, only)) or everyone
    spans = defaultdict(list)
    for span, text in zip(tier.spans, tier.texts, strict=True):
        is_both = len(everyone) == 2 and text.casefold() in BOTH
        for name in everyone if is_both else people_in(text) or [""]:
            spans[name].append(span)
    unknown = replace(tier, spans=tuple(spans[""]), texts=(), is_unknown=True)
    return [*(Tier(tier.path, name, tuple(spans[name])) for name in kept), unknown]


def _is_no_speaker(tier: Tier) -> bool:
    return bool(NOT_A_SPEAKER.search(tier.name.removesuffix(ALIGNER_WORDS))) or is_nobody(tier.name)


def _guess(tiers: list[Tier]) -> list[Tier]:
    path = tiers[0].path
    ask = f"Name the speaker tiers in the manifest's `tiers` column, from: {_names(tiers)}"
    top = [tier for tier in tiers if not tier.dependent]
    if len(top) == 1:
        return top
    likely = [tier for tier in top if not _is_no_speaker(tier)]
    taken = [tier for tier in likely if tier.participant] or likely
    if not taken or (len(taken) == 1 and any(tier.spans for tier in likely if tier not in taken)):
        raise EgocacheError(f"{path}: can't tell which tiers are speakers. {ask}")
    for one, other in itertools.combinations(taken, 2):
        either = covered(one.spans + other.spans)
        both = covered(one.spans) + covered(other.spans) - either
        if both > SAME_SPEECH * either:
            raise EgocacheError(f"{path}: tiers {one.name!r} and {other.name!r} seem to mark the same speech. {ask}")
    left = [tier for tier in top if tier not in taken]
    and_not = f", and not {_names(left)}" if left else ""
    log.warning(
        f"{path}: took the tiers {_names(taken)} for speakers{and_not}; the manifest's `tiers` column can say otherwise"
    )
    return taken


def _names(tiers: Sequence[Tier]) -> str:
    return ", ".join(tier.name for tier in tiers)
