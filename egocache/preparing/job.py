"""`prepare`: pair a folder's files, make the labels and boxes that are asked for, and write the manifest."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from egocache.datasets.manifest.paths import MEDIA, listed_paths
from egocache.datasets.manifest.reader import recording_id
from egocache.datasets.text import Row, as_person, as_printable
from egocache.errors import EgocacheError, each_notice_once, log
from egocache.faces.tracker import FaceTracker
from egocache.files.locks import Lock
from egocache.preparing.folder import MADE, StudyFolder, located
from egocache.preparing.microphones import Labeller
from egocache.preparing.pairing import Paired, Pairing
from egocache.preparing.rows import Choices, RowMaker, as_text, read_row
from egocache.preparing.sessions import GROUPINGS, find_groups
from egocache.preparing.splits import draw_splits
from egocache.terminal.progress import progress_bar
from egocache.terminal.text import FORMULA_STARTS
from egocache.terminal.wording import explain_path, some_of

LABELS = ("channels", "files")
MAX_REASONS = 5  # shown for a folder with no recording
MAX_ID_BYTES = 180  # it must also fit in a file's name


@dataclass(frozen=True)
class Prepared:
    """What `prepare` did."""

    manifest: Path
    recordings: dict[str, dict[str, str]] = field(default_factory=dict)  # the cells of each usable row, by id
    added: list[str] = field(default_factory=list)  # the ids that are new in this run
    microphones: dict[str, dict[str, Path]] = field(default_factory=dict)  # by id and person, with labels="files"
    left_out: dict[str, str] = field(default_factory=dict)  # the reason, by file
    faults: dict[str, str] = field(default_factory=dict)  # the cause, by id


def prepare(
    source: str | Path,
    out: str | Path,
    *,
    labels: str | None = None,
    labels_by: str | None = None,
    wearer: str | int | None = None,
    faces: bool = False,
    face_model: str | Path | None = None,
    group_by: str | None = None,
    dev: float = 0.1,
    test: float = 0.2,
    seed: int = 0,
    progress: bool = True,
) -> Prepared:
    """Write `out`/manifest.csv for the recordings under `source`, which is only read.

    `labels` is "channels" or "files", to make speech labels from a close microphone for each person. `labels_by` names
    the program that made the label files in `source`. `faces` finds and tracks faces. `group_by` says what stays in
    one split: by default "session", or what an earlier call chose. `dev` and `test` are shares of the groups.
    Calling it again keeps every edit, and adds what is new. A bad recording is listed in `faults`.
    """
    source = Path(source).expanduser()
    out = Path(out).expanduser()
    worn_by = as_person("" if wearer is None else str(wearer))
    maker = as_printable(labels_by or "")
    _check(source, out, labels, group_by, dev, test, {"--wearer": worn_by, "--labels-by": maker})
    faces = faces or face_model is not None
    if faces:
        FaceTracker(face_model)  # a missing extra or model is reported before any work
    choices = Choices(
        labels=labels,
        labeller=Labeller() if labels else None,
        labels_by=maker,
        wearer=worn_by,
        faces=faces,
        face_model=face_model,
        progress=progress,
    )
    # Someone else's manifest is refused here, before anything is written beside it.
    earlier = StudyFolder(out).note
    pairing = Pairing(source, microphones=earlier.microphones or labels == "files")
    if not pairing.recordings:
        reasons = [f"  {path}: {why}" for path, why in sorted(pairing.left_out.items())[:MAX_REASONS]]
        raise EgocacheError(
            "\n".join([f"{source}: holds no video or sound file that can be used", *map(as_printable, reasons)])
        )
    with _alone_in(out), each_notice_once():
        job = Job(source, StudyFolder(out), choices, pairing, group_by)
        job.fill_rows()
        job.write_manifest(dev, test, seed)
    return job.result


class Job:
    """One run of `prepare`. An `id` is what we call a recording, and a `name` is its id in the manifest."""

    def __init__(
        self, source: Path, study: StudyFolder, choices: Choices, pairing: Pairing, group_by: str | None
    ) -> None:
        self._source = source
        self._study = study
        self._choices = choices
        left_out = {str(path): why for path, why in pairing.left_out.items()}
        self.result = Prepared(study.manifest, left_out=left_out)
        self._rows = {recording_id(row, study.root): row for row in study.rows()}
        self._paired = self._name(pairing.recordings)
        self._group_by = group_by or study.note.group_by or "session"
        groups = find_groups(self._paired, source, self._group_by)
        self._groups = {id: as_text(group) for id, group in groups.items()}
        self._listed: dict[str, str] = {}  # the id in the manifest, which the user may change, by our own
        self._filled: dict[str, dict[str, str]] = {}  # the cells after this run, by our id
        study.note.microphones |= choices.labels == "files"
        study.save_note()

    def _name(self, recordings: list[Paired]) -> dict[str, Paired]:
        """Give each recording an id, which it keeps when others arrive."""
        ids = self._study.note.ids
        named: dict[str, Paired] = {}
        taken = {id.casefold() for id in (*ids.values(), *self._rows)}
        namesakes = Counter(as_printable(paired.name).casefold() for paired in recordings)
        row_names = self._row_names_by_media()
        for paired in recordings:
            keys = [path.relative_to(self._source).as_posix() for path in paired.media]
            id = next((ids[key] for key in keys if key in ids and ids[key] not in named), None)
            if not id:
                # A row that the user wrote for this recording has no claim on the id against it.
                its_rows = {row_names[path].casefold() for path in map(located, paired.media) if path in row_names}
                busy = taken
                if its_rows:
                    by_hand = its_rows - {given.casefold() for given in ids.values()}
                    busy = taken - by_hand
                clashes = namesakes[as_printable(paired.name).casefold()] > 1
                id = self._new_id(paired, busy, with_folders=clashes)
                taken.add(id.casefold())
            ids.update(dict.fromkeys(keys, id))
            named[id] = paired
        return named

    def _new_id(self, paired: Paired, busy: set[str], with_folders: bool) -> str:
        folders = paired.folder.relative_to(self._source).parts if with_folders else ()
        whole = "-".join([*folders, paired.name])
        stem = as_text(whole.encode()[-MAX_ID_BYTES:].decode(errors="ignore"))
        numbered = (f"{stem}-{number}" for number in itertools.count(2))
        return next(id for id in itertools.chain([stem], numbered) if id.casefold() not in busy)

    def _row_names_by_media(self) -> dict[Path, str]:
        return {path: name for name, row in self._rows.items() for path in self._files(row, *MEDIA)}

    def _files(self, row: Row, *columns: str) -> list[Path]:
        return [located(path) for column in columns for path in listed_paths(row, column, self._study.root)]

    def fill_rows(self) -> None:
        """Work out the cells of each recording's row, and make the files that they name."""
        study = self._study
        row_names = self._row_names_by_media()
        lost = {path.name: name for path, name in row_names.items() if not path.exists()}
        unchecked = dict(self._rows)
        for id, paired in progress_bar("Preparing", "recordings", self._paired.items(), shown=self._choices.progress):
            media = map(located, [*paired.media, study.root / MADE["audio"].format(id)])
            name = next((row_names[path] for path in media if path in row_names), None)
            if name:
                self._listed[id] = name
                row = unchecked.pop(name, None)
                if row:  # or else the user has made it a later chapter of another row
                    self._fill_row(id, name, paired, row)
                continue
            why = self._why_no_new_row(id, paired, lost)
            if why:
                self.result.left_out.update(dict.fromkeys(map(str, paired.media), why))
            else:
                self._fill_row(id, id, paired, None)
        self._check_other_rows(unchecked)

    def _why_no_new_row(self, id: str, paired: Paired, lost: dict[str, str]) -> str | None:
        """`lost` has the row of each missing media file, by the file's name."""
        if id in self._study.note.filled:
            return f"the row {id} names other media" if id in self._rows else "its row was deleted from the manifest"
        for path in paired.media:
            if path.name in lost:
                return f"it may be the missing file of the row {lost[path.name]}, so mend or delete that row first"
        return None

    def _fill_row(self, id: str, name: str, paired: Paired, row: Row | None) -> None:
        maker = RowMaker(self._study, self._choices, id, paired, row)
        with self._going_on(name):
            if paired.doubt:
                raise EgocacheError(f"{paired.doubt}. Call each microphone NAME_PERSON, after its recording")
            maker.fill()
            self._filled[id] = maker.cells
            self._note_unused(name, paired, maker.cells)

    def _check_other_rows(self, rows: dict[str, Row]) -> None:
        """These rows name no recording that was paired."""
        microphones = {located(path) for paired in self._paired.values() for path in paired.microphones.values()}
        for name, row in rows.items():
            if microphones.intersection(self._files(row, *MEDIA)):
                log.warning(f"{row.where}: lists one person's microphone as a recording; you may want to delete it")
            with self._going_on(name):
                read_row(row, self._study.root)

    @contextmanager
    def _going_on(self, name: str) -> Iterator[None]:
        try:
            yield
        except EgocacheError as error:
            self.result.faults[name] = str(error)

    def _note_unused(self, name: str, paired: Paired, cells: dict[str, str]) -> None:
        if paired.microphones:
            self.result.microphones[name] = paired.microphones
        for column, paths in paired.files.items():
            used = self._files(Row(name, cells), column)
            made = self._study.note.made.get(cells.get(column, ""))
            if made and column == "audio":  # a mix uses what it was made from
                used += [located(self._study.root / cell) for cell in made.media]
            why = f"the manifest's `{column}` cell for {name} doesn't name it"
            if column == "boxes" and "video" not in cells:
                why = f"boxes need a video, and {name} has none"
            self.result.left_out.update({str(path): why for path in paths if located(path) not in used})

    def write_manifest(self, dev: float, test: float, seed: int) -> None:
        """The manifest is read again, since the user may have edited it during a long run."""
        study = self._study
        result = self.result
        rows = {recording_id(row, study.root): row for row in study.rows()}
        added = {id: cells for id, cells in self._filled.items() if id not in self._listed}
        changed = self._new_cells(rows)
        regrouped = self._regrouped(rows)
        keeping_splits = {} if regrouped else rows
        drawn = self._split(keeping_splits, regrouped | added, dev, test, seed)
        changed += [(rows[self._listed[id]], drawn[id]) for id in regrouped]
        study.write(changed, [cells | drawn[id] for id, cells in added.items()])

        study.note.group_by = self._group_by
        study.note.drawn |= {id: (cells["group"], cells["split"]) for id, cells in drawn.items()}
        for id, cells in self._filled.items():
            study.note.filled[id] = sorted({*study.note.filled.get(id, ()), *cells})
        study.save_note()

        result.added.extend(added)
        for row in study.rows():
            name = recording_id(row, study.root)
            if name not in result.faults:
                result.recordings[name] = {column: text for column, text in row.cells.items() if text}
        self._note_wearers()
        self._note_leaks()

    def _new_cells(self, rows: dict[str, Row]) -> list[tuple[Row, dict[str, str]]]:
        """The cells that this run changes in each listed row, but for those that the user has edited meanwhile."""
        changed = []
        for id, cells in self._filled.items():
            name = self._listed.get(id)
            if name is None or name not in rows:
                continue
            before = self._rows[name]
            now = rows[name]
            unedited = [column for column in cells if now.get(column) == before.get(column)]
            changed.append((now, {column: cells[column] for column in unedited if cells[column] != now.get(column)}))
        return changed

    def _regrouped(self, rows: dict[str, Row]) -> dict[str, dict[str, str]]:
        """The rows to draw again, by our id: all of them if --group-by has changed, unless the split was edited."""
        note = self._study.note
        if note.group_by in (None, self._group_by):
            return {}
        ids = {name: id for id, name in self._listed.items()}

        def is_as_drawn(name: str, row: Row) -> bool:
            return note.drawn.get(ids.get(name, "")) == (row.get("group"), row.get("split"))

        if all(is_as_drawn(name, row) for name, row in rows.items()):
            return {ids[name]: row.cells for name, row in rows.items()}
        log.warning(
            f"{self._study.manifest}: keeps its splits, since you have edited it or an earlier release drew them. "
            f"--group-by {self._group_by} applies only to new recordings; delete the manifest to draw again"
        )
        return {}

    def _split(
        self, rows: dict[str, Row], new: dict[str, dict[str, str]], dev: float, test: float, seed: int
    ) -> dict[str, dict[str, str]]:
        """The `group` and `split` cells of each recording in `new`. Those in `rows` keep theirs."""
        groups = {name: as_printable(row.get("group")) or name for name, row in rows.items()}
        splits = {groups[name]: row.get("split").casefold() or "train" for name, row in rows.items()}
        # A new recording follows the others of its group, even if the user has renamed that group.
        renamed = {self._groups[id]: groups[name] for id, name in self._listed.items() if name in groups}
        new_groups = {id: renamed.get(self._groups[id], self._groups[id]) for id in new}
        labelled = {groups[name] for name, row in rows.items() if row.get("labels")}
        labelled |= {new_groups[id] for id, cells in new.items() if cells.get("labels")}
        # Only labelled groups can be scored, so they are shared out first.
        splits |= draw_splits(labelled, splits, dev, test, seed)
        splits |= draw_splits({*splits, *new_groups.values()}, splits, dev, test, seed)
        if new:
            empty = [name for name, share in (("dev", dev), ("test", test)) if share and name not in splits.values()]
            self._note_groups(new, empty)
        return {id: {"group": group, "split": splits[group]} for id, group in new_groups.items()}

    def _note_groups(self, new: Iterable[str], empty: list[str]) -> None:
        """Say what was kept together on a guess, and which splits stay empty."""
        members: dict[str, list[str]] = defaultdict(list)
        for id, group in self._groups.items():
            members[group].append(id)
        largest = max((members[self._groups[id]] for id in new), key=len)
        notices = [f"there are too few groups to put one in {' or '.join(empty)}"] if empty else []
        if len(largest) > 1 and self._group_by == "session":
            notices.append(
                f"recordings that look like one session stay in one split, such as {some_of(largest, 3)}. If they are "
                "separate conversations of other people, give --group-by recording, folder or prefix"
            )
        elif empty and len(largest) > 1:
            notices.append("--group-by chooses other groups, but identical files always stay together")
        if notices:
            log.warning("; ".join(notices))

    def _note_leaks(self) -> None:
        """A row keeps its split, so an edit or a new recording can leave one conversation on both sides."""
        splits: dict[str, set[str]] = defaultdict(set)
        groups = {self._listed.get(id, id): group for id, group in self._groups.items()}
        for name, cells in self.result.recordings.items():
            files = [self._study.cell([path]) for path in self._files(Row(name, cells), *MEDIA)]
            for part in (*files, f"the group {groups.get(name, name)}"):
                splits[part].add(cells.get("split", "train").casefold())
        divided = [part for part in splits if len(splits[part]) > 1]
        if divided:
            log.warning(
                f"{self._study.manifest}: has {some_of(divided)} in more than one split, so test scores may be too "
                "high. Edit its split column, or delete it to draw again"
            )

    def _note_wearers(self) -> None:
        worn = {name: cells.get("wearer") for name, cells in self.result.recordings.items() if "labels" in cells}
        lacking = [name for name, wearer in worn.items() if not wearer]
        if lacking and any(worn.values()):
            log.warning(
                f"{self._study.manifest}: if one row names a wearer then all must, so fill in {some_of(lacking)}"
            )
        given = self._choices.wearer
        others = [name for name, wearer in worn.items() if wearer and as_person(wearer) != given]
        if given and others:
            log.warning(f"{self._study.manifest}: keeps the wearer that it already names for {some_of(others)}")


