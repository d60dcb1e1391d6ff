"""Ego4D's audio-visual diarization clips."""
