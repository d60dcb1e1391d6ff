"""A report from start to end: check the runs, then write the page and the files beside it."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from egocache import EgocacheError
from heads.comparison import Bootstrap
from heads.reporting.contents import Contents, Outline
from heads.reporting.event_files import write_events
from heads.reporting.page import GENERATOR_TAG
from heads.runs import outputs
from heads.runs.caveats import marked, names_of
from heads.runs.folder import Run, as_run, record_of
from heads.runs.outputs import Reservation
from heads.runs.reader import common_recordings, load_run
from heads.settings import RESAMPLES

MAX_RUNS = 64
LISTING = ".written.json"  # the hash of each file as we wrote it
SUFFIXES = (".csv", ".md", ".tex", ".pdf", ".TextGrid", ".eaf")  # of the files beside the page


def write_report(
    runs: Iterable[Run | str | Path], out: str | Path = "report.html", *, resamples: int = RESAMPLES, seed: int = 0
) -> Path:
    """Write one HTML page, and a folder of its tables, figures and events. The first run is the baseline."""
    opened = [as_run(run) for run in ([runs] if isinstance(runs, str | Path | Run) else runs)]
    check_page(out := Path(out))
    with outputs.reserve(out) as reservation:
        return write_named(dict(zip(names_of(opened), opened, strict=True)), reservation, Outline(), resamples, seed)


def files_folder(page: Path) -> Path:
    return page.with_name(f"{page.stem}-files")


def check_page(page: Path) -> None:
    """Raise an error if a report can't be written to this path. Call it before any long work; it writes nothing."""
    if page.suffix.lower() not in (".html", ".htm") or page.is_dir():
        raise EgocacheError(f"--out {page}: give a file name that ends in .html")
    outputs.require_writable(page.parent)
    outputs.require_writable(folder := files_folder(page))
    if outputs.is_being_placed(page):
        return
    if page not in (ours := _files_as_written(page)) and page.exists() and page.stat().st_size:
        raise EgocacheError(f"{page}: is not a report, so it is left alone; choose another --out")
    # Without a listing, nothing shows that a table or figure in the folder is ours.
    unlisted = [] if (folder / LISTING).exists() else outputs.files_in(folder).values()
    outputs.require_ours([*ours, *(path for path in unlisted if path.suffix in SUFFIXES)], ours)


def write_named(runs: Mapping[str, Run], reservation: Reservation, outline: Outline, resamples: int, seed: int) -> Path:
    """Write the report of these named runs to a path that is already reserved."""
    if not 1 <= len(runs) <= MAX_RUNS:
        raise EgocacheError(f"a report takes 1 to {MAX_RUNS} runs, not {len(runs)}")
    order = _require_same_recordings(list(runs.values()))
    saved = {marked(name, run): load_run(run).only(order) for name, run in runs.items()}
    outline = replace(outline, pairs=[(marked(a, runs[a]), marked(b, runs[b])) for a, b in outline.pairs])
    truth = next(iter(saved.values())).truth
    page = Contents(saved, outline, Bootstrap(truth, resamples, seed)).page()
    (folder := files_folder(reservation.draft)).mkdir()
    for files in page.files.values():
        for name, content in files.items():
            (folder / name).write_bytes(content)
    write_events(folder, truth, seed)
    reservation.draft.write_text(page.html(), "utf-8")
    outputs.write_listing(folder / LISTING, _files_of_report(reservation.draft))
    reservation.commit(_files_as_written(reservation.output))
    return reservation.output


def _require_same_recordings(runs: list[Run]) -> list[str]:
    for later, run in enumerate(runs):
        for earlier in runs[: later + 1]:
            common = common_recordings(earlier, run)
            if any(len(record_of(each)["scored_on"]) > len(common) for each in (earlier, run)):
                raise EgocacheError(
                    f"{earlier.path} and {run.path} scored different recordings, so one table would mislead. "
                    "Use `heads compare`, which keeps only the recordings that both scored"
                )
    return list(record_of(runs[0])["scored_on"])


def _files_of_report(page: Path) -> dict[str, Path]:
    return outputs.files_in(files_folder(page)) | {f"../{page.name}": page}


def _files_as_written(page: Path) -> dict[Path, str | None]:
    """The hash of each file as we wrote it. People edit the event files, so a name alone never allows replacing one."""
    ours = outputs.read_listing(files_folder(page) / LISTING, _files_of_report(page))
    if page not in ours and page.is_file() and GENERATOR_TAG.encode() in page.read_bytes():
        ours[page] = None
    return ours
