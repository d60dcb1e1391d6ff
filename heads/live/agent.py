"""One head of a run, with all that is needed to make its features again."""

from pathlib import Path

from egocache import EgocacheError, LiveSource, Stream
from heads.batches.corpus import log
from heads.live.controller import Controller
from heads.runs import folder
from heads.runs.caveats import caveats
from heads.runs.folder import Run, record_of
from heads.runs.weights import choose_seed, load_head
from heads.runs.writer import OF_A_MODEL


class Agent:
    def __init__(self, run: Run | str | Path, seed: int | None, recall: int, adapter: str | Path | None) -> None:
        self.run = run = folder.as_run(run)
        record = record_of(run)
        if not run.deployable or not run.streams:
            raise EgocacheError(
                f"{run.path}: {run.settings.fusion} is a control or probe, and can't run on media alone"
            )
        if "models" not in record:
            raise EgocacheError(f"{run.path}: is from before runs named their models; fit it again")
        seed = choose_seed(run, seed)
        self.shapes = {array: tuple(shape) for array, shape in record["shapes"].items()}
        self.streams = {
            name: Stream(name, identity, record["stream_settings"][name], *map(record["models"][name].get, OF_A_MODEL))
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
    """Another device numbers its microphones otherwise, so the run's channel is no default."""
    trained = {own.get("channel") for own in record_of(run).get("stream_settings", {}).values()} - {None}
    if trained and channel is None and source.channels > 1:
        log.warning(
            f"{run.path} heard channel {trained.pop()}, and now gets the mean of {source.channels}; see --channel"
        )
