"""Takes media as it arrives, and gives a decision every 200 ms."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch

import egocache
from egocache import Cutoff, choose_device
from egocache.channels import Channel
from egocache.constants import SAMPLE_RATE
from heads.labels.events import DEFAULT_RECALL
from heads.labels.targets import WEARER
from heads.live.agent import Agent, refuse_signals
from heads.live.hearing import ChannelOption, Hearing
from heads.live.history import RecentCutoffs, latest_batch
from heads.live.replay import ReplayedHead, can_replay
from heads.live.seeing import Seeing
from heads.models.recurrent import Carried
from heads.runs.run import Run

Time = float | Fraction


@dataclass(frozen=True)
class Decision:
    """The forecast and the action at one cutoff."""

    time: float  # of the cutoff, on the caller's clock
    forecast: np.ndarray  # [10 horizons, 3]: background, wearer and others
    action: str | None  # "listen", "enter" or "yield"; None unless the run is calibrated


class Live:
    """Runs a head on live media. Add each moment's frames and boxes before its sound. Times are in seconds."""

    def __init__(
        self,
        run: Run | str | Path,
        *,
        rate: int = SAMPLE_RATE,
        channels: int | None = None,
        channel: ChannelOption = None,
        pcm: str = "int16",
        picture: tuple[int, int] | None = None,
        cut_banner: bool | None = None,
        boxes: bool = False,
        faces: bool | None = None,
        face_model: str | Path | None = None,
        seed: int | None = None,
        recall: int = DEFAULT_RECALL,
        weights: str | Path | None = None,
        adapter: str | Path | None = None,
        fusion: object = None,
        audio_encoder: object = None,
        visual_encoder: object = None,
        device: str | None = None,
    ) -> None:
        """`picture` is the frames' height and width; leave it out for sound alone.

        Sound given as bytes has `channels` interleaved, in the format `pcm`. The head hears and sees as it did in its
        run. To override that, `channel` picks one channel, counted from 1, or several in order, or their "mean".
        `cut_banner` cuts EasyCom's banner from the frames, and `faces` tracks the people, in place of `boxes`.
        `fusion` and the encoders name your own code, if the run was made with any. Give several encoders as a list.
        """
        self._device = choose_device(device)
        agent = Agent(run, fusion, seed, recall, self._device)
        refuse_signals(agent.run)
        self._agent = agent
        seeing = Seeing(agent.run, picture, cut_banner, boxes, faces, face_model)
        hearing = Hearing(agent.run, "the sound", channel)
        if channels:
            hearing.channels_among(channels)  # so that a mistake doesn't wait for the models
        sets = agent.stream_sets(weights, adapter, {"audio_encoder": audio_encoder, "visual_encoder": visual_encoder})
        execution = egocache.Execution(devices=[str(self._device)])
        self._carried = Carried()
        self._replayed = ReplayedHead(agent.head) if can_replay(agent.head, self._device) else None
        self._recent = {
            suffix: RecentCutoffs(agent.settings, agent.shapes, bool(suffix), boxes_by=seeing.tracker_of(suffix))
            for suffix in sets
        }
        self._features: list[egocache.LiveFeatures] = []
        self._suffixes: list[str] = []  # of the set that each of those makes streams of
        self._boxed: list[egocache.LiveFeatures] = []  # those that take the caller's boxes
        for suffix, stream_set in sets.items():
            box_source = seeing.boxes_of(suffix)
            for names in stream_set.by_channel(suffix, hearing):
                features = egocache.LiveFeatures(
                    stream_set.streams,
                    only=names,
                    rate=rate,
                    channels=channels,
                    channel=partial(_channel_of, hearing, names[0] + suffix),
                    pcm=pcm,
                    picture=picture,
                    cut_banner=seeing.cut_banner,
                    boxes=box_source == "given",
                    faces=box_source == "detected",
                    face_model=face_model,
                    execution=execution,
                    **stream_set.options,
                )
                self._features.append(features)
                self._suffixes.append(suffix)
                if box_source == "given":
                    self._boxed.append(features)

    @property
    def can_skip(self) -> bool:
        """Whether skipping leaves the later scores as they are. A skipped cutoff lacks only its own `global`."""
        settings = self._agent.settings
        return not settings.recurrent or settings.hold or "global" not in settings.arrays

    def add_frame(self, picture: np.ndarray | Callable[[], np.ndarray], time: Time) -> None:
        """Add upright RGB bytes [height, width, 3], or a function that is called for them only if they are needed."""
        if callable(picture):
            picture = cache(picture)  # several sets of streams may ask for it
        for features in self._features:
            features.add_frame(picture, time)

    def add_boxes(self, boxes: Mapping[Hashable, Sequence[float]], time: Time) -> None:
        """Add each person's box: x1, y1, x2 and y2 in the pixels of the frames as given."""
        for features in self._boxed or self._features:  # the others refuse them
            features.add_boxes(boxes, time)

    def add_sound(
        self, samples: np.ndarray | bytes | bytearray | memoryview, time: Time | None = None, *, skip: bool = False
    ) -> list[Decision]:
        """Add PCM bytes, cut anywhere, or an array of [samples] or [samples, channels].

        The sound starts at `time`, or else follows the last. With `skip`, decide only at block boundaries.
        """
        return self._decide([features.add_sound(samples, time, skip=skip) for features in self._features])

    def wait_until(self, time: Time, *, skip: bool = False) -> list[Decision]:
        """Move the clock on where there is no sound."""
        return self._decide([features.wait_until(time, skip=skip) for features in self._features])

    def reset(self, time: Time = 0) -> None:
        """Start a new recording, whose zero is at this time. A gap of over a second does so by itself."""
        for features in self._features:
            features.reset(time)

    @torch.inference_mode()
    def _decide(self, by_set: Iterable[Iterable[Cutoff]]) -> list[Decision]:
        head = self._agent.head
        settings = self._agent.settings
        decisions = []
        for together in zip(*by_set, strict=True):
            self._remember(together)
            cutoff = together[-1]
            if cutoff.number == 1:
                self._agent.controller.reset()
                self._carried = Carried()
            feeds_memory = settings.recurrent and self.can_skip  # such a head takes in even a skipped cutoff
            if cutoff.skipped and not feeds_memory:
                continue
            batch = latest_batch(self._recent, settings, self._agent.shapes, self._device)
            logits = self._replayed(batch) if self._replayed else head.outputs(batch, self._carried).logits
            if not cutoff.skipped:
                forecast = head.probabilities(logits)[0].cpu().numpy()
                action = self._agent.controller.act(cutoff.number, float(forecast[0, WEARER]))
                decisions.append(Decision(cutoff.time, forecast, action))
        return decisions

    def _remember(self, together: Sequence[Cutoff]) -> None:
        """Add one cutoff to each set's history. A set whose streams hear different channels comes in parts."""
        merged: dict[str, Cutoff] = {}
        for suffix, part in zip(self._suffixes, together, strict=True):
            first = merged.get(suffix, part)
            merged[suffix] = replace(first, rows={**first.rows, **part.rows})
        for suffix, recent in self._recent.items():
            recent.add(merged[suffix])


def _channel_of(hearing: Hearing, stream: str, count: int) -> Channel:
    """Every stream's channel is chosen, so that sound which one of them refuses reaches none of them."""
    return hearing.channels_among(count).get(stream)
