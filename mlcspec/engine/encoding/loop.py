"""An encoder's loop. A round is one layer of one pass, however long the texts or many the jobs."""

import time
from collections import deque
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from mlcspec.engine.encoding.job import PoolingJob
from mlcspec.engine.stats import Stats
from mlcspec.errors import MlcspecError
from mlcspec.runtime.encoder import EncoderModel, Steps
from mlcspec.runtime.pooling import Floats, normalized


class PoolingRequest:
    """A job in progress. Its future stays pending to the end, so it can always be cancelled."""

    def __init__(self, job: PoolingJob) -> None:
        self.job, self.future = job, Future[Floats]()
        self.unstarted = deque(range(len(job.texts)))
        self.vectors: dict[int, Floats] = {}

    def fail(self, error: Exception) -> None:
        with suppress(InvalidStateError):  # it was cancelled
            self.future.set_exception(error)


_Entry = tuple[PoolingRequest, int]  # one of its texts


@dataclass
class Scheduler:
    """Requests take turns, a text at a time."""

    waiting: deque[PoolingRequest] = field(default_factory=deque)  # with texts yet to start
    running: list[PoolingRequest] = field(default_factory=list)

    @property
    def idle(self) -> bool:
        return not (self.waiting or self.running)

    def take(self, lengths: range, rows: int) -> list[_Entry]:
        """Texts of such lengths: one, and then as many as fit in so many rows."""
        taken: list[_Entry] = []
        passed: deque[PoolingRequest] = deque()
        while self.waiting:
            request = self.waiting.popleft()
            length = len(request.job.texts[request.unstarted[0]].tokens)
            if length not in lengths or (taken and length > rows):
                passed.append(request)
                continue
            taken.append((request, request.unstarted.popleft()))
            rows -= length
            (self.waiting if request.unstarted else self.running).append(request)
        self.waiting = passed
        return taken

    def drop_ended(self) -> None:
        self.waiting = deque(each for each in self.waiting if not each.future.done())
        self.running = [each for each in self.running if not each.future.done()]


@dataclass
class _Lane:
    """Passes over texts of some lengths, one at a time, in slots of its own."""

    lengths: range
    first_slot: int
    taken: list[_Entry] = field(default_factory=list)
    steps: Steps[Floats] | None = None  # of the pass under way


class EncoderLoop:
    """Texts that fit in a pass share one. Longer ones go singly, and the two kinds take alternate
    rounds. So a query never waits for a long document to end.
    """

    def __init__(self, model: EncoderModel, slots: int, context: int) -> None:
        self.target, self.scheduler, self.stats = model, Scheduler(), Stats(kv_capacity=slots)
        rows = model.library.max_rows
        self._lanes = [_Lane(range(rows + 1), 0), _Lane(range(rows + 1, context + 1), rows)]

    def step(self) -> None:
        started = time.perf_counter()
        self.scheduler.drop_ended()
        for lane in self._lanes:
            self._fill(lane)
        self._lanes.reverse()
        if busy := [lane for lane in self._lanes if lane.steps]:
            self._advance(busy[0])
        self.stats.prefill_s += time.perf_counter() - started
        self.update_levels()

    def update_levels(self) -> None:
        scheduler = self.scheduler
        self.stats.waiting, self.stats.running = len(scheduler.waiting), len(scheduler.running)

    def _fill(self, lane: _Lane) -> None:
        """With a new pass, unless someone still waits for the one that it has."""
        if all(request.future.done() for request, _ in lane.taken):
            lane.taken = self.scheduler.take(lane.lengths, self.target.library.max_rows)
            texts = [request.job.texts[index] for request, index in lane.taken]
            lane.steps = self.target.encode(texts, lane.first_slot) if texts else None

    def _advance(self, lane: _Lane) -> None:
        assert lane.steps
        try:
            return next(lane.steps)
        except StopIteration as end:
            vectors, taken, lane.taken, lane.steps = end.value, lane.taken, [], None
        for (request, index), vector in zip(taken, vectors, strict=True):
            self.stats.prefill_tokens += len(request.job.texts[index].tokens)
            request.vectors[index] = vector
            if len(request.vectors) == len(request.job.texts):
                self._finish(request)

    def _finish(self, request: PoolingRequest) -> None:
        job = request.job
        vectors = np.stack([vector for _, vector in sorted(request.vectors.items())])
        if not np.isfinite(vectors).all():
            error = "The model's result is not finite. Try --quantization q0f32, or another model."
            return request.fail(MlcspecError(error))
        vectors = vectors[:, : job.dimensions]
        self.stats.finished_requests += 1
        self.stats.prompt_tokens += job.prompt_tokens
        with suppress(InvalidStateError):
            request.future.set_result(normalized(vectors) if job.normalize else vectors.copy())
