"""No client can stop the server or starve another: every wait and every input has a limit."""

import asyncio
import json
import resource
import socket
import time
from contextlib import ExitStack, closing, suppress

import pytest

from mlcspec import RequestError
from mlcspec.api.completions.body import ChatBody, TextBody
from mlcspec.api.fields import DEEPEST
from mlcspec.errors import ContextLengthError
from mlcspec.server import connection, intake
from mlcspec.server.app import make_app
from mlcspec.server.engine_client import LocalClient
from mlcspec.server.settings import Settings
from serving import PATIENCE_S, events, hosted, model_flags, registry_of, serve, wait_until

SHORT = {"prompt": "Hi", "max_tokens": 2}
HELLO = [{"role": "user", "content": "Hi"}]
# About a megabyte, which is more than the sockets hold.
LARGE = {"prompt": "a" * 40, "n": 32, "echo": True, "logprobs": 20, "max_tokens": 1}
HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"


def connect(server, data=b""):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**14)
    client.settimeout(PATIENCE_S)
    client.connect(("127.0.0.1", server.port))
    client.sendall(data)
    return client


def posted(body):
    data = json.dumps(body).encode()
    return HEAD % len(data) + data


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(connection, "PATIENCE_S", 0.3)


STALLS = {
    "silent": b"",
    "half a head": HEAD[:30],
    "half a body": HEAD % 100 + b"{",
    "an unread reply": posted(LARGE),
    "an unread stream": posted(LARGE | {"stream": True}),
}


@pytest.mark.faults
def test_stalled_clients_are_dropped(engine, impatient):
    with hosted(engine) as server, ExitStack() as clients:
        for data in STALLS.values():
            clients.enter_context(connect(server, data))
        wait_until(lambda: server.connections)
        wait_until(lambda: not server.connections)
        server.wait_until_idle()


@pytest.mark.faults
def test_a_trickle_is_no_better_than_silence(engine, impatient):
    with (
        hosted(engine) as server,
        connect(server, HEAD % 10**5) as client,
        pytest.raises(ConnectionError),
    ):
        for _ in range(1000):
            client.sendall(b" ")
            time.sleep(0.02)


@pytest.mark.faults
def test_a_slow_reader_may_finish_but_not_take_for_ever(engine, monkeypatch):
    def read_slowly(server):
        with connect(server, posted(LARGE | {"stream": True})) as client:
            data = b""
            with suppress(ConnectionError):
                while not data.endswith(b"0\r\n\r\n") and (more := client.recv(2**14)):
                    data += more
                    time.sleep(0.02)
        return b"[DONE]" in data

    monkeypatch.setattr(connection, "PATIENCE_S", 1)
    with hosted(engine) as server:
        assert read_slowly(server)
        monkeypatch.setattr(connection, "LONGEST_WAIT_S", 0.2)
        assert not read_slowly(server)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.faults
def test_a_reply_that_nobody_reads_leaves_the_queue(engine, stream):
    finished = engine.core.stats.finished_requests
    with (
        hosted(engine, max_queue_size=32) as server,
        closing(server.send("/v1/completions", LARGE | {"stream": stream})) as unread,
    ):
        wait_until(lambda: engine.core.stats.finished_requests == finished + 32)
        server.wait_until_idle()
        assert server.fetch("/v1/completions", SHORT).status == 200
        text = unread.getresponse().read().decode()
    assert len(events(text) if stream else json.loads(text)["choices"]) == 32


def test_large_bodies_share_a_budget_that_small_ones_pass(engine, monkeypatch):
    monkeypatch.setattr(intake, "_MOST_LARGE_BODIES", 1)
    large = SHORT | {"user": "a" * 100_000}
    with hosted(engine, max_body_bytes=150_000) as server:
        with connect(server, posted(large)[:-1]):
            wait_until(lambda: server.fetch("/v1/completions", large).status == 429)
            assert server.fetch("/v1/completions", SHORT).status == 200
        wait_until(lambda: server.fetch("/v1/completions", large).status == 200)


def test_a_body_may_be_large_only_in_its_texts(engine, monkeypatch):
    monkeypatch.setattr(intake, "_MOST_VALUES", 100)
    with hosted(engine) as server:
        assert server.fetch("/v1/completions", SHORT | {"user": "a" * 1000}).status == 200
        assert server.fetch("/v1/completions", SHORT | {"user": [[]] * 60}).status == 413


