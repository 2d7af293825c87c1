"""A private Ray, or a place in someone's cluster. Ray reads its switches when it is imported."""

import logging
import os
import secrets
import signal
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import psutil

from mlcspec.errors import MlcspecError
from mlcspec.host.nvidia import cards

PRIVATE_SWITCHES = {
    # Despite its name, on any system: bind to loopback, and probe no route to learn an address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",  # whoever can call Ray can run code, and loopback is every user's
    "RAY_memory_monitor_refresh_ms": "0",  # an engine fills its share of memory on purpose
    "RAY_worker_niceness": "0",  # at Ray's 15, any other process takes a replica's cores
    "RAY_DEDUP_LOGS": "0",
    "RAY_DISABLE_WORKER_LOG_PREFIX": "1",  # with it, a replica's lines would not be JSON
    "PYTHONWARNINGS": "ignore::DeprecationWarning",  # Serve warns of its own use of Ray
    # What runs while nothing happens takes its time from decoding.
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_raylet_check_gc_period_milliseconds": "2000",
    "RAY_kill_idle_workers_interval_ms": "2000",
    "RAY_local_fs_monitor_interval_ms": "5000",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "60000",
    "REPORTER_UPDATE_INTERVAL_MS": "60000",
    "LOG_NAME_UPDATE_INTERVAL_S": "2",
}
NO_TPU = {"TPU": 0}  # given a device that looks like one, Ray asks Google's metadata server
_OBJECT_STORE_BYTES = 256 << 20  # only long prompts pass through it
_PATIENCE_S = 10


def keep_private() -> None:
    """For a Ray that this process starts. Call it before anything imports Ray."""
    os.environ.update(PRIVATE_SWITCHES)
    from ray._private.node import Node

    # Even with the dashboard and usage statistics off, Ray starts this process, which then asks
    # three clouds' metadata addresses where it is. No switch prevents that.
    assert callable(Node.start_api_server)
    Node.start_api_server = lambda *arguments, **options: None


@contextmanager
def private() -> Iterator[None]:
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex()
    keep_private()
    gpus = 0
    with suppress(MlcspecError):
        gpus = len(cards())
    # Not under TMPDIR: Ray's sockets go here, and their paths must be short.
    parent = os.environ.get("RAY_TMPDIR", "/tmp")
    with (
        tempfile.TemporaryDirectory(prefix="mlcspec-", dir=parent) as folder,
        _connected(
            address="local",
            include_dashboard=False,
            num_gpus=gpus,
            resources=NO_TPU,
            object_store_memory=_OBJECT_STORE_BYTES,
            _temp_dir=f"{folder}/ray",  # Ray opens its folders to every user, but not their parent
        ),
    ):
        yield


@contextmanager
def joined(address: str) -> Iterator[None]:
    _check_reachable(address)
    with _connected(address=address, log_to_driver=False):  # it would print other jobs' logs too
        yield


@contextmanager
def _connected(**options: Any) -> Iterator[None]:
    import ray

    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        try:
            ray.init(logging_level=logging.ERROR, **options)
        except Exception as error:  # Ray gives some failures no narrower class
            cause = str(error.__cause__ or error).strip().rstrip(".")
            raise MlcspecError(
                f"Cannot start Ray: {cause}. If the machine is very busy, try again."
                if options["address"] == "local"
                else f"Cannot join Ray at {options['address']}: {cause}. Run the server on one of "
                "the cluster's nodes, with the same Ray, Python and RAY_AUTH_* variables."
            ) from error
        signal.signal(signal.SIGTERM, on_sigterm)
        yield
    finally:
        started = psutil.Process().children(recursive=True)
        ray.shutdown()
        for process in started:  # Ray's workers would notice only a little later
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(started, _PATIENCE_S)


def _check_reachable(address: str) -> None:
    """Ray would try a wrong address for minutes."""
    if address == "auto":
        return
    advice = "Give the HOST:PORT that `ray start --head` printed, or auto."
    try:
        parts = urlsplit(f"//{address}")
        if not (parts.hostname and parts.port) or parts.path:
            raise ValueError(address)
        socket.create_connection((parts.hostname, parts.port), _PATIENCE_S).close()
    except ValueError:
        raise MlcspecError(f"--ray-address {address} is not a head's address. {advice}") from None
    except OSError as error:
        cause = error.strerror or error
        raise MlcspecError(f"Nothing answers at {address}: {cause}. {advice}") from None
