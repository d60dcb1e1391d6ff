"""One recording's row of the manifest, and the label, box and sound files that are made for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from tqdm import tqdm

from egocache.datasets.manifest.labels import LabelFiles
from egocache.datasets.manifest.paths import MEDIA
from egocache.datasets.manifest.reader import read_recording, recording_id
from egocache.datasets.text import Row, as_person, as_printable
from egocache.errors import EgocacheError, log
from egocache.files.outputs import is_as_written
from egocache.preparing.boxes import boxes_maker, choose_rotate, is_turned_as_when_made, make_boxes
from egocache.preparing.copies import ONE_MICROPHONE
from egocache.preparing.folder import MADE, StudyFolder, as_csv
from egocache.preparing.lags import InStep, put_in_step
from egocache.preparing.microphones import Labeller
from egocache.preparing.mixing import Lag, Microphone, write_mix
from egocache.preparing.pairing import Paired
from egocache.preparing.placing import channel_microphones, file_microphones
from egocache.recordings import Recording, Source
from egocache.terminal.progress import progress_bar
from egocache.terminal.text import FORMULA_STARTS

LENGTHS_APART = 1  # in seconds; files that differ by more may not have started together
MADE_WITH = {"labels": "--labels", "boxes": "--faces"}


@dataclass(frozen=True)
class Choices:
    labels: str | None
    labeller: Labeller | None
    labels_by: str
    wearer: str
    faces: bool
    face_model: str | Path | None
    progress: bool


class RowMaker:
    """Fills the cells that a row has never had. `cells` is the row, and `id` names the files made for it."""

    def __init__(self, study: StudyFolder, choices: Choices, id: str, paired: Paired, old: Row | None) -> None:
        self._study = study
        self._choices = choices
        self._id = id
        self._paired = paired
        self._where = old.where if old else str(paired.media[0])
        self.cells = {column: text for column, text in old.cells.items() if text} if old else {"id": id}

    def fill(self) -> None:
        choices = self._choices
        new = self._add_paired_files()
        self._refresh_made_files()
        if {*MEDIA} <= new:
            media = self._media()
            _compare_lengths(media.video[0], media.audio)
        if choices.labeller and self._is_wanted("labels"):
            self._add_labels(choices.labeller)
        elif choices.labeller and "labels" in new:
            log.warning(f"{self._paired.files['labels'][0]}: is used, so no labels are made for {self._id}")
        if choices.wearer and "labels" in self.cells and self._is_open("wearer"):
            self.cells["wearer"] = choices.wearer
        tracked = choices.faces and "video" in self.cells and self._is_wanted("boxes")
        # The row is checked before the slow work on faces.
        cells = dict(self.cells)
        if tracked:
            cells.pop("boxes", None)
        recording = read_row(Row(self._where, cells), self._study.root)
        if tracked:
            rotate = choose_rotate(self._where, recording, choices.face_model, self._is_open("rotate"))
            if rotate is not None:
                self.cells["rotate"] = str(rotate)
                recording = read_row(Row(self._where, cells | {"rotate": str(rotate)}), self._study.root)
            open_bar = partial(self._bar, "faces", recording)
            write = partial(make_boxes, self._where, recording, choices.face_model, open_bar)
            self._set_made("boxes", boxes_maker(recording), [source.path for source in recording.video], write)
            self.cells.setdefault("box_unit", "pixels")

    def _add_paired_files(self) -> set[str]:
        """Returns the columns that were filled."""
        files = self._paired.files
        new = set()
        for column, paths in files.items():
            if self._is_open(column) and (column != "boxes" or "video" in self.cells):
                self.cells[column] = self._study.cell(paths)
                new.add(column)
        are_labels_given = "labels" in files and not self._is_made("labels")
        if self._choices.labels_by and are_labels_given and self._is_open("labels_by"):
            self.cells["labels_by"] = self._choices.labels_by
        return new

    def _refresh_made_files(self) -> None:
        """Drop what was made from media that has changed. The sound comes first, since the rest is held against it."""
        self._drop_an_earlier_rule_s()
        if self._is_made("audio"):
            self._drop_if_outdated("audio")
        if self._is_wanted("audio") and (self._is_made("audio") or self._lacks_sound()):
            self._add_mix()
        for column in filter(self._is_made, MADE_WITH):
            self._drop_if_outdated(column)
        self._require_options()

    def _drop_an_earlier_rule_s(self) -> None:
        """Its labels are made again unless they were edited, and so is the mix, whose clock they share."""
        labeller = self._choices.labeller
        made = self._study.note.made
        name = MADE["labels"].format(self._id)
        if not labeller or name not in made or made[name].by == labeller.made_by:
            return
        if not (self._is_made("labels") or self._is_open("labels")):
            return
        paths = {self._study.root / file: made[file] for file in (name, MADE["audio"].format(self._id)) if file in made}
        present = {path: file for path, file in paths.items() if path.exists()}
        can_be_made = all((self._study.root / cell).exists() for file in present.values() for cell in file.media)
        if can_be_made and all(is_as_written(path, {path: file.sha256 or ""}) for path, file in present.items()):
            for path in present:
                path.unlink()

    def _drop_if_outdated(self, column: str) -> None:
        name = MADE[column].format(self._id)
        if name not in self._study.note.made:
            return
        close = list(self._paired.microphones.values())
        media = self._originals
        video = [source.path for source in media.video] if media else []
        sound = [source.path for source in media.audio] if media else []
        origins = [video] if column == "boxes" else [sound, close, close + video]
        if column == "boxes" and not is_turned_as_when_made(self._media(), self._study.note.made[name].by):
            origins = []  # the faces were looked for in another picture
        self._study.drop_if_outdated(name, origins, self._track_behind(column))

    def _track_behind(self, column: str) -> int | None:
        """Only the labels are made from the audio track that a row chooses."""
        if column != "labels":
            return None
        return next((source.track for source in self._originals.audio), 1) if self._originals else 1

    def _require_options(self) -> None:
        """A file that is to be made again needs the option that made it."""
        given = {"labels": self._choices.labeller is not None, "boxes": self._choices.faces}
        for column, option in MADE_WITH.items():
            if self._is_made(column) and self._is_wanted(column) and not given[column]:
                raise EgocacheError(
                    f"{self._study.root / self.cells[column]}: was deleted, by you or because its media changed. "
                    f"Give {option} to have it made again"
                )

    def _is_open(self, column: str) -> bool:
        """Whether the cell is empty, and was not cleared by hand."""
        return column not in self.cells and column not in self._study.note.filled.get(self._id, ())

    def _is_made(self, column: str) -> bool:
        """Whether the cell names a file that we made."""
        name = MADE[column].format(self._id)
        return self.cells.get(column) == name and name in self._study.note.made

    def _is_wanted(self, column: str) -> bool:
        if self._is_open(column):
            return True
        return self._is_made(column) and not (self._study.root / self.cells[column]).exists()

    def _set_made(self, column: str, by: str, media: list[Path], write: partial[None]) -> None:
        name = MADE[column].format(self._id)
        self._drop_if_outdated(column)  # it may be left from a manifest that was deleted
        by = self._study.make(name, by, media, self._track_behind(column), write)
        self.cells[column] = name
        if by:
            self.cells[f"{column}_by"] = by

    def _media_cells(self) -> dict[str, str]:
        return {column: self.cells[column] for column in (*MEDIA, "track", "rotate") if column in self.cells}

    def _media(self) -> Recording:
        return read_row(Row(self._where, self._media_cells()), self._study.root)

    @cached_property
    def _originals(self) -> Recording | None:
        """The row's media as it would be without our mix, or None if that leaves nothing."""
        cells = self._media_cells()
        if self._is_made("audio"):
            mixed = "|".join(self._study.note.made[cells.pop("audio")].media)
            if not self._paired.microphones and mixed != cells.get("video"):
                cells["audio"] = mixed
        if not cells.keys() & MEDIA:
            return None
        return read_row(Row(self._where, {"track": "1", **cells}), self._study.root)

    def _lacks_sound(self) -> bool:
        return bool(self._paired.microphones) and not (self._originals and self._originals.audio)

    @cached_property
    def _microphones(self) -> list[Microphone]:
        media = self._originals
        by_channel = self._choices.labels == "channels" and not self._lacks_sound()
        if media and (by_channel or (self._choices.labels is None and not self._paired.microphones)):
            return channel_microphones(media, "track" in self.cells)
        files = {as_person(as_text(person)): path for person, path in self._paired.microphones.items()}
        return file_microphones(files, media)

    @cached_property
    def _in_step(self) -> InStep:
        media = self._originals
        camera = None
        if media and media.audio and self._microphones[0].sources[0].path != media.audio[0].path:
            camera = Microphone("", media.audio, None)
        heard = put_in_step(self._microphones, camera, has_picture=bool(media and media.video))
        for microphone in heard.microphones:
            _note_lag(microphone)
        for echo in heard.echoes:
            listener = heard.microphones[echo.listener]
            log.warning(
                f"{listener.sources[0].path}: microphone {listener.person} holds an echo of "
                f"{heard.microphones[echo.source].person}, {echo.delay:.2f} s late, which is not counted as speech"
            )
        return heard

    def _as_mixed(self, microphones: list[Microphone]) -> list[Microphone]:
        """On the clock of the mix, which starts with the video's first frame."""
        video = self._originals.video if self._originals else ()
        start = float(video[0].offset + video[0].start) if video else 0.0
        return [microphone.earlier(start) for microphone in microphones]

    def _add_mix(self) -> None:
        """Labels that the user brought are on the files' own clock, so for those nothing is moved."""
        are_labels_given = "labels" in self.cells and not self._is_made("labels")
        is_moved = len(self._microphones) > 1 and not are_labels_given
        microphones = self._in_step.microphones if is_moved else self._microphones
        paths = [source.path for microphone in microphones for source in microphone.sources]
        self._set_made("audio", "", paths, partial(write_mix, microphones=self._as_mixed(microphones)))

    def _add_labels(self, labeller: Labeller) -> None:
        by_file = self._choices.labels == "files"
        people = [microphone.person for microphone in self._microphones]
        if len(people) < 2:
            lack = "two or more channels or tracks"
            if by_file:
                lack = "two or more microphone files, such as lunch_Ann.wav and lunch_Bo.wav, or a folder of them"
            raise EgocacheError(
                f"{self._where}: --labels {self._choices.labels} needs {lack}, and it has {len(people)}. "
                f"{ONE_MICROPHONE}"
            )
        if self._is_open("wearer") and self._choices.wearer not in ("", *people):
            raise EgocacheError(f"{self._where}: --wearer is {self._choices.wearer!r}, but it has {', '.join(people)}")
        paths = [source.path for microphone in self._microphones for source in microphone.sources]
        if by_file:
            paths += [source.path for source in self._media().video]  # the labels are on its clock
        elif not self._is_made("audio") and self._needs_mix():
            self._add_mix()
        self._set_made("labels", labeller.made_by, paths, partial(self._write_labels, labeller))

    def _needs_mix(self) -> bool:
        """Whether the file's own sound would lack someone's track, or have its channels out of step."""
        is_moved = any(microphone.lag != Lag() for microphone in self._in_step.microphones)
        if is_moved and "track" in self.cells:
            raise EgocacheError(f"{self._where}: its channels are out of step. Save that track as a file of its own")
        return is_moved or self._microphones[0].channel is None

    def _write_labels(self, labeller: Labeller, path: Path) -> None:
        media = self._media()
        heard = self._in_step
        if self._is_made("audio"):
            heard = heard._replace(microphones=self._as_mixed(heard.microphones))
        for microphone in heard.microphones:
            is_unchecked = len(heard.groups) > 1 or media.video
            if self._choices.labels == "files" and is_unchecked and microphone.lag == Lag():
                _compare_lengths(microphone.sources[0], media.video or media.audio)
        with self._bar("labels", media) as bar:
            speech = labeller.label(heard, media.duration, lambda share: bar.update(int(share * bar.total)))
        turns = []
        for person, spans in speech.items():
            if not spans:
                log.warning(f"{self._where}: no speech was found for the speaker {person!r}")
            # A row of no length keeps a silent person among the speakers, so that they can be the wearer.
            turns += [(start, end, person) for start, end in spans or [(0.0, 0.0)]]
        rows = [(person, f"{start:.3f}", f"{end:.3f}") for start, end, person in sorted(turns)]
        path.write_bytes(as_csv([("speaker", "start", "end"), *rows]))

    def _bar(self, work: str, media: Recording) -> tqdm:
        return progress_bar(f"{self._id}: {work}", "s", total=int(media.duration) + 1, shown=self._choices.progress)


