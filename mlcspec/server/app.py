"""The routes, and the order of the guards before them."""

from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from mlcspec.api.completions.tokens import DetokenizeBody, TokenizeBody
from mlcspec.api.messages.body import MessagesBody
from mlcspec.api.pooling.routes import ROUTES
from mlcspec.errors import MlcspecError
from mlcspec.server.apis import APIS
from mlcspec.server.chat_page import page_routes
from mlcspec.server.engine_client import EngineClient
from mlcspec.server.errors import error_response
from mlcspec.server.exchange import ModelRoute, PoolingRoute, TokenizerRoute
from mlcspec.server.generating import ApiRoute
from mlcspec.server.guards import require_host, require_key, require_origin
from mlcspec.server.intake import Bodies, Queue
from mlcspec.server.metrics import Metrics
from mlcspec.server.request_log import CLIENT_LEFT, RequestLog
from mlcspec.server.settings import Settings
from mlcspec.server.status import status_routes


def make_app(engine: EngineClient, settings: Settings) -> ASGIApp:
    queue, page = Queue(settings.max_queue_size), page_routes()
    metrics = Metrics(queue, [entry.name for entry in engine.catalog])
    routes = [
        *_model_routes(engine, settings, queue, metrics),
        *status_routes(engine, metrics, settings.enable_debug),
        *engine.routes,
        *page,
    ]
    open_paths = {"/health", *(route.path for route in page)}
    app: ASGIApp = Starlette(
        routes=routes,
        exception_handlers={
            404: _no_route,
            HTTPException: _refuse,
            MlcspecError: _refuse,
            ClientDisconnect: lambda *_: Response(status_code=CLIENT_LEFT),
        },
    )
    if settings.api_keys:
        app = require_key(app, settings.api_keys, open_paths)
    app = require_origin(app, settings.allow_origins)
    if settings.allow_origins:  # before the key: a browser's preflight carries no key
        app = CORSMiddleware(
            app,
            allow_origins=settings.allow_origins,
            allow_methods=settings.allow_methods,
            allow_headers=settings.allow_headers,
            allow_credentials=settings.allow_credentials,
        )
    app = require_host(app, settings.allow_hosts)
    return RequestLog(app, routes, {"/metrics", *open_paths}, metrics)


def _model_routes(
    engine: EngineClient, settings: Settings, queue: Queue, metrics: Metrics
) -> list[Route]:
    shared = (engine, Bodies(settings.max_body_bytes), queue, settings.api_keys)
    handlers: dict[str, ModelRoute[Any]] = {
        **{path: ApiRoute(api.body_type, *shared, api, metrics) for path, api in APIS.items()},
        **{path: PoolingRoute(body_type, *shared) for path, body_type in ROUTES.items()},
        "/v1/messages/count_tokens": TokenizerRoute(
            MessagesBody, *shared, MessagesBody.count_tokens
        ),
        "/tokenize": TokenizerRoute(TokenizeBody, *shared, TokenizeBody.reply),
        "/detokenize": TokenizerRoute(DetokenizeBody, *shared, DetokenizeBody.reply),
    }
    return [Route(path, handler, methods=["POST"]) for path, handler in handlers.items()]


async def _refuse(request: Request, error: Exception) -> Response:
    return error_response(error, request.scope["path"])


async def _no_route(request: Request, error: Exception) -> Response:
    routes = f"{', '.join(APIS)}, /v1/embeddings, /v1/rerank, /v1/models, /metrics and /health"
    message = f"{request.url.path} is not there. This server has {routes}."
    return await _refuse(request, HTTPException(404, message))
