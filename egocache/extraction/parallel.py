"""Sharing recordings out, and running a worker process on each device."""

import multiprocessing
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import cast

import torch

from egocache.errors import EgocacheError, log
from egocache.extraction.worker import Assignment, Report, Worker
from egocache.recordings import Recording


def share_out(recordings: Sequence[Recording], count: int) -> list[list[Recording]]:
    """Longest first, each to the lightest share. Every process that sees the same recordings gets the same shares."""
    shares: list[list[Recording]] = [[] for _ in range(count)]
    loads = [0] * count
    for recording in sorted(recordings, key=lambda recording: (-recording.cutoffs, recording.id)):
        lightest = loads.index(min(loads))
        shares[lightest].append(recording)
        loads[lightest] += recording.cutoffs
    return shares


def run_workers(assignments: Sequence[Assignment], report: Report) -> dict[str, str]:
    """Returns the cause for each recording that failed. A worker's error is raised once the others have finished."""
    if len(assignments) == 1:
        return Worker(assignments[0], report).run()
    context = multiprocessing.get_context("spawn")
    processes = []
    running = {}  # the device of each worker that has not finished, by its end of the pipe
    faults: dict[str, str] = {}
    errors: list[Exception] = []
    try:
        for assignment in assignments:
            receiver, sender = context.Pipe(duplex=False)
            process = context.Process(target=_work, args=(assignment, sender, log.getEffectiveLevel()))
            process.start()
            processes.append(process)
            sender.close()
            running[receiver] = assignment.device
        while running:
            for receiver in cast(list[Connection], wait(list(running))):
                try:
                    message = receiver.recv()
                except EOFError:
                    message = EgocacheError(f"the worker on {running[receiver]} died; run the same command to resume")
                if isinstance(message, tuple):
                    report(*message)
                    continue
                del running[receiver]
                if isinstance(message, dict):
                    faults |= message
                else:
                    errors.append(message)
    finally:
        for process in processes:
            if running:
                process.terminate()
            process.join()
    if errors:
        raise errors[0]
    return faults


def _work(assignment: Assignment, parent: Connection, log_level: int) -> None:
    """Sends progress, and last its faults or its error. If the parent is gone, the next message ends it."""
    log.setLevel(log_level)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    torch.set_num_threads(min(assignment.cores, torch.get_num_threads()))
    with suppress(BrokenPipeError):
        try:
            worker = Worker(assignment, report=lambda *counts: parent.send(counts))
            parent.send(worker.run())
        except (EgocacheError, OSError) as error:
            parent.send(error)
        except Exception:  # a traceback can't be pickled, so it goes as text
            parent.send(RuntimeError(f"the worker on {assignment.device} failed:\n{traceback.format_exc()}"))
