"""Measures the figures of docs/timing.md.

    python -m tests.benchmarks.timing --clips FOLDER caches/voxconverse-labels caches/primock57-labels

FOLDER holds two-channel FLAC files, each with an RTTM whose speakers are 1 and 2. `corpora.py` makes the caches.
"""

import argparse
import tempfile
from pathlib import Path

import heads
from tests.support.timing_scores import runs_on_clips


def show(title, runs):
    print(title)
    for name, run in runs.items():
        metrics = run.metrics
        print(f"  {name}: mean mAP {metrics['mean_map']:.1f}, mAP at 0.2 s {metrics['map'][0]:.1f}")
    print(f"  {metrics['pairs'][0]:,} cutoffs in {len(metrics['conversations'])} conversations")


def runs_on_labels(run, cache, folder):
    persistence = heads.Settings(fusion="persistence", seeds=[0])
    return {
        "persistence": heads.fit(cache, persistence, folder / "persistence"),
        "timing": heads.evaluate(run, cache, folder / "timing", wearer="labelled"),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("caches", nargs="*", type=Path)
    parser.add_argument("--clips", type=Path)
    parser.add_argument("--run", default="timing")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.clips:
            clips = sorted(arguments.clips.glob("*.flac"))
            runs = runs_on_clips(arguments.run, clips, Path(scratch))
            show(arguments.clips.name, runs)
            print(f"  gain: {heads.compare(runs['held'], runs['detector']).measures['mean_map']}")
        for number, cache in enumerate(arguments.caches):
            show(cache.name, runs_on_labels(arguments.run, cache, Path(scratch, str(number))))
