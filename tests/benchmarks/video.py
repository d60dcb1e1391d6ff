"""The benchmark's stages on other kinds of video. Not a test: run `python -m tests.benchmarks.video --help`."""

import argparse
import heapq
import itertools
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from egocache import write_random_weights
from egocache.bench import measure
from egocache.bench.files import H264, H264_444, write_grainy
from egocache.datasets import Inputs
from egocache.devices import default_dtype, device_names
from egocache.sample.picture import Encoding, Scene
from egocache.settings import Execution, Settings

VP9 = {"b": "10M", "g": "128", "cpu-used": "6", "deadline": "realtime", "row-mt": "1", "tile-columns": "2"}
# The encoding, the height of the 1920-wide picture, and the minutes in a file.
KINDS = {
    "long": (H264, 1080, None),
    "vp9": (Encoding("libvpx-vp9", VP9, rate=30), 1440, 5),
    "444": (H264_444, 1080, 10),
}
LOOP_SECONDS, RATE, AAC_SAMPLES = 10, 48_000, 1024


def write_loop(path, kind):
    encoding, height, _ = KINDS[kind]
    write_grainy(path, Scene(1, height, []), LOOP_SECONDS * encoding.rate, encoding._replace(width=1920))


def write_looped(source, target, minutes):
    """The source's first video stream again and again, with noise as stereo AAC."""
    with av.open(str(source)) as original, av.open(str(target), "w") as file:
        picture = original.streams.video[0]
        video, audio = file.add_stream_from_template(picture), file.add_stream("aac", RATE, layout="stereo")
        noise = np.random.default_rng(0).uniform(-0.1, 0.1, (2, RATE)).astype(np.float32)
        second = av.AudioFrame.from_ndarray(noise, "fltp", "stereo")
        second.sample_rate = RATE
        sounds = [(bytes(each), 0, 0, AAC_SAMPLES, True) for each in audio.encode(second)]
        pictures = [(bytes(p), p.pts, p.dts, p.duration, p.is_keyframe) for p in original.demux(picture) if p.size]

        def packets(stream, tick, shifted):
            for shift, (data, pts, dts, duration, key) in shifted:
                packet = av.Packet(data)
                packet.pts, packet.dts, packet.duration = pts + shift, dts + shift, duration
                packet.stream, packet.time_base, packet.is_keyframe = stream, tick, key
                yield packet

        turns = round(60 * minutes / (picture.duration * picture.time_base))
        shifts = range(0, turns * picture.duration, picture.duration)
        starts = range(0, int(shifts.stop * picture.time_base * RATE), AAC_SAMPLES)
        both = (
            packets(video, picture.time_base, itertools.product(shifts, pictures)),
            packets(audio, Fraction(1, RATE), zip(starts, itertools.cycle(sounds))),
        )
        for packet in heapq.merge(*both, key=lambda packet: packet.dts * packet.time_base):
            file.mux(packet)


def write_case(folder, case, minutes):
    """Gives a manifest. A case is a kind, or a file to loop."""
    folder.mkdir()
    source, each = Path(case), minutes
    if case in KINDS:
        write_loop(source := folder / "loop.mp4", case)
        each = min(minutes, KINDS[case][-1] or minutes)
    write_looped(source, folder / "video.mp4", each)
    rows = [f"clip-{number},video.mp4\n" for number in range(round(minutes / each))]
    (folder / "manifest.csv").write_text("".join(["id,video\n", *rows]))
    return folder / "manifest.csv"


def summarize(figures):
    over = figures["files_to_cache_ms"] / max(figures["decode_ms"], figures["model_ms"]) - 1
    return (
        "{minutes:.0f} min of {video[width]} x {video[height]} at {video[mbit_per_s]:.1f} Mbit/s on the {decoder}: "
        "decoding {decode_ms:.1f}, model {model_ms:.1f}, files to cache {files_to_cache_ms:.1f} ms a block "
        "({over:+.0%}), {host_memory_gb:.1f} GB of host memory"
    ).format(**figures, over=over)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbone", default="qwen3b")
    parser.add_argument("--minutes", type=float, default=20, help="of each case; at least 2")
    parser.add_argument("--no-audit", action="store_true", help="start each extraction sooner")
    parser.add_argument("cases", nargs="*", default=list(KINDS), help=f"{', '.join(KINDS)}, or an MP4 file to loop")
    arguments = parser.parse_args()
    execution = Execution(audit=not arguments.no_audit, progress=False)
    with tempfile.TemporaryDirectory() as name:
        scratch, dtype = Path(name), default_dtype(device_names([]))
        settings = Settings(backbone=arguments.backbone, weights=scratch / "weights", dtype=dtype)
        # Apart, since a child's peak memory starts from its parent's.
        with ProcessPoolExecutor() as pool:
            weights = pool.submit(write_random_weights, settings.backbone, settings.weights)
            folders = (scratch / str(number) for number in itertools.count())
            manifests = list(pool.map(write_case, folders, arguments.cases, itertools.repeat(arguments.minutes)))
            weights.result()
        for case, manifest in zip(arguments.cases, manifests, strict=True):
            figures = measure(Inputs(manifest=manifest), settings, execution, scratch / "cache", stock=False)
            print(f"{case}: {summarize(figures)}", flush=True)
            shutil.rmtree(scratch / "cache")


if __name__ == "__main__":
    main()
