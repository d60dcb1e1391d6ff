"""Transcribers' marks for what is not speech, such as [noise], <%> and (laughs)."""

import re
from collections import Counter

from egocache.datasets.text import Table
from egocache.errors import log
from egocache.terminal.wording import some_of

SILENCE = {
    "sil",
    "<sil>",
    "silent",
    "silence",
    "!sil",
    "sp",
    "pau",
    "<p:>",
    "#",
    "_",
}  # as Praat and forced aligners mark it
BARE_MARKS = {*SILENCE, "pause", "♪", "noise", "laughter", "nonspeech", "non-speech", "non_speech", "no speech"}
SOUND = re.compile(
    r"sil|silen(t|ce)|non?[ -]?(speech|talking|audio|sound|voice)|noises?|music|applause|laughter"
    r"|static|breath(e|es|s|ing)?|(in|ex)hal(es?|ing)"
    r"|(laugh|cough|sigh|sniff|gasp|groan|yawn|click|smack|beep)(s|ing)?|(paus|sneez|chuckl|giggl)(es?|ing)|throat"
    r"|(slam|knock|ring|bark|rustl)(e?s|m?ing)"
)
# Marks for speech that was not written down.
UNWRITTEN = re.compile(
    r"(unin|inaud|indist|indisc|unclear|incompr|unverst|mumbl|whisper|overlap|redact|anonym|hesitat)\w*"
    r"|(speak|talk)(s|ing)?|speech|spoken|cross ?talk|foreign|unsure|unk|unknown|oov|spn|usb|name|filler|fp|na|x+"
)
# Enough of the commonest replies to tell a transcript from marks or names.
REPLY = re.compile(
    r"y(es|eah|ep|up|a)|no(pe)?|ok(ay)?|right|sure|so|well|and|but|hi|hello|hey|bye|thanks?|you|good|fine|great|wow"
    r"|what|why|really|exactly|true|maybe|sorry|please|the|it|m+|m*h+m+|u+[hm]+|[aeo]+h+|erm?|huh"
    r"|ja|nein|nee|genau|oui|non|ouais|s[iíì]|vale|sim|não"
)
MARK = re.compile(r"\[[^\[\]]*\]|【[^【】]*】|<[^<>]*>|\{[^{}]*\}|&=\S+|\({1,2}[^()]*\){1,2}|\*[^*]+\*")
TIMED_PAUSE = re.compile(r"\(\d*[.,-]+\d*\)")
WORD = re.compile(r"[^\W_]+")


def is_not_speech(text: str) -> bool:
    """Whether the text holds marks of silence or other sounds, and nothing else. An empty text holds none."""
    text = text.strip().casefold()
    if text in BARE_MARKS:
        return True
    marks = MARK.findall(text)
    return bool(marks) and not WORD.search(MARK.sub("", text)) and not any(map(_stands_for_speech, marks))


def _stands_for_speech(mark: str) -> bool:
    words = WORD.findall(mark)
    if SOUND.fullmatch(" ".join(words)) or TIMED_PAUSE.fullmatch(mark):
        return False
    if "?" in mark or any(map(UNWRITTEN.fullmatch, words)):
        return True
    if any(map(SOUND.fullmatch, words)):
        return False
    # Round brackets also hold doubtful words, stars stressed ones, and square brackets overlapping ones.
    return mark[0] in "(*" or any(map(REPLY.fullmatch, words))


def is_nobody(speaker: str) -> bool:
    """Whether a mark stands where a speaker's name should. Brackets alone don't show that, and Sil is a name."""
    words = " ".join(WORD.findall(speaker.casefold()))
    if not words:
        return bool(MARK.fullmatch(speaker)) and is_not_speech(speaker)
    return speaker != "Sil" and bool(SOUND.fullmatch(words))


def note_marks(path: Table, marks: Counter[str]) -> None:
    """Say what was left out, since no list of marks is complete."""
    listed = [f"{mark[:40]!r} ({count})" for mark, count in marks.most_common() if mark.casefold() not in SILENCE]
    if listed:
        log.warning(f"{path}: these marks don't count as speech: {some_of(listed)}")
