"""A replica's process, as Ray Serve starts and calls it."""

import asyncio
import os
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any

import ray
from ray import serve
from ray._common.network_utils import build_address
from ray._common.tls_utils import add_port_to_grpc_server
from ray.serve._private import replica as serve_replica

from mlcspec import log
from mlcspec.cluster.affinity import ReplicaMetadata
from mlcspec.cluster.messages import (
    ModelInfo,
    ReplicaMessage,
    ReplicaSettings,
    ReplicaStatus,
    RoutedRequest,
)
from mlcspec.cluster.placement import Placement, claim_placement
from mlcspec.cluster.plan import ReplicaPlan
from mlcspec.cluster.replica import Replica
from mlcspec.errors import EngineStoppedError, MlcspecError
from mlcspec.host import numa
from mlcspec.server.catalog import Catalog, Entry
from mlcspec.server.registry import Registry
from mlcspec.server.summary import Summary


class Actor:
    def __init__(self, settings: ReplicaSettings, folder: str, plan: ReplicaPlan) -> None:
        """The paths in `settings` start from `folder`."""
        _listen_as_the_node_does()
        log.configure(settings.log_level, settings.log_format)
        with suppress(OSError):  # a node without it may still have a hub id, or a whole path
            os.chdir(folder)
        context, node = serve.get_replica_context(), ray.get_runtime_context().get_node_id()
        self._placement = placement = claim_placement(plan, context.app_name)
        numa.pin(placement.cpus)
        catalog = Catalog([_placed(entry, placement) for entry in settings.entries])
        most_bytes = min(filter(None, (placement.memory_bytes, settings.most_bytes)), default=None)
        self._registry = Registry(catalog, most_bytes)
        try:
            core = self._registry.start()
        except MlcspecError as error:
            raise MlcspecError(f"On {ray.util.get_node_ip_address()}: {error}") from None
        name, self._first = context.replica_id.unique_id, core.name
        self._replica = Replica(self._registry, name, node)
        capacity = core.stats.kv_capacity if core.options.prefix_cache_mode != "disable" else 0
        self._metadata = ReplicaMetadata(self._replica.details(core).fingerprint, capacity)
        cpus = ", ".join(map(str, sorted(placement.cpus)))
        log.logger.info(f"Replica {name} runs on {f'CPUs {cpus}' if cpus else core.device.name}.")

    def record_replica_metadata(self) -> dict[str, Any]:
        return vars(self._metadata)

    async def run(self, routed: RoutedRequest) -> AsyncGenerator[ReplicaMessage, None]:
        try:
            async with aclosing(self._replica.run(routed)) as replies:
                async for reply in replies:
                    yield reply
        except EngineStoppedError:
            os._exit(1)  # one way to die: Ray starts another, and the router resumes every request

    async def model_info(self, name: str | None = None) -> ModelInfo | MlcspecError:
        """With no name, of the model that it started with."""
        try:
            return await self._replica.model_info(name or self._first)
        except MlcspecError as error:
            return error

    async def summaries(self) -> dict[str, Summary]:
        return await asyncio.to_thread(self._registry.summaries)

    async def report(self) -> ReplicaStatus:
        return self._replica.report()

    async def reset(self) -> None:
        await asyncio.to_thread(self._registry.reset)


def _placed(entry: Entry, placement: Placement) -> Entry:
    options = entry.options
    overrides = options.overrides.replace(threads=options.overrides.threads or placement.threads)
    return replace(entry, options=options.replace(device=placement.device, overrides=overrides))


def _listen_as_the_node_does() -> None:
    """Serve would open each replica's gRPC port on every interface, and has no switch for that."""
    module, name = vars(serve_replica), "add_port_to_grpc_server"
    assert module[name] is add_port_to_grpc_server
    address = build_address(ray.util.get_node_ip_address(), 0)
    module[name] = lambda server, _: add_port_to_grpc_server(server, address)
