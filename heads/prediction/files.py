"""Writes a forecast's files. A hidden listing beside them shows a later forecast that it may replace them."""

import csv
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from egocache import EgocacheError
from egocache.constants import STEPS_PER_SECOND
from egocache.files import outputs
from egocache.files.outputs import Hashes, Reservation
from heads.labels.targets import CLASSES, HORIZONS
from heads.live.decision import Decision

SCORE_COLUMNS = [f"{name}_{step / STEPS_PER_SECOND}" for step in range(1, HORIZONS + 1) for name in CLASSES]
SPEECH_COLUMNS = [f"speech_{step / STEPS_PER_SECOND}" for step in range(1, HORIZONS + 1)]


def check_name(output: str | Path | None, option: str, suffix: str, inputs: Sequence[Path]) -> None:
    if output is None:
        return
    path = Path(output)
    if path.suffix.lower() != suffix:
        raise EgocacheError(f"{option} {output}: give a name that ends in {suffix}")
    if path.exists() and any(map(path.samefile, inputs)):
        raise EgocacheError(f"{option} {output}: is one of the inputs, so it is left alone; choose another name")


@contextmanager
def reserve(output: str | Path | None, option: str) -> Iterator[Reservation | None]:
    """Hold a table or a film, if it is asked for, and refuse now if it would replace a file of the user's."""
    if not output:
        yield None
        return
    path = Path(output)
    with outputs.reserve(path) as reservation:
        outputs.require_ours(_files_of(path).values(), _files_as_written(path), option)
        yield reservation


def commit(reservation: Reservation) -> None:
    outputs.write_listing(outputs.listing_beside(reservation.draft), _files_of(reservation.draft))
    reservation.commit(_files_as_written(reservation.output))


def write_table(path: Path, decisions: Sequence[Decision], caveat: str) -> None:
    """A caveat goes in every row, so that no part of the table is passed on without it."""
    one_microphone = decisions[0].one_microphone
    header = ["time", "action", *(SPEECH_COLUMNS if one_microphone else SCORE_COLUMNS)]
    last_cells = []
    if caveat:
        header.append("caveat")
        last_cells.append(caveat)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(header)
        for decision in decisions:
            scores = decision.speech if one_microphone else decision.forecast.ravel()
            writer.writerow([decision.time, decision.action, *scores, *last_cells])


def picture_beside(table: Path) -> Path:
    return table.with_suffix(".png")


def _files_of(output: Path) -> dict[str, Path]:
    """A table has a picture beside it, and a film stands alone."""
    paths = [output]
    if output.suffix.lower() == ".csv":
        paths.append(picture_beside(output))
    return {path.name: path for path in paths}


def _files_as_written(output: Path) -> Hashes:
    return outputs.read_listing(outputs.listing_beside(output), _files_of(output))
