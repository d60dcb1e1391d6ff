"""The lanes under the picture. They stand still while t crosses them, and then turn like a page."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from PIL import Image

from egocache import plan
from egocache.channels import channel_numbers
from egocache.plan import HORIZONS
from egocache.viewing import canvas as look
from egocache.viewing.canvas import FAINT, INK, MARGIN, PANEL, PAPER, WIDTH, Canvas, Colour, mix, width_of
from egocache.viewing.people import Lane, People, Sighting
from egocache.viewing.playback import Playback
from egocache.viewing.scene import Forecasts, Scene

LEFT = 144
RIGHT = WIDTH - MARGIN
PAGE_STEPS = 10 * plan.STEPS_PER_SECOND  # how far t moves on one page
MIN_PAST = 4 * plan.STEPS_PER_SECOND
BANDS = 22  # pixels above the lanes
AXIS = 24  # below them
GAP = 3  # between them
MAX_SOUND_ROWS = 8
ACTIONS = {"enter": (46, 196, 146), "yield": (240, 128, 96), "listen": FAINT}
CURVES = {"others": look.OTHERS, "wearer": look.WEARER, "speech": INK}
SLOT_STEPS = plan.STEPS_PER_SECOND / plan.SLOTS_PER_SECOND


def page_of(scene: Scene, steps: range, cutoff: int) -> range:
    """The steps in sight at a cutoff of a film of `steps`. They include its whole window and all its horizons."""
    past = max(scene.lookback, MIN_PAST)
    lead = PAGE_STEPS // 2 if len(steps) == 1 else 0
    origin = max(0, steps.start - past - lead)
    start = origin + max(0, cutoff - origin - past) // PAGE_STEPS * PAGE_STEPS
    return range(start, start + past + PAGE_STEPS + HORIZONS)


class Row(NamedTuple):
    name: str
    colour: Colour
    height: int
    paint: Callable[[Canvas, int, int, int], None]  # takes the lane's top and bottom, and the cutoff
    mark: str = ""


class Timeline:
    def __init__(self, scene: Scene, playback: Playback, people: People, forecasts: Forecasts, top: int) -> None:
        self._scene = scene
        self._playback = playback
        self._people = people
        self._forecasts = forecasts
        self._page = range(1)
        self._thumbnails: dict[int, Image.Image] = {}
        rows = []
        if scene.frame_size:
            rows.append(Row("frames", FAINT, 30, self._frames))
        if scene.frame_size and not people.tied:
            rows.append(Row("tracks in view", FAINT, 14, self._tracks))
        channels = channel_numbers(scene.stored.channel) if scene.has_sound else ()
        if len(channels) > 1:  # a row each, so that a wrong order shows against the speech below
            for place, number in enumerate(channels[:MAX_SOUND_ROWS]):
                rows.append(Row(f"channel {number}", FAINT, 32, partial(self._sound, place=place)))
        elif scene.media:
            rows.append(Row("sound", FAINT, 56 if scene.has_sound else 20, self._sound))
        rows += map(self._speech_row, people.lanes)
        if not people.lanes:
            words = "Nobody speaks here." if scene.stored.labelled else "This recording has no speech labels."
            rows.append(Row("speech", FAINT, 20, lambda on, y, *_: _remark(on, y, words)))
        if forecasts.scores is not None:
            rows.append(Row("forecast", FAINT, 56, self._curves))
        if forecasts.actions is not None:
            rows.append(Row("action", FAINT, 20, self._actions))
        edges = np.cumsum([top + BANDS, *(row.height + GAP for row in rows)]).tolist()
        self.rows = list(zip(rows, edges, strict=False))
        self.top = edges[0]
        self.bottom = edges[-1] - GAP

    def x(self, step: float) -> int:
        share = (step - self._page.start) / len(self._page)
        return round(LEFT + (RIGHT - LEFT) * min(1, max(0, share)))

    def paint(self, on: Canvas, page: range, cutoff: int) -> None:
        if page != self._page:
            self._page = page
            self._thumbnails = {}
        reach = self._scene.reach(cutoff)
        now = self.x(cutoff)
        ahead = range(cutoff, cutoff + HORIZONS if cutoff else 0)
        seconds = self._scene.local_seconds
        bands = (
            ("window", reach.window, look.WINDOW),
            (f"last {seconds} s" if seconds else "all so far", reach.recent, look.RECENT),
            ("horizons", ahead, look.AHEAD),
        )
        end = self.x(self._scene.stored.cutoffs)
        for row, top in self.rows:
            middle = top + row.height / 2
            room = LEFT - MARGIN - 6
            if row.mark:
                room -= width_of(row.mark, 10, bold=True) + 14
            after = on.text(MARGIN, middle, row.name, row.colour, room=room)
            if row.mark:
                on.tag(after + 4, middle, row.mark, row.colour, 10)
            on.fill((LEFT, top, end, top + row.height), PANEL)
        for name, steps, colour in bands:
            left = self.x(max(steps.start, page.start))
            right = self.x(steps.stop)
            on.fill((left, self.top, right, self.bottom), colour, 0.14)
            on.fill((left, self.top - BANDS + 2, right, self.top - GAP), mix(colour, PAPER, 0.85))
            covered = self.x(reach.recent.start) if steps is reach.window and reach.recent else right
            if covered - left >= width_of(name, 10):
                on.text((left + covered) / 2, self.top - 12, name, PAPER, 10, align=0.5)
        for step in ahead[1:]:
            on.fill((self.x(step), self.top, self.x(step) + 1, self.bottom), look.AHEAD, 0.14)
        for row, top in self.rows:
            row.paint(on, top, top + row.height, cutoff)
        on.fill((now - 1, self.top - BANDS, now + 1, self.bottom + 4), INK)
        self._axis(on, now, end)

    def _axis(self, on: Canvas, now: int, end: int) -> None:
        on.text(MARGIN, self.bottom + 14, "seconds", FAINT, 11)
        for step in self._page:
            if step % plan.STEPS_PER_SECOND == 0 and step <= self._scene.stored.cutoffs:
                x = self.x(step)
                starts_block = step % plan.BLOCK_STEPS == 0
                tick = 5 if starts_block else 3
                on.fill((x, self.bottom, x + 1, self.bottom + tick), FAINT)
                if starts_block and abs(x - now) > 22:
                    on.text(x, self.bottom + 14, f"{step // plan.STEPS_PER_SECOND}", FAINT, 11, align=0.5)
        on.text(now, self.bottom + 14, "t", INK, 12, bold=True, align=0.5)

    def _slots(self, cutoff: int) -> range:
        return range(plan.count_slots(self._page.start), plan.count_slots(cutoff))

    def _span(self, slot: int, cutoff: int) -> tuple[int, int]:
        return self.x(slot * SLOT_STEPS), self.x(min(cutoff, (slot + 1) * SLOT_STEPS))

    def _boxed(self, cutoff: int) -> dict[int, list[Sighting]]:
        """Who is in view in each slot so far. The boxes of an invalid slot are not used."""
        valid = (slot for slot in self._slots(cutoff) if slot in self._playback.frames)
        return {slot: self._people.in_view[slot] for slot in valid if slot in self._people.in_view}

    def _frames(self, on: Canvas, top: int, bottom: int, cutoff: int) -> None:
        """Each slot's frame starts at the slot's time, and is squeezed to fit."""
        used = self._scene.reach(cutoff).slots
        for slot in self._slots(cutoff):
            left, right = self._span(slot, cutoff)
            frame = self._playback.frames.get(slot)
            if frame is None:
                on.hatch((left, top, right, bottom))
                continue
            if slot not in self._thumbnails:
                self._thumbnails[slot] = frame.resize((self.x((slot + 1) * SLOT_STEPS) - left - 1, bottom - top))
            on.image.paste(self._thumbnails[slot].crop((0, 0, right - left - 1, bottom - top)), (left, top))
            if self._scene.seer and slot not in used:
                on.fill((left, top, right, bottom), PAPER, 0.6)

    def _tracks(self, on: Canvas, top: int, bottom: int, cutoff: int) -> None:
        for slot, seen in self._boxed(cutoff).items():
            on.text(self.x(slot * SLOT_STEPS) + 2, (top + bottom) / 2, str(len(seen)), look.TRACK, 10)

    def _sound(self, on: Canvas, top: int, bottom: int, cutoff: int, place: int = 0) -> None:
        """The scale is fixed, so that nothing after t changes it. It is a cube root, so that quiet speech shows."""
        if not self._scene.has_sound:
            _remark(on, top, "This recording has no sound.")
            return
        reach = self._scene.reach(cutoff)
        middle = (top + bottom) // 2
        half = (bottom - top) / 2 - 1
        for step in range(self._page.start, cutoff):
            left = self.x(step)
            right = self.x(step + 1)
            samples = self._playback.sound.get(step)
            if samples is None:
                on.hatch((left, top, right, bottom))
                continue
            colour = INK if step in reach.sound or not self._scene.hears else mix(FAINT, PANEL, 0.7)
            column_starts = np.arange(right - left) * len(samples) // (right - left)
            peaks = np.maximum.reduceat(np.abs(samples[:, place]), column_starts)
            heights = (np.cbrt(peaks.clip(0, 1)) * half).astype(int)
            for x, height in enumerate(heights.tolist(), left):
                on.draw.line((x, middle - height, x, middle + height), colour)

    def _speech_row(self, lane: Lane) -> Row:
        def paint(on: Canvas, top: int, bottom: int, cutoff: int) -> None:
            for start, stop in lane.spans:
                if start < self._page.stop and stop > self._page.start:
                    left = self.x(start)
                    now = self.x(cutoff)
                    right = max(left + 1, self.x(stop))
                    on.fill((left, top + 3, right, bottom - 5), mix(lane.colour, PANEL, 0.45))
                    on.fill((left, top + 3, min(right, now), bottom - 5), lane.colour)
            for slot, seen in self._boxed(cutoff).items():
                if any(sighting.person == lane.person for sighting in seen):
                    left, right = self._span(slot, cutoff)
                    on.fill((left, bottom - 2, right, bottom), lane.colour, 0.8)

        worn = lane.person is not None and lane.person == self._scene.stored.wearer
        return Row(lane.name, lane.colour, 20, paint, mark="wearer" if worn else "")

    def _curves(self, on: Canvas, top: int, bottom: int, cutoff: int) -> None:
        """Each score is drawn over the step that it is about: the first horizon of past cutoffs, and all of t's."""
        scores = self._forecasts.scores
        first = max(1, self._page.start)
        if scores is None or not cutoff:
            return
        for name, colour in CURVES.items():
            if name not in scores:
                continue
            shown = np.concatenate([scores[name][first - 1 : cutoff - 1, 0], scores[name][cutoff - 1]])
            heights = (bottom - 2 - shown * (bottom - top - 4)).tolist()
            points = [(self.x(step + side), round(y)) for step, y in enumerate(heights, first) for side in (0, 1)]
            on.draw.polygon([(points[0][0], bottom - 1), *points, (points[-1][0], bottom - 1)], (*colour, 40))
            on.draw.line(points, colour, 2)
        for y, value in ((top + 5, "1"), (bottom - 5, "0")):
            on.text(LEFT - 4, y, value, FAINT, 9, align=1)

    def _actions(self, on: Canvas, top: int, bottom: int, cutoff: int) -> None:
        actions = self._forecasts.actions
        for step in range(max(1, self._page.start), cutoff + 1):
            action = None if actions is None else actions[step - 1]
            if action:
                inset = (bottom - top) // 2 - 1 if action == "listen" else 3
                on.fill((self.x(step), top + inset, self.x(step + 1), bottom - inset), ACTIONS.get(action, INK))


def _remark(on: Canvas, top: int, words: str) -> None:
    on.text(LEFT + 6, top + 10, words, FAINT, 11)
