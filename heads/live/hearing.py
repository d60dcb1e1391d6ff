"""Chooses the audio track and the channels of new media, so that a head hears what it heard in its run."""

from collections.abc import Sequence
from numbers import Integral
from typing import Literal

from egocache import EgocacheError, counted
from heads.batches.inputs import UNKNOWN
from heads.notices import log
from heads.runs.input_changes import heard_apart, name_channels, name_tracks
from heads.runs.run import Run

MEAN = "mean"
ASK_FOR_CHANNEL = f"choose with --channel N or --channel {MEAN}"


class Hearing:
    """`channel` and `track` are the user's own choices, which override the run's. `where` names the media."""

    def __init__(self, run: Run, where: object, channel: int | str | None, track: int | None = None) -> None:
        if channel not in (None, MEAN) and not (isinstance(channel, Integral) and channel >= 1):
            raise EgocacheError(f"--channel {channel}: give a whole number from 1, or {MEAN}")
        if track is not None and not (isinstance(track, Integral) and track >= 1):
            raise EgocacheError(f"--track {track}: give a whole number from 1")
        self._run = run.path
        self._where = where
        self._channel = channel
        self._track = track
        self._inputs = run.record.inputs

    def of_stream(self, stream: str) -> object:
        """What a stream listens for. Streams with equal values get the same channel of any media."""
        heard = self._inputs["heard"].get(stream)
        if heard is None:
            return None
        return self._channel or tuple(heard)

    def choose(self, tracks: Sequence[int]) -> tuple[int | None, int | Literal["all"] | None]:
        """The track and the channel that a `LiveSource` is to give, which is all of them if the streams differ."""
        track = self._track_among(tracks)
        count = tracks[track - 1] if track else 0
        channels = set(self.channels_among(count).values())
        if len(channels) > 1:
            return track, "all"
        return track, next(iter(channels), None)

    def _track_among(self, tracks: Sequence[int]) -> int | None:
        """The track to hear, given how many channels each of the media's tracks has. None if it has no sound."""
        heard = self._inputs["tracks"] or [1]
        if self._track is not None:
            if self._track > len(tracks):
                found = counted(len(tracks), "audio track")
                raise EgocacheError(f"{self._where}: has {found}, so no track {self._track}")
            return self._track
        if not tracks:
            self._allow_silence()
            return None
        if not self._inputs["heard"]:
            return 1
        if len(tracks) == 1 and (1 in heard or UNKNOWN in heard or tracks[0] == 1):
            return 1
        if len(heard) == 1 and isinstance(heard[0], int) and heard[0] <= len(tracks):
            return heard[0]
        past = "doesn't record which one it heard" if UNKNOWN in heard else f"heard {name_tracks(heard)}"
        found = counted(len(tracks), "audio track")
        raise EgocacheError(f"{self._where}: has {found}, and {self._run} {past}; choose with --track N")

    def channels_among(self, count: int) -> dict[str, int | None]:
        """The channel for each stream that hears, in sound that has this many. None is the mean of them all."""
        if isinstance(self._channel, Integral) and self._channel > count:
            raise EgocacheError(f"{self._where}: has {counted(count, 'channel')}, so no channel {self._channel}")
        return {stream: self._channel_for(stream, count) for stream in self._inputs["heard"]}

    def _channel_for(self, stream: str, count: int) -> int | None:
        if self._channel is not None:
            return None if isinstance(self._channel, str) else self._channel
        heard = self._inputs["heard"][stream] or [None]
        mono_will_do = not heard_apart(self._inputs) or set(heard) <= {None, 1, UNKNOWN}
        if count == 0 or (count == 1 and mono_will_do):
            return None
        if len(heard) == 1 and not isinstance(heard[0], str) and (heard[0] or 1) <= count:
            return heard[0]
        if UNKNOWN in heard:
            past = f"{self._run} doesn't record which it heard"
        elif len(heard) > 1:
            past = f"the recordings of {self._run} used {name_channels(heard)}"
        else:
            past = f"the {stream} stream of {self._run} heard {name_channels(heard)}"
        raise EgocacheError(f"{self._where}: has {counted(count, 'channel')}, and {past}; {ASK_FOR_CHANNEL}")

    def _allow_silence(self) -> None:
        """Missing sound is masked, as in a cache. That can't stand in for a channel or a track that a run chose."""
        if not any(self._inputs["heard"].values()):
            return
        advice = (
            "If the sound is in a file of its own, give that to `heads predict` as --audio, or join the two files for "
            "`heads live`"
        )
        tracks = self._inputs["tracks"]
        channels = {channel for heard in self._inputs["heard"].values() for channel in heard}
        chosen_channels = sorted(channels - {None, UNKNOWN}, key=str)
        chosen_tracks = set(tracks) - {1, UNKNOWN}
        if self._channel is None and (chosen_channels or chosen_tracks):
            past = name_channels(chosen_channels) if chosen_channels else name_tracks(tracks)
            raise EgocacheError(
                f"{self._where}: has no sound, and {self._run} heard {past}. {advice}. To forecast without sound, "
                f"give --channel {MEAN}"
            )
        log.warning(f"the media has no sound, so {self._run} forecasts without it. {advice}")
