"""YuNet, the small face detector of ShiqiYu/libfacedetection.train, run in onnxruntime."""

import re
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from egocache.backbones.weights.hub import download
from egocache.errors import EgocacheError
from egocache.files.hashes import hash_bytes
from egocache.media.probe import LFS_CAUSE, is_lfs_pointer

REPOSITORY = "opencv/face_detection_yunet"
REVISION = "3cc26e7f1014a5ee5d74a42acee58bafc9d0a310"
FILE = "face_detection_yunet_2023mar.onnx"
FILE_BYTES = 232_589
SHA256 = "8f2383e4dd3cfbb4553ea8718107fc0423210dc964f9f4280604804ed2552fa4"
LONGEST_SIDE = 640  # a larger picture is shrunk to this
STRIDES = (8, 16, 32)
MIN_SCORE = 0.6
MAX_OVERLAP = 0.3
# A face is large if its side, as that of a square of its area, is over this. It gets a second look.
LARGE_SIDE = 96
SECOND_SIDE = 64  # to which it is shrunk
SECOND_MARGIN = 0.75  # of its side, which is shown all round it
SECOND_SCORE = 0.75
SECOND_OVERLAP = 0.4


class Detector:
    def __init__(self, model: str | Path | None = None) -> None:
        try:
            import onnxruntime
        except ModuleNotFoundError:
            raise EgocacheError("finding faces needs onnxruntime: pip install 'egocache[faces]'") from None
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # the other cores decode, or run the backbone
        path = download(REPOSITORY, REVISION, FILE, "--face-model FILE") if model is None else Path(model).expanduser()
        graph = _for_any_size(_read_model(path))
        self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        self._scaler = VideoReformatter()

    def shrink(self, picture: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        """RGB bytes at the size at which faces are looked for, in a recording of this height and width."""
        scale = min(1, LONGEST_SIDE / max(size))
        height, width = (max(1, round(side * scale)) for side in size)
        return self._resized(picture, height, width)

    def _resized(self, picture: np.ndarray, height: int, width: int) -> np.ndarray:
        if picture.shape[:2] == (height, width):
            return picture
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), "rgb24")
        return self._scaler.reformat(frame, width, height, interpolation="AREA", threads=1).to_ndarray()

    def confirmed(self, picture: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The detections, but for large ones that a second look doesn't bear out.

        YuNet sees only part of a large box, and takes the edge of a dark border for the outline of a head, with scores
        of up to 0.85. A real face is still one when it is shrunk until all of it is seen.
        """
        corners, scores = self(picture)
        kept = [index for index, box in enumerate(corners) if self._is_borne_out(picture, box)]
        return corners[kept], scores[kept]

    def _is_borne_out(self, picture: np.ndarray, box: np.ndarray) -> bool:
        side = np.sqrt(_areas(box))
        if side <= LARGE_SIDE:
            return True
        reach = box + SECOND_MARGIN * side * np.array([-1, -1, 1, 1])
        left, top, right, bottom = reach.clip(0).astype(int)
        around = picture[top:bottom, left:right]
        if not around.size:
            return False
        scale = SECOND_SIDE / side
        height, width = (max(1, round(length * scale)) for length in around.shape[:2])
        corners, scores = self(self._resized(around, height, width))
        expected = (box - (left, top, left, top)) * scale
        return bool((_overlaps(corners[scores >= SECOND_SCORE], expected) >= SECOND_OVERLAP).any())

    def __call__(self, picture: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The corners [faces, 4] and scores of the faces in RGB bytes, surest first."""
        height, width = (side + -side % STRIDES[-1] for side in picture.shape[:2])
        planes = np.zeros((1, 3, height, width), np.float32)
        planes[0, :, : picture.shape[0], : picture.shape[1]] = picture.transpose(2, 0, 1)[::-1]  # it takes BGR
        corners = []
        scores = []
        names = [f"{kind}_{stride}" for stride in STRIDES for kind in ("cls", "obj", "bbox")]
        outputs = iter(self._session.run(names, {"input": planes}))
        for stride, is_face, is_object, box in zip(STRIDES, outputs, outputs, outputs, strict=True):
            score = np.sqrt(is_face * is_object).ravel()
            cells = np.flatnonzero(score >= MIN_SCORE)
            rows, columns = np.divmod(cells, width // stride)
            centre = np.c_[columns, rows] + box[0, cells, :2]
            half = np.exp(box[0, cells, 2:]) / 2
            corners.append(np.c_[centre - half, centre + half] * stride)
            scores.append(score[cells])
        return _without_repeats(np.concatenate(corners), np.concatenate(scores))


def _without_repeats(corners: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Non-maximum suppression. torchvision has it, but would bring in PyTorch."""
    waiting = np.argsort(-scores, kind="stable")
    kept = []
    while len(waiting):
        best = waiting[0]
        waiting = waiting[1:]
        kept.append(best)
        waiting = waiting[_overlaps(corners[waiting], corners[best]) <= MAX_OVERLAP]
    return corners[kept], scores[kept]


def _areas(corners: np.ndarray) -> np.ndarray:
    return (corners[..., 2:] - corners[..., :2]).prod(-1)


def _overlaps(corners: np.ndarray, box: np.ndarray) -> np.ndarray:
    """The intersection over union of each of [boxes, 4] with one box."""
    low = np.maximum(corners[:, :2], box[:2])
    high = np.minimum(corners[:, 2:], box[2:])
    shared = (high - low).clip(0).prod(1)
    return shared / (_areas(corners) + _areas(box) - shared)


def _read_model(path: Path) -> bytes:
    """Only the one known file is ever given to onnxruntime."""
    try:
        with path.open("rb") as file:
            data = file.read(FILE_BYTES + 1)
    except OSError as error:
        raise EgocacheError(f"{path}: can't be read as the face model: {error.strerror}") from None
    if hash_bytes(data) != SHA256:
        cause = LFS_CAUSE if is_lfs_pointer(path) else "damaged, or is another model"
        raise EgocacheError(
            f"{path}: is {cause}. The face model must be {FILE} from huggingface.co/{REPOSITORY}, "
            f"whose SHA-256 is {SHA256}"
        )
    return data


def _for_any_size(model: bytes) -> bytes:
    """The layers take any size, but the file declares 640 x 640, which nearly doubles the work for a 16:9 picture.

    The file ends with the declared shapes. From the input's height on, each dimension's value (protobuf field 1) is
    overwritten by a blank note (field 3) of the same length. That is safe because the hash fixes every byte.
    """
    start = model.index(b"\n\x03\x08\x80\x05", model.rindex(b"\n\x05input\x12"))
    shapes = re.sub(rb"(?s)\n\x03\x08..", b"\n\x03\x1a\x01 ", model[start:])
    return model[:start] + re.sub(rb"(?s)\n\x02\x08.", b"\n\x02\x1a\x00", shapes)
