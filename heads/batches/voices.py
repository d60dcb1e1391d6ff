"""Lets a timing head read the `voices` stream, wherever a cache has that, in place of the speech labels."""

from collections.abc import Iterable

import numpy as np

from egocache import CachedRecording, EgocacheError, Speech
from egocache.constants import UNKNOWN_PERSON
from heads.batches.paths import CachePaths, open_local
from heads.settings import Settings

VOICES = "voices"  # the encoder's name


def suited_to_voices(settings: Settings, paths: CachePaths) -> Settings:
    """The settings, with the source of the head's timing that these caches offer."""
    if not settings.row.can_hear:
        return settings
    stream = open_local(paths.holding("audio")).streams.get("audio")
    return settings.hearing(bool(stream and stream.has_sides))


def heard_shares(source: CachedRecording, is_swapped: bool) -> np.ndarray:
    """[bins, 2], for the wearer and for anyone else. All that a single microphone hears is given to the others."""
    shares = source.read("audio")
    if shares.shape[1] == 1:
        return np.pad(shares, [(0, 0), (1, 0)])
    return shares[:, ::-1] if is_swapped else shares


def require_sides(name: str, speech: Iterable[Speech], wearer: int | None, rule: str) -> None:
    """Refuse wearers for whom the stream has no row. It has the labelled one's, and so that of a sole partner."""
    if wearer is None:
        raise EgocacheError(
            f"{name} has no wearer, so nothing says whose voice its first channel holds. "
            "Name that speaker in the manifest's wearer column"
        )
    others = {said.person for said in speech} - {wearer}
    if rule == "each" and others and (len(others) > 1 or UNKNOWN_PERSON in others):
        raise EgocacheError(
            f"--wearer each: the voices stream of {name} tells only its own wearer from all the others. "
            "Give each wearer a row of the manifest, with their channel first, and use --wearer labelled"
        )
