"""The replicas, through Ray Serve's handle."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any, cast

from ray.exceptions import RayActorError, RayError
from ray.serve.exceptions import DeploymentUnavailableError, RayServeException
from ray.serve.handle import DeploymentHandle, DeploymentResponse, DeploymentResponseGenerator

from mlcspec.cluster.messages import ModelInfo, ReplicaMessage, ReplicaStatus, RoutedRequest
from mlcspec.cluster.relay import ReplicaLost
from mlcspec.cluster.router import Replicas
from mlcspec.errors import EngineStoppedError, MlcspecError, ModelLoadError
from mlcspec.server.registry import SUMMARY_PATIENCE_S
from mlcspec.server.summary import Summary

_REPORT_PATIENCE_S = 2.0
_RESET_PATIENCE_S = 60.0  # it waits for the end of a round


class Handle(Replicas):
    def __init__(self, handle: DeploymentHandle[Any]) -> None:
        self._handle, self._run = handle, handle.options(method_name="run", stream=True)
        self._reporting: asyncio.Task[list[ReplicaStatus]] | None = None

    async def send(self, routed: RoutedRequest) -> AsyncGenerator[ReplicaMessage, None]:
        replies = cast(DeploymentResponseGenerator[ReplicaMessage], self._run.remote(routed))
        try:
            async for reply in replies:
                yield reply
        except RayActorError:  # Serve itself passes over a replica that was dead beforehand
            raise ReplicaLost from None
        except DeploymentUnavailableError:
            raise EngineStoppedError("Ray has no replicas left. Restart the server.") from None
        finally:
            with suppress(RayError, RayServeException):  # what has failed needs no cancelling
                replies.cancel()

    async def model_info(self, name: str) -> ModelInfo:
        try:  # by keyword, since the request router takes a first argument for a job
            answer = await cast(DeploymentResponse, self._handle.model_info.remote(name=name))
        except (RayActorError, DeploymentUnavailableError):
            raise ModelLoadError(f"The replica that was loading {name} has died.") from None
        if isinstance(answer, MlcspecError):
            raise answer
        return cast(ModelInfo, answer)

    async def summaries(self) -> dict[str, Summary]:
        found = await self._ask_all("summaries", _REPORT_PATIENCE_S + SUMMARY_PATIENCE_S)
        return next(iter(found), {})

    async def reports(self) -> list[ReplicaStatus]:
        """Callers share a poll, since anyone may ask for /health."""
        if not self._reporting or self._reporting.done():
            self._reporting = asyncio.create_task(self._ask_all("report", _REPORT_PATIENCE_S))
        return await asyncio.shield(self._reporting)

    async def reset(self) -> None:
        await self._ask_all("reset", _RESET_PATIENCE_S)

    async def _ask_all(self, method: str, patience_s: float) -> list[Any]:
        try:
            # Not results_async, with which one silent replica would cost the others' answers.
            calls = await self._handle.broadcast(method)._fetch_replica_results_async()
        except DeploymentUnavailableError:
            return []
        waits = (asyncio.wait_for(call.get_async(), patience_s) for call in calls)
        answers = await asyncio.gather(*waits, return_exceptions=True)
        return [answer for answer in answers if not isinstance(answer, BaseException)]
