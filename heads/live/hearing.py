"""Chooses the audio track and the channels of new media, so that a head hears what it heard in its run."""

from collections.abc import Sequence
from numbers import Integral
from pathlib import Path
from typing import Literal

from egocache import EgocacheError, LiveSource, counted, is_one_microphone
from egocache.channels import (
    SIDES,
    Channel,
    as_channel,
    as_typed,
    channel_numbers,
    count_channels,
    count_sides,
    in_stored_order,
    no_mean_for_sides,
    require_channels,
)
from heads.batches.inputs import UNKNOWN
from heads.live.voices import reads_only_voices
from heads.notices import log
from heads.runs.folder import short_name
from heads.runs.input_changes import heard_apart, name_channels, name_tracks
from heads.runs.run import Run

MEAN = "mean"
ChannelOption = int | Sequence[int] | str | None  # from 1; several in order, also as "1,2"; or MEAN


class Hearing:
    """`channel` and `track` are the user's own choices, which override the run's. `where` names the media.

    A stream always hears as many channels as it did in the run, so `channel` is for the streams that hear that many.
    A stream with two sides, the wearer and everyone else, takes any number from two up. A run that reads
    only that stream also takes one microphone.
    """

    def __init__(self, run: Run, where: object, channel: ChannelOption, track: int | None = None) -> None:
        self._is_chosen = channel is not None
        is_mean = isinstance(channel, str) and channel == MEAN
        self._channel = None if is_mean else as_channel(channel, otherwise=f", or {MEAN}")
        if track is not None and not (isinstance(track, Integral) and track >= 1):
            raise EgocacheError(f"--track {track}: give a whole number from 1")
        self._run = short_name(run.path)
        self._where = where
        self._track = track
        self._inputs = run.record.inputs
        settings = run.record.stream_settings
        self._only_voices = reads_only_voices(run)
        if self._only_voices and not run.streams:  # it learnt from labels
            self._inputs = {**self._inputs, "heard": {"audio": []}, "tracks": []}
            settings = {"audio": {"channels": SIDES, "sides": SIDES}}
        self._counts = {stream: settings.get(stream, {}).get("channels", 1) for stream in self._inputs["heard"]}
        self._with_sides = {stream for stream in self._counts if "sides" in settings.get(stream, {})}

    def has_one_microphone(self, count: int) -> bool:
        """Whether sound of this many channels leaves a run that reads only voices with one of them."""
        if not self._only_voices:
            return False
        if self._is_chosen:
            return count_channels(self._channel) == 1
        return count == 1 or self._counts["audio"] == 1

    def examine(self, source: LiveSource, path: str | Path) -> ChannelOption:
        """The user's choice, or one channel if a file has only one microphone on those that would tell the sides."""
        heard = self.channels_among(source.channels).get("audio")
        if self._only_voices and isinstance(heard, tuple):
            if source.is_file and is_one_microphone(path, heard, source.track):
                log.warning(f"{path}: channels {as_typed(heard)} hear every voice alike, so only {heard[0]} is used")
                self._is_chosen = True
                self._channel = heard[0]
            elif not self._is_chosen:
                swapped = as_typed(heard[::-1])
                log.warning(f"channel {heard[0]} is taken for the wearer's. If it is not, give --channel {swapped}")
        return (self._channel or MEAN) if self._is_chosen else None

    def of_stream(self, stream: str) -> object:
        """What a stream listens for. Streams with equal values get the same channel of any media."""
        heard = self._inputs["heard"].get(stream)
        if heard is None:
            return None
        return self._counts[stream], self._is_overridden(stream) or tuple(heard)

    def _is_overridden(self, stream: str) -> bool:
        count = count_channels(self._channel)
        if stream in self._with_sides:
            count = count_sides(count)
        return self._is_chosen and count == self._counts[stream]

    def choose(self, tracks: Sequence[int]) -> tuple[int | None, int | Literal["all"] | None]:
        """The track and the channel that a `LiveSource` is to give, which is all of them if several are heard."""
        track = self._track_among(tracks)
        count = tracks[track - 1] if track else 0
        channels = set(self.channels_among(count).values())
        if not count or not channels:
            return track, None
        channel = channels.pop()
        return track, "all" if channels or isinstance(channel, tuple) else channel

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

    def channels_among(self, count: int) -> dict[str, Channel]:
        """The channel for each stream that hears, in sound that has this many. None is the mean of them all."""
        if self._only_voices and count == 1 and isinstance(self._channel, tuple):
            raise EgocacheError(
                f"{self._where}: has only 1 channel, which can't say who the wearer is. Leave out --channel to "
                "forecast speech against silence"
            )
        require_channels(self._channel, count, self._where)
        if self.has_one_microphone(count) and (self._is_chosen or count == 1):
            return {"audio": self._channel}
        if count and self._is_chosen and self._counts and not any(map(self._is_overridden, self._counts)):
            wanted = max(self._counts.values())
            raise EgocacheError(
                f"--channel {as_typed(self._channel) or MEAN}: {self._run} hears {counted(wanted, 'channel')}; "
                f"{_ask_for(wanted)}"
            )
        return {stream: self._channel_for(stream, count) for stream in self._inputs["heard"]}

    def _channel_for(self, stream: str, count: int) -> Channel:
        if self._is_overridden(stream):
            return self._channel
        wanted = self._counts[stream]
        if count == 0:
            return in_stored_order(wanted)
        if count < wanted:
            raise EgocacheError(
                f"{self._where}: has {counted(count, 'channel')}, and the {stream} stream of {self._run} hears "
                f"{wanted} at once, so give sound that has a channel for each"
            )
        heard = self._inputs["heard"][stream] or [in_stored_order(wanted)]
        if stream in self._with_sides and count > 1:
            if heard == [None]:
                raise no_mean_for_sides(self._where, count)
            hears_all = isinstance(heard[0], tuple) and len(heard[0]) == count
            if wanted > 1 and not hears_all:  # the run's own choice might leave somebody out
                raise EgocacheError(
                    f"{self._where}: has {count} channels; name those to hear, with the wearer's first, as in "
                    f"--channel {as_typed(in_stored_order(count))}"
                )
        mono_will_do = not heard_apart(self._inputs) or set(heard) <= {None, 1, UNKNOWN}
        if count == 1 and mono_will_do:
            return None
        if len(heard) == 1 and not isinstance(heard[0], str) and max(channel_numbers(heard[0]), default=1) <= count:
            return heard[0]
        if UNKNOWN in heard:
            past = f"{self._run} doesn't record which it heard"
        elif len(heard) > 1:
            past = f"the recordings of {self._run} used {name_channels(heard)}"
        else:
            past = f"the {stream} stream of {self._run} heard {name_channels(heard)}"
        raise EgocacheError(f"{self._where}: has {counted(count, 'channel')}, and {past}; {_ask_for(wanted)}")

    def _allow_silence(self) -> None:
        """Missing sound is masked, as in a cache. That can't stand in for a channel or a track that a run chose."""
        if self._only_voices:
            raise EgocacheError(f"{self._where}: has no sound, and {self._run} knows only when people spoke")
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
        if not self._is_chosen and (chosen_channels or chosen_tracks):
            past = name_channels(chosen_channels) if chosen_channels else name_tracks(tracks)
            raise EgocacheError(
                f"{self._where}: has no sound, and {self._run} heard {past}. {advice}. To forecast without sound, "
                f"give --channel {MEAN}"
            )
        log.warning(f"the media has no sound, so {self._run} forecasts without it. {advice}")


def _ask_for(count: int) -> str:
    if count == 1:
        return f"choose with --channel N or --channel {MEAN}"
    example = as_typed(in_stored_order(count))
    return f"choose {count} channels, as in --channel {example}, with the wearer's where the run had it"
