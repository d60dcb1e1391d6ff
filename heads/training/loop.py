"""The training loop: a fixed number of epochs of AdamW. All seeds train from one reading of the features."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import cache, partial
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from tqdm import tqdm

from egocache import progress_bar
from heads.batches.feed import Feed
from heads.batches.loading import LoadedRows
from heads.batches.spans import shuffled_spans
from heads.devices import drawing_from, free_on_gpu, seeded, training_on
from heads.models.parts import FusionHead
from heads.models.recurrent import Carried
from heads.training.objective import class_shares, objective

ADAMW: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.05}
MIN_GRAPH_STEPS = 20
# Generous bounds on the memory that training one seed takes, in sizes of its batch and of its weights.
BATCH_COPIES = 20
WEIGHT_COPIES = 6
WARM_UP = 0.05  # as a share of the training


def learning_rate(peak: float, progress: float) -> float:
    """A linear warm-up, then half a cosine down to zero."""
    rising = progress / WARM_UP
    falling = (1 + math.cos(math.pi * progress)) / 2
    return peak * min(rising, falling)


class AdamW:
    """PyTorch's fused update. Its own optimizer class takes seconds to import a compiler that we never use."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self._parameters = parameters
        self._means = [torch.zeros_like(parameter) for parameter in parameters]
        self._squares = [torch.zeros_like(parameter) for parameter in parameters]
        self._steps = [parameter.new_zeros(()) for parameter in parameters]
        self.lr = parameters[0].new_zeros(())

    @property
    def state(self) -> list[Tensor]:
        return [*self._means, *self._squares, *self._steps]

    def step(self, loss: Tensor) -> None:
        gradients = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        self.apply([gradient.contiguous() for gradient in gradients])

    def apply(self, gradients: list[Tensor]) -> None:
        with torch.no_grad():
            adamw(
                self._parameters,
                gradients,
                exp_avgs=self._means,
                exp_avg_sqs=self._squares,
                max_exp_avg_sqs=[],
                state_steps=self._steps,
                fused=True,
                amsgrad=False,
                maximize=False,
                lr=self.lr,
                **ADAMW,
            )


class SeedTrainer:
    """Trains the head of one seed."""

    def __init__(self, head: FusionHead, seed: int, feed: Feed, shares: Tensor) -> None:
        self._head = head
        self._seed = seed
        self._shares = shares
        self._settings = feed.settings
        self._device = feed.device
        self._rows_seen = 0
        self._total_rows = feed.rows * feed.settings.epochs
        self._optimizer = AdamW(trainable(head))
        self._summed_loss = torch.zeros((), device=feed.device)

    def learn(self, loaded: LoadedRows, bar: tqdm) -> None:
        """Take one pass over the loaded rows, in a random order."""
        self._head.train()
        with seeded(self._device, self._seed, self._rows_seen + 1):
            steps, counts = self._order(loaded)
            # Whole spans can make a step larger than was asked for. Adam's rate grows with the root of a step's size.
            growth = max(1, steps[0].numel() / self._settings.batch_size)
            peak = self._settings.lr * math.sqrt(growth)
            can_replay = self._device.type == "cuda" and self._head.use_cuda_graph
            as_graph = can_replay and len(steps) > MIN_GRAPH_STEPS

            plain_step = partial(self._step, loaded)
            full_step: Callable[[Tensor], None] = plain_step
            for number, (chosen, count) in enumerate(zip(steps, counts, strict=True)):
                if number == 1 and as_graph:  # a step must run once before it can be recorded
                    full_step = _as_graph(plain_step, chosen)
                self._optimizer.lr.fill_(self._rate(peak, count))
                if len(chosen) == len(steps[0]):
                    full_step(chosen)
                else:  # a graph takes only steps of the size that it recorded
                    plain_step(chosen)
                self._rows_seen += count
                bar.update(count)

    def steps(self, loaded: LoadedRows, bar: tqdm) -> Iterator[None]:
        """The same pass, which pauses wherever another seed may take a turn. Here that is only at its end."""
        self.learn(loaded, bar)
        yield

    def _rate(self, peak: float, rows: int) -> float:
        """The learning rate in the middle of the next step, which has so many rows."""
        if self._settings.schedule == "constant":
            return peak
        return learning_rate(peak, (self._rows_seen + rows / 2) / self._total_rows)

    def _order(self, loaded: LoadedRows) -> tuple[Sequence[Tensor], list[int]]:
        """The rows of each step, as [rows] or as an arrangement of spans, and how many there are."""
        if not self._settings.recurrent:
            shuffled = torch.randperm(len(loaded)).to(self._device)
            steps = shuffled.split(self._settings.batch_size)
            return steps, [len(step) for step in steps]
        arrangements = shuffled_spans(loaded.stretches(), self._settings)
        counts = [int((spans >= 0).sum()) for spans in arrangements]
        on_device = torch.cat(list(arrangements)).to(self._device)  # in one copy
        return on_device.split(len(arrangements[0])), counts

    def _step(self, loaded: LoadedRows, chosen: Tensor) -> None:
        """One update. `chosen` is [rows], or [spans, rows of a span] with -1 for padding if the head is recurrent."""
        rows = chosen.flatten()
        batch = loaded.batch(rows)
        labels = loaded.labels(rows)
        if self._settings.recurrent:
            inside = rows[:, None] >= 0  # false for the padding of spans
            labels["targets"] = labels["targets"] & inside[..., None]
            labels["inside"] = inside
        output = self._head.outputs(batch, Carried(len(chosen)))
        loss = objective(output, batch, labels, self._settings, self._shares)
        self._summed_loss.add_(loss.detach() * (rows >= 0).sum())
        self._optimizer.step(loss)

    def take_loss(self) -> float:
        """The sum of the rows' losses since the last call."""
        summed = float(self._summed_loss)
        self._summed_loss.zero_()
        return summed


