"""Checks that runs may stand in one table."""

from egocache import EgocacheError
from heads.runs.comparable import common_recordings
from heads.runs.run import Run


def require_same_recordings(runs: list[Run]) -> list[str]:
    """Refuse runs that scored different recordings. Returns the recordings' ids, in the first run's order."""
    for later, run in enumerate(runs):
        for earlier in runs[: later + 1]:
            common = common_recordings(earlier, run)
            if max(len(earlier.record.scored_on), len(run.record.scored_on)) > len(common):
                raise EgocacheError(
                    f"{earlier.path} and {run.path} scored different recordings, so one table would mislead. "
                    "Use `heads compare`, which keeps only the recordings that both scored"
                )
    return list(runs[0].record.scored_on)
