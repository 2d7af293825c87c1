"""Runs a job on an engine: submits its answers, delivers their steps and cancels the rest."""

import asyncio
import math
import queue
import threading
import time
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from mlcspec.api.job import Ending, Job, Step
from mlcspec.engine.core import EngineCore
from mlcspec.engine.request import Request
from mlcspec.engine.types import Output
from mlcspec.errors import EngineStoppedError
from mlcspec.text.grammars.trial import Requester
from mlcspec.text.replies.base import ReplyParser
from mlcspec.text.replies.form import ReplyForm
from mlcspec.text.replies.grammar import reply_grammar
from mlcspec.text.replies.thought_budget import ThoughtBudget
from mlcspec.text.tools import Call

_News = Output | Exception | None  # None: aborted
_OUTGROWN = (
    "The answer cannot be carried on: it has outgrown the context of the engine that took it over. "
    "Send the request again."
)


class Generation:
    """Making one checks the job and prepares its grammar, which may take seconds.

    It runs while its steps are read. Closing their iterator early cancels what still runs.
    """

    def __init__(
        self,
        core: EngineCore,
        job: Job,
        cancelled: threading.Event | None = None,
        *,
        so_far: Mapping[int, Output] | None = None,
        context_size: int | None = None,
        gap_s: float | None = None,
    ) -> None:
        """`so_far` joins each answer's steps from an earlier run, which this one carries on.
        `context_size` is that run's, which still decides where an answer ends.

        `gap_s` is the least time between an answer's steps, in place of what `job.stream` implies.
        Each step then has the usage up to it, which `so_far` needs.
        """
        self._core, self._job = core, job
        self._gap_s = gap_s or (0.0 if job.stream else math.inf)
        self._post: Callable[[_News], object] = lambda news: None
        self._aborted = False
        sampling, form = job.sampling, None
        if job.chat:
            (prompt,) = job.prompts
            form = ReplyForm(core.tokenizer, prompt, job.tools, sampling.constraint, job.continues)
            requester = Requester(sampling.cache_salt, cancelled or threading.Event())
            grammar = reply_grammar(form, requester)
            if form.may_think and job.reasoning_budget:
                budget = ThoughtBudget(form, job.reasoning_budget)
                sampling = replace(sampling, logits_processor=[*sampling.logits_processor, budget])
        else:
            grammar = core.grammar(sampling, cancelled)

        self._unfinished: dict[int, _Answer] = {}
        for index, (prompt, choice) in enumerate(product(job.prompts, range(job.n))):
            earlier = so_far.get(index) if so_far else None
            if earlier and earlier.finish_reason:
                continue
            request = core.request(
                prompt,
                sampling,
                self._deliver,
                index=index,
                choice=choice,
                chat=job.chat,
                cache_breakpoint=job.cache_breakpoint,
                pictures=job.pictures,
                grammar=grammar,
                form=form,
            )
            self._unfinished[index] = _Answer(request, request.parser())
            if context_size:
                self._unfinished[index].keep_to(context_size)
            if earlier:
                self._unfinished[index].resume(earlier)
        self._unsent = {index: Output(index) for index in self._unfinished}
        first_at = 0.0 if job.stream else time.monotonic() + self._gap_s
        self._due_at = dict.fromkeys(self._unfinished, first_at)

    @classmethod
    async def prepare(cls, core: EngineCore, job: Job, **options: Any) -> "Generation":
        """On a thread of its own: in a shared pool, slow grammars would hold up every request."""
        thread, cancelled = ThreadPoolExecutor(1, "mlcspec-prepare"), threading.Event()
        try:
            return await asyncio.wrap_future(thread.submit(cls, core, job, cancelled, **options))
        finally:
            cancelled.set()
            thread.shutdown(wait=False)

    def steps(self) -> Generator[Step, None, None]:
        inbox: queue.SimpleQueue[_News] = queue.SimpleQueue()
        with self._running(inbox.put):
            while self._unfinished and not self._aborted:
                self._core.worker.check_caller()
                if news := inbox.get():
                    answer, output = self._addressed(news)
                    yield answer.step(output)

    async def async_steps(self) -> AsyncGenerator[Step, None]:
        inbox: asyncio.Queue[_News] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def post(news: _News) -> None:
            with suppress(RuntimeError):  # the loop has closed, so nobody is waiting
                loop.call_soon_threadsafe(inbox.put_nowait, news)

        with self._running(post):
            while self._unfinished and not self._aborted and (news := await inbox.get()):
                answer, output = self._addressed(news)
                if self._job.stream:
                    yield answer.step(output)
                    await asyncio.sleep(0)  # a backlog would otherwise keep the loop to itself
                else:  # thousands of tokens to parse
                    yield await asyncio.to_thread(answer.step, output)

    def abort(self) -> None:
        """End the steps early, from any thread."""
        self._aborted = True
        self._post(None)

    @contextmanager
    def _running(self, post: Callable[[_News], object]) -> Iterator[None]:
        self._post = post
        try:
            self._core.submit(*(answer.request for answer in self._unfinished.values()))
            yield
        finally:
            for answer in self._unfinished.values():
                self._core.cancel(answer.request)
            self._unfinished.clear()  # they refer to self, and would wait for the cycle collector

    def _deliver(self, news: Output | Exception) -> None:
        """On the engine's thread. Waking the reader slows decoding, so do it only for a step."""
        if isinstance(news, Output):
            index, unsent, now = news.index, self._unsent[news.index], time.monotonic()
            unsent.extend(news)
            is_due = now >= self._due_at[index] and (unsent.text or unsent.logprobs)
            if not (news.finish_reason or is_due):
                return
            if self._gap_s and (answer := self._unfinished.get(index)):
                unsent.usage = replace(answer.request.usage)  # as of these very tokens
            self._unsent[index], self._due_at[index] = Output(index), now + self._gap_s
            news = unsent
        self._post(news)

    def _addressed(self, news: Output | Exception) -> tuple["_Answer", Output]:
        if isinstance(news, Exception):
            raise news
        answer = self._unfinished[news.index]
        if news.finish_reason:
            del self._unfinished[news.index]
        return answer, news


