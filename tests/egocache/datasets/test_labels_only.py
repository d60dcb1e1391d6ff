"""Caches of labels alone: from AMI, from a manifest with lengths, and from recordings that have media."""

import json
import re
import shutil
import subprocess
import sys
import tarfile
from collections import Counter
from pathlib import Path

import pytest

import egocache
from egocache import EgocacheError, Inputs, Settings
from egocache.datasets import read_dataset
from tests.support.ami_files import MEETINGS, add_sound, write_ami
from tests.support.commands import assert_same_arrays, extract, run, summary
from tests.support.media_files import noise_wav, rttm_line, write_text
from tests.support.paths import RELEASED

AMI = Inputs(dataset="ami", root="ami")
LABELS_ONLY_RELEASE = RELEASED / "cache-format-2"


def labels(inputs, out="labels"):
    assert egocache.extract(inputs, Settings(labels_only=True), out).faults == {}
    assert egocache.verify(out) == []
    return egocache.open_cache(out)


def files(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file() and ".locks" not in path.parts)
    return {
        path.relative_to(folder): (json.loads if path.suffix == ".json" else bytes)(path.read_bytes()) for path in paths
    }


def version(path):
    return json.loads(Path(path).read_text())["format_version"]


def test_the_real_clone_gives_the_standard_split(data):
    with tarfile.open(data / "ami" / "diarization-setup.tar.gz") as archive:
        archive.extractall("ami", filter="data")
    recordings = read_dataset(AMI, labels_only=True).recordings
    assert Counter(each.split for each in recordings) == {"train": 136, "dev": 18, "test": 16}
    (meeting,) = (each for each in recordings if each.id == "ES2011a")
    assert (meeting.cutoffs, meeting.group, len(meeting.annotations.names)) == (5569, "ES2011", 4)
    held_out = {each.group for each in recordings if each.split != "train"}
    assert held_out == {"ES2011", "IS1008", "TS3004", "IB", "ES2004", "IS1009", "TS3003", "EN2002"}
    assert not held_out & {each.group for each in recordings if each.split == "train"}
    assert meeting.annotations.speech[0] == egocache.Speech(0, 34_270_000, 44_390_000)


def test_the_command_needs_no_torch_and_info_describes_the_cache():
    write_ami()
    command = "-X importtime -m egocache extract --dataset ami --root ami --labels-only"
    done = subprocess.run([sys.executable, *command.split()], capture_output=True, text=True, check=True)
    assert "torch" not in done.stderr and "--wearer each" in done.stderr
    cache = egocache.open_cache("caches/ami-labels")
    assert {name: (each.split, each.group, each.cutoffs, each.wearer) for name, each in cache.recordings.items()} == {
        name: (split, name[:-1], 200, None) for name, split in MEETINGS.items()
    }
    assert len({each.media_id for each in cache.recordings.values()}) == len(MEETINGS)
    shown = run("egocache", "info", "caches/ami-labels").out
    assert all(
        part in shown for part in ("labels only", "CC BY 4.0", "Carletta", "--wearer each", "state     finished")
    )


def test_a_cache_that_names_each_meeting_as_a_group_gives_its_series(monkeypatch):
    write_ami()
    with monkeypatch.context() as patch:
        patch.setattr("egocache.datasets.ami.ami_series", str)
        labels(AMI)
    assert all('"ES1"' not in path.read_text() for path in Path("labels").rglob("recording.json"))
    groups = {name: each.group for name, each in egocache.open_cache("labels").recordings.items()}
    assert groups == {"ES1a": "ES1", "ES1b": "ES1", "IS2a": "IS2", "TS3a": "TS3"}


def test_the_released_cache_opens_and_its_manifest_resumes_it_unchanged():
    shutil.copytree(LABELS_ONLY_RELEASE, "old")
    cache = labels(Inputs(manifest="old/manifest.csv"), "old/cache")
    assert files("old") == files(LABELS_ONLY_RELEASE) and version("old/cache/cache.json") == 2
    talk = cache.recordings["talk"]
    assert (cache.streams, talk.labelled, talk.wearer, talk.cutoffs) == ({}, True, None, 30)
    assert talk.speech() == (egocache.Speech(0, 500_000, 2_000_000), egocache.Speech(1, 2_500_000, 5_000_000))


