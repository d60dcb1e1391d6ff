"""A report from start to end: check the runs, then write the page and the files beside it."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from egocache import EgocacheError
from egocache.files import outputs
from egocache.files.outputs import Reservation
from heads.reporting.contents import Contents, Outline
from heads.reporting.destination import LISTING, check_page, files_as_written, files_folder, files_of_report
from heads.reporting.event_files import write_events
from heads.runs.caveats import about_labels, names_of
from heads.runs.comparable import load_runs, require_same_recordings
from heads.runs.run import Run, as_run
from heads.scores.intervals import Bootstrap
from heads.settings import RESAMPLES

MAX_RUNS = 64


def write_report(
    runs: Iterable[Run | str | Path], out: str | Path = "report.html", *, resamples: int = RESAMPLES, seed: int = 0
) -> Path:
    """Write one HTML page, and a folder of its tables, figures and events. The first run is the baseline."""
    if isinstance(runs, str | Path | Run):
        runs = [runs]
    opened = [as_run(run) for run in runs]
    named = dict(zip(names_of(opened), opened, strict=True))
    out = Path(out)
    check_page(out)
    with outputs.reserve(out) as reservation:
        return write_named(named, reservation, Outline(), resamples, seed)


def write_named(runs: Mapping[str, Run], reservation: Reservation, outline: Outline, resamples: int, seed: int) -> Path:
    """Write the report of these named runs to a path that is already reserved."""
    if not 1 <= len(runs) <= MAX_RUNS:
        raise EgocacheError(f"a report takes 1 to {MAX_RUNS} runs, not {len(runs)}")
    order = require_same_recordings(list(runs.values()))
    saved = {name: loaded.only(order) for name, loaded in zip(runs, load_runs(list(runs.values())), strict=True)}
    truth = next(iter(saved.values())).truth
    bootstrap = Bootstrap(truth, resamples, seed)
    page = Contents(saved, outline, bootstrap).page()

    folder = files_folder(reservation.draft)
    folder.mkdir()
    for files in page.files.values():
        for name, content in files.items():
            (folder / name).write_bytes(content)
    write_events(folder, truth, seed, " ".join(about_labels(runs.values())))
    reservation.draft.write_text(page.html(), "utf-8")
    outputs.write_listing(folder / LISTING, files_of_report(reservation.draft))
    reservation.commit(files_as_written(reservation.output))
    return reservation.output