@pytest.mark.faults
def test_an_idle_connection_outlives_a_proxys(engine, impatient):
    with hosted(engine) as server, closing(server.send("/health")) as client:
        client.getresponse().read()
        time.sleep(0.5)
        (kept,) = server.connections
        assert kept.timeout_keep_alive > 90


def test_lifespan_passes_the_guards(engine):
    async def live():
        inbox, said = asyncio.Queue(), asyncio.Queue()
        for stage in ("startup", "shutdown"):
            inbox.put_nowait({"type": f"lifespan.{stage}"})
        app = make_app(
            LocalClient(registry_of(engine)),
            Settings(api_keys=["a"], allow_origins=["https://app.example"]),
        )
        await app({"type": "lifespan"}, inbox.get, said.put)
        return [said.get_nowait()["type"] for _ in range(2)]

    assert asyncio.run(live()) == ["lifespan.startup.complete", "lifespan.shutdown.complete"]


MANY = 1000
WRONG_LISTS = [
    (ChatBody, {"messages": [{}] * MANY}),
    (ChatBody, {"messages": [{"role": "user", "content": [1] * MANY}]}),
    (TextBody, {"prompt": [None] * MANY}),
    (TextBody, {"prompt": [[None] * MANY]}),
    (TextBody, {"stop_token_ids": ["a"] * MANY, "prompt": "a"}),
    (TextBody, {"stop": [1] * MANY, "prompt": "a"}),
    (TextBody, {"logit_bias": {f"a{i}": None for i in range(MANY)}, "prompt": "a"}),
]


@pytest.mark.parametrize(("kind", "fields"), WRONG_LISTS, ids=range(len(WRONG_LISTS)))
def test_reading_stops_at_the_first_wrong_entry(kind, fields):
    with pytest.raises(ValueError) as failure:
        kind.model_validate(fields)
    assert failure.value.error_count() <= 2  # a prompt is tried as texts and as ids
    with pytest.raises(RequestError) as refusal:
        kind.parse(fields)
    assert refusal.value.param == next(iter(fields))


@pytest.mark.parametrize(
    "messages",
    [HELLO * 100, [{"role": "user", "content": [{"text": ""}] * 100}]],
    ids=["messages", "parts"],
)
def test_reading_stops_after_too_many_entries(messages, monkeypatch):
    monkeypatch.setattr("mlcspec.api.fields.MOST_OBJECTS", 100)
    with pytest.raises(ContextLengthError, match="over 100"):
        ChatBody.parse({"messages": [*messages, "never read"]})


def test_too_many_token_ids_are_refused_unread(engine):
    with hosted(engine) as server:
        reply = server.fetch("/v1/completions", {"prompt": [-1] * 300})
    assert json.loads(reply.text)["error"]["code"] == "context_length_exceeded"


def test_nesting_has_a_limit():
    def body(depth):
        schema = json.loads('{"items":' * (depth - 1) + "{}" + "}" * (depth - 1))
        return {"prompt": "a", "response_format": {"type": "json_object", "schema": schema}}

    TextBody.parse(body(DEEPEST))
    with pytest.raises(RequestError, match=f"more than {DEEPEST} levels"):
        TextBody.parse(body(DEEPEST + 1))


@pytest.mark.faults
def test_idle_connections_beyond_the_limit_on_files():
    def limit_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    with serve(*model_flags(), preexec_fn=limit_files) as server, ExitStack() as clients:
        lines = len(server.log)
        for _ in range(400):
            clients.enter_context(connect(server))
        assert server.fetch("/v1/completions", SHORT).status == 200
        assert len(server.log) <= lines + 3


@pytest.mark.faults
def test_sigterm_does_not_wait_for_stalled_clients(engine, impatient):
    with ExitStack() as clients, hosted(engine) as server:  # leaving it waits for the exit
        for name in ("half a body", "an unread stream"):
            clients.enter_context(connect(server, STALLS[name]))
        wait_until(lambda: len(server.connections) == 2)
        time.sleep(0.1)
    assert not server.connections
