"""One head of a run, ready for new media: its weights, its controller, and how to make its features."""

from pathlib import Path

from egocache import EgocacheError, LiveSource, Stream
from heads.live.controller import Controller
from heads.runs.caveats import caveats
from heads.runs.folder import Run, as_run, record_of
from heads.runs.weights import choose_seed, load_head
from heads.runs.writer import MODEL_KEYS
from heads.wording import log


class Agent:
    def __init__(self, run: Run | str | Path, seed: int | None, recall: int, adapter: str | Path | None) -> None:
        self.run = run = as_run(run)
        record = record_of(run)
        if not run.deployable or not run.streams:
            raise EgocacheError(
                f"{run.path}: {run.settings.fusion} is a control or probe, and can't run on media alone"
            )
        if "models" not in record:
            raise EgocacheError(f"{run.path}: is in an old format that doesn't name its models; fit it again")
        seed = choose_seed(run, seed)
        self.shapes = {array: tuple(shape) for array, shape in record["shapes"].items()}
        self.streams = {
            name: Stream(name, identity, record["stream_settings"][name], *map(record["models"][name].get, MODEL_KEYS))
            for name, identity in run.streams.items()
        }
        self.head = load_head(run, seed, self.shapes)
        self.adapter = adapter or (run.path if record.get("tuning") else None)
        self.controller, self.caveats = Controller(run, seed, recall), caveats([run])
        for caveat in self.caveats:
            log.warning(caveat)

    def note_missing(self, video: bool, boxes: bool) -> None:
        if not video and self.streams.keys() & {"visual", "people"}:
            log.warning("there is no video, so the head's vision is masked")
        elif not boxes and "people" in self.streams:
            effect = "whole frames are pooled" if "pooled" in self.shapes else "nobody is in view"
            log.warning(f"no boxes are given, so {effect}")


def note_channel(run: Run, source: LiveSource, channel: int | None) -> None:
    """Warn if the run was trained on one channel. That is not made the default, since devices number them freely."""
    trained = {own.get("channel") for own in record_of(run).get("stream_settings", {}).values()} - {None}
    if trained and channel is None and source.channels > 1:
        mean = f"the mean of {source.channels} channels"
        log.warning(f"{run.path} was trained on channel {trained.pop()}, and now gets {mean}; see --channel")
