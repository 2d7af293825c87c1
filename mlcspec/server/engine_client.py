"""What the routes ask of whatever runs their jobs, and engines in this process as one."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import ExitStack
from typing import Protocol

from starlette.routing import Route

from mlcspec.api.generation import Generation
from mlcspec.api.job import Job, Step
from mlcspec.api.pooling.body import pool
from mlcspec.engine.core import EngineCore
from mlcspec.engine.encoding.job import PoolingJob
from mlcspec.engine.preprocessor import Preprocessor
from mlcspec.errors import EngineStoppedError
from mlcspec.log import Progress
from mlcspec.runtime.pooling import Floats
from mlcspec.server.catalog import Catalog
from mlcspec.server.registry import Registry
from mlcspec.server.summary import Summary
from mlcspec.server.totals import ModelStatus


class ModelClient(Protocol):
    @property
    def model(self) -> Preprocessor: ...

    async def run(self, job: Job) -> AsyncGenerator[Step, None]:
        """Awaiting it checks the job, which then runs while its steps are read.

        Cancelling the one, or closing the other, ends the work.
        """

    async def pool(self, job: PoolingJob) -> Floats:
        """A vector or a score for each of its texts."""


class EngineClient(Protocol):
    catalog: Catalog
    routes: Sequence[Route]  # of its own, behind the same guards

    async def open(self, name: str, lease: ExitStack) -> ModelClient:
        """Waits for the model to load. It can be used until `lease` is closed."""

    def progress(self) -> Progress | None:
        """None once the first model is ready."""

    async def check_alive(self) -> None:
        """Raises EngineStoppedError if the server has to be restarted, or no job could run."""

    async def summaries(self) -> dict[str, Summary]:
        """By model."""

    async def statuses(self) -> tuple[dict[str, ModelStatus], dict[str, int]]:
        """By model, and any further metrics by name."""

    async def reset(self) -> None:
        """Empties the prefix caches."""


class LocalModel(ModelClient):
    def __init__(self, core: EngineCore) -> None:
        self._core = core

    @property
    def model(self) -> Preprocessor:
        return self._core

    async def run(self, job: Job) -> AsyncGenerator[Step, None]:
        if not self._core.alive:  # while a status can still be sent
            raise EngineStoppedError("The engine has stopped. Restart the server.")
        return (await Generation.prepare(self._core, job)).async_steps()

    async def pool(self, job: PoolingJob) -> Floats:
        return await pool(self._core, job)


class LocalClient(EngineClient):
    def __init__(self, registry: Registry) -> None:
        self._registry, self.catalog, self.routes = registry, registry.catalog, ()

    async def open(self, name: str, lease: ExitStack) -> ModelClient:
        return LocalModel(await self._registry.open(name, lease))

    def progress(self) -> Progress | None:
        return self._registry.progress()

    async def check_alive(self) -> None:
        self._registry.check_alive()

    async def summaries(self) -> dict[str, Summary]:
        return await asyncio.to_thread(self._registry.summaries)

    async def statuses(self) -> tuple[dict[str, ModelStatus], dict[str, int]]:
        return self._registry.statuses(), {}

    async def reset(self) -> None:
        await asyncio.to_thread(self._registry.reset)
