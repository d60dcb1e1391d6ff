"""Saves, scores and commits one arm's run in the background, while the next arm trains."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from typing import NamedTuple

from egocache import EgocacheError
from egocache.errors import blaming
from heads.notices import log
from heads.runs.run import Run


class _Unfinished(NamedTuple):
    arm: str
    run: Future[Run]
    held: ExitStack  # its folder's reservation, which only the thread that took it can release


class Finisher:
    """However its block ends, every arm that was trained is written before the block is left."""

    def __init__(self) -> None:
        self.runs: dict[str, Run] = {}  # by arm
        self._thread = ThreadPoolExecutor(1)
        self._unfinished: deque[_Unfinished] = deque()

    def add(self, arm: str, finish: Callable[[], Run], held: ExitStack) -> None:
        """Start `finish`, and take over what `held` holds until that has ended."""
        self._unfinished.append(_Unfinished(arm, self._thread.submit(finish), held.pop_all()))

    def wait(self, leave: int = 0) -> None:
        """Wait for all but the latest `leave` arms. An arm's error is raised here, under its name."""
        while len(self._unfinished) > leave:
            wait([self._unfinished[0].run])
            self._collect()

    def _collect(self) -> None:
        arm, run, held = self._unfinished.popleft()
        with blaming(f"arm {arm}"), held:
            self.runs[arm] = run.result()

    def __enter__(self) -> "Finisher":
        return self

    def __exit__(self, *error: object) -> None:
        """Arms are left only if the study is stopping, and the cause of that stays its error."""
        with self._thread:
            while self._unfinished:
                arm, run, _ = self._unfinished[0]
                while not run.done():  # releasing the folder now would delete files that are being written
                    with suppress(KeyboardInterrupt, SystemExit):
                        wait([run])
                try:
                    self._collect()
                except (EgocacheError, OSError) as failure:
                    log.warning(f"the run of {arm} was not written either: {failure}")
