"""The backbone with a trainable LoRA adapter: `global` rows that carry gradients, a few blocks at a time."""

import math
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import partial
from itertools import islice
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch
from safetensors.torch import save
from torch import Tensor

from egocache import plan
from egocache.auditing.loading import load_model
from egocache.backbones.checkpoint import Checkpoint, open_checkpoint
from egocache.backbones.choice import release_of
from egocache.backbones.transformer.kernel_choice import choose_tuning_ops
from egocache.backbones.weights import lora
from egocache.backbones.weights.headers import width_and_depth
from egocache.datasets import Inputs
from egocache.devices import choose_device, decoding_gpu
from egocache.errors import EgocacheError, log
from egocache.extraction.batching import Batcher
from egocache.extraction.resume import shard_blocks
from egocache.features.featurizer import Featurizer
from egocache.features.identity import require_same, settings_for
from egocache.features.origin import find_origin, require_same_media
from egocache.features.placement import place
from egocache.media.blocks import Block, read_blocks
from egocache.media.decoders import Decoders
from egocache.media.prefetch import Background, started_ahead
from egocache.media.spool import Spool, free_room, has_long_file, spooled_bytes
from egocache.plan import Segment
from egocache.settings import Execution, Settings, earshot_of, frame_size_of
from egocache.store.reader import Cache
from egocache.terminal.cores import usable_cores

MAX_RANK = 512
TOWER_BLOCKS = 5  # a batch
APART = 2**32  # more steps or slots than any recording has
Minute = tuple[str, int]  # a recording's id, and which 300 of its cutoffs


class Shown(NamedTuple):
    """What the language model is given for one block."""

    windows: Sequence[Sequence[Segment]]
    tokens: Mapping[Segment, Tensor]


@dataclass(frozen=True)
class TuningPass:
    """The cutoffs of one block, which go through the language model together."""

    recording: str
    rows: range
    states: Callable[[], Tensor]  # [rows, layers, width], with the adapter as it is at the call
    _shown: Shown = field(default=Shown((), {}), repr=False, compare=False)


