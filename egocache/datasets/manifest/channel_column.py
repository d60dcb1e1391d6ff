"""A manifest's `channel` column, which chooses one channel or several for each row."""

import re
from collections.abc import Sequence
from itertools import pairwise

from egocache.channels import Channel, as_channel, as_typed, count_channels, name_channel
from egocache.datasets.manifest.paths import MEDIA
from egocache.datasets.text import WHOLE_NUMBER, Row
from egocache.errors import EgocacheError, log

# What a spreadsheet makes of "1,2" where it takes that for a decimal, and of "1-2" or "1/2", which it takes for dates.
MANGLED = re.compile(r"\d+\.\d+|\d+([-/.]\w+){2}.*|\d+[-/. ]+[a-z]{3,}\.?|[a-z]{3,}[-/. ]\d+", re.IGNORECASE)
CHANNEL_NUMBER = re.compile(r"[1-9]\d?")
HOLD_NUMBERS = ("track", "wearer", "length", "rotate")  # a small number is usual there, and is checked


def channel_of(row: Row, default: Channel) -> Channel:
    """The row's own choice wins over the one that was given for the whole manifest."""
    text = row.get("channel")
    if not text:
        return default
    _refuse_spilt_list(row)
    whole = WHOLE_NUMBER.fullmatch(text)
    if not whole and MANGLED.fullmatch(text):
        raise EgocacheError(
            f"{row.where}: channel is {text!r:.40}, as if a spreadsheet had made a decimal or a date of a list. "
            "Write several channels as 1|2, which it leaves alone"
        )
    return as_channel(whole[1] if whole else text, f"{row.where}: channel")


def _refuse_spilt_list(row: Row) -> None:
    """A bare 1,2 pushes the later cells along, which nothing else shows if the last of them is empty."""
    pair = _possible_pair(row)
    if pair and row.is_overlong:
        raise EgocacheError(
            f"{row.where}: has more cells than the header, so {','.join(pair)} may be two channels. If it is, write "
            f"{'|'.join(pair)}. If not, delete the empty cells at the end of the line"
        )


def _note_spilt_lists(rows: Sequence[Row]) -> None:
    """In a short row, a bare 1,2 makes a valid row of another meaning. So only all the rows together can hint at it."""
    choosing = [row for row in rows if row.get("channel")]
    pairs = [_possible_pair(row) for row in choosing]
    if not (pairs and all(pairs)) or _next_column(choosing[0]) in HOLD_NUMBERS:
        return
    row = choosing[0]
    first, second = pairs[0]
    log.warning(
        f"{row.where}: is read as channel {first}, with {second} as its {_next_column(row) or 'next cell'}. "
        f"If you meant two channels, write {first}|{second}"
    )


def _possible_pair(row: Row) -> tuple[str, ...]:
    """The row's channel and the cell after it, if those could be two channels."""
    pair = row.get("channel"), row.get(_next_column(row))
    return pair if all(map(CHANNEL_NUMBER.fullmatch, pair)) and pair[0] != pair[1] else ()


def _next_column(row: Row) -> str:
    return dict(pairwise(row.header)).get("channel", "")


def check_channels(path: object, rows: Sequence[Row], default: Channel) -> str | None:
    """A stream has one width, so every row with media must give as many channels. No media is opened to tell.

    An encoder with sides takes any number from two up. So where all rows have several, the refusal is only returned.
    """
    chosen = [(row, channel_of(row, default)) for row in rows if any(map(row.get, MEDIA))]
    if default and chosen and all(channel != default for _, channel in chosen):
        log.warning(f"{path}: --channel {as_typed(default)} is not used, because every row chooses its own `channel`")
    _note_spilt_lists(rows)
    uneven = None
    for row, channel in chosen[1:]:
        first_row, first_channel = chosen[0]
        counts = {count_channels(channel), count_channels(first_channel)}
        if len(counts) == 1:
            continue
        refusal = (
            f"{row.where}: chooses {name_channel(channel)}, but {first_row.where} chooses "
            f"{name_channel(first_channel)}. Every row must choose the same number of channels, in its `channel` "
            "cell or else by --channel"
        )
        if 1 in counts:
            raise EgocacheError(refusal)
        uneven = uneven or refusal
    return uneven
