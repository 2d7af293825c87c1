"""A replica's process, as Ray Serve starts and calls it."""

import asyncio
import logging
import os
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

import ray
from ray import serve
from ray._common.network_utils import build_address
from ray._common.tls_utils import add_port_to_grpc_server
from ray.serve._private import replica as serve_replica

from mlcspec.cluster.affinity import ReplicaMetadata
from mlcspec.cluster.messages import ModelInfo, ReplicaMessage, ReplicaStatus, RoutedRequest
from mlcspec.cluster.placement import claim_placement
from mlcspec.cluster.plan import ReplicaPlan
from mlcspec.cluster.replica import Replica
from mlcspec.engine.core import EngineCore
from mlcspec.engine.setup.options import EngineOptions
from mlcspec.engine.sharing import Share
from mlcspec.errors import EngineStoppedError, MlcspecError
from mlcspec.host import numa
from mlcspec.log import logger


class Actor:
    def __init__(self, options: EngineOptions, folder: str, plan: ReplicaPlan) -> None:
        """The paths in `options` start from `folder`."""
        _listen_as_the_node_does()
        logger.addHandler(logging.StreamHandler())
        logger.setLevel(logging.INFO)
        with suppress(OSError):  # a node without it may still have a hub id, or a whole path
            os.chdir(folder)
        context, node = serve.get_replica_context(), ray.get_runtime_context().get_node_id()
        self._placement = placement = claim_placement(plan, context.app_name)
        numa.pin(placement.cpus)
        threads = options.overrides.threads or placement.threads
        overrides = options.overrides.replace(threads=threads)
        options = options.replace(device=placement.device, overrides=overrides)
        try:
            core = EngineCore(options, Share(placement.memory_bytes))
        except (MlcspecError, OSError) as error:
            raise MlcspecError(f"On {ray.util.get_node_ip_address()}: {error}") from None
        name = context.replica_id.unique_id
        self._replica = Replica(core, name, node)
        self._caches = options.prefix_cache_mode != "disable"
        cpus = ", ".join(map(str, sorted(placement.cpus)))
        logger.info(f"Replica {name} runs on {f'CPUs {cpus}' if cpus else core.device.name}.")

    def record_replica_metadata(self) -> dict[str, Any]:
        capacity = self._replica.core.stats.kv_capacity
        return vars(ReplicaMetadata(self._replica.fingerprint, capacity if self._caches else 0))

    async def run(self, routed: RoutedRequest) -> AsyncGenerator[ReplicaMessage, None]:
        try:
            async with aclosing(self._replica.run(routed)) as replies:
                async for reply in replies:
                    yield reply
        except EngineStoppedError:
            os._exit(1)  # one way to die: Ray starts another, and the router resumes every request

    async def model_info(self) -> ModelInfo:
        return self._replica.model_info

    async def report(self) -> ReplicaStatus:
        return self._replica.report()

    async def reset(self) -> None:
        await asyncio.to_thread(self._replica.core.reset)


def _listen_as_the_node_does() -> None:
    """Serve would open each replica's gRPC port on every interface, and has no switch for that."""
    module, name = vars(serve_replica), "add_port_to_grpc_server"
    assert module[name] is add_port_to_grpc_server
    address = build_address(ray.util.get_node_ip_address(), 0)
    module[name] = lambda server, _: add_port_to_grpc_server(server, address)
