"""The routes that tell of the server and its models. None of them loads a model."""

import time

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from mlcspec.api.completions.usage import engine_metrics
from mlcspec.api.format import Json
from mlcspec.server.catalog import Entry
from mlcspec.server.engine_client import EngineClient
from mlcspec.server.metrics import Metrics
from mlcspec.server.summary import Summary


def status_routes(engine: EngineClient, metrics: Metrics, enable_debug: bool) -> list[Route]:
    catalog, created = engine.catalog, int(time.time())

    def card(name: str, entry: Entry, summaries: dict[str, Summary]) -> Json:
        summary = summaries.get(entry.name, Summary())
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "mlcspec",
            "max_model_len": summary.context_size,
            "task": summary.task,
        }

    async def models(request: Request) -> Response:
        summaries = await engine.summaries()
        cards = [card(name, entry, summaries) for entry in catalog for name in entry.names]
        return JSONResponse({"object": "list", "data": cards})

    async def model(request: Request) -> Response:
        entry = catalog.find(asked := request.path_params["name"])
        name = asked if asked in entry.names else entry.name
        return JSONResponse(card(name, entry, await engine.summaries()))

    async def health(request: Request) -> Response:
        if progress := engine.progress():
            loading = {"status": "loading", "progress": progress.summary()}
            return JSONResponse(loading, 503, {"Retry-After": "1"})
        await engine.check_alive()
        return JSONResponse({"status": "ok"})

    async def prometheus(request: Request) -> Response:
        text = metrics.text(*await engine.statuses())
        return Response(text, media_type="text/plain; version=0.0.4")

    async def dump_engine_metrics(request: Request) -> Response:
        name = catalog.find(request.query_params.get("model")).name
        statuses, _ = await engine.statuses()
        return JSONResponse(engine_metrics(statuses[name].stats))

    async def reset_engine(request: Request) -> Response:
        await engine.reset()
        return JSONResponse({"status": "ok"})

    routes = [
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/health", health),
        Route("/metrics", prometheus),
    ]
    if enable_debug:
        routes += [
            Route("/debug/dump_engine_metrics", dump_engine_metrics, methods=["POST"]),
            Route("/debug/reset_engine", reset_engine, methods=["POST"]),
        ]
    return routes
