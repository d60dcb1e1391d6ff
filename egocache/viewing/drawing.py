"""One cutoff as a picture: a heading, the model's latest frame, the facts and forecast beside it, and the timeline."""

import textwrap

from PIL import Image

from egocache import plan
from egocache.channels import name_channel
from egocache.plan import HORIZONS
from egocache.terminal.wording import counted
from egocache.viewing import canvas as look
from egocache.viewing.canvas import FAINT, INK, MARGIN, PANEL, PAPER, WIDTH, Canvas, Rectangle, width_of
from egocache.viewing.output import Sheet
from egocache.viewing.people import People
from egocache.viewing.playback import Playback
from egocache.viewing.scene import Forecasts, Scene
from egocache.viewing.timeline import ACTIONS, AXIS, CURVES, Timeline, page_of

# These are heights in pixels.
HEADING = 48
LINE = 18
FACT = 42
SCREEN = 640, 360
SIDE = MARGIN + SCREEN[0] + MARGIN  # where the column beside the frame starts
FORECAST_HEIGHT = 186
MAX_LINES = 8  # of one caution


def _seconds(steps: int) -> str:
    return f"{steps / plan.STEPS_PER_SECOND:.1f}"


def cautions(scene: Scene, note: str) -> list[str]:
    """What anyone who is shown the picture must know about it."""
    stored = scene.stored
    said = []
    if scene.cache.synthetic:
        said.append("Synthetic data: the faces are drawn and the voices are generated.")
    if stored.labels_by:
        said.append(f"The speech labels are machine-made, by {stored.labels_by}.")
    if stored.boxes_by:
        said.append(f"The boxes are machine-made tracks that are not tied to speakers, by {stored.boxes_by}.")
    return [line for text in (*said, note) for line in _wrap(text)]


def _wrap(text: str) -> list[str]:
    for letters in range(150, 30, -10):
        lines = textwrap.wrap(text, letters, max_lines=MAX_LINES, placeholder=" …")
        if all(width_of(line) < WIDTH - 2 * MARGIN - 20 for line in lines):
            break
    return lines