def read_row(row: Row, folder: Path) -> Recording:
    """Read a row as `extract` will, so that what it would refuse is found now."""
    return read_recording(
        row,
        folder=folder,
        name=recording_id(row, folder),
        channel=None,
        label_files=LabelFiles(),
        labels_only=False,
        needs_wearer=bool(row.get("wearer")),
    )


def as_text(name: str) -> str:
    """A name that a spreadsheet won't take for a formula."""
    name = as_printable(name)
    if not name or name[0] in FORMULA_STARTS:
        return f"_{name}"
    return name


def _note_lag(microphone: Microphone) -> None:
    lag = microphone.lag
    changes = []
    if abs(lag.start) >= 0.01:
        changes.append(f"moved {abs(lag.start):.2f} s {'earlier' if lag.start > 0 else 'later'}")
    if lag.drift:
        changes.append(f"corrected for a drift of {abs(lag.drift) * 3600:.2f} s an hour")
    if changes:
        log.warning(
            f"{microphone.sources[0].path}: microphone {microphone.person} was out of step with the sound that it "
            f"shares, so it was {' and '.join(changes)}"
        )


def _compare_lengths(one: Source, chapters: Sequence[Source]) -> None:
    length = float(one.end - one.start)
    other = float(sum(chapter.end - chapter.start for chapter in chapters))
    if abs(length - other) > LENGTHS_APART:
        log.warning(
            f"{one.path}: lasts {length:.1f} s, and {chapters[0].path} lasts {other:.1f} s. "
            "They are taken to start together, so check that with `egocache view`"
        )
