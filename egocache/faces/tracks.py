"""Which detected face continues which track, and the ids that tracks get."""

from dataclasses import dataclass, field

import numpy as np
import scipy  # it imports `optimize` at the first use, so a forecast without faces doesn't wait for that

from egocache import plan
from egocache.recordings import TRACK_REST_US

MAX_FOLLOWED = 16  # tracks at one time; `person` has a column for each in every slot
MEMORY = 5.0  # seconds for which a face that is out of sight keeps its id
CROWDED_MEMORY = 1.0  # the same, when a new face needs its place
# A cache's reader takes a long gap between slots for a new person. Live use must agree, so no track has such a gap.
MAX_UNSHOWN = TRACK_REST_US / plan.MICROSECONDS - 1
SURE = 0.75  # the score that starts a track; a less sure face can only continue one
COAST = 0.7  # seconds for which a hidden face is taken to move on
SPREAD = 2.0  # seconds for which the doubt about its place grows
PATCH = 8  # a face's colours are kept as a grid of this side
# A face continues a track if their differences, each over its scale, add up to less than 1. Place is in faces.
PLACE_SCALE = 3.0
PLACE_SCALE_A_SECOND = 2.0
SIZE_SCALE = 2.0
COLOUR_SCALE = 1.25
STALE_COST = 0.1  # of two tracks that fit alike, the one seen last wins
OTHER_SHIFT_COST = 0.25  # of trusting the faces over the picture's likeliest shift


@dataclass
class Track:
    seen: float
    shown: float  # when it began, or was last seen at a time whose box a slot uses
    centre: np.ndarray  # where it was last seen, moved along with the camera since
    size: float
    colours: np.ndarray
    velocity: np.ndarray = field(default_factory=lambda: np.zeros(2))  # its own, without the camera's

    def cost(self, face: "Track", shifts: np.ndarray) -> np.ndarray:
        """How unlike this track the face is, under each shift of the camera."""
        unseen = face.seen - self.seen
        expected = self.centre + self.velocity * min(unseen, COAST) + shifts
        place = np.linalg.norm(face.centre - expected, axis=1) / max(self.size, face.size)
        return (
            place / (PLACE_SCALE + PLACE_SCALE_A_SECOND * min(unseen, SPREAD))
            + abs(np.log(face.size / self.size)) / SIZE_SCALE
            + (1 - face.colours @ self.colours) / COLOUR_SCALE
            + STALE_COST * unseen / MEMORY
        )

    def follow(self, face: "Track") -> None:
        self.velocity = (self.velocity + (face.centre - self.centre) / (face.seen - self.seen)) / 2
        self.colours = _unit(3 * self.colours + face.colours)
        self.seen = face.seen
        self.centre = face.centre
        self.size = face.size
        _, is_fresh = plan.slot_of_box(round(face.seen * plan.MICROSECONDS))
        if is_fresh:
            self.shown = face.seen

    def has_ended(self, time: float) -> bool:
        return time - self.seen > MEMORY or time - self.shown > MAX_UNSHOWN


class Tracks:
    """The tracks that are being followed, by id. Ids count from 1, and none is given twice."""

    def __init__(self) -> None:
        self._tracks: dict[int, Track] = {}
        self._last_id = 0

    def update(
        self, time: float, picture: np.ndarray, corners: np.ndarray, scores: np.ndarray, shifts: np.ndarray
    ) -> dict[int, int]:
        """The index of each id's face. `shifts` are guesses at the camera's move since the last update, best first."""
        faces = [_face(time, picture, box) for box in corners]
        self._tracks = {id: track for id, track in self._tracks.items() if not track.has_ended(time)}
        shift, found = self._pair(faces, shifts)
        for track in self._tracks.values():
            track.centre = track.centre + shift
        for id, index in found.items():
            self._tracks[id].follow(faces[index])
        # In a crowd not everyone is followed, and the nearest people matter most.
        unpaired = set(range(len(faces))) - set(found.values())
        for index in sorted(unpaired, key=lambda index: -faces[index].size):
            if scores[index] >= SURE and self._make_room(time):
                self._last_id += 1
                self._tracks[self._last_id] = faces[index]
                found[self._last_id] = index
        return dict(sorted(found.items()))

    def _pair(self, faces: list[Track], shifts: np.ndarray) -> tuple[np.ndarray, dict[int, int]]:
        """The shift under which the faces fit the tracks best, and the index of each continued track's face."""
        ids = list(self._tracks)
        costs = np.array([[track.cost(face, shifts) for face in faces] for track in self._tracks.values()])
        costs = costs.reshape(len(ids), len(faces), len(shifts))
        gains = (1 - costs).clip(0).transpose(2, 0, 1)  # [shifts, tracks, faces]
        pairings = [scipy.optimize.linear_sum_assignment(gain, maximize=True) for gain in gains]
        totals = np.array([gain[pairs].sum() for gain, pairs in zip(gains, pairings, strict=True)])
        totals[1:] -= OTHER_SHIFT_COST
        best = int(np.argmax(totals))
        pairs = zip(*pairings[best], strict=True)
        return shifts[best], {ids[row]: int(index) for row, index in pairs if gains[best, row, index]}

    def _make_room(self, time: float) -> bool:
        """Whether one more face can be followed. In a crowd, the track that is longest out of sight ends for it."""
        if len(self._tracks) == MAX_FOLLOWED:
            oldest = min(self._tracks, key=lambda id: self._tracks[id].seen)
            if time - self._tracks[oldest].seen > CROWDED_MEMORY:
                del self._tracks[oldest]
        return len(self._tracks) < MAX_FOLLOWED


def _face(time: float, picture: np.ndarray, box: np.ndarray) -> Track:
    """A face as a track of one frame. Its colours are too coarse to recognise anyone, but help at a crossing."""
    steps = (np.arange(3 * PATCH) + 0.5) / (3 * PATCH)
    x1, y1, x2, y2 = box
    height, width = picture.shape[:2]
    columns = (x1 + steps * (x2 - x1)).astype(int).clip(0, width - 1)
    rows = (y1 + steps * (y2 - y1)).astype(int).clip(0, height - 1)
    patch = picture[rows[:, None], columns].reshape(PATCH, 3, PATCH, 3, 3).mean((1, 3)).ravel()
    size = float(np.sqrt((box[2:] - box[:2]).prod()))
    centre = (box[:2] + box[2:]) / 2
    return Track(seen=time, shown=time, centre=centre, size=size, colours=_unit(patch - patch.mean()))


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / (np.linalg.norm(vector) + 1e-9)
