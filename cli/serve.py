"""`mlcspec serve`: the fourth stage."""

import os
import socket
import sys
from importlib.metadata import version
from typing import TYPE_CHECKING

from mlcspec import log
from mlcspec.cli.server_options import ServerOptions
from mlcspec.cli.service_flags import Service
from mlcspec.errors import MlcspecError
from mlcspec.host.files import short_digest
from mlcspec.server.address import is_loopback, listen, reserve, url
from mlcspec.server.settings import Settings

if TYPE_CHECKING:
    from mlcspec.server.catalog import Catalog


def serve(service: Service) -> None:
    """Serve models over OpenAI's and Anthropic's HTTP APIs, and a page to chat in.

    Each flag can also be set in the --config file, or as a variable: MLCSPEC_PORT for --port.
    """
    options = service.server
    settings = _settings(options)
    with reserve(options.host, options.port) as listening:
        listen(listening)  # before the slow imports: from here on, a connection waits
        from mlcspec.server.catalog import Catalog, Entry

        catalog = Catalog([Entry.of(m.options, m.names, m.as_written) for m in service.models])
        names = ",".join(entry.name for entry in catalog)
        facts = {"version": version("mlcspec"), "url": url(listening), "models": names}
        log.log_event("Starting mlcspec", facts)
        has_replicas = options.replicas or options.ray_address
        (_run_replicas if has_replicas else _run_here)(catalog, options, settings, listening)


def _run_here(
    catalog: "Catalog", options: ServerOptions, settings: Settings, listening: socket.socket
) -> None:
    from mlcspec.server.app import make_app
    from mlcspec.server.engine_client import LocalClient
    from mlcspec.server.registry import Registry
    from mlcspec.server.run import Server

    registry = Registry(catalog, options.memory_bytes)
    try:
        with Server(make_app(LocalClient(registry), settings), listening).running() as server:
            registry.start()
            server.serve_until_signal()
    finally:
        registry.close()
    if registry.loading():  # Python would wait for its threads. The cache survives any end
        sys.stderr.flush()
        os._exit(0)


def _run_replicas(
    catalog: "Catalog", options: ServerOptions, settings: Settings, listening: socket.socket
) -> None:
    from mlcspec.cluster.messages import ReplicaSettings
    from mlcspec.cluster.ray_serve.start import open_replicas
    from mlcspec.cluster.router import Router
    from mlcspec.server.app import make_app
    from mlcspec.server.run import Server

    count = int(options.replicas) if options.replicas and options.replicas != "auto" else None
    host, port = listening.getsockname()[:2]
    name = f"mlcspec-{port}-{short_digest((socket.gethostname(), host))[:8]}"
    each = ReplicaSettings([*catalog], options.memory_bytes, options.log_level, options.log_format)
    router = Router(catalog)
    log.watched_progress.set(router.progress())
    with (
        Server(make_app(router, settings), listening).running() as server,
        open_replicas(name, each, count, options.ray_address) as (replicas, first),
    ):
        router.connect(replicas, first)
        server.serve_until_signal()


def _settings(options: ServerOptions) -> Settings:
    host, keys, names = options.host, options.api_key, options.allow_hosts
    is_exposed = not is_loopback(host)
    if keys and options.no_api_key:
        raise MlcspecError("--no-api-key contradicts --api-key or MLCSPEC_API_KEY. Drop one.")
    if is_exposed and not (keys or options.no_api_key):
        raise MlcspecError(
            f"With --host {host} other machines can reach this server, so it needs a key. Pass "
            "--api-key KEY or set MLCSPEC_API_KEY. To let anyone call, pass --no-api-key."
        )
    if is_exposed and not names:
        # A page that points its own name at this machine has no key. Without one, names must do.
        names = ("*",) if keys else (socket.gethostname(), f"{socket.gethostname()}.local")
    return Settings(
        api_keys=[*keys],
        max_queue_size=options.max_queue_size,
        max_body_bytes=options.max_body_bytes,
        allow_hosts=[*names, host],
        # As browsers send them: an origin has no path or capitals, and a method is in capitals.
        allow_origins=[origin.rstrip("/").lower() for origin in options.allow_origins],
        allow_methods=[method.upper() for method in options.allow_methods],
        allow_headers=options.allow_headers,
        allow_credentials=options.allow_credentials,
        enable_debug=options.enable_debug,
    )
