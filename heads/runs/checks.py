"""The error for a file that was not written by `heads fit`."""

from heads.runs.consistency import damaged as damaged
