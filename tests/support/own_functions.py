"""Extracts with a function as the encoder."""

from tests.support.commands import extract


def own(inputs, out="cache", execution=None, **settings):
    plain = {"backbone": None, "frame_tokens": 144}
    return extract(inputs, out, {"audit": True} | (execution or {}), **plain | settings)