class Painter:
    """Paints the cutoffs in `steps`, in order. `in_sight` are the steps of all their pages."""

    def __init__(
        self, scene: Scene, playback: Playback, steps: range, in_sight: range, forecasts: Forecasts, note: str
    ) -> None:
        self._scene = scene
        self._playback = playback
        self._steps = steps
        self._forecasts = forecasts
        self._people = People(scene, in_sight)
        lines = cautions(scene, note)
        self._top = HEADING + LINE * len(lines) + (8 if lines else 0)
        self._predicts = forecasts.scores is not None or forecasts.actions is not None
        if scene.frame_size:
            height = SCREEN[1]
        elif self._predicts:
            height = FORECAST_HEIGHT
        else:
            height = FACT
        self._bottom = self._top + height
        self.timeline = Timeline(scene, playback, self._people, forecasts, self._bottom + 14)
        self.size = WIDTH, (self.timeline.bottom + AXIS + 8) // 2 * 2  # H.264 needs even sides
        self.screen = self._place_frame()
        self._enlarged: tuple[int, Image.Image] | None = None
        self._blank = Image.new("RGB", self.size, PAPER)
        self._heading(Canvas(self._blank), lines)

    def _heading(self, on: Canvas, lines: list[str]) -> None:
        """What stays the same at every cutoff: the recording, the models and the lines of caution."""
        scene = self._scene
        after = on.text(MARGIN, 25, scene.stored.id, INK, 18, bold=True, room=420)
        models = " + ".join(dict.fromkeys(stream.backbone for stream in scene.cache.streams.values()))
        about = f"as {models} got it" if models else "labels only, with no model"
        on.text(after + 10, 27, about, FAINT, 13, room=WIDTH - 200 - after)
        for number, line in enumerate(lines):
            on.text(MARGIN, HEADING + LINE * number + 6, line, look.CAUTION, room=WIDTH - 2 * MARGIN)

    def paint(self, cutoff: int) -> Sheet:
        on = Canvas(self._blank.copy())
        page = page_of(self._scene, self._steps, cutoff)
        timeline = self.timeline
        self._playback.advance(cutoff, page.start)
        on.text(WIDTH - MARGIN, 25, f"t = {_seconds(cutoff)} s", INK, 18, bold=True, align=1)
        if self._scene.frame_size:
            self._frame(on, self._scene.latest_slot(cutoff))
        for number, (title, value) in enumerate(self._facts(cutoff)):
            across = SIDE if self._scene.frame_size else MARGIN
            down = number
            if not self._scene.frame_size and not self._predicts:
                across = MARGIN + number * (SIDE - MARGIN) // 2
                down = 0
            on.text(across, self._top + FACT * down + 7, title, FAINT, 11)
            on.text(across, self._top + FACT * down + 24, value, INK, 13, room=WIDTH - MARGIN - SIDE)
        if self._predicts:
            self._forecast(on, cutoff)
        elif self._scene.frame_size:
            self._key(on)
        timeline.paint(on, page, cutoff)
        sweep = timeline.x(cutoff), timeline.top, timeline.x(cutoff + 1), timeline.bottom
        return Sheet(on.image, self._playback.sound.get(cutoff), sweep)

    def _place_frame(self) -> Rectangle:
        height, width = self._scene.frame_size or (1, 1)
        scale = min(SCREEN[0] / width, SCREEN[1] / height)
        across = max(1, round(width * scale))
        down = max(1, round(height * scale))
        left = MARGIN + (SCREEN[0] - across) // 2
        top = self._top + (SCREEN[1] - down) // 2
        return left, top, left + across, top + down

    def _frame(self, on: Canvas, slot: int) -> None:
        left, top, right, bottom = map(round, self.screen)
        on.fill((MARGIN, self._top, MARGIN + SCREEN[0], self._bottom), PANEL)
        frame = self._playback.frames.get(slot)
        if frame is None:
            on.fill(self.screen, look.BLACK)
            words = "Invalid: there is no frame for this slot." if slot >= 0 else "The first cutoff is yet to come."
            middle = MARGIN + SCREEN[0] / 2
            on.text(middle, (top + bottom) / 2, words, look.INVALID if slot >= 0 else FAINT, 14, align=0.5)
            return
        if self._enlarged is None or self._enlarged[0] != slot:
            self._enlarged = slot, frame.resize((right - left, bottom - top), Image.Resampling.BICUBIC)
        on.image.paste(self._enlarged[1], (left, top))
        for _, name, colour, (x1, y1, x2, y2) in self._people.in_view.get(slot, ()):
            x1, x2 = (round(left + share * (right - left - 1)) for share in (x1, x2))
            y1, y2 = (round(top + share * (bottom - top - 1)) for share in (y1, y2))
            on.draw.rectangle((x1 - 1, y1 - 1, x2 + 1, y2 + 1), outline=(*PAPER, 160))
            on.draw.rectangle((x1, y1, x2, y2), outline=colour, width=2)
            furthest = MARGIN + SCREEN[0] - min(width_of(name, bold=True), 160) - 10
            on.tag(min(x1, furthest), max(y1 - 9, top + 9), name, colour, room=160)

    def _facts(self, cutoff: int) -> list[tuple[str, str]]:
        scene = self._scene
        reach = self._scene.reach(cutoff)
        facts = []
        size = scene.frame_size
        if size:
            slot = scene.latest_slot(cutoff)
            pixels = f"{size[1]} × {size[0]} pixels"  # noqa: RUF001
            title = "Latest frame" if scene.seer else "Latest frame (no model got it)"
            facts.append((title, f"at {slot / plan.SLOTS_PER_SECOND:.1f} s, {pixels}" if slot >= 0 else "none yet"))
        steps = reach.window or reach.recent
        if steps:
            frames = f", {counted(len(reach.slots), 'frame')}" if reach.slots else ""
            facts.append(("Window", f"{_seconds(steps.start)} to {_seconds(steps.stop)} s{frames}"))
        elif scene.cache.streams:
            facts.append(("Window", "empty"))
        if scene.has_sound:
            channel = name_channel(scene.stored.channel).removeprefix("the ")
            facts.append(("Sound" if scene.hears else "Sound (no model got it)", f"{channel}, 16 kHz"))
        if scene.stored.labelled:
            speaking = ", ".join(lane.name for lane in self._people.lanes if lane.speaks_at(cutoff))
            facts.append(("Speaking at t, by the labels", speaking or "nobody"))
        return facts

    def _key(self, on: Canvas) -> None:
        top = self._bottom - 16
        on.hatch((SIDE, top, SIDE + 28, top + 12))
        on.text(SIDE + 36, top + 6, "invalid: no sound or no frame", FAINT, 11)
        if self._people.lanes and self._people.tied and self._scene.stored.pooling == "boxes":
            top -= 20
            on.fill((SIDE, top + 5, SIDE + 28, top + 7), look.OTHERS)
            on.text(SIDE + 36, top + 6, "has a box in that frame", FAINT, 11)
        if self._people.lanes:
            top -= 20
            on.fill((SIDE, top, SIDE + 28, top + 12), look.mix(look.OTHERS, PANEL, 0.45))
            on.fill((SIDE, top, SIDE + 14, top + 12), look.OTHERS)
            on.text(SIDE + 36, top + 6, "speech, dimmed after t", FAINT, 11)

    def _forecast(self, on: Canvas, cutoff: int) -> None:
        """A bar for each horizon of each class, and the action."""
        scores, actions = self._forecasts
        top = self._bottom - FORECAST_HEIGHT
        right = WIDTH - MARGIN
        on.fill((SIDE, top, right, self._bottom), PANEL, radius=6)
        on.text(SIDE + 10, top + 18, "Forecast at t", INK, 13, bold=True)
        action = actions[cutoff - 1] if cutoff and actions is not None else None
        if action:
            left = right - 20 - min(width_of(action, 14, True), 110)
            on.tag(left, top + 18, action, ACTIONS.get(action, INK), 14, room=110)
        if scores is None:
            return
        left = SIDE + 92
        pitch = 17
        tall = 36
        for row, name in enumerate(scores):
            floor = top + 76 + row * (tall + 7)
            colour = CURVES.get(name, FAINT)
            by_horizon = scores[name][cutoff - 1].tolist() if cutoff else [0] * HORIZONS
            on.text(SIDE + 10, floor - 26, name, colour)
            on.text(SIDE + 10, floor - 9, f"{by_horizon[0]:.2f} next" if cutoff else "", FAINT, 11)
            for horizon, score in enumerate(by_horizon):
                x = left + horizon * pitch
                on.fill((x, floor - tall, x + pitch - 2, floor), PAPER)
                on.fill((x, floor - tall * score, x + pitch - 2, floor), colour)
        on.text(left, self._bottom - 12, "t", FAINT, 10)
        on.text(left + HORIZONS * pitch, self._bottom - 12, f"t + {_seconds(HORIZONS)} s", FAINT, 10, align=1)
