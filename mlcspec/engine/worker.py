"""The thread that owns the loop. Other threads reach it only through its inbox."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, Protocol, TypeVar

from mlcspec.engine.sharing import Turns
from mlcspec.engine.stats import Stats
from mlcspec.errors import EngineStoppedError, MlcspecError
from mlcspec.log import logger

Result = TypeVar("Result")


class Request(Protocol):
    def fail(self, error: Exception) -> None: ...


class Loop(Protocol):
    """A language model's or an encoder's."""

    scheduler: Any  # with its `waiting` and `running` requests, and whether it is `idle`
    stats: Stats

    def step(self) -> None: ...

    def update_levels(self) -> None: ...


# What to do between rounds, and whom to tell if the engine stops first.
_Message = tuple[Callable[[Loop], None], Callable[[Exception], None]]


class Worker:
    def __init__(self, build: Callable[[], Loop], turns: Turns) -> None:
        self._turns, self._seat = turns, object()
        self._inbox: SimpleQueue[_Message | None] = SimpleQueue()
        self._lock = threading.Lock()  # so that nothing is posted after the inbox is drained
        self._stopped: str | None = None
        self._process = os.getpid()
        built: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, args=([build], built), daemon=True)
        self._thread.start()
        try:
            built.result()
        except BaseException:
            self._inbox.put(None)
            raise

    @property
    def alive(self) -> bool:
        return self._stopped is None

    def submit(self, requests: Sequence[Request]) -> None:
        def fail(error: Exception) -> None:
            for request in requests:
                request.fail(error)

        self._post(lambda loop: loop.scheduler.waiting.extend(requests), fail)

    def cancel(self, request: Request) -> None:
        self._inbox.put((lambda loop: loop.scheduler.remove(request), lambda error: None))

    def call(self, action: Callable[[Any], Result]) -> Result:
        """Run `action` between two rounds, and wait for it."""
        future: Future[Result] = Future()

        def run(loop: Loop) -> None:
            try:
                future.set_result(action(loop))
            except Exception as error:
                future.set_exception(error)

        self._post(run, future.set_exception)
        return future.result()

    def close(self) -> None:
        self._inbox.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def check_caller(self) -> None:
        """Call before waiting for the engine. In these two cases the wait would never end."""
        if os.getpid() != self._process:
            raise EngineStoppedError(
                "An engine cannot be used in a forked process. Open another one there."
            )
        if threading.current_thread() is self._thread:
            raise MlcspecError(
                "A logits processor cannot call the engine that is waiting for it. "
                "Open a second engine for it."
            )

    def _post(self, *message: Callable[..., None]) -> None:
        self.check_caller()
        with self._lock:
            if self._stopped:
                raise EngineStoppedError(self._stopped)
            self._inbox.put((message[0], message[1]))

    def _run(self, build: list[Callable[[], Loop]], built: "Future[None]") -> None:
        try:
            loop = build.pop()()  # dropped once used, and with it the mapped weight files
        except BaseException as error:
            return built.set_exception(error)
        self.stats = loop.stats
        built.set_result(None)
        reason = "The engine has been closed."
        try:
            self._serve(loop)
        except BaseException as error:
            logger.exception("The engine has stopped.")
            reason = f"The engine has stopped after an error ({error!r}). Start it again."
        self._turns.rest(self._seat)
        with self._lock:
            self._stopped = reason
        for request in (*loop.scheduler.running, *loop.scheduler.waiting):
            request.fail(EngineStoppedError(reason))
        while not self._inbox.empty():
            if message := self._inbox.get():
                message[1](EngineStoppedError(reason))

    def _serve(self, loop: Loop) -> None:
        while True:
            while loop.scheduler.idle or not self._inbox.empty():
                loop.update_levels()
                if loop.scheduler.idle:
                    self._turns.rest(self._seat)
                if (message := self._inbox.get()) is None:
                    return
                message[0](loop)
            with self._turns.round(self._seat):
                loop.step()
