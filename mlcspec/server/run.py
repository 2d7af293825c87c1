"""Runs the server until a signal. The first lets running requests finish; a second ends them."""

import asyncio
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import uvicorn
from starlette.types import ASGIApp

from mlcspec.errors import MlcspecError
from mlcspec.log import logger
from mlcspec.server.address import listen, url
from mlcspec.server.connection import Connection

_KEEP_ALIVE_S = 120  # longer than proxies and pools keep a connection, so they never meet a reset
_ACCEPTED_AT_ONCE = 8  # each takes a file before `Connection` can count it
_LAST_WORDS_S = 1.0  # for requests that were waiting to be told why the server could not start


class Server(uvicorn.Server):
    """On a thread of its own, so that it answers while the main thread loads the first model."""

    def __init__(self, app: ASGIApp, listening: socket.socket) -> None:
        config = uvicorn.Config(
            app,
            http=Connection,
            ws="none",
            proxy_headers=False,  # or any local client could name its own address
            lifespan="off",
            log_config=None,
            log_level="error",  # its warnings are about what clients send, who could flood the log
            access_log=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
            backlog=_ACCEPTED_AT_ONCE,
        )
        super().__init__(config)
        self._listening, self._url = listening, url(listening)
        self._loop = asyncio.SelectorEventLoop()  # not uvloop just because a package brought it
        self._thread = threading.Thread(target=self._run, name="mlcspec-http", daemon=True)

    @contextmanager
    def running(self) -> Iterator["Server"]:
        self._thread.start()
        try:
            yield self
        finally:
            self.should_exit = True
            self._thread.join(_LAST_WORDS_S)
            self.stop()
            self._thread.join()

    def serve_until_signal(self) -> None:
        """Call on the main thread."""
        stopping = (signal.SIGINT, signal.SIGTERM)
        previous = [signal.signal(number, lambda *_: self.stop()) for number in stopping]
        logger.info(f"Serving at {self._url}/v1")
        logger.info(f"Chat in a browser at {self._url}/")
        self.wait()
        for number, handler in zip(stopping, previous, strict=True):
            signal.signal(number, handler)
        if not self.should_exit:
            raise MlcspecError("The HTTP server has stopped after an error. Start it again.")

    def stop(self) -> None:
        """From any thread."""
        with suppress(RuntimeError):  # it has stopped already
            self._loop.call_soon_threadsafe(self._stop)

    def wait(self, timeout_s: float | None = None) -> bool:
        """Returns whether it has stopped."""
        self._thread.join(timeout_s)
        return not self._thread.is_alive()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        listen(self._listening)  # asyncio has made the kernel's backlog as short as its own

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self.serve([self._listening]))

    def _stop(self) -> None:
        again, self.should_exit = self.should_exit, True
        if again:
            for connection in list(self.server_state.connections):
                connection.transport.abort()
        elif self.server_state.tasks:
            logger.info("Stopping once the running requests finish. Ctrl-C again ends them.")