@pytest.mark.parametrize("lost", ["speech.parquet", "recording.json", "../../cache.json"])
def test_extract_and_copy_mend_a_lost_file(lost):
    write_ami()
    cache = labels(AMI)
    egocache.copy("labels", "copy")
    whole = files("labels")
    for folder in ("labels", "copy"):
        (next(Path(folder, "recordings").glob("ts3a*")) / lost).unlink()
    assert lost.endswith("cache.json") or egocache.verify("labels")
    labels(AMI)
    assert egocache.copy("labels", "copy").recordings["TS3a"].speech() == cache.recordings["TS3a"].speech()
    assert files("labels") == files("copy") == whole


def test_parts_merge_again():
    write_ami()
    labels(AMI)
    for name, splits in (("a", ["train"]), ("b", ["dev", "test"])):
        egocache.copy("labels", name, splits=splits)
    egocache.merge(["a", "b"], "both")
    assert files("both") == files("labels")


def test_an_interrupted_update_of_labels_is_not_finished():
    write_ami()
    before = len(labels(AMI).recordings["TS3a"].speech())
    folder = next(Path("labels/recordings").glob("ts3a*"))
    shutil.copytree(folder, "stale")
    write_text("ami/only_words/rttms/test/TS3a.rttm", rttm_line("A", 1, 2, "TS3a"))
    assert len(labels(AMI).recordings["TS3a"].speech()) == 1 < before
    shutil.copytree("stale", folder, dirs_exist_ok=True)
    assert egocache.open_cache("labels").unfinished() == ("TS3a",)
    with pytest.raises(EgocacheError, match="unfinished or damaged in TS3a"):
        egocache.copy("labels", "copy")


def test_sound_can_be_added_where_it_was_downloaded(caplog):
    write_ami(seconds=4)
    labels(AMI, "cache")
    with pytest.raises(EgocacheError, match=r"no sound at ami/amicorpus/ID/audio/ID\.Mix-Headset\.wav"):
        summary(AMI, "cache", streams=["audio"])
    add_sound("ami", "ES1a", 4)
    add_sound("ami", "TS3a", 5)
    cache = extract(AMI, "cache", streams=["audio"])
    assert "leaving out 2 of 4 recordings" in caplog.text and egocache.verify("cache") == []
    assert {name: each.shape("audio")[0] for name, each in cache.recordings.items()} == {"ES1a": 20, "TS3a": 20}
    assert_same_arrays(cache, fresh := extract(AMI, "fresh", streams=["audio"]))
    write_text("ami/only_words/rttms/test/TS3a.rttm", rttm_line("A", 1, 2, "TS3a"))
    assert labels(AMI, "cache").recordings["TS3a"].speech() == (egocache.Speech(0, 1_000_000, 3_000_000),)
    assert_same_arrays(egocache.open_cache("cache"), fresh)
    add_sound("ami", "IS2a", 1)
    assert "download it again" in read_dataset(AMI).faults["IS2a"]


def test_other_datasets_give_the_labels_and_boxes_of_a_cache_with_features(sample, sample_cache):
    cache = labels(Inputs(dataset="easycom", root=sample))
    assert cache.expected == sample_cache.expected and version(Path(sample_cache.path, "cache.json")) == 1
    for name, full in sample_cache.recordings.items():
        own = cache.recordings[name]
        assert (own.media_id, own.boxes_id, own.wearer) == (full.media_id, full.boxes_id, full.wearer)
        assert own.speech() == full.speech() and (own.latest_slots() == full.read("slots")[:, -1]).all()


def test_a_manifest_gives_lengths_where_media_is_absent(caplog):
    write_text("talk.csv", "speaker,start,end", "A,0.5,1", "B,1,2")
    noise_wav("here.wav", 2)
    rows = ('gone.wav,"2,5",talk.csv', "here.wav,99,talk.csv", ",3,talk.csv")
    inputs = Inputs(manifest=write_text("m.csv", "audio,length,labels", *rows))
    assert {name: each.cutoffs for name, each in labels(inputs).recordings.items()} == {
        "gone": 12,
        "here": 10,
        "talk": 15,
    }
    assert "names no wearer" in caplog.text
    with_media = read_dataset(inputs)
    assert ([each.id for each in with_media.recordings], list(with_media.faults)) == (["here"], ["gone"])
    described = Inputs(recordings=[{"id": "a", "length": 3, "labels": [("A", 0, 1), ("B", 1, 2)], "wearer": "B"}])
    assert labels(described, "described").recordings["a"].wearer == 1