def _check(
    source: Path, out: Path, labels: str | None, group_by: str | None, dev: float, test: float, texts: dict[str, str]
) -> None:
    if not source.is_dir():
        raise EgocacheError(f"{source}: is not a folder of recordings. {explain_path(source)}")
    if out.exists() and not out.is_dir():
        raise EgocacheError(f"--out {out}: is a file; give a folder")
    for folder in (out, *((out / name).parent for name in MADE.values())):
        if folder.resolve().is_relative_to(source.resolve()):
            raise EgocacheError(f"--out {out}: would write in {source}, which is only read; choose a folder outside it")
    if labels not in (None, *LABELS):
        raise EgocacheError(f"--labels {labels}: choose from {', '.join(LABELS)}. Label files are paired without it")
    if group_by not in (None, *GROUPINGS):
        raise EgocacheError(f"--group-by {group_by}: choose from {', '.join(GROUPINGS)}")
    if not (dev >= 0 and test >= 0 and dev + test < 1):
        raise EgocacheError(f"--dev {dev:g} and --test {test:g}: give shares from 0 that add up to less than 1")
    for flag, text in texts.items():
        if text.startswith(tuple(FORMULA_STARTS)):
            raise EgocacheError(f"{flag} {text}: a spreadsheet would take it for a formula; start it with a letter")


@contextmanager
def _alone_in(out: Path) -> Iterator[None]:
    out.mkdir(parents=True, exist_ok=True)
    lock = Lock(out / ".prepared.lock")
    if not lock.take():
        raise EgocacheError(f"{out}: another `egocache prepare` is writing to it")
    try:
        yield
    finally:
        lock.release()
