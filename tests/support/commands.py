"""The product as the tests call it."""

import contextlib
import io
import multiprocessing
import sys
from typing import NamedTuple
from unittest import mock

import numpy as np

import egocache
import egocache.cli
import heads.cli
from egocache import Execution, Inputs, Settings

SMALL = {"backbone": "tiny", "frame_tokens": 8, "dtype": "float32"}
SMALL_FLAGS = ("--backbone", "tiny", "--frame-tokens", "8", "--dtype", "float32", "--no-audit")
# Real processes that needn't each import PyTorch.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    ["heads.cli", "heads.fitting", "heads.studies.report", "egocache.cli", "egocache.extraction.running"]
)


def summary(inputs, out, execution=None, **settings):
    inputs = inputs if isinstance(inputs, Inputs) else Inputs(manifest=inputs)
    execution = Execution(**{"progress": False, "audit": False} | (execution or {}))
    return egocache.extract(inputs, Settings(**SMALL | settings), out, execution=execution)


def extract(inputs, out, execution=None, **settings):
    assert summary(inputs, out, execution, **settings).faults == {}
    return egocache.open_cache(out)


def fit(cache, out=None, fusion="global+audio", memory=8, **options):
    joins = {name: options.pop(name) for name in ("audio_from", "visual_from") if name in options}
    execution = heads.Execution(device="cpu", memory=memory, progress=False)
    settings = heads.Settings(fusion=fusion, **{"seeds": [0]} | options)
    return heads.fit(getattr(cache, "path", cache), settings, out, execution=execution, **joins)


def arrays(cache):
    return {(name, array): each.read(array) for name, each in cache.recordings.items() for array in each.arrays}


def assert_same_arrays(got, expected, tolerance=0):
    got, expected = arrays(got), arrays(expected)
    assert got.keys() == expected.keys()
    for key, values in expected.items():
        np.testing.assert_allclose(got[key].astype(float), values, tolerance, tolerance, err_msg=str(key))


class Result(NamedTuple):
    status: int
    out: str
    err: str


class Screen(io.StringIO):
    """A test may make it pass for a terminal."""


def run(program, *arguments):
    """A command's real entry point, in this process. A traceback fails the test."""
    main = {"egocache": egocache.cli.main, "heads": heads.cli.main}[program]
    out, err = Screen(), Screen()
    with (
        mock.patch.object(sys, "argv", [program, *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as exit:
            code = exit.code
    if isinstance(code, str):
        return Result(1, out.getvalue(), err.getvalue() + code)
    return Result(code or 0, out.getvalue(), err.getvalue())
