"""A checkpoint of Mimi. Only the encoder's convolutions and its transformer are read."""

from collections.abc import Collection
from functools import partial

from egocache.backbones.choice import ModelSettings
from egocache.backbones.encoders import Encoder
from egocache.backbones.interface import Model
from egocache.backbones.mimi.listener import MimiListener, lay_out
from egocache.backbones.mimi.sizes import STEP_FRAMES, read_sizes
from egocache.backbones.mimi.stock import StockMimi
from egocache.backbones.transformer.ops import Ops
from egocache.backbones.weights import hub
from egocache.backbones.weights.headers import CONFIG, TENSORS
from egocache.errors import EgocacheError


class Mimi(Encoder):
    model_type = "mimi"
    part = "encoder"
    stock_class = StockMimi
    arithmetic = ("head_dim", "sliding_window", "norm_eps", "rope_theta")

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings)
        path = self.folder / TENSORS
        found = hub.read_header(path)
        for key, shape in self.sizes.shapes().items():
            if found.get(key) != shape:
                raise EgocacheError(f"{path}: has no {key} of the shape {list(shape)}, which its {CONFIG} calls for")

    def _read_width(self) -> int:
        self.sizes = read_sizes(self.config)
        self.config["rope_theta"] = self.sizes.rope_parameters.rope_theta  # so that the id has it, wherever it stood
        return STEP_FRAMES * self.sizes.hidden_size

    def load(self, ops: Ops, streams: Collection[str], video: bool, query: str = "") -> Model:
        path = self.folder / TENSORS
        weights = {key: lay_out(hub.read_tensor(path, key).float()).to(ops.device) for key in self.sizes.shapes()}
        model = Model()
        model.ops = ops
        model.listen = partial(MimiListener, self.sizes, weights, ops)
        return model
