"""The lengths that the help text states. They are apart so that printing it doesn't import FFmpeg."""

DEFAULT_SECONDS = 30  # of a film
MAX_SECONDS = 600
STILL_SECONDS = 10  # the default cutoff of a still, by which the default window has filled
