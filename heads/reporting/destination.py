"""Where a report's files go, and which of the files there are ours to replace. This needs no matplotlib."""

from pathlib import Path

from egocache import EgocacheError
from egocache.files import outputs

LISTING = ".written.json"  # the hash of each file as we wrote it
SUFFIXES = (".csv", ".md", ".tex", ".pdf", ".TextGrid", ".eaf")  # of the files beside the page


def files_folder(page: Path) -> Path:
    return page.with_name(f"{page.stem}-files")


def check_page(page: Path) -> None:
    """Raise an error if a report can't be written to this path. Call it before any long work; it writes nothing."""
    if page.suffix.lower() not in (".html", ".htm") or page.is_dir():
        raise EgocacheError(f"--out {page}: give a file name that ends in .html")
    outputs.require_writable(page.parent)
    folder = files_folder(page)
    outputs.require_writable(folder)
    if outputs.is_being_placed(page):
        return
    ours = files_as_written(page)
    if page not in ours and page.exists() and page.stat().st_size:
        raise EgocacheError(
            f"{page}: is not a report that {folder / LISTING} lists, so it is left alone; choose another --out"
        )
    at_risk = list(ours)
    if not (folder / LISTING).exists():  # then nothing shows that a table or figure in the folder is ours
        at_risk += [path for path in outputs.files_in(folder).values() if path.suffix in SUFFIXES]
    outputs.require_ours(at_risk, ours)


def files_of_report(page: Path) -> dict[str, Path]:
    return outputs.files_in(files_folder(page)) | {f"../{page.name}": page}


def files_as_written(page: Path) -> dict[Path, str | None]:
    """The hash of each file as we wrote it. People edit the event files, so a name alone never allows replacing one."""
    return outputs.read_listing(files_folder(page) / LISTING, files_of_report(page))
