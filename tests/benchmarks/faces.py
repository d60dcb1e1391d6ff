"""The figures of docs/performance.md: `python -m tests.benchmarks.faces DATA tracks|sizes|libraries|speed|opencv`.

DATA is the folder of test data. `libraries` also needs the package `trackers`, and `opencv` needs OpenCV.
"""

import sys
import time
from collections import Counter, defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np

from egocache import FaceTracker
from egocache.faces.detector import FILE, MAX_OVERLAP, MIN_SCORE, Detector
from egocache.faces.offline import track_faces
from egocache.media.probe import probe_video
from egocache.recordings import Annotations, Recording, align
from tests.support.face_scenes import (
    HEIGHT,
    KINDS,
    RATE,
    WIDTH,
    Scene,
    follow,
    path,
    random_scene,
    reference_pictures,
    score,
)

SEEDS = range(5)  # the tracker's settings were chosen on seeds 100 to 103


def tracks(data, model):
    for kind in KINDS:
        scenes = [random_scene(data, kind, seed) for seed in SEEDS]
        print(kind, dict(sum((score(each, follow(FaceTracker(model), each.frames())) for each in scenes), Counter())))


def sizes(data, model):
    for head in (12, 16, 22, 30, 44):
        people = [(number, head, path((0, -150, 60 * number - 90), (5, 150, 60 * number - 90))) for number in range(4)]
        counts = score(scene := Scene(data, 5, people), follow(FaceTracker(model), scene.frames()))
        print(f"faces {0.68 * head:.0f} pixels wide: {counts['found']} of {counts['faces']}")


def libraries(data, model):
    """Each gets our detections in the frames that we look at, and keeps a lost track for 5 s, as we do."""
    import supervision
    import trackers
    from trackers.utils.iou import BIoU

    same = {"frame_rate": 6, "lost_track_buffer": 150, "minimum_consecutive_frames": 1}
    detector, totals = Detector(model), defaultdict(Counter)
    for scene in (random_scene(data, kind, seed) for kind in KINDS for seed in SEEDS):
        rivals = {
            "ByteTrack": trackers.ByteTrackTracker(**same),
            "OC-SORT": trackers.OCSORTTracker(**same, minimum_iou_threshold=0.1),
            "C-BIoU": trackers.CBIoUTracker(**same, buffer_ratio_first=0.7, buffer_ratio_second=1.5),
            "BoT-SORT": trackers.BoTSORTTracker(**same, iou=BIoU(1.0), minimum_iou_threshold_first_assoc=0.1),
        }
        found = defaultdict(list)
        for picture, moment in scene.frames()[:: RATE // 6]:
            corners, scores = detector(picture := picture())
            for name, rival in rivals.items():
                frame = [picture[..., ::-1].copy()] if name == "BoT-SORT" else []
                kept = rival.update(supervision.Detections(corners, confidence=scores), *frame)
                boxes = zip(kept.tracker_id, kept.xyxy.clip(0, [WIDTH, HEIGHT] * 2), strict=True)
                found[name].append((moment, {id: box for id, box in boxes if id >= 0}))
        for name in rivals:
            totals[name].update(score(scene, found[name]))
    print(*(f"{name} {dict(counts)}" for name, counts in totals.items()), sep="\n")


def speed(data, model, seconds=20):
    with TemporaryDirectory() as folder:
        with av.open(clip := f"{folder}/scene.mp4", "w") as file:
            stream = file.add_stream(
                "libx264", RATE, {"preset": "veryfast"}, width=1280, height=720, bit_rate=5_000_000
            )
            for picture, _ in random_scene(data, "all at once", 0, seconds).frames():
                file.mux(stream.encode(av.VideoFrame.from_ndarray(picture(), "rgb24")))
            file.mux(stream.encode())
        duration, _, video = align(None, probe_video(Path(clip)))
        print(f"{Path(clip).stat().st_size * 8e-6 / seconds:.1f} Mbit/s")
        for _ in range(3):
            wall, cpu = time.perf_counter(), time.process_time()
            looks = list(
                track_faces(Recording("scene", "test", "scene", duration, (), video, None, Annotations()), model)
            )
            wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
            print(f"{seconds} s of 720p, {len(looks)} looks: {wall:.2f} s, and {cpu:.2f} CPU s")


def opencv(data, model):
    """Prints the numbers that tests/egocache/faces/test_detector.py holds our detector to."""
    import cv2

    for picture in reference_pictures(data):
        reference = cv2.FaceDetectorYN.create(str(model), "", picture.shape[1::-1], MIN_SCORE, MAX_OVERLAP)
        faces = reference.detect(picture[..., ::-1].copy())[1].astype(float)
        theirs = np.c_[faces[:, :2], faces[:, :2] + faces[:, 2:4], faces[:, -1]]
        print(theirs.round(3).tolist(), "differs by", abs(np.column_stack(Detector(model)(picture)) - theirs).max())


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (tracks, sizes, libraries, speed, opencv)}
    jobs[sys.argv[2]](Path(sys.argv[1]), Path(sys.argv[1]) / "models" / FILE)
