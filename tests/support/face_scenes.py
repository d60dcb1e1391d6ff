"""Real faces moved along known paths before a camera that turns, and the scores of a tracker on them.

The faces are the man in the test data's phone video and Matplotlib's portrait of Grace Hopper, each also mirrored and
tinted. The room is a cylinder round the camera, papered with scikit-learn's sample photographs.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cache, partial

import av
import numpy as np
from matplotlib.cbook import get_sample_data
from PIL import Image, ImageOps
from scipy.ndimage import uniform_filter1d
from sklearn.datasets import load_sample_images

from egocache.recordings import BOX_FIELDS
from egocache.store.pooling import boxes_in_use

HEIGHT, WIDTH, FOCAL = 360, 640, 400  # a field of view of 77 degrees
ROOM = (2000, 640)  # in pixels along the wall, and up it
RATE = 30
EXPOSURE = 1 / 100


@cache
def portraits(data):
    """Each is a picture of a head, and the face's corners as fractions of it."""
    with av.open(str(data / "media" / "rotated_phone.mov")) as file:
        man = next(file.decode(video=0)).to_image().rotate(-90, expand=True)
    hopper = Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)).crop((130, 30, 400, 380))
    heads = [(man.reduce(3), (0.12, 0.25, 0.80, 0.93)), (hopper.reduce(2), (0.15, 0.24, 0.83, 0.87))]
    for head, (x1, y1, x2, y2) in heads[:2]:
        tinted = np.uint8(np.asarray(ImageOps.mirror(head)) * (0.8, 0.7, 0.65))
        heads.append((Image.fromarray(tinted), (1 - x2, y1, 1 - x1, y2)))
    return heads


@cache
def wall():
    china, flower = load_sample_images().images
    return Image.fromarray(np.hstack([flower, china, china[::-1]])).resize(ROOM)


@cache
def rays():
    """Where on the wall each pixel looks, from the point straight ahead."""
    y, x = np.mgrid[:HEIGHT, :WIDTH] - np.array([HEIGHT / 2, WIDTH / 2])[:, None, None]
    return (FOCAL * np.arctan(x / FOCAL)).round().astype(int), (y * FOCAL / np.hypot(x, FOCAL)).round().astype(int)


def path(*points):
    """Straight moves between (time, x, y), counted from the middle of the wall."""
    times, *axes = np.array(points, float).T
    return lambda time: np.array([np.interp(time, times, axis) for axis in axes])


@dataclass
class Scene:
    data: object
    seconds: float
    people: list  # of each: the portrait's number, the head's width and the path. Later ones stand in front.
    camera: object = None

    def _ahead(self, time):
        return (np.divide(ROOM, 2) + (self.camera(time) if self.camera else 0)).round().astype(int)

    def _heads(self, time):
        for number, width, where in self.people:
            head, face = portraits(self.data)[number]
            size = np.array([width, round(width * head.height / head.width)])
            yield head, face, (np.divide(ROOM, 2) + where(time) - size / 2).round().astype(int), size

    def picture(self, time):
        room = wall().copy()
        for head, _, corner, size in self._heads(time):
            room.paste(head.resize(size.tolist()), corner.tolist())
        (x, y), ahead = rays(), self._ahead(time)
        shown = np.asarray(room).reshape(-1, 3).take((y + ahead[1]) * ROOM[0] + x + ahead[0], 0)
        blur = abs(ahead - self._ahead(time - EXPOSURE))[0]
        return uniform_filter1d(shown, blur, 1) if blur > 1 else shown

    def faces(self, time):
        """By person: the face's corners, and whether it is wholly in the picture and at most a quarter hidden."""
        heads, faces = list(self._heads(time)), {}
        for person, (_, face, corner, size) in enumerate(heads):
            box = np.tile(corner, 2) + np.tile(size, 2) * face
            hidden = sum(shared(box, [*at, *at + extent]) for *_, at, extent in heads[person + 1 :])
            x, y = (box - np.tile(self._ahead(time), 2)).reshape(2, 2).T
            if abs(x).max() < 1.2 * FOCAL:
                x, y = FOCAL * np.tan(x / FOCAL) + WIDTH / 2, y / np.cos(x.mean() / FOCAL) + HEIGHT / 2
                whole = x[0] >= 0 and y[0] >= 0 and x[1] <= WIDTH and y[1] <= HEIGHT
                faces[person] = np.array([x[0], y[0], x[1], y[1]]), whole and hidden <= shared(box, box) / 4
        return faces

    def frames(self):
        return [(partial(self.picture, n / RATE), n / RATE) for n in range(round(self.seconds * RATE))]


