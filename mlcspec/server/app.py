"""The routes, and the order of the guards before them."""

import asyncio
import time

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from mlcspec.api.requests import ChatBody, TextBody
from mlcspec.api.usage import engine_metrics
from mlcspec.engine.engine import Engine
from mlcspec.errors import EngineStoppedError, MlcspecError
from mlcspec.server.completions import CompletionRoute
from mlcspec.server.errors import error_response
from mlcspec.server.guards import Queue, RequireKey
from mlcspec.server.metrics import Metrics
from mlcspec.server.settings import Settings


def make_app(engine: Engine, settings: Settings) -> ASGIApp:
    app: ASGIApp = Starlette(
        routes=_routes(engine, settings),
        exception_handlers={404: _no_route, HTTPException: _refuse, MlcspecError: _refuse},
    )
    if settings.api_key:
        app = RequireKey(app, settings.api_key)
    if settings.allow_origins:  # outermost: a browser's preflight carries no key
        app = CORSMiddleware(
            app,
            allow_origins=settings.allow_origins,
            allow_methods=settings.allow_methods,
            allow_headers=settings.allow_headers,
            allow_credentials=settings.allow_credentials,
        )
    return app


def _routes(engine: Engine, settings: Settings) -> list[Route]:
    core, queue = engine.core, Queue(settings.max_queue_size)
    metrics = Metrics(core, queue)
    card = {"id": core.name, "object": "model", "created": int(time.time()), "owned_by": "mlcspec"}

    async def health(request: Request) -> Response:
        if not core.alive:
            raise EngineStoppedError("The engine has stopped. Restart the server.")
        return JSONResponse({"status": "ok"})

    async def models(request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    async def model(request: Request) -> Response:
        return JSONResponse(card)

    async def prometheus(request: Request) -> Response:
        return Response(metrics.text(), media_type="text/plain; version=0.0.4")

    async def dump_engine_metrics(request: Request) -> Response:
        return JSONResponse(engine_metrics(core.stats))

    async def reset_engine(request: Request) -> Response:
        await asyncio.to_thread(core.reset)
        return JSONResponse({"status": "ok"})

    shared = engine, queue, metrics, settings.max_body_bytes
    routes = [
        Route("/v1/chat/completions", CompletionRoute(ChatBody, *shared), methods=["POST"]),
        Route("/v1/completions", CompletionRoute(TextBody, *shared), methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/health", health),
        Route("/metrics", prometheus),
    ]
    if settings.enable_debug:
        routes += [
            Route("/debug/dump_engine_metrics", dump_engine_metrics, methods=["POST"]),
            Route("/debug/reset_engine", reset_engine, methods=["POST"]),
        ]
    return routes


async def _refuse(request: Request, error: Exception) -> Response:
    return error_response(error)


async def _no_route(request: Request, error: Exception) -> Response:
    message = (
        f"{request.url.path} is not there. This server has /v1/chat/completions, /v1/completions, "
        "/v1/models, /metrics and /health."
    )
    return error_response(HTTPException(404, message))
