"""Runs `mlcspec` as users do, and talks to servers that the tests start on 127.0.0.1."""

import http.client
import json
import re
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import openai
from prometheus_client.parser import text_string_to_metric_families

from mlcspec.server import run
from mlcspec.server.address import reserve
from mlcspec.server.app import make_app
from mlcspec.server.catalog import Catalog, Entry
from mlcspec.server.engine_client import LocalClient
from mlcspec.server.registry import Registry
from mlcspec.server.settings import Settings
from mlcspec.stages.prepare import prepare
from support import VECTORS

DOCS = Path(__file__).parents[1] / "docs"
MLCSPEC = [sys.executable, "-m", "mlcspec"]
PATIENCE_S = 120  # reached only by a hang


def built(name="target", quantization="q0f32"):
    """The folder and library of a tiny model, made once a run."""
    artifact = prepare(VECTORS / name, None, "cpu", quantization)
    return str(artifact.folder), str(artifact.library)


def model_flags(overrides=""):
    """The tiny target, drafted by its own 4-bit copy, which is right often but not always."""
    folder, library = built()
    draft = ",".join(built(quantization="q4f16_1"))
    return [
        *(folder, "--model-lib", library, "--device", "cpu", "--additional-models", draft),
        *("--overrides", f"spec_draft_length=3;threads=1;{overrides}"),
    ]


def examples(page, language="python"):
    found = re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.M | re.S)
    assert found, f"{page} has no {language} example"
    return found


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@dataclass
class Server:
    port: int
    key: str = "unused"
    process: subprocess.Popen | None = None
    log: list[str] = field(default_factory=list)
    connections: set | None = None  # the open ones, of a server in this process

    @cached_property
    def client(self):
        return openai.OpenAI(
            base_url=f"http://127.0.0.1:{self.port}/v1",
            api_key=self.key,
            max_retries=0,
            timeout=PATIENCE_S,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def send(self, path, body=None, method=None, headers=None):
        """A connection whose reply has not been read. `body` is bytes, or is sent as JSON."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_S)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        headers = {"Authorization": f"Bearer {self.key}"} if headers is None else headers
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
        return connection

    def fetch(self, *arguments, **options):
        with closing(self.send(*arguments, **options)) as connection:
            response = connection.getresponse()
            response.text = response.read().decode()
            return response

    def metrics(self, model=None):
        """By name, or by name and labels. They are the first model's, unless another is given."""
        found = {}
        for family in text_string_to_metric_families(self.fetch("/metrics").text):
            for name, labels, value, *_ in family.samples:
                if labels.pop("model", model) == model or model is None:
                    found.setdefault((name, *labels.values()) if labels else name, value)
        return found

    def wait_until_idle(self):
        levels = ("queue_size", "waiting_requests", "running_requests", "kv_in_use_tokens")
        wait_until(lambda: not any(map(self.metrics().__getitem__, levels)))


def events(text):
    """Of a stream that reached its end. Those of completions have no names, and an end mark."""
    data = re.findall("^data: (.*)", text, re.M)
    if not text.startswith("event: "):
        assert data.pop() == "[DONE]"
    return [json.loads(event) for event in data]


def registry_of(engine):
    """One that holds an engine which is already open, and leaves it so."""
    catalog = Catalog([Entry(engine.core.options, (engine.core.name,))])
    registry = Registry(catalog, open_core=lambda options, share: engine.core)
    registry.start()
    return registry


def hosted(engine, **settings):
    return hosted_client(LocalClient(registry_of(engine)), **settings)


@contextmanager
def hosted_client(client, **settings):
    """A server on a thread of this process."""
    with reserve("127.0.0.1", 0) as reserved:
        server = run.Server(make_app(client, Settings(**settings)), reserved)
        with server.running():
            wait_until(lambda: server.started)
            yield Server(reserved.getsockname()[1], connections=server.server_state.connections)
            server.should_exit = True
            assert server.wait(PATIENCE_S)


@contextmanager
def service(*entries, start=True, **options):
    """A server of several models in this process, and its registry."""
    with (
        closing(Registry(Catalog(entries), **options)) as registry,
        hosted_client(LocalClient(registry), enable_debug=True) as server,
    ):
        if start:
            registry.start()
        yield server, registry


@contextmanager
def held(engine):
    """Keeps the engine's thread inside a logits processor."""
    entered, released = threading.Event(), threading.Event()

    def hold(token_ids, logits):
        entered.set()
        released.wait(PATIENCE_S)
        return logits

    fields = {"max_tokens": 1, "logits_processor": [hold]}
    holder = threading.Thread(target=engine.generate, args=["Hold"], kwargs=fields)
    holder.start()
    assert entered.wait(PATIENCE_S)
    try:
        yield
    finally:
        released.set()
        holder.join()


@contextmanager
def serve(*arguments, key="unused", **options):
    command = [*MLCSPEC, "serve", *arguments, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as process:
        log = []
        reader = threading.Thread(target=lambda: [log.append(line) for line in process.stderr])
        reader.start()
        try:
            ready = re.compile(r"Serving at http://127\.0\.0\.1:(\d+)")
            wait_until(lambda: ready.search("".join(log)) or not reader.is_alive())
            found = ready.search("".join(log))
            assert found, "".join(log)
            yield Server(int(found[1]), key, process, log)
        finally:
            process.kill()
            reader.join()
    assert "Traceback" not in "".join(log), "".join(log)
