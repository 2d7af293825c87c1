"""One process and its engines, as the router sees it."""

import asyncio
import os
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from mlcspec.api.generation import Generation
from mlcspec.api.job import Job
from mlcspec.api.pooling.body import pool
from mlcspec.cluster.messages import (
    Admission,
    ModelInfo,
    ReplicaMessage,
    ReplicaStatus,
    RoutedRequest,
)
from mlcspec.engine.core import EngineCore
from mlcspec.engine.encoding.job import PoolingJob
from mlcspec.errors import EngineStoppedError, MlcspecError
from mlcspec.loaders.files.source import Source
from mlcspec.server.registry import Registry, facts
from mlcspec.text.tokenizer.files import TokenizerFiles


@dataclass
class Details:
    """Of one load of a model."""

    info: ModelInfo
    fingerprint: str
    vocabulary: str


class Replica:
    def __init__(self, registry: Registry, name: str, node: str) -> None:
        self._registry, self.name, self._node = registry, name, node
        self._details: WeakKeyDictionary[EngineCore, Details] = WeakKeyDictionary()
        self._running = 0

    def details(self, core: EngineCore) -> Details:
        """Reads files, the first time."""
        if core not in self._details:
            files = TokenizerFiles.read(Source.find(core.folder))
            assert files, "the engine has opened them"
            template, context = core.options.conv_template, core.context_size
            info = ModelInfo(
                core.name, core.config, files, template, context, core.media, facts(core)
            )
            self._details[core] = Details(info, core.fingerprint(), info.vocabulary)
        return self._details[core]

    async def model_info(self, name: str) -> ModelInfo:
        with ExitStack() as lease:
            return (await self._open(name, lease))[1].info

    async def run(self, routed: RoutedRequest) -> AsyncGenerator[ReplicaMessage, None]:
        """A refusal is a reply, so that it reaches the router as it is. A dead engine raises."""
        self._running += 1
        try:
            with ExitStack() as lease:
                core, details = await self._open(routed.model, lease)
                self._accept(routed, details)
                admission = Admission(self.name, details.fingerprint, core.context_size)
                if isinstance(routed.job, PoolingJob):
                    yield admission
                    yield await pool(core, routed.job)
                    return
                context, so_far = (routed.writer or core).context_size, routed.so_far
                generation = await Generation.prepare(
                    core, routed.job, so_far=so_far, context_size=context, gap_s=routed.gap_s
                )
                yield admission
                async with aclosing(generation.async_steps()) as steps:
                    async for step in steps:
                        yield step
        except MlcspecError as error:
            self._registry.check_alive()
            yield error
        finally:
            self._running -= 1

    def report(self) -> ReplicaStatus:
        statuses = self._registry.statuses()
        return ReplicaStatus(self.name, self._node, os.getpid(), self._running, statuses)

    async def _open(self, name: str, lease: ExitStack) -> tuple[EngineCore, Details]:
        core = await self._registry.open(name, lease)
        return core, self._details.get(core) or await asyncio.to_thread(self.details, core)

    def _accept(self, routed: RoutedRequest, details: Details) -> None:
        if routed.vocabulary != details.vocabulary:
            raise EngineStoppedError(
                f"Node {self._node} has another tokenizer for {routed.model} than the server "
                "started with. Give every node the same model, and restart the server."
            )
        if routed.writer and routed.writer.fingerprint != details.fingerprint:
            if isinstance(routed.job, Job) and routed.job.stream:
                raise EngineStoppedError(
                    "The replica that was writing this answer has died, and no other has the same "
                    "weights and library, so none would carry it on exactly. "
                    "Send the request again."
                )
            routed.start_over()
