"""A report from start to end: check the runs, then write the page and the files beside it."""

import hashlib
import json
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from egocache import EgocacheError
from heads.comparison import Bootstrap
from heads.reporting.caveats import marked, names_of
from heads.reporting.contents import Contents, Outline
from heads.reporting.listening import write_events
from heads.reporting.page import MARK, files_of, render
from heads.runs import Run, as_run, record_of
from heads.saved import common_recordings, load
from heads.settings import RESAMPLES

MAX_RUNS = 64
LISTING = ".written.json"  # the hash of each file as we wrote it


def write_report(
    runs: Iterable[Run | str | Path], out: str | Path = "report.html", *, resamples: int = RESAMPLES, seed: int = 0
) -> Path:
    """One HTML page, with its tables, figures and events in a folder beside it. The first run is the baseline."""
    opened = [as_run(run) for run in ([runs] if isinstance(runs, str | Path | Run) else runs)]
    return write_named(dict(zip(names_of(opened), opened, strict=True)), Path(out), Outline(), resamples, seed)


def files_folder(page: Path) -> Path:
    return page.with_name(f"{page.stem}-files")


def write_named(runs: Mapping[str, Run], out: Path, outline: Outline, resamples: int, seed: int) -> Path:
    if not 1 <= len(runs) <= MAX_RUNS:
        raise EgocacheError(f"a report takes 1 to {MAX_RUNS} runs, not {len(runs)}")
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise EgocacheError(f"--out {out}: give a file name that ends in .html")
    if out.exists() and out.stat().st_size and MARK.encode() not in out.read_bytes():
        raise EgocacheError(f"{out}: is not a report, so it is left alone; choose another --out")
    ours = _files_we_wrote(folder := files_folder(out))
    order = _require_same_recordings(list(runs.values()))
    saved = {marked(name, run): load(run).only(order) for name, run in runs.items()}
    outline = replace(outline, pairs=[(marked(a, runs[a]), marked(b, runs[b])) for a, b in outline.pairs])
    truth = next(iter(saved.values())).truth
    page = Contents(saved, outline, Bootstrap(truth, resamples, seed)).page()
    files = {
        name: content
        for parts in page.sections.values()
        for part in parts
        for name, content in files_of(part, page.caveats).items()
    }
    with tempfile.TemporaryDirectory() as scratch:
        write_events(Path(scratch), truth, seed)
        files |= {path.relative_to(scratch).as_posix(): path.read_bytes() for path in Path(scratch).glob("*/*")}
    if taken := next((folder / name for name in files if name not in ours and (folder / name).exists()), None):
        raise EgocacheError(f"{taken}: has changes that a new report would overwrite; move it, or choose another --out")
    _replace(folder, ours, files)
    out.write_text(render(page), "utf-8")
    return out


def _require_same_recordings(runs: list[Run]) -> list[str]:
    for later, run in enumerate(runs):
        for earlier in runs[: later + 1]:
            common = common_recordings(earlier, run)
            if any(len(record_of(each)["scored_on"]) > len(common) for each in (earlier, run)):
                raise EgocacheError(
                    f"{earlier.path} and {run.path} scored different recordings, so one table would mislead. "
                    "`heads compare` takes those that both have"
                )
    return list(record_of(runs[0])["scored_on"])


def _files_we_wrote(folder: Path) -> set[str]:
    """Those that nobody has changed since. People mark up the events while they listen."""
    try:
        listed = set(json.loads((folder / LISTING).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return set()
    found = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    return {name for name, path in found.items() if _entry(name, path.read_bytes()) in listed}


def _entry(name: str, content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()} {name}"


def _replace(folder: Path, old: set[str], files: Mapping[str, bytes]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in old:
        (folder / name).unlink()
    (folder / LISTING).write_text(json.dumps([_entry(*file) for file in files.items()], indent=0), "utf-8")
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
