"""Has Ray Serve run the replicas."""

import logging
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import ray
from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.handle import DeploymentResponse
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from mlcspec.cluster.messages import ModelInfo, ReplicaSettings
from mlcspec.cluster.plan import Machine, RayNode, ReplicaPlan, plan
from mlcspec.cluster.ray_serve.actor import Actor
from mlcspec.cluster.ray_serve.handle import Handle
from mlcspec.cluster.ray_serve.request_router import AffinityRouter
from mlcspec.errors import MlcspecError
from mlcspec.log import logger

_POLL_S = 0.25
_UNLIMITED = 2**20  # the router's queue is the limit, and an engine has a queue of its own


@contextmanager
def deployed(
    name: str, settings: ReplicaSettings, device: str, replicas: int | None, is_private: bool
) -> Iterator[tuple[Handle, ModelInfo]]:
    """The replicas, and the model that they started with."""
    logging.getLogger("ray.serve").addFilter(lambda record: False)  # Ray itself reports a death
    # Our own Serve needs no log, and someone else's keeps its settings.
    quiet = {"log_level": "CRITICAL", "enable_access_log": False}
    serve.start(proxy_location="Disabled", logging_config=quiet if is_private else None)
    serve.delete(name)  # what a killed server left behind
    threads = [entry.options.overrides.threads or 0 for entry in settings.entries]
    layout = _plan(device, replicas, max(threads) if all(threads) else None)
    application = serve.deployment(
        Actor,
        name="replica",
        num_replicas=layout.replicas,
        max_replicas_per_node=layout.on_a_node,
        ray_actor_options={"num_cpus": layout.cpus, "num_gpus": int(layout.kind == "cuda")},
        max_ongoing_requests=_UNLIMITED,
        request_router_config=RequestRouterConfig(request_router_class=AffinityRouter),
        health_check_period_s=2,
        health_check_timeout_s=10,
        graceful_shutdown_wait_loop_s=0.1,  # the router has drained by then
        graceful_shutdown_timeout_s=2,
        logging_config=quiet,
    ).bind(settings, os.getcwd(), layout)
    try:
        target = serve.RunTarget(application, name, route_prefix=None)
        (handle,) = serve.run_many([target], wait_for_applications_running=False)
        _wait_until_running(name)
        model_info = cast(DeploymentResponse, handle.model_info.remote()).result()
        if isinstance(model_info, MlcspecError):
            raise model_info
        yield Handle(handle), model_info
    finally:
        if not is_private:
            serve.delete(name)


def _plan(device: str, replicas: int | None, threads: int | None) -> ReplicaPlan:
    offers = [node for node in ray.nodes() if node["Alive"]]
    if device == "auto":
        device = "cuda" if any(node["Resources"].get("GPU") for node in offers) else "cpu"
    needed = "GPU" if device == "cuda" else "CPU"
    usable = [node for node in offers if node["Resources"].get(needed)]
    survey = ray.remote(num_cpus=0)(Machine.here)
    places = (NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in usable)
    calls = [survey.options(scheduling_strategy=place).remote(device) for place in places]
    nodes = []
    for node, call in zip(usable, calls, strict=True):
        try:
            machine = ray.get(call)
        except ray.exceptions.RayError as error:
            raise MlcspecError(
                _our_message(str(error))
                or f"mlcspec does not run on {node['NodeManagerAddress']}. Install the same "
                f"version there, with the cluster extra. Ray says: {error}"
            ) from None
        resources = node["Resources"]
        nodes.append(RayNode(resources.get("CPU", 0), int(resources.get("GPU", 0)), machine))
    return plan(nodes, device, replicas, threads)


def _wait_until_running(name: str) -> None:
    """Not serve.run, which waits for ever if one node can load the model and another cannot."""
    has_said = False
    while (application := serve.status().applications[name]).status != "RUNNING":
        message = "".join(each.message for each in application.deployments.values())
        if "failed to start" in message or application.status == "DEPLOY_FAILED":
            cause = _our_message(message) or message or application.message
            raise MlcspecError(f"A replica cannot start. {cause}")
        if "to be scheduled" in message and not has_said:
            logger.info(f"Waiting for Ray. {message}")
            has_said = True
        time.sleep(_POLL_S)


def _our_message(traceback: str) -> str | None:
    """Ray reports an error in another process as the text of its traceback."""
    *before, message = re.split(r"^mlcspec\.[\w.]+Error: ", traceback, flags=re.MULTILINE)
    return message.strip() if before else None
