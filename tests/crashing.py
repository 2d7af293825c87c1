"""Servers with replicas to kill, and requests whose answers show whether that changed anything."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil

import serving
from scripted import _checkpoint
from serving import events, serve, wait_until
from tool_models import named, tool, user

CHAT = "/v1/chat/completions"
_WORDS = {"type": "array", "items": {"enum": ["left", "right", "up"]}, "minItems": 200}
_LONG = {"messages": [user("Go on.")], "seed": 7, "max_tokens": 1900, "stream": True}
_SHAPED = {"frequency_penalty": 0.3, "repetition_penalty": 1.1, "reasoning_effort": "none"}
_PENALISED = _LONG | _SHAPED | {"ignore_eos": True}
_SCHEMA = {"type": "json_schema", "schema": _WORDS | {"maxItems": 200}}
_PATH = _WORDS | {"minItems": 130, "maxItems": 130}  # so that the call ends within the context
_TOOLS = [tool("walk", strict=True, path=_PATH)]
LONG_REQUESTS = {
    "a seeded, penalised stream": _PENALISED,
    "JSON": _LONG | _SHAPED | {"response_format": _SCHEMA},
    "a tool call": _LONG | _SHAPED | {"tools": _TOOLS, "tool_choice": named("walk")},
    "an unstreamed request": _PENALISED | {"stream": False},
}
_UNDER_WAY_TOKENS = 300


def tiny_model(folder):
    """Flags for the tiny target, with a context of 2,048 and a template that has tools."""
    return [str(_checkpoint(folder, "qwen3")), "--device", "cpu", "--quantization", "q0f32"]


def answer(server, path, body):
    """All of a reply that its request decides, however it was cut into events."""
    usage = {"stream_options": {"include_usage": True}} if body.get("stream") else {}
    response = server.fetch(path, body | usage)
    assert response.status == 200, response.text
    replies = events(response.text) if usage else [json.loads(response.text)]
    assert "error" not in replies[-1], replies[-1]
    said = {}
    for choice in (choice for reply in replies for choice in reply["choices"]):
        message = choice.get("message") or choice.get("delta") or {"content": choice.get("text")}
        scores = choice.get("logprobs") or {}
        news = {
            "text": message.get("content"),
            "reasoning": message.get("reasoning_content"),
            "calls": [call["function"] for call in message.get("tool_calls") or ()],
            "scores": scores.get("content") or scores.get("token_logprobs"),
            "ending": choice.get("finish_reason"),
        }
        for name, more in news.items():
            if more:
                said.setdefault((choice["index"], name), []).extend(more)
    counts = replies[-1]["usage"]
    return said, counts["prompt_tokens"], counts["completion_tokens"]


def replicas(server):
    return json.loads(server.fetch("/replicas").text)["data"]


def wait_for_replicas(server, count):
    wait_until(lambda: time.sleep(0.2) or len(replicas(server)) == count)


def kill(replica):
    os.kill(replica["pid"], signal.SIGKILL)


def interrupted(server, body, strike=kill):
    """The answer, though its replica is struck meanwhile, and for how long decoding paused."""

    def decoded():
        return server.metrics()["decode_tokens_sum"]

    before = server.metrics()
    with ThreadPoolExecutor(1) as client:
        reply = client.submit(answer, server, CHAT, body)
        under_way = before["decode_tokens_sum"] + _UNDER_WAY_TOKENS
        wait_until(lambda: reply.done() or decoded() > under_way)
        assert not reply.done(), f"It ended too soon to be interrupted: {reply.result()}"
        (busy,) = [replica for replica in replicas(server) if replica["running_requests"]]
        struck_at = time.monotonic()
        strike(busy)
        wait_until(
            lambda: server.metrics()["resumed_requests_sum"] > before["resumed_requests_sum"]
        )
        stalled = decoded()
        wait_until(lambda: reply.done() or decoded() > stalled)
        pause_s = time.monotonic() - struck_at
        return reply.result(), pause_s


def descendants(server):
    return psutil.Process(server.process.pid).children(recursive=True)


@contextmanager
def serve_replicas(*arguments, **options):
    """Stops it as a user would, and checks that nothing is left."""
    with serve(*arguments, **options) as server:
        try:
            yield server
        finally:
            started = descendants(server) if server.process.poll() is None else []
            server.process.terminate()
            status = server.process.wait(serving.PATIENCE_S)
        assert status == 0, "".join(server.log)
        assert not [process for process in started if is_running(process)]


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
