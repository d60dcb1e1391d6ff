"""Takes media as it arrives, and gives a decision every 200 ms."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch

import egocache
from egocache import Cutoff, choose_device
from egocache.channels import SIDES, Channel
from egocache.constants import SAMPLE_RATE
from heads.labels.events import DEFAULT_RECALL
from heads.live.agent import Agent, refuse_signals
from heads.live.decision import Decision
from heads.live.hearing import ChannelOption, Hearing
from heads.live.history import RecentCutoffs, latest_batch
from heads.live.replay import ReplayedHead, can_replay
from heads.live.seeing import Seeing
from heads.live.voices import ONE_MICROPHONE
from heads.models.recurrent import Carried
from heads.notices import log
from heads.runs.run import Run

Time = float | Fraction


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
        encoders = {"audio_encoder": audio_encoder, "visual_encoder": visual_encoder}
        self._seeing = seeing
        self._hearing = hearing
        self._stream_sets = partial(agent.stream_sets, weights, adapter, encoders)
        self._open_features = partial(
            egocache.LiveFeatures,
            rate=rate,
            channels=channels,
            pcm=pcm,
            picture=picture,
            cut_banner=seeing.cut_banner,
            face_model=face_model,
            execution=egocache.Execution(devices=[str(self._device)]),
        )
        self._carried = Carried()
        self._replayed = ReplayedHead(agent.head) if can_replay(agent.head, self._device) else None
        self._zero: Time = 0
        self._is_undecided = agent.reads_only_voices and channels is None  # until sound shows how many channels it has
        self._open(hearing.has_one_microphone(channels or SIDES))

    def _open(self, one_microphone: bool) -> None:
        """Load the models that make the run's streams."""
        agent = self._agent
        sets = self._stream_sets(one_microphone)
        self._one_microphone = one_microphone
        if one_microphone:
            log.warning(ONE_MICROPHONE)
        self._recent = {
            suffix: RecentCutoffs(agent.settings, agent.shapes, bool(suffix), boxes_by=self._seeing.tracker_of(suffix))
            for suffix in sets
        }
        self._features: list[egocache.LiveFeatures] = []
        self._suffixes: list[str] = []  # of the set that each of those makes streams of
        self._boxed: list[egocache.LiveFeatures] = []  # those that take the caller's boxes
        for suffix, stream_set in sets.items():
            box_source = self._seeing.boxes_of(suffix)
            for names in stream_set.by_channel(suffix, self._hearing):
                features = self._open_features(
                    stream_set.streams,
                    only=names,
                    channel=partial(_channel_of, self._hearing, names[0] + suffix),
                    boxes=box_source == "given",
                    faces=box_source == "detected",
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
        if self._is_undecided:
            self._open_for(samples)
        cutoffs = [features.add_sound(samples, time, skip=skip) for features in self._features]
        self._is_undecided = False
        return self._decide(cutoffs)

    def _open_for(self, samples: np.ndarray | bytes | bytearray | memoryview) -> None:
        """The first sound says whether there is one microphone. Bytes are one channel unless `channels` was given."""
        is_mono = not isinstance(samples, np.ndarray) or samples.shape[1:] in ((), (1,))
        one_microphone = self._hearing.has_one_microphone(1 if is_mono else SIDES)
        if one_microphone != self._one_microphone:
            self._open(one_microphone)
            self.reset(self._zero)

    def wait_until(self, time: Time, *, skip: bool = False) -> list[Decision]:
        """Move the clock on where there is no sound."""
        decisions = self._decide([features.wait_until(time, skip=skip) for features in self._features])
        if decisions:
            self._is_undecided = False
        return decisions

    def reset(self, time: Time = 0) -> None:
        """Start a new recording, whose zero is at this time. A gap of over a second does so by itself."""
        for features in self._features:
            features.reset(time)
        self._zero = time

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
                decisions.append(self._agent.decide(cutoff.number, cutoff.time, forecast, self._one_microphone))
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
