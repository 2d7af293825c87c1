"""One chat or text completion, from a parsed body to its replies."""

import asyncio
import queue
import secrets
import time
from bisect import insort
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from mlcspec.api.choices import ChatWriter, TextWriter
from mlcspec.api.replies import Choice, CompletionUsage, Reply
from mlcspec.api.requests import ChatBody, TextBody
from mlcspec.api.usage import completion_usage
from mlcspec.engine.engine import Engine
from mlcspec.engine.request import Request
from mlcspec.engine.types import Output, Usage

_Event = Output | Exception | None  # None: aborted


class Completion:
    """Making one tokenizes and validates, which may be slow. It runs while its replies are read.

    The replies are the chunks of a stream, or else one whole reply. Closing their iterator early
    cancels what still runs.
    """

    def __init__(self, engine: Engine, body: ChatBody | TextBody, name: str | None = None) -> None:
        chat = isinstance(body, ChatBody)
        self.id = name or ("chatcmpl-" if chat else "cmpl-") + secrets.token_hex(12)
        self.usages: dict[int, Usage] = {}  # of the finished answers, by index
        self._engine, self.body, self._created = engine, body, int(time.time())
        self._post: Callable[[_Event], object] = lambda event: None
        self._aborted = False
        self._choices: list[Choice] = []  # kept for a whole reply

        core = engine.core
        sampling = core.sampling(**body.sampling_fields())
        if sampling.seed is None:  # one for all the answers, so that the one reported repeats them
            sampling = replace(sampling, seed=secrets.randbits(31))
        self._requests: list[Request] = []
        self._writers: list[ChatWriter | TextWriter] = []
        for prompt in body.prompts():
            encode = core.tokenizer.encode_chat if chat else core.tokenizer.encode
            is_text = chat or isinstance(prompt, str)
            tokens = encode(prompt, core.context_size) if is_text else prompt
            for choice in range(body.n):
                index = len(self._requests)
                request = core.request(
                    tokens, sampling, self._deliver, index=index, choice=choice, chat=chat
                )
                self._requests.append(request)
                self._writers.append(
                    ChatWriter(core.tokenizer, body)
                    if isinstance(body, ChatBody)
                    else TextWriter(core.tokenizer, body, prompt, tokens)
                )
        self._unsent = [Output(index) for index in range(len(self._requests))]

    def replies(self) -> Generator[Reply, None, None]:
        inbox: queue.SimpleQueue[_Event] = queue.SimpleQueue()
        with self._running(inbox.put):
            while self._is_open and (event := inbox.get()):
                yield from self._replies_to(event)

    async def async_replies(self) -> AsyncGenerator[Reply, None]:
        inbox: asyncio.Queue[_Event] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def post(event: _Event) -> None:
            with suppress(RuntimeError):  # the loop has closed, so nobody is waiting
                loop.call_soon_threadsafe(inbox.put_nowait, event)

        with self._running(post):
            while self._is_open and (event := await inbox.get()):
                if self.body.stream and not (isinstance(event, Output) and event.prompt_logprobs):
                    replies = self._replies_to(event)
                else:  # may spell out thousands of logprobs
                    replies = await asyncio.to_thread(self._replies_to, event)
                for reply in replies:
                    yield reply
                await asyncio.sleep(0)  # a backlog would otherwise keep the loop to itself

    def abort(self) -> None:
        """End the replies early, from any thread."""
        self._aborted = True
        self._post(None)

    @property
    def _is_open(self) -> bool:
        return len(self.usages) < len(self._writers) and not self._aborted

    @contextmanager
    def _running(self, post: Callable[[_Event], object]) -> Iterator[None]:
        self._post = post
        try:
            for request in self._requests:
                self._engine.core.submit(request)
            yield
        finally:
            for index, request in enumerate(self._requests):
                if index not in self.usages:
                    self._engine.core.cancel(request)
            self._requests.clear()  # they refer to self, and would wait for the cycle collector

    def _deliver(self, event: Output | Exception) -> None:
        """On the engine's thread. Waking the reader slows decoding, so do it only with news."""
        if isinstance(event, Output):
            unsent = self._unsent[event.index]
            unsent.extend(event)
            if not (event.finish_reason or (self.body.stream and (event.text or event.logprobs))):
                return
            self._unsent[event.index], event = Output(event.index), unsent
        self._post(event)

    def _replies_to(self, event: Output | Exception) -> list[Reply]:
        if isinstance(event, Exception):
            raise event
        choice = self._writers[event.index].write(event)
        if event.usage:
            self.usages[event.index] = event.usage
        usage = None
        if len(self.usages) == len(self._writers):
            usage = completion_usage([self.usages[i] for i in sorted(self.usages)], self.body.n)

        if not self.body.stream:
            insort(self._choices, choice, key=lambda choice: choice.index)
            return [self._reply(self._choices, usage)] if usage else []
        if usage and self.body.stream_options.include_usage:
            return [self._reply([choice], None), self._reply([], usage)]
        return [self._reply([choice], None)]

    def _reply(self, choices: list[Choice], usage: CompletionUsage | None) -> Reply:
        chat = "chat.completion.chunk" if self.body.stream else "chat.completion"
        return Reply(
            id=self.id,
            object=chat if isinstance(self.body, ChatBody) else "text_completion",
            created=self._created,
            model=self._engine.core.name,
            choices=choices,
            usage=usage,
        )
