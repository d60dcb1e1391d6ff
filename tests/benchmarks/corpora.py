"""Makes labels-only caches of two public corpora that have speech times and need no sound.

    python -m tests.benchmarks.corpora LABELS caches

LABELS holds `voxconverse/`, with the RTTM files of VoxConverse 0.3 in `dev/` and `test/` (Chung et al. 2020), and
`primock57/`, with the TextGrid files of PriMock57 (Papadopoulos Korfiatis et al. 2022). Both are under CC BY 4.0.
Neither has a training split, so the splits here are ours. Nor has either a wearer, so one speaker of each recording is
drawn as that. `--wearer each` casts them all instead.
"""

import argparse
import random
import re
from pathlib import Path

import egocache

ONE_DEV_RECORDING_IN = 4
SPLIT_OF_DAY = {"day1": "train", "day2": "train", "day3": "train", "day4": "dev", "day5": "test"}


def recording(name, length, files, speakers, split):
    wearer = random.Random(name).choice(sorted(speakers))
    labels = "|".join(map(str, files))
    return {"id": name, "length": round(length, 3), "labels": labels, "wearer": wearer, "split": split}


def voxconverse(folder):
    """Its dev is cut into our train and dev, and its test is kept. A recording ends with its last speech."""
    for published in ("dev", "test"):
        for number, path in enumerate(sorted((folder / published).glob("*.rttm"))):
            lines = [line.split() for line in path.read_text().splitlines()]
            length = max(float(line[3]) + float(line[4]) for line in lines)
            split = published
            if published == "dev" and number % ONE_DEV_RECORDING_IN:
                split = "train"
            yield recording(path.stem, length, [path], {line[7] for line in lines}, split)


def primock57(folder):
    """The consultations are split by the day on which they were recorded."""
    for doctor in sorted(folder.glob("*_doctor.TextGrid")):
        name = doctor.stem.removesuffix("_doctor")
        files = [doctor, doctor.with_name(f"{name}_patient.TextGrid")]
        texts = [path.read_text() for path in files]
        length = max(float(re.search(r"xmax = ([\d.]+)", text)[1]) for text in texts)
        speakers = {re.search(r'name = "(.*)"', text)[1] for text in texts}
        if len(speakers) == 1:  # egocache then calls each speaker by their file
            speakers = {path.stem for path in files}
        split = SPLIT_OF_DAY[name.partition("_")[0]]
        yield recording(name, length, files, speakers, split)


CORPORA = {"voxconverse": voxconverse, "primock57": primock57}


def labels_cache(name, labels, caches):
    """The path of the corpus's cache in the folder `caches`. It is made, or brought up to date."""
    inputs = egocache.Inputs(recordings=list(CORPORA[name](Path(labels, name))))
    path = Path(caches, f"{name}-labels")
    egocache.extract(inputs, egocache.Settings(labels_only=True), path)
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels")
    parser.add_argument("caches")
    arguments = parser.parse_args()
    for corpus in CORPORA:
        print(labels_cache(corpus, arguments.labels, arguments.caches))
