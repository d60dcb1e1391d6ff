"""Whether a tier's texts are the names of those who speak, and not one speaker's words or codes."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from enum import Enum, auto

from egocache.datasets.manifest.marks import REPLY, WORD
from egocache.datasets.text import as_person

MAX_DOUBTFUL_NAMES = 20  # with more, and no other sign, the texts are words
FEW_PEOPLE = 4  # so few may each speak only once
SPEAKER_TIER = re.compile(
    r"(speaker|spkr?|talker|participant|sprecher|locuteur|hablante)s?([ _-]?(id|name|label|turn)s?)?"
    r"|who([ _-]speaks)?|diari[sz]ation",
    re.IGNORECASE,
)
TURN_TIER = re.compile(r"turns?|floor|names?|persons?|people", re.IGNORECASE)
NAME = re.compile(r"((Dr|Mr|Mrs|Ms|Prof)\. )?\w[\w'-]*( [^\Wa-z][\w'-]*\.?){0,2}")
PERSON = re.compile(
    r"(speaker|spkr?|talker|participant|person)[ _-]?(\d+|[a-z])"
    r"|doctor|patient|interviewer|interviewee|teacher|student|mother|father|parent|child|agent|customer|wearer",
    re.IGNORECASE,
)
CODE = re.compile(
    r"speech|sounding|voiced?|turn|ipu|utterance|backchannel|bc|question|answer|response|statement|hold|shift|gap"
    r"|x+|request|\w{4,}(ing|tion|ment)"
)
UNKNOWN = re.compile(r"\W*|\W*(unknown|unk|both|all|overlap|crosstalk)\W*|[\[<(].*[\]>)]", re.IGNORECASE)
JOINER = re.compile(r"\s*[+&/,;|]\s*| and ")


class Texts(Enum):
    NAMES = auto()
    MAYBE_NAMES = auto()
    OTHER = auto()


def people_in(text: str) -> list[str]:
    """Who a text names, as in "Ann", "Ann+Bo" or "Ann: hello". The list is empty if the speaker is unknown."""
    if UNKNOWN.fullmatch(text):
        return []
    names = text.partition(": ")[0].removesuffix(":")
    return list(filter(None, map(as_person, JOINER.split(names))))


def count_people(texts: Iterable[str]) -> Counter[str]:
    return Counter(name for text in texts for name in people_in(text))


def is_named_for_turns(tier: str) -> bool:
    return bool(SPEAKER_TIER.fullmatch(tier) or TURN_TIER.fullmatch(tier))


def judge_texts(tier: str, texts: Sequence[str], is_alone: bool) -> Texts:
    """`is_alone` says that the recording has no other tier of speech. Beside others, a tier is likely a person's."""
    people = count_people(texts)
    names = [name for name in people if _could_be_name(name)]
    if 2 * len(names) <= len(people):
        return Texts.OTHER
    are_all_names = len(names) == len(people)
    are_capitalised = not any(name.islower() for name in names)
    if len(people) == 1:
        is_monologue = is_alone and SPEAKER_TIER.fullmatch(tier) and names[0].istitle()
        return Texts.NAMES if is_monologue else Texts.OTHER
    are_like_names = all(name.istitle() or PERSON.fullmatch(name) for name in names)
    are_many = len(people) > min(MAX_DOUBTFUL_NAMES, max(FEW_PEOPLE, people.total() / 2))
    if is_named_for_turns(tier) and (are_like_names or not are_many):
        is_sure = are_all_names and (are_like_names or SPEAKER_TIER.fullmatch(tier))
        return Texts.NAMES if is_sure else Texts.MAYBE_NAMES
    if SPEAKER_TIER.fullmatch(tier) and are_all_names and 2 * len(people) <= people.total():
        return Texts.MAYBE_NAMES
    if not is_alone:
        return Texts.OTHER
    if all(map(PERSON.fullmatch, people)):
        return Texts.NAMES
    repeats = people.total() > len(people)
    are_numbers = all(map(str.isdigit, names))
    if len(people) <= MAX_DOUBTFUL_NAMES and (repeats or (are_capitalised and not are_numbers)):
        return Texts.MAYBE_NAMES
    return Texts.OTHER


def _could_be_name(text: str) -> bool:
    if PERSON.fullmatch(text) or (len(text) == 1 and text.isupper()):
        return True
    words = WORD.findall(text.casefold())
    return bool(NAME.fullmatch(text)) and not all(REPLY.fullmatch(word) or CODE.fullmatch(word) for word in words)