@dataclass
class _Answer:
    request: Request
    parser: ReplyParser | None
    has_called: bool = False
    lacks_room: bool = False  # this engine's context would end it sooner than its own

    def keep_to(self, context_size: int) -> None:
        request, asked = self.request, self.request.sampling.max_tokens
        room = context_size - request.usage.prompt_tokens
        limit = room if asked is None else min(asked, room)
        self.lacks_room = request.max_tokens < limit
        request.max_tokens = min(request.max_tokens, limit)

    def resume(self, so_far: Output) -> None:
        if len(so_far.token_ids) >= self.request.max_tokens:
            raise EngineStoppedError(_OUTGROWN)
        self.request.resume(so_far)
        self.step(so_far)

    def step(self, output: Output) -> Step:
        step, parser, reason = Step(output), self.parser, output.finish_reason
        if reason == "length" and self.lacks_room:
            raise EngineStoppedError(_OUTGROWN)
        if parser:
            for token, guessed_by in zip(output.token_ids, output.guessed_by, strict=True):
                if token not in self.request.stop_ids:
                    step.released += ((part, guessed_by) for part in parser.push([token]))
            if reason:
                step.released += ((part, None) for part in parser.finish(cut=reason == "length"))
            self.has_called |= any(isinstance(part, Call) for part, _ in step.released)
        if reason:
            step.ending = Ending(
                "tool_calls" if self.has_called and reason == "stop" else reason,
                self.request.usage,
                parser.reasoning_tokens if parser else 0,
                parser.stop_string if parser else None,
                parser.cut_call if parser else None,
            )
        return step
