"""Runs, reports and forecasts arrive whole, one command at a time, and over nothing of the user's."""

import os
import resource
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

import heads
from egocache import EgocacheError
from tests.support.commands import PROCESSES, fit, run
from tests.support.media_files import noise_wav
from tests.support.paths import RELEASED
from tests.support.planted import talking, write_cache

pytestmark = pytest.mark.usefixtures("standard_fonts")


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    recordings = {split: (split, *talking(0, 20)) for split in ("train", "test")}
    return write_cache(tmp_path_factory.mktemp("outputs") / "cache", recordings)


@pytest.fixture
def fitting(cache):
    return "fit", "--features", cache, "--fusion", "audio", "--epochs", 1, "--device", "cpu"


def child(arguments, event, name, action, answer):
    waiting = [action]

    def at_the_moment(seen, details):
        writes = seen != "open" or details[2] & (os.O_WRONLY | os.O_RDWR)
        if seen == event and waiting and writes and str(details[0]).endswith(name):
            waiting.pop()()

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background starts with it ignored
    sys.addaudithook(at_the_moment)
    answer.send(run("heads", *arguments))


def interrupted(arguments, event, name, action):
    """Run a command in another process, which calls `action` just before it opens or renames the file `name`."""
    ours, theirs = PROCESSES.Pipe()
    (process := PROCESSES.Process(target=child, args=(arguments, event, name, action, theirs))).start()
    process.join(120)
    return ours.recv() if ours.poll() else process.exitcode


def raising(number):
    return partial(signal.raise_signal, number)


FULL_DISK = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (100, 100))  # every longer write now fails


def names(folder="."):
    return sorted(path.name for path in Path(folder).iterdir())


def test_fits_at_once_each_get_a_folder(fitting):
    meet, rates = partial(PROCESSES.Barrier(3).wait, 60), (0.1, 0.2, 0.3)
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda lr: interrupted((*fitting, "--lr", lr), "open", "metrics.json", meet), rates))
    assert tuple(heads.open_run(result.out.split()[-1]).settings.lr for result in results) == rates
    assert names("runs") == ["cache-audio", "cache-audio-2", "cache-audio-3"]


def pause(barrier):
    barrier.wait(60)
    barrier.wait(60)


def test_a_second_command_is_refused_while_the_first_writes(fitting):
    for arguments, name in (((*fitting, "--out", "run"), "metrics.json"), (("report", "run"), "main.csv")):
        barrier = PROCESSES.Barrier(2)
        with ThreadPoolExecutor() as pool:
            first = pool.submit(interrupted, arguments, "open", name, partial(pause, barrier))
            barrier.wait(60)
            second = run("heads", *arguments)
            barrier.wait(60)
        assert (first.result().status, second.status, "another command is writing" in second.err) == (0, 1, True)
    assert names() == ["report-files", "report.html", "run"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL, "a full disk"])
def test_a_fit_that_stops_in_its_last_write_leaves_no_run_and_works_again(fitting, stop):
    result = interrupted(fitting, "open", "run.json", FULL_DISK if stop == "a full disk" else raising(stop))
    if stop == signal.SIGKILL:
        assert (result, Path("runs/cache-audio").exists()) == (-stop, False)
    else:
        assert (bool(result.status), names("runs")) == (True, [])
        assert stop != "a full disk" or "runs/cache-audio" in result.err
    assert run("heads", *fitting).status == 0
    assert names("runs") == ["cache-audio"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_run_that_was_committed_but_only_half_moved_is_finished(fitting, stop):
    Path("run").mkdir()
    result = interrupted((*fitting, "--out", "run"), "os.rename", "run.json", raising(stop))
    assert result == -stop if stop == signal.SIGKILL else heads.open_run("run")
    assert run("heads", *fitting, "--out", "run").status == 0
    assert names() == ["run"]


def test_a_killed_fit_s_leftovers_go_although_it_now_gets_another_number(fitting):
    Path("runs").mkdir()
    Path("runs/cache-audio").touch()
    assert interrupted(fitting, "open", "run.json", raising(signal.SIGKILL)) == -signal.SIGKILL
    Path("runs/cache-audio").unlink()
    assert (run("heads", *fitting).status, names("runs")) == (0, ["cache-audio"])


def test_a_report_that_stops_keeps_the_earlier_one_and_works_again(cache):
    command = "report", fit(cache, "run", "prior").path, "--resamples", 100
    assert run("heads", *command).status == 0
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    assert "report.html" in interrupted(command, "open", "report.html", FULL_DISK).err
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before
    other = *command, "run"
    assert interrupted(other, "os.rename", "main.csv", raising(signal.SIGKILL)) == -signal.SIGKILL
    assert run("heads", *command).status == 0
    assert {path for path in Path().rglob("*") if path.is_file()} == before.keys()


def test_a_refit_keeps_the_user_s_files_and_replaces_none_that_was_changed(cache):
    folder = fit(cache, fusion="prior").path
    (folder / "seed-0/notes.txt").write_text("mine")
    (folder / "timelines.parquet").unlink()
    assert fit(cache, fusion="prior").path == folder
    (folder / "metrics.json").write_text("mine")
    with pytest.raises(EgocacheError, match=r"metrics\.json: has changes"):
        fit(cache, folder, "prior")
    assert fit(cache, fusion="prior").path.name == "cache-prior-2"
    assert (folder / "seed-0/notes.txt").read_text() == (folder / "metrics.json").read_text() == "mine"


def test_a_run_goes_into_the_current_folder_or_through_a_link(cache, monkeypatch):
    Path("far").mkdir()
    Path("link").symlink_to("far")
    assert fit(cache, "link", "prior").metrics == heads.open_run("far").metrics
    monkeypatch.chdir("far")
    fit(cache, ".", "prior")
    assert (names(".."), names()) == (["far", "link"], ["metrics.json", "run.json", "seed-0", "timelines.parquet"])


def test_predict_replaces_only_a_forecast_that_is_as_it_wrote_it():
    command = "heads", "predict", RELEASED / "format-2/run", noise_wav("a.wav", 1)
    assert run(*command).status == run(*command).status == 0
    table, picture = Path("a-forecast.csv"), Path("a-forecast.png")
    written = table.read_bytes()
    with_a_column, with_a_value = written.replace(b"\r\n", b",mine\r\n"), written.replace(b"\n0.2,", b"\n0.25,")
    for path, mine in ((table, with_a_column), (table, with_a_value), (picture, b"my drawing")):
        ours = path.read_bytes()
        path.write_bytes(mine)
        assert (f"{path}: has changes" in run(*command).err, path.read_bytes()) == (True, mine)
        path.write_bytes(ours)
