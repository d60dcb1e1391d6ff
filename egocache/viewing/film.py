"""`view`: check the request, and write a film or a still of one recording."""

import math
from collections.abc import Sequence
from contextlib import closing
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np

from egocache import plan
from egocache.datasets import Inputs, read_dataset
from egocache.errors import EgocacheError
from egocache.files.outputs import write_single_file
from egocache.plan import CLASSES, HORIZONS
from egocache.store.reader import Cache, open_cache
from egocache.terminal.progress import progress_bar
from egocache.viewing import output
from egocache.viewing.drawing import Painter
from egocache.viewing.limits import DEFAULT_SECONDS, MAX_SECONDS, STILL_SECONDS
from egocache.viewing.playback import Playback
from egocache.viewing.scene import Forecasts, find_recording, open_scene
from egocache.viewing.timeline import page_of


class Shown(NamedTuple):
    """What was written. The times are seconds of the recording, and are equal for a still."""

    path: Path
    start: float
    stop: float
    length: float  # of the whole recording


def view(
    cache: Cache | str | Path,
    recording: str,
    inputs: Inputs | None,
    out: str | Path,
    *,
    start: float | None = None,
    stop: float | None = None,
    at: float | None = None,
    forecasts: np.ndarray | None = None,
    actions: Sequence[str | None] | None = None,
    note: str = "",
    progress: bool = True,
    dry_run: bool = False,
) -> Shown:
    """Draw what the model got: a film from `start` to `stop` if `out` ends in .mp4, or the cutoff `at` if in .png.

    `inputs` are those that the cache was made from. With None, its dataset is looked for in the default folder.
    `forecasts` is [cutoffs, 10, 3] for background, wearer and others, and `actions` has a word or None for each cutoff.
    Both cover the whole recording. If the wearer's and the others' scores are all NaN, speech is drawn in their place.
    `note` is written above the picture.
    `dry_run` only checks `out` and the times against `inputs`, so the cache need not exist yet.
    """
    out = Path(out).expanduser()
    output.check_destination(out)
    if dry_run:
        cutoffs = _cutoffs_in(inputs, recording)
    else:
        opened = cache if isinstance(cache, Cache) else open_cache(cache)
        cutoffs = find_recording(opened, recording).cutoffs
    still = output.is_still(out)
    choose_steps = _still_step if still else _steps
    steps = choose_steps(recording, cutoffs, start, stop, at)
    predicted = _checked(recording, cutoffs, forecasts, actions)
    last_step = steps.start if still else steps.stop
    shown = Shown(
        out,
        start=steps.start / plan.STEPS_PER_SECOND,
        stop=last_step / plan.STEPS_PER_SECOND,
        length=cutoffs / plan.STEPS_PER_SECOND,
    )
    if dry_run:
        return shown
    scene = open_scene(opened, recording, inputs)
    first_page = page_of(scene, steps, steps[0])
    last_page = page_of(scene, steps, steps[-1])
    with closing(Playback(scene, range(first_page.start, steps.stop))) as playback:
        painter = Painter(scene, playback, steps, range(first_page.start, last_page.stop), predicted, note)
        if still:
            data = output.encode_still(painter.paint(steps[0]).image)
        else:
            with progress_bar("drawing", "cutoffs", steps, shown=progress) as bar:
                data = output.encode_film(map(painter.paint, bar), painter.size, scene.has_sound)
    write_single_file(out, data)
    return shown


def _cutoffs_in(inputs: Inputs | None, recording: str) -> int:
    if inputs is None:
        raise EgocacheError("a dry run takes the recording's length from `inputs`, so give them")
    dataset = read_dataset(inputs)
    for given in dataset.recordings:
        if given.id == recording:
            return given.cutoffs
    raise EgocacheError(dataset.faults.get(recording, f"{inputs.name}: has no recording {recording!r}"))


def _in_steps(flag: str, seconds: float) -> Fraction:
    if not 0 <= seconds < math.inf:
        raise EgocacheError(f"--{flag} {seconds:g}: give a number of seconds from the start of the recording")
    return round(Fraction(float(seconds)), 6) * plan.STEPS_PER_SECOND  # or 0.6 would fall just short of its cutoff


def _too_late(flag: str, seconds: float | None, recording: str, cutoffs: int) -> EgocacheError:
    return EgocacheError(f"--{flag} {seconds:g}: {recording} ends at {cutoffs / plan.STEPS_PER_SECOND:g} s")


def _steps(recording: str, cutoffs: int, start: float | None, stop: float | None, at: float | None) -> range:
    """The film's steps. Step n plays the sound that follows cutoff n, and shows that cutoff."""
    if at is not None:
        raise EgocacheError("--at chooses the cutoff of a still. Give an --out that ends in .png, or use --start")
    usual = DEFAULT_SECONDS * plan.STEPS_PER_SECOND
    last = None if stop is None else min(cutoffs, math.ceil(_in_steps("stop", stop)))
    first = max(0, (last or 0) - usual) if start is None else math.floor(_in_steps("start", start))
    if first >= cutoffs:
        raise _too_late("start", start, recording, cutoffs)
    steps = range(first, min(cutoffs, first + usual) if last is None else last)
    if not steps or (stop is not None and stop <= (start or 0)):
        raise EgocacheError(f"--stop {stop:g}: give a time after the start, which is {start or 0:g} s")
    if len(steps) > MAX_SECONDS * plan.STEPS_PER_SECOND:
        raise EgocacheError(
            f"--start and --stop ask for a film of {len(steps) / plan.STEPS_PER_SECOND:g} s; the limit is "
            f"{MAX_SECONDS} s, so make several"
        )
    return steps


def _still_step(recording: str, cutoffs: int, start: float | None, stop: float | None, at: float | None) -> range:
    given = [(flag, time) for flag, time in (("at", at), ("start", start), ("stop", stop)) if time is not None]
    if len(given) > 1:
        raise EgocacheError("a still shows one cutoff, so give only --at. For a film, give an --out that ends in .mp4")
    cutoff = min(cutoffs, STILL_SECONDS * plan.STEPS_PER_SECOND)
    for flag, time in given:
        cutoff = math.floor(_in_steps(flag, time))
        if cutoff > cutoffs:
            raise _too_late(flag, time, recording, cutoffs)
        if cutoff < 1:
            raise EgocacheError(f"--{flag} {time:g}: the first cutoff is at {1 / plan.STEPS_PER_SECOND} s")
    return range(cutoff, cutoff + 1)


def _checked(
    recording: str, cutoffs: int, forecasts: np.ndarray | None, actions: Sequence[str | None] | None
) -> Forecasts:
    if forecasts is not None:
        forecasts = np.asarray(forecasts, np.float32)
        shape = (cutoffs, HORIZONS, len(CLASSES))
        if forecasts.shape != shape:
            raise EgocacheError(f"`forecasts` has the shape {forecasts.shape}, and {recording} needs {shape}")
    if actions is not None and len(actions) != cutoffs:
        raise EgocacheError(f"`actions` has the length {len(actions)}, and {recording} has {cutoffs} cutoffs")
    has_actions = actions is not None and any(actions)
    checked = Forecasts.of(forecasts, actions if has_actions else None)
    if not all(((scores >= 0) & (scores <= 1)).all() for scores in (checked.scores or {}).values()):
        raise EgocacheError("`forecasts` must hold scores from 0 to 1, and not logits or NaN")
    return checked
