"""The server's engine client when its engines are replicas. It has tokenizers, and no weights."""

import asyncio
from collections.abc import AsyncGenerator
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from typing import Protocol

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from mlcspec.api.job import Job, Step
from mlcspec.cluster.messages import ModelInfo, ReplicaMessage, ReplicaStatus, RoutedRequest
from mlcspec.cluster.relay import Relay
from mlcspec.engine.encoding.job import PoolingJob
from mlcspec.engine.preprocessor import Preprocessor
from mlcspec.errors import EngineStoppedError
from mlcspec.log import Progress, log_event
from mlcspec.runtime.pooling import Floats
from mlcspec.server.catalog import Catalog
from mlcspec.server.engine_client import EngineClient, ModelClient
from mlcspec.server.summary import Summary
from mlcspec.server.totals import ModelStatus, combined

_LISTED = ("id", "node", "pid", "running_requests")
# The relay counts these, and so misses no replica's last answers.
_OF_FINISHED = ("prompt_tokens", "completion_tokens", "finished_requests", "last_finished")


class Replicas(Protocol):
    def send(self, routed: RoutedRequest) -> AsyncGenerator[ReplicaMessage, None]:
        """To one of them. Raises ReplicaLost if it dies, and closing this ends its work."""

    async def model_info(self, name: str) -> ModelInfo:
        """From one of them, which loads the model for it."""

    async def summaries(self) -> dict[str, Summary]: ...

    async def reports(self) -> list[ReplicaStatus]:
        """Of those that are alive."""

    async def reset(self) -> None: ...


class RoutedModel(ModelClient):
    def __init__(self, info: ModelInfo, replicas: Replicas) -> None:
        self._model = info.preprocessor()
        self.relay = Relay(replicas.send, info.name, info.vocabulary)
        log_event("Routing", info.facts)

    @property
    def model(self) -> Preprocessor:
        return self._model

    async def run(self, job: Job) -> AsyncGenerator[Step, None]:
        images = job.pictures and self._model.picture_tokens().spans(job.prompts[0], job.pictures)
        return await self.relay.run(job, images or ())

    async def pool(self, job: PoolingJob) -> Floats:
        return await self.relay.pool(job)


class Router(EngineClient):
    """It answers from the start. Requests wait until it is connected to its replicas."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog, self.routes = catalog, [Route("/replicas", self._list)]
        self._progress, self._connected = Progress(), Future[Replicas]()
        self._connected.set_running_or_notify_cancel()  # so that no waiter can cancel it
        self._models: dict[str, RoutedModel] = {}
        self._opening: dict[str, asyncio.Task[None]] = {}
        self._latest: dict[str, ReplicaStatus] = {}  # by replica, living or not

    def connect(self, replicas: Replicas, first: ModelInfo) -> None:
        """From any thread."""
        self._models[first.name] = RoutedModel(first, replicas)
        self._connected.set_result(replicas)

    async def open(self, name: str, lease: ExitStack) -> ModelClient:
        if name not in self._models:
            if name not in self._opening or self._opening[name].done():
                self._opening[name] = task = asyncio.create_task(self._open(name))
                # Its error counts as seen, though all who waited for it may have left.
                task.add_done_callback(lambda done: done.cancelled() or done.exception())
            await asyncio.shield(self._opening[name])
        return self._models[name]

    async def _open(self, name: str) -> None:
        replicas = await asyncio.wrap_future(self._connected)
        if name not in self._models:
            info = await replicas.model_info(name)
            self._models[name] = await asyncio.to_thread(RoutedModel, info, replicas)

    def progress(self) -> Progress | None:
        return None if self._connected.done() else self._progress

    async def check_alive(self) -> None:
        if not await self._reports():
            raise EngineStoppedError("No replica is running. Requests wait for one to come back.")

    async def summaries(self) -> dict[str, Summary]:
        known = {name: Summary.of(each.model) for name, each in dict(self._models).items()}
        if len(known) == len(self.catalog) or not self._connected.done():
            return known
        return await self._connected.result().summaries() | known

    async def statuses(self) -> tuple[dict[str, ModelStatus], dict[str, int]]:
        """The replicas', as one's. A total never falls, though its replica dies."""
        live = {report.id: report for report in await self._reports()}
        self._latest |= live
        relays, statuses = {name: each.relay for name, each in dict(self._models).items()}, {}
        for name in (entry.name for entry in self.catalog):
            alive = [report.models[name] for report in live.values()]
            dead = [each.models[name] for each in self._latest.values() if each.id not in live]
            stats = combined([each.stats for each in alive], [each.stats for each in dead])
            if relay := relays.get(name):
                stats = replace(stats, **{k: getattr(relay.finished, k) for k in _OF_FINISHED})
            loaded, loads = sum(s.loaded for s in alive), sum(s.loads for s in alive + dead)
            statuses[name] = ModelStatus(stats, loaded, loads)
        resumed = sum(relay.resumed for relay in relays.values())
        return statuses, {"replicas": len(live), "resumed_requests_sum": resumed}

    async def reset(self) -> None:
        await (await asyncio.wrap_future(self._connected)).reset()

    async def _reports(self) -> list[ReplicaStatus]:
        return await self._connected.result().reports() if self._connected.done() else []

    async def _list(self, request: Request) -> Response:
        live = sorted(await self._reports(), key=lambda report: report.id)
        data = [{name: getattr(report, name) for name in _LISTED} for report in live]
        return JSONResponse({"data": data})
