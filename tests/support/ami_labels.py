"""AMI's word labels as timelines, read straight from pyannote/AMI-diarization-setup, with each speaker the wearer."""

import tarfile
from decimal import Decimal
from pathlib import PurePosixPath

from egocache import Speech
from heads.labels.timelines import Timeline


def ami_timelines(archive, split):
    with tarfile.open(archive) as files:
        texts = {
            path.name: files.extractfile(member).read().decode()
            for member in files
            if (path := PurePosixPath(member.name)).parent.name == split
        }
    timelines = []
    for meeting in sorted(name.removesuffix(".uem") for name in texts if name.endswith(".uem")):
        lines = [line.split() for line in texts[f"{meeting}.rttm"].splitlines()]
        people = sorted({line[7] for line in lines})
        starts, lengths = ([int(Decimal(line[column]) * 10**6) for line in lines] for column in (3, 4))
        speech = [Speech(people.index(line[7]), s, s + n) for line, s, n in zip(lines, starts, lengths, strict=True)]
        cutoffs = int(5 * Decimal(texts[f"{meeting}.uem"].split()[3]))
        timelines += [
            Timeline(f"{meeting}-{wearer}", meeting, cutoffs, wearer, speech) for wearer in range(len(people))
        ]
    return timelines