def test_an_rttm_speaker_of_na_is_nobody_in_particular(caplog):
    write_text("a.rttm", rttm_line("A", 0, 1), rttm_line("<NA>", 1, 1))
    speech = labels(Inputs(manifest=write_text("m.csv", "labels,length", "a.rttm,3"))).recordings["a"].speech()
    assert [each.person for each in speech] == [0, -1] and "names no speaker in 1 row" in caplog.text


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (["a,1:30,talk.csv,A"], "line 2: length .* not a plain number"),
        (["a,,talk.csv,A"], "line 2: .* gives no length"),
        ([",3,,"], "line 2: .* give it an id"),
        (["a,3,talk.csv,A", "Total,3,,"], "line 3: names neither media nor labels"),
        (["a,-3,talk.csv,A"], "line 2: shorter than the first cutoff"),
        (["a,0.4,talk.csv,A"], "by its `length`, lasts 0.4 s"),
        (["a,0.3,talk.csv,A"], "must be in seconds, and not in minutes"),
        (["a,3,talk.csv,A", "b,3,talk.csv,"], "line 3: the wearer is not given"),
    ],
)
def test_a_bad_row_is_named(rows, cause):
    write_text("talk.csv", "speaker,start,end", "A,0.5,1", "B,1,2")
    write_text("m.csv", "id,length,labels,wearer", *rows)
    result = run("egocache", "extract", "--manifest", "m.csv", "--labels-only")
    assert result.status and re.search(cause, result.err) and not Path("caches").exists()


@pytest.mark.parametrize(
    ("name", "lines", "cause"),
    [
        ("lists/test.meetings.txt", ["../TS3a"], "line 1: is not the name of one meeting"),
        ("lists/test.meetings.txt", ["TS3a", "ES1a"], "line 2: ES1a is in both train and test"),
        ("lists/test.meetings.txt", ["TS9z"], r"TS9z\.uem: no such file"),
        ("uems/test/TS3a.uem", ["TS3a 1 0 10", "TS3a 1 20 40"], r"TS3a\.uem: must hold one line"),
        ("lists/dev.meetings.txt", [], r"dev\.meetings\.txt: lists no meeting"),
        ("uems/test/TS3a.uem", ["TS3a 1 5 40"], "must be labelled from 0"),
        ("only_words/rttms/test/TS3a.rttm", [], r"TS3a\.rttm: holds no speech"),
        ("only_words/rttms/test/TS3a.rttm", [rttm_line("A", 0, 1, "ES1a")], "holds the speech of ES1a"),
    ],
)
def test_a_bad_file_of_the_clone_is_named(name, lines, cause):
    write_text(write_ami() / name, *lines)
    with pytest.raises(EgocacheError, match=cause):
        labels(AMI)
    assert not Path("labels").exists()


@pytest.mark.parametrize("extra", ["--backbone tiny", "--streams audio", "--context 4", "--shard 1/2", "--slurm"])
def test_options_for_a_model_are_refused(extra):
    write_ami()
    result = run("egocache", "extract", "--dataset", "ami", "--root", "ami", "--labels-only", *extra.split())
    assert result.status and "--labels-only" in result.err and extra.split()[0] in result.err


def test_a_uem_that_ends_well_before_its_labels_is_refused():
    write_text(write_ami() / "uems/test/TS3a.uem", "TS3a 1 0.000 30.000")
    with pytest.raises(EgocacheError, match=r"TS3a\.uem: gives a length of 30\.0 s, but .*TS3a\.rttm go on to 3\d\.\d"):
        labels(AMI)
    assert not Path("labels").exists()


def test_all_real_meetings_are_read_and_the_one_that_is_cut_is_named(data, caplog):
    shutil.unpack_archive(data / "ami" / "diarization-setup.tar.gz", "ami", filter="data")
    dataset = read_dataset(AMI, labels_only=True)
    assert (len(dataset.recordings), dataset.faults) == (170, {})
    assert re.findall(r"(\w+)\.uem: gives a length", caplog.text) == ["TS3007c"]
    assert "the last 10.2 s are left out" in caplog.text


@pytest.mark.parametrize(
    ("length", "unit", "status", "said"),
    [
        (599.5, "", 0, None),
        (597, "", 0, "the last 3.0 s are left out"),
        (500, "", 1, "gives a length of 500.0 s, but the labels in talk.csv go on to 600.0 s"),
        (500, "seconds", 0, "the last 100.0 s are left out"),
    ],
)
def test_a_manifest_s_length_cuts_no_labels_in_silence(length, unit, status, said):
    write_text("talk.csv", "speaker,start,end", "A,1,200", "B,210,400", "A,410,450", "B,460,600")
    write_text("m.csv", "labels,length,label_unit", f"talk.csv,{length},{unit}")
    result = run("egocache", "extract", "--manifest", "m.csv", "--labels-only")
    assert result.status == status
    assert said in result.err if said else "gives a length" not in result.err
