"""The server's and its models' metrics in Prometheus' text format."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.registry import Collector

from mlcspec.api.completions.usage import engine_metrics
from mlcspec.engine.types import Usage
from mlcspec.server.intake import Queue
from mlcspec.server.totals import ModelStatus

_TTFT_BUCKETS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60)
_DURATION_BUCKETS_S = (*_TTFT_BUCKETS_S, 150, 600)

_Sample = tuple[str, dict[str, str], float]  # name, labels, value


class Metrics(Collector):
    def __init__(self, queue: Queue, models: list[str]) -> None:
        self._queue, self._samples = queue, list[_Sample]()
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        self._ttft = Histogram(
            "ttft_seconds",
            "time to first token",
            ["model"],
            registry=registry,
            buckets=_TTFT_BUCKETS_S,
        )
        self._requests = Counter(
            "http_requests", "requests answered", ["model", "route", "status"], registry=registry
        )
        self._durations = Histogram(
            "http_request_duration_seconds",
            "time to the end of the reply",
            ["model", "route"],
            registry=registry,
            buckets=_DURATION_BUCKETS_S,
        )
        for model in models:  # so that it is there before the first request
            self._ttft.labels(model)

    def observe(self, model: str, usage: Usage) -> None:
        self._ttft.labels(model).observe(usage.ttft_s)

    def count_request(self, model: str, route: str, status: int, duration_s: float) -> None:
        self._requests.labels(model, route, status).inc()
        if model:
            self._durations.labels(model, route).observe(duration_s)

    def text(self, statuses: dict[str, ModelStatus], more: dict[str, int]) -> bytes:
        self._samples = [(name, {}, value) for name, value in more.items()]
        self._samples.append(("queue_size", {}, self._queue.size))
        for model, status in statuses.items():
            self._samples += _samples_of(model, status)
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for name, labels, value in self._samples:
            for each, kind in _names(name):
                stem = each.removesuffix("_total")
                if each not in families:
                    families[each] = Metric(stem, stem.replace("_", " "), kind)
                families[each].add_sample(each, labels, value)
        yield from families.values()


def _samples_of(model: str, status: ModelStatus) -> Iterator[_Sample]:
    values: dict[str, Any] = engine_metrics(status.stats)
    values |= {"model_loaded": status.loaded, "model_loads_total": status.loads}
    for name, by_step in values.pop("spec_decode").items():
        # MLC-LLM repeats the name of each ratio.
        repeated = name if name.endswith("_count") else f"{name}_{name}"
        for step, value in enumerate(by_step):
            yield f"spec_decode_{repeated}", {"model": model, "step": str(step)}, value
    last = values.pop("last_finished_request")
    values |= {f"last_finished_request_{name}": value for name, value in last.items()}
    yield from ((name, {"model": model}, value) for name, value in values.items())


def _names(name: str) -> list[tuple[str, str]]:
    """With their types. A counter must end in `_total`, so MLC-LLM's totals get a second name."""
    stem, _, suffix = name.rpartition("_")
    if suffix in ("sum", "count"):
        counter = f"{stem.replace('_time', '_seconds')}_total"
        return [(name, "unknown" if suffix == "sum" else "gauge"), (counter, "counter")]
    return [(name, "counter" if suffix == "total" else "gauge")]
