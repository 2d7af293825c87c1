"""An encoder's loop. A round is one layer of one pass, however long the texts or many the jobs."""

import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from mlcspec.engine.encoding.job import PoolingJob
from mlcspec.engine.stats import Stats
from mlcspec.errors import MlcspecError
from mlcspec.runtime.encoder import EncoderModel, Steps, Text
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


@dataclass
class Scheduler:
    """Requests take turns, a text at a time."""

    waiting: deque[PoolingRequest] = field(default_factory=deque)  # with texts yet to start
    running: list[PoolingRequest] = field(default_factory=list)

    @property
    def idle(self) -> bool:
        return not (self.waiting or self.running)

    def take(self, shortest: int, longest: int, rows: int) -> list[tuple[PoolingRequest, int]]:
        """Texts of such lengths: one, and then as many as fit in so many rows."""
        taken: list[tuple[PoolingRequest, int]] = []
        passed: deque[PoolingRequest] = deque()
        while self.waiting:
            request = self.waiting.popleft()
            length = len(request.job.texts[request.unstarted[0]].tokens)
            if not shortest <= length <= longest or (taken and length > rows):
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


class EncoderLoop:
    """Texts that fit in a pass share one. Longer ones go singly, in slots of their own, and the two
    kinds take alternate rounds. So a query never waits for a long document to end.
    """

    def __init__(self, model: EncoderModel, slots: int, context: int) -> None:
        self.target, self.scheduler, self.stats = model, Scheduler(), Stats(kv_capacity=slots)
        rows = model.library.max_rows
        self._lanes = deque([self._lane(1, rows, 0), self._lane(rows + 1, context, rows)])

    def step(self) -> None:
        started = time.perf_counter()
        self.scheduler.drop_ended()
        for _ in range(len(self._lanes)):
            self._lanes.rotate()
            if next(self._lanes[0]):
                break
        self.stats.prefill_s += time.perf_counter() - started
        self.update_levels()

    def update_levels(self) -> None:
        scheduler = self.scheduler
        self.stats.waiting, self.stats.running = len(scheduler.waiting), len(scheduler.running)

    def _lane(self, shortest: int, longest: int, first_slot: int) -> Iterator[bool]:
        """After each round, whether it had any work."""
        while True:
            taken = self.scheduler.take(shortest, longest, self.target.library.max_rows)
            for _ in self._run(taken, first_slot) if taken else ():
                if all(request.future.done() for request, _ in taken):
                    break
                yield True
            yield bool(taken)

    def _run(self, taken: list[tuple[PoolingRequest, int]], first_slot: int) -> Steps[None]:
        texts: list[Text] = [request.job.texts[index] for request, index in taken]
        vectors = yield from self.target.encode(texts, first_slot)
        self.stats.prefill_tokens += sum(len(text.tokens) for text in texts)
        for (request, index), vector in zip(taken, vectors, strict=True):
            request.vectors[index] = vector
            if len(request.vectors) == len(request.job.texts):
                self._finish(request)

    def _finish(self, request: PoolingRequest) -> None:
        job, encoder = request.job, self.target.encoder
        vectors = np.stack([vector for _, vector in sorted(request.vectors.items())])
        if not np.isfinite(vectors).all():
            error = "The model's result is not finite. Try --quantization q0f32, or another model."
            return request.fail(MlcspecError(error))
        vectors = vectors[:, : job.dimensions]
        self.stats.finished_requests += 1
        self.stats.prompt_tokens += job.prompt_tokens
        with suppress(InvalidStateError):
            request.future.set_result(normalized(vectors) if encoder.normalized else vectors.copy())
