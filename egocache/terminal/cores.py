"""How many cores a command may keep busy."""

import os


def usable_cores() -> int:
    """On Linux a scheduler such as Slurm may grant a process only some of the machine's cores."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
