"""Takes a job to a replica and, if that one dies, to another from the tokens already received."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import cast

from starlette.exceptions import HTTPException

from mlcspec.api.job import Job, Step
from mlcspec.cluster.messages import Admission, ReplicaMessage, RoutedRequest
from mlcspec.engine.encoding.job import PoolingJob
from mlcspec.engine.stats import Stats
from mlcspec.engine.types import Output
from mlcspec.errors import EngineStoppedError, MlcspecError
from mlcspec.log import logger
from mlcspec.runtime.pooling import Floats
from mlcspec.vision.tokens import ImageSpan

MOST_DEATHS = 2  # one may be chance. After two, the request is likely the cause
PATIENCE_S = 300.0  # for a replica to take a job, which may mean for one to load its model
# Each step is a message, which takes time both from decoding and from the router.
STREAM_GAP_S = 0.1
WHOLE_GAP_S = 1.0  # nobody reads these steps yet: they only limit the work that a crash loses
STEPS_A_SECOND = 400  # for all answers together. Beyond it, steps grow longer instead


class ReplicaLost(Exception):
    """It died after it had taken the request."""


@dataclass
class Relay:
    send: Callable[[RoutedRequest], AsyncGenerator[ReplicaMessage, None]]
    model: str
    vocabulary: str
    finished: Stats = field(default_factory=Stats)  # counted here, so each counts once
    resumed: int = 0
    _open_answers: int = 0

    async def run(self, job: Job, images: tuple[ImageSpan, ...] = ()) -> AsyncGenerator[Step, None]:
        crowded_s = (self._open_answers + job.answers) / STEPS_A_SECOND
        gap_s = max(STREAM_GAP_S if job.stream else WHOLE_GAP_S, crowded_s)
        routed = RoutedRequest(self.model, job, self.vocabulary, gap_s, images)
        steps = self._carry(routed, job.stream)
        await anext(steps)
        return cast(AsyncGenerator[Step, None], steps)

    async def pool(self, job: PoolingJob) -> Floats:
        routed = RoutedRequest(self.model, job, self.vocabulary)
        try:
            while True:
                admission = None
                try:
                    async with aclosing(self.send(routed)) as replies:
                        admission = await _admission(replies)
                        results = cast(Floats, await _next(replies))
                except ReplicaLost:
                    self._count_death(routed, admission)
                else:
                    self.finished.finished_requests += 1
                    self.finished.prompt_tokens += job.prompt_tokens
                    return results
        finally:
            routed.is_open = False

    async def _carry(
        self, routed: RoutedRequest, stream: bool
    ) -> AsyncGenerator[Step | None, None]:
        """First None, once a replica has admitted the job."""
        answers, admission = _Answers(routed, stream), None
        self._open_answers += routed.answers
        try:
            while answers.unfinished:
                try:
                    async with aclosing(self.send(routed)) as replies:
                        is_first, admission = admission is None, await _admission(replies)
                        answers.begin(admission)
                        if is_first:
                            yield None
                        while answers.unfinished:
                            if step := answers.add(cast(Step, await _next(replies))):
                                if step.ending:
                                    self.finished.count_finished(step.ending.usage)
                                yield step
                except ReplicaLost:
                    self._count_death(routed, admission)
        finally:
            routed.is_open = False
            self._open_answers -= routed.answers

    def _count_death(self, routed: RoutedRequest, admission: Admission | None) -> None:
        routed.lost.append(admission.replica if admission else None)
        if len(routed.lost) == MOST_DEATHS:
            raise _too_deadly() from None
        self.resumed += 1


class _Answers:
    """Keeps a request's `so_far` up with its steps, and joins those that are not streamed."""

    def __init__(self, routed: RoutedRequest, stream: bool) -> None:
        self._routed, self._stream, self.unfinished = routed, stream, routed.answers
        self._wholes: dict[int, Step] = {}
        self._started_at = time.monotonic()

    def begin(self, admission: Admission) -> None:
        routed = self._routed
        if routed.writer and routed.writer.fingerprint != admission.fingerprint:
            routed.start_over()  # as the replica has
            self._wholes.clear()
        self._admission, self._begun_at = admission, time.monotonic()
        self._resumed = set(routed.so_far)

    def add(self, step: Step) -> Step | None:
        """What to pass on, if anything yet."""
        output, routed = step.output, self._routed
        assert output.usage
        if step.index not in self._resumed:
            output.usage.ttft_s += self._begun_at - self._started_at
        routed.writer = routed.writer or self._admission
        routed.so_far.setdefault(step.index, Output(step.index)).extend(
            replace(output, text="", logprobs=[], prompt_logprobs=[])
        )
        if step.ending:
            self.unfinished -= 1
            usage = output.usage
            if step.index in self._resumed:  # its last replica knows nothing of the time before
                usage = replace(usage, decode_s=time.monotonic() - self._started_at - usage.ttft_s)
            step.ending = replace(step.ending, usage=usage)
        if self._stream:
            return step
        whole = self._wholes.setdefault(step.index, Step(Output(step.index)))
        whole.output.extend(output)
        whole.released += step.released
        whole.ending = step.ending
        return self._wholes.pop(step.index) if step.ending else None


def _too_deadly() -> HTTPException:
    message = f"{MOST_DEATHS} replicas have died while they ran a request, so it is not passed on."
    logger.warning(message)
    return HTTPException(500, message, {"X-Should-Retry": "false"})  # the official clients heed it


async def _admission(replies: AsyncGenerator[ReplicaMessage, None]) -> Admission:
    try:
        async with asyncio.timeout(PATIENCE_S):
            return cast(Admission, await _next(replies))
    except TimeoutError:
        raise EngineStoppedError(
            f"No replica has taken the request in {PATIENCE_S:.0f} s. The server's log has more."
        ) from None


async def _next(replies: AsyncGenerator[ReplicaMessage, None]) -> Admission | Step | Floats:
    if isinstance(reply := await anext(replies), MlcspecError):
        raise reply
    return reply