class SideBySideTrainer(SeedTrainer):
    """Records its step once for all epochs, and replays it on its own CUDA stream while other seeds do the same.

    Its numbers are those of `SeedTrainer`. Seeds share nothing that a step writes: each has its own random state,
    its graph's own memory, and the workspace that cuBLAS keeps for its stream.
    """

    def __init__(self, head: FusionHead, seed: int, feed: Feed, shares: Tensor, stream: torch.cuda.Stream) -> None:
        super().__init__(head, seed, feed, shares)
        self._stream = stream
        self._generator = torch.Generator(feed.device)
        self._replay: Callable[[Tensor], None] | None = None

    def steps(self, loaded: LoadedRows, bar: tqdm) -> Iterator[None]:
        """Take one pass over the rows, which must be the same each time. It pauses after each step that it queues."""
        self._head.train()
        with seeded(self._device, self._seed, self._rows_seen + 1):
            steps, _ = self._order(loaded)
            self._generator.manual_seed(torch.initial_seed())
        waiting = deque(steps)
        plain_step = partial(self._step, loaded)

        def take(step: Callable[[Tensor], None]) -> None:
            chosen = waiting.popleft()
            self._optimizer.lr.fill_(self._rate(self._settings.lr, len(chosen)))
            step(chosen)
            self._rows_seen += len(chosen)
            bar.update(len(chosen))

        if self._replay is None:
            with drawing_from(self._generator):
                take(plain_step)  # a step must run once before it can be recorded
                self._replay = _as_graph(plain_step, steps[0], self._stream)
        yield  # so that no seed is replayed until all are recorded

        main = torch.cuda.current_stream()
        self._stream.wait_stream(main)
        while waiting and len(waiting[0]) == len(steps[0]):
            with torch.cuda.stream(self._stream):
                take(self._replay)
            yield
        main.wait_stream(self._stream)
        if waiting:  # the last step is shorter than the one that was recorded
            with drawing_from(self._generator):
                take(plain_step)

    def close(self) -> None:
        self._stream.synchronize()
        self._replay = None


def trainable(head: FusionHead) -> list[Tensor]:
    return [parameter for parameter in head.parameters() if parameter.requires_grad]


def _as_graph(
    step: Callable[[Tensor], None], like: Tensor, stream: torch.cuda.Stream | None = None
) -> Callable[[Tensor], None]:
    """Record a step that has run once, to replay it: launching its small kernels takes longer than running them."""
    graph = torch.cuda.CUDAGraph()
    argument = like.clone()
    # Other threads are reading the next load meanwhile.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        step(argument)

    def replay(chosen: Tensor) -> None:
        argument.copy_(chosen)
        graph.replay()

    return replay


