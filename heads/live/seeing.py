"""Chooses how the picture of new media is cut and where its boxes come from, so that a head sees as in its run."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

from egocache import EgocacheError, LiveFeatures
from egocache.terminal.wording import listed
from heads.batches.inputs import UNKNOWN
from heads.fusions import split_added
from heads.notices import log
from heads.runs.folder import short_name
from heads.runs.input_changes import name_boxes
from heads.runs.run import Run

EASYCOM_SHAPES = (1.85, 2.1)  # width over height of a 16:9 picture with a banner
Boxes = Literal["none", "given", "detected"]
BLIND = {"audio", "signals"}  # the streams that no picture goes into


def rotate_for(run: Run, asked: int | None) -> Callable[[], int | None]:
    """Gives the degrees by which new media is turned: those asked for, or the run's. Call it if there is a picture."""

    def choose() -> int | None:
        turns = run.record.inputs.get("rotated", [])
        sees = any(split_added(name)[0] not in BLIND for name in run.streams)
        if asked is not None or not (turns and sees):
            return asked
        if len(turns) > 1:
            raise EgocacheError(
                f"{run.path}: its recordings were turned by {listed([str(turn) for turn in sorted(turns)])} degrees; "
                "choose with --rotate"
            )
        log.warning(
            f"the picture is turned by {turns[0]} degrees, as those of {run.path} were. "
            "If this camera is upright, give --rotate 0"
        )
        return turns[0]

    return choose


class Seeing:
    """`cut_banner` and `faces` are the user's own choices, or None for the run's. `boxes` is whether they give any."""

    def __init__(
        self,
        run: Run,
        picture: tuple[int, int] | None,
        cut_banner: bool | None,
        boxes: bool,
        faces: bool | None,
        face_model: str | Path | None,
    ) -> None:
        if faces and boxes:
            raise EgocacheError("--faces finds the boxes itself, so give either it or boxes of your own")
        if picture is not None and len(picture) != 2:
            raise EgocacheError(f"a picture of {picture}: give a height and a width")
        if picture is None and (faces or cut_banner):
            option = "--faces" if faces else "--cut-banner"
            raise EgocacheError(f"{option} needs a picture, and there is no video")
        self.picture = picture
        self.face_model = face_model
        self._run = run
        self._inputs = run.record.inputs
        self._reads = {split_added(name)[0] for name in run.streams}
        self._asked: Boxes = "given" if boxes else "none"
        if faces:
            self._asked = "detected"
        is_told = bool(boxes) or faces is not None
        self.cut_banner = picture is not None and self._cuts_banner(picture, cut_banner)
        self._boxes = {} if picture is None else self._choose_boxes(is_told)
        if face_model is not None and "detected" not in (self._asked, *self._boxes.values()):
            raise EgocacheError("--face-model goes with --faces")
        if picture is None and self._reads & {"visual", "people"}:
            log.warning("there is no video, so the head's vision is masked")
        if faces and "people" not in self._reads:
            log.warning(f"{short_name(run.path)} reads no boxes, so --faces changes no score")

    def boxes_of(self, suffix: str) -> Boxes:
        """Where the boxes come from for the run's main streams, or for those of one `--with` cache."""
        return self._boxes.get(f"people{suffix}", self._asked)

    def tracker_of(self, suffix: str) -> str | None:
        """The run's `boxes_by`, if the user's boxes stand in for its tracks, whose ids may be reused."""
        trained_on = self._inputs["boxes"].get(f"people{suffix}", ())
        if self.boxes_of(suffix) != "given" or "detected" not in trained_on:
            return None
        return next(iter(self._run.record.boxes_by), None)

    def _cuts_banner(self, picture: tuple[int, int], asked: bool | None) -> bool:
        height, width = picture
        narrowest, widest = EASYCOM_SHAPES
        looks_like_easycom = narrowest * height < width < widest * height
        subject = f"this picture of {width} x {height}"
        if asked and not looks_like_easycom:
            log.warning(f"{subject} doesn't look like EasyCom's. --cut-banner cuts whatever is left of a 16:9 picture")
        if asked is not None:
            return asked
        cuts = self._inputs["cropped"]
        if self._reads <= BLIND or not any(cuts):
            return False
        # A manifest's `banner` cuts a picture of any shape. EasyCom's own have one shape, so another has no banner.
        if cuts == [True] and (looks_like_easycom or self._run.record.dataset != "easycom"):
            return True
        if not looks_like_easycom:
            return False
        past = "doesn't record whether it had one cut off" if UNKNOWN in cuts else "had one cut off only some pictures"
        raise EgocacheError(
            f"{subject} looks as if it has EasyCom's banner, and {self._run.path} {past}; choose with --cut-banner or "
            "--no-cut-banner"
        )

    def _choose_boxes(self, is_told: bool) -> dict[str, Boxes]:
        repeated = {stream: self._repeatable(stream) for stream in self._inputs["boxes"]}
        lacking = [stream for stream in repeated if repeated[stream] is None]
        if lacking and not is_told:
            kinds = self._inputs["boxes"][lacking[0]]
            past = "doesn't record whether it had boxes" if UNKNOWN in kinds else f"had {name_boxes(kinds)}"
            if kinds == ["detected"]:
                past += ", of another tracker than this egocache's"
            raise EgocacheError(
                f"{self._run.path}: {past}. Give the people's boxes with --boxes, have them found with --faces, or "
                "go without them with --no-faces"
            )
        # Boxes of the user's own are for the streams that need them, if there are such.
        overrides = is_told and not (lacking and self._asked == "given")
        chosen = {}
        for stream, boxes in repeated.items():
            chosen[stream] = self._asked if overrides or boxes is None else boxes
            self._note_other_boxes(stream, chosen[stream])
        return chosen

    def _repeatable(self, stream: str) -> Boxes | None:
        """The boxes that a stream had, if they can be made again from the media alone."""
        kinds = self._inputs["boxes"][stream]
        if kinds in ([], ["none"]):
            return "none"
        makers = self._run.record.boxes_by
        is_ours = all(f"{maker} ".startswith(f"{LiveFeatures.faces_by} ") for maker in makers)
        return "detected" if kinds == ["detected"] and is_ours else None

    def _note_other_boxes(self, stream: str, boxes: Boxes) -> None:
        kinds = self._inputs["boxes"][stream]
        if boxes == "detected" and self._repeatable(stream) != "detected":
            log.warning(
                f"{self._run.path} was not trained on the tracks that --faces finds ({LiveFeatures.faces_by}), so its "
                "scores and thresholds may not carry over. To train on them, extract with --boxes detect"
            )
        elif kinds and boxes not in kinds and UNKNOWN not in kinds:
            now = "your boxes" if boxes == "given" else "none"
            log.warning(f"{self._run.path} was trained on {name_boxes(kinds)}, and now gets {now}")
