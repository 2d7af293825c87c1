"""Runs a job on an engine: submits its answers, delivers their steps and cancels the rest."""

import asyncio
import queue
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from itertools import product

from mlcspec.api.job import Ending, Job, Step, Text
from mlcspec.engine.core import Core
from mlcspec.engine.types import Output

_News = Output | Exception | None  # None: aborted


class Run:
    """Making one checks the job and prepares its grammar, which may be slow.

    It runs while its steps are read. Closing their iterator early cancels what still runs.
    """

    def __init__(self, core: Core, job: Job) -> None:
        self._core, self._job = core, job
        self._post: Callable[[_News], object] = lambda news: None
        self.aborted = False
        self._unfinished = {
            index: core.request(
                prompt,
                job.sampling,
                self._deliver,
                index=index,
                choice=choice,
                chat=job.chat,
            )
            for index, (prompt, choice) in enumerate(product(job.prompts, range(job.n)))
        }
        self._unsent = [Output(index) for index in self._unfinished]

    @classmethod
    async def prepare(cls, core: Core, job: Job) -> "Run":
        return await asyncio.to_thread(cls, core, job)

    def steps(self) -> Generator[Step, None, None]:
        inbox: queue.SimpleQueue[_News] = queue.SimpleQueue()
        with self._running(inbox.put):
            while self._unfinished and not self.aborted:
                self._core.worker.check_caller()
                if news := inbox.get():
                    yield self._step(news)

    async def async_steps(self) -> AsyncGenerator[Step, None]:
        inbox: asyncio.Queue[_News] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def post(news: _News) -> None:
            with suppress(RuntimeError):  # the loop has closed, so nobody is waiting
                loop.call_soon_threadsafe(inbox.put_nowait, news)

        with self._running(post):
            while self._unfinished and not self.aborted:
                if news := await inbox.get():
                    yield self._step(news)
                await asyncio.sleep(0)  # a backlog would otherwise keep the loop to itself

    def abort(self) -> None:
        """End the steps early, from any thread."""
        self.aborted = True
        self._post(None)

    @contextmanager
    def _running(self, post: Callable[[_News], object]) -> Iterator[None]:
        self._post = post
        try:
            self._core.submit(*self._unfinished.values())
            yield
        finally:
            for request in self._unfinished.values():
                self._core.cancel(request)
            self._unfinished.clear()  # they refer to self, and would wait for the cycle collector

    def _deliver(self, news: Output | Exception) -> None:
        """On the engine's thread. Waking the reader slows decoding, so do it only for a step."""
        if isinstance(news, Output):
            unsent = self._unsent[news.index]
            unsent.extend(news)
            if not (news.finish_reason or (self._job.stream and (news.text or news.logprobs))):
                return
            self._unsent[news.index], news = Output(news.index), unsent
        self._post(news)

    def _step(self, news: Output | Exception) -> Step:
        if isinstance(news, Exception):
            raise news
        step = Step(news, [(Text(news.text), None)] if news.text else [])
        if news.finish_reason and news.usage:
            del self._unfinished[news.index]
            step.ending = Ending(news.finish_reason, news.usage)
        return step
