"""Files to timed sound and frames."""