def train(
    feed: Feed,
    progress: bool,
    after_epoch: Callable[[int, list[FusionHead], list[float]], None],
    start: list[FusionHead] | None = None,
) -> list[FusionHead]:
    """A head for each seed, as it is after the last epoch. `after_epoch` gets each epoch's heads and mean losses.

    With `start`, those heads are trained further, in place of new ones.
    """
    shares = class_shares(feed.recordings).to(feed.device)
    seeds = feed.settings.seeds
    heads = start or [_new_head(feed, seed, shares) for seed in seeds]
    if not trainable(heads[0]):
        return _for_scoring(heads)

    total = feed.rows * feed.settings.epochs * len(heads)
    rows_seen = 0
    with (
        training_on(feed.device),
        _trainers(heads, feed, shares) as trainers,
        progress_bar("training", "rows", total=total, shown=progress) as bar,
    ):
        for loaded in feed.loads(feed.settings.epochs, shuffle=True):
            passes = [trainer.steps(loaded, bar) for trainer in trainers]
            for _ in zip_longest(*passes):  # the seeds take turns
                pass
            rows_seen += len(loaded)
            epoch, rows_into_next = divmod(rows_seen, feed.rows)
            if rows_into_next == 0:
                losses = [trainer.take_loss() / feed.rows for trainer in trainers]
                bar.set_postfix(loss=f"{sum(losses) / len(losses):.4f}", refresh=False)
                after_epoch(epoch, _for_scoring(heads), losses)
    return _for_scoring(heads)


@contextmanager
def _trainers(heads: list[FusionHead], feed: Feed, shares: Tensor) -> Iterator[Sequence[SeedTrainer]]:
    seeded_heads = list(zip(heads, feed.settings.seeds, strict=True))
    if not _can_go_side_by_side(heads[0], feed):
        yield [SeedTrainer(head, seed, feed, shares) for head, seed in seeded_heads]
        return
    with ExitStack() as stack:
        trainers = []
        for (head, seed), stream in zip(seeded_heads, _streams(feed.device, len(heads)), strict=True):
            trainer = SideBySideTrainer(head, seed, feed, shares, stream)
            trainers.append(stack.enter_context(closing(trainer)))
        yield trainers


def _can_go_side_by_side(head: FusionHead, feed: Feed) -> bool:
    """A graph that is kept needs its rows and weights to stay where they are, and memory of its own."""
    settings = feed.settings
    if feed.device.type != "cuda" or not head.use_cuda_graph or feed.streamed:
        return False
    if settings.recurrent:  # cuDNN moves an LSTM's weights when dev is scored
        return False
    if settings.epochs * (feed.rows // settings.batch_size) <= MIN_GRAPH_STEPS:
        return False
    batch_bytes = sum(values.nbytes for values in next(feed.batches()).values())
    weight_bytes = sum(weight.nbytes for weight in trainable(head))
    seed_bytes = BATCH_COPIES * batch_bytes + WEIGHT_COPIES * weight_bytes
    # One more is for the steps that are not replayed.
    return (len(settings.seeds) + 1) * seed_bytes < free_on_gpu(feed.device)


@cache
def _streams(device: torch.device, count: int) -> list[torch.cuda.Stream]:
    """Every fit uses the same ones, since cuBLAS keeps memory for each stream that it has seen."""
    return [torch.cuda.Stream(device) for _ in range(count)]


def _new_head(feed: Feed, seed: int, shares: Tensor) -> FusionHead:
    # A CPU draws weights one at a time, which takes longer than a short training on a GPU.
    draws_on_gpu = feed.device.type == "cuda" and not feed.settings.row.source
    with seeded(feed.device, seed):
        with feed.device if draws_on_gpu else nullcontext():
            head = feed.settings.row.model(feed.settings, feed.shapes).to(feed.device)
        head.prepare(feed, shares)
    return head


def _for_scoring(heads: Sequence[FusionHead]) -> list[FusionHead]:
    return [head.eval() for head in heads]
