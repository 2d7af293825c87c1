"""Runs the server until a signal. The first lets running requests finish; a second ends them."""

import asyncio
import logging
import socket
from types import FrameType

import uvicorn

from mlcspec.engine.engine import Engine
from mlcspec.server.address import listen, url
from mlcspec.server.app import make_app
from mlcspec.server.settings import Settings

logger = logging.getLogger("mlcspec")


class _Server(uvicorn.Server):
    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listening in sockets or ():
            logger.info(f"Serving at {url(listening)}/v1")

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        asyncio.get_running_loop().call_soon_threadsafe(self._stop)

    def _stop(self) -> None:
        if self.should_exit:
            for connection in list(self.server_state.connections):
                connection.transport.abort()
        elif self.server_state.tasks:
            logger.info("Stopping once the running requests finish. Ctrl-C again ends them.")
        self.should_exit = True


def run(engine: Engine, reserved: socket.socket, settings: Settings) -> None:
    app = make_app(engine, settings)
    config = uvicorn.Config(app, lifespan="off", ws="none", log_level="warning")
    listen(reserved)
    _Server(config).run([reserved])