def shared(one, other):
    return (np.minimum(one[2:], other[2:]) - np.maximum(one[:2], other[:2])).clip(0).prod()


def overlap(one, other):
    return shared(one, other) / (shared(one, one) + shared(other, other) - shared(one, other))


def through_a_lens(picture, radius):
    """The picture inside a soft dark border, as a fisheye lens or a scope leaves it."""
    y, x = np.mgrid[:HEIGHT, :WIDTH]
    light = ((radius - np.hypot(x - WIDTH / 2, y - HEIGHT / 2)) / 30).clip(0, 1)
    return np.uint8(picture * light[..., None] * (1, 0.8, 0.7))


def follow(tracker, frames):
    return [(time, boxes) for picture, time in frames if (boxes := tracker.add_frame(picture, time)) is not None]


def score(scene, tracks):
    """Counts over the boxes that the slots use. A box finds a face if their intersection over union is 0.5 or more."""
    rows = np.array([(round(t * 1e6), id, *box) for t, boxes in tracks for id, box in boxes.items()], BOX_FIELDS)
    slots = range(round(2 * scene.seconds))
    used_by, used = boxes_in_use(rows["time_us"], rows["person"], slots)
    counts, id_of, person_of = Counter(), {}, {}
    for slot in slots:
        boxes = {row[1]: np.array(row[2:]) for row in rows[used[used_by == slot]].tolist()}
        for person, (face, clear) in sorted(scene.faces(slot / 2).items(), key=lambda item: not item[1][1]):
            id = max(boxes, key=lambda id: overlap(boxes[id], face), default=None)
            found = id is not None and overlap(boxes[id], face) >= (0.5 if clear else 0.2)
            if found:
                del boxes[id]
            counts.update(faces=int(clear), found=int(clear and found))
            if clear and found:
                earlier_id, when = id_of.get(person, (id, slot))
                counts["switches" if slot - when <= 10 else "renumbered"] += earlier_id != id
                earlier_person, when = person_of.get(id, (person, slot))
                counts["handovers"] += earlier_person != person and slot - when <= 16
                id_of[person], person_of[id] = (id, slot), (person, slot)
        counts["false"] += len(boxes)
    return counts


def wander(random, seconds, reach, move, rest, centre=0):
    """Moves between random points within `reach`, with rests between. `move` and `rest` are ranges of seconds."""
    time, points = 0, []
    while time < seconds + move[1]:
        place = centre + random.uniform(-1, 1, 2) * reach
        points += [(time, *place), (time := time + random.uniform(*rest), *place)]
        time += random.uniform(*move)
    return path(*points)


def random_scene(data, kind, seed, seconds=30):
    random = np.random.default_rng(seed)
    move, widths = partial(wander, random, seconds), random.integers(50, 100, 4).tolist()
    seats = [move((15, 10), (0.5, 1), (0.2, 2), (x, 0)) for x in random.permutation([-330, -110, 110, 330])]
    turns = move((400, 50), (0.3, 0.8), (0.5, 3))
    paths, camera = {
        "crossings": ([move((220, 40), (1.5, 3), (0, 1)) for _ in range(3)], None),
        "exits and returns": ([move((520, 10), (2, 4), (0, 2), (0, y)) for y in (-70, 70)], None),
        "head turns": (seats, turns),
        "all at once": ([move((450, 40), (2, 4), (0, 2)) for _ in range(4)], turns),
    }[kind]
    return Scene(data, seconds, list(zip(range(4), widths, paths, strict=False)), camera)


KINDS = ("crossings", "exits and returns", "head turns", "all at once")


def reference_pictures(data):
    """Faces of sizes for each of YuNet's three strides, in a wide picture and in a tall one of odd size."""
    people = [(0, 30, path((0, -200, -90))), (1, 80, path((0, -130, 60))), (2, 230, path((0, 100, 0)))]
    return [Scene(data, 1, people).picture(0), np.asarray(portraits(data)[0][0])]