class Tunable:
    """The model that made a cache's `global`, on the media that it was made from."""

    def __init__(
        self,
        cache: Cache,
        inputs: Inputs,
        recordings: Sequence[str],
        *,
        rank: int = 16,
        alpha: float = 32,
        upper: int | None = None,
        weights: str | Path | None = None,
        execution: Execution | None = None,
    ) -> None:
        """With `upper`, only that many of the last layers are adapted. PyTorch's random state seeds the adapter."""

        try:
            import peft
        except ImportError:
            raise EgocacheError("tuning needs peft: pip install 'egocache[lora]'") from None
        execution = execution or Execution()
        if "global" not in cache.streams or "adapter" in cache.streams["global"].settings:
            raise EgocacheError(f"{cache.path}: tuning starts from a global stream that was made with no adapter")
        self._find(cache, inputs, recordings)
        (self._settings,) = settings_for({"global": cache.streams["global"]}, weights=weights)
        self.check(self._settings, rank=rank, alpha=alpha, upper=upper)
        self.device = choose_device(*execution.devices[:1])
        # Gradients underflow and overflow float16, and its rows lie within rounding of float32's.
        running = replace(self._settings, dtype="float32") if self._settings.dtype == "float16" else self._settings
        placement = place(running, str(self.device), execution, training=True)
        log.info(placement)
        self.passes_at_once = placement.batch  # how many to give `states`, for this device
        checkpoint = open_checkpoint(self._settings)
        require_same(cache.streams, self._settings, checkpoint, cache.path)

        first_adapted = checkpoint.depth - upper if upper else 0
        layers = "|".join(map(str, range(first_adapted, checkpoint.depth)))
        self._config = peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=lora.PROJECTION.format(layers=layers))
        self.parameters = _fresh_parameters(checkpoint, self._config, self.device)
        self._config.base_model_name_or_path = release_of(self._settings).repository
        self._low_rank = lora.LowRank.by_key(self.parameters, alpha / rank)

        pictures = {recording.picture for recording in self._recordings.values()}
        self._model, _ = load_model(checkpoint, running, self.device, pictures, execution.plain, audit=False)
        self._model.language.ops = choose_tuning_ops(self._model.ops, checkpoint.sizes)
        self._progress = execution.progress
        self._decoders = Decoders(usable_cores(), decoding_gpu(self.device, execution.plain))

    @staticmethod
    def check(settings: Settings, *, rank: int = 16, alpha: float = 32, upper: int | None = None) -> None:
        """Refuse an adapter that the backbone of these settings can't have. Nothing is downloaded."""
        if not 1 <= rank <= MAX_RANK or not 0 < alpha < math.inf:
            raise EgocacheError(
                f"--rank {rank} --alpha {alpha:g}: give a rank from 1 to {MAX_RANK}, and a positive alpha"
            )
        _, depth = width_and_depth(settings)
        if upper is not None and not 1 <= upper <= depth:
            raise EgocacheError(f"--upper {upper}: give a number from 1 to the model's {depth} layers")

    def _find(self, cache: Cache, inputs: Inputs, names: Sequence[str]) -> None:
        self.inputs, dataset = find_origin(inputs, cache)
        found = {recording.id: recording for recording in dataset.recordings}
        for name in names:
            if name not in found:
                raise EgocacheError(dataset.faults.get(name) or f"{cache.path}: {name} is not among the given inputs")
            require_same_media(cache, found[name])
        self._recordings = {name: found[name] for name in names}
        trained_on = [cache.recordings[name] for name in names]
        hashes = {key for recording in trained_on for key in (recording.media_id, *recording.sources)}
        saw = sorted(key[: lora.SEEN_DIGITS] for key in hashes)
        self._history = {"weights": cache.streams["global"].settings["weights"], "saw": saw}

    def save_memory(self) -> bool:
        """From now on, recompute each layer in the backward pass. False if that was so already."""
        before = self._model.language.recompute
        self._model.language.recompute = True
        if not before:
            log.warning("out of GPU memory; from now on each layer is computed twice, which takes less of it")
        return not before

    def passes(self, groups: Sequence[Sequence[Minute]]) -> Generator[list[TuningPass], None, None]:
        """Run each group's blocks through the frozen towers, while the next group is being decoded."""
        minutes = [minute for group in groups for minute in group]
        ahead = max(map(len, groups), default=0) + 1
        with closing(Spool()) as spool:
            self._spool_long_files(dict.fromkeys(name for name, _ in minutes), spool)
            with closing(started_ahead(partial(self._decode, spool), minutes, ahead)) as decoding:
                for group in groups:
                    yield [tuning_pass for minute in group for tuning_pass in self._encode(minute, next(decoding))]

    def _spool_long_files(self, names: Iterable[str], spool: Spool) -> None:
        room = free_room()
        for recording in filter(has_long_file, map(self._recordings.__getitem__, names)):
            size = frame_size_of(self._settings, recording.picture)
            count = plan.count_blocks(recording.cutoffs)
            needed = spooled_bytes(recording, size)
            if needed > room:
                log.warning(
                    f"{recording.id} will be slow to tune on: the temporary folder has no room for its "
                    f"{needed / 1e9:.1f} GB of decoded media. Set TMPDIR to a folder on a larger disk"
                )
                continue
            room -= needed
            if self._progress:
                log.info(f"decoding {recording.id} into a temporary file of {needed / 1e9:.1f} GB")
            with closing(read_blocks(recording, range(count), size, self._decoders)) as blocks:
                spool.add(recording.id, blocks)

    def _blocks(self, minute: Minute) -> tuple[int, range]:
        """The block at which the minute's context starts, and the minute's own blocks."""

        name, shard = minute
        wanted = shard_blocks(shard, self._recordings[name])
        return Batcher(self._settings, 1).lead_in(wanted.start), wanted

    def _decode(self, spool: Spool, minute: Minute) -> Background[Block]:
        name, _ = minute
        first, wanted = self._blocks(minute)
        earshot = earshot_of(self._settings)
        if name in spool:
            blocks = spool.read(name, range(first, wanted.stop), earshot)
        else:
            recording = self._recordings[name].until(Fraction(wanted.stop * plan.BLOCK_SECONDS))
            size = frame_size_of(self._settings, recording.picture)
            turn = self._decoders.next_in_line()
            blocks = read_blocks(recording, range(first, wanted.stop), size, self._decoders, turn, earshot=earshot)
        return Background(blocks, wanted.stop - first + 1)

    def _encode(self, minute: Minute, decoded: Background[Block]) -> Generator[TuningPass, None, None]:

        name, _ = minute
        first, wanted = self._blocks(minute)
        featurizer = Featurizer(self._model, self._settings, ["global"])
        if first < wanted.start:
            featurizer.encode(list(islice(decoded, wanted.start - first)))
        while blocks := list(islice(decoded, TOWER_BLOCKS)):
            _, windows, tokens = featurizer.encode(blocks)
            for number, block in enumerate(blocks):
                block_windows = windows[number * plan.BLOCK_STEPS :][: plan.BLOCK_STEPS]
                block_tokens = {segment: tokens[segment] for window in block_windows for segment in window}
                shown = Shown(block_windows, block_tokens)
                rows = range(block.index * plan.BLOCK_STEPS, block.stop)
                yield TuningPass(name, rows, partial(self._states, [shown]), shown)

    def states(self, passes: Sequence[TuningPass]) -> Sequence[Tensor]:
        """Give each pass's `states()`, to rounding, from one call of the model. On a GPU that is quicker."""
        states = self._states([tuning_pass._shown for tuning_pass in passes])
        return states.split([len(tuning_pass.rows) for tuning_pass in passes])

    def _states(self, blocks: Sequence[Shown]) -> Tensor:
        windows: list[Sequence[Segment]] = []
        media: dict[Segment, Tensor] = {}
        for number, (block_windows, block_tokens) in enumerate(blocks):
            # A segment is named by its time alone, so two recordings would otherwise share each other's tokens.
            moved = {segment: segment.later(number * APART) for segment in block_tokens}
            windows += ([moved[segment] for segment in window] for window in block_windows)
            media |= {moved[segment]: tokens for segment, tokens in block_tokens.items()}
        self._model.language.adapt(self._low_rank)
        return self._model.think(windows, media, self._settings.layers)

    def save(self, folder: str | Path) -> str:
        """Save a peft adapter that records its base weights and its recordings. Returns its short name."""

        self._config.save_pretrained(str(folder))
        tensors = {key: tensor.detach().cpu() for key, tensor in self.parameters.items()}
        Path(folder, lora.TENSORS).write_bytes(save(tensors, {"format": "pt"}))
        lora.write_history(Path(folder), self._history)
        return lora.Adapter(Path(folder)).name


def _fresh_parameters(checkpoint: Checkpoint, config: Any, device: torch.device) -> dict[str, Tensor]:
    """peft makes and names them, round a stock model that has no weights."""
    import peft

    with torch.device("meta"):
        model = peft.get_peft_model(resolve_name(checkpoint.sizes.stock_model)(checkpoint.config), config)
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            for half in (layer.lora_A, layer.lora_B):
                half.to_empty(device="cpu")
            layer.reset_lora_parameters("default", True)
    tensors = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    return {key: tensor.to(device, torch.float32).requires_grad_() for key, tensor in tensors.items()}
