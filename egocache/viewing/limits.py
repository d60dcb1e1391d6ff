"""The lengths that the help text states. They are apart so that printing it doesn't import FFmpeg."""

DEFAULT_SECONDS, MAX_SECONDS = 30, 600  # of a film
STILL_SECONDS = 10  # the default cutoff of a still, by which the default window has filled
