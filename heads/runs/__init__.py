"""The run folder: writing, checking and reading it."""
