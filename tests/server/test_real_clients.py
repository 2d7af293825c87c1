"""A request that a real client sends is answered."""

import json

import pytest

from mlcspec.api import fields
from mlcspec.api.completions.body import ChatBody
from mlcspec.text.prompts.image_parts import placeholder

HELLO = [{"role": "user", "content": "Hello"}]
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


def ask(server, messages=HELLO, **given):
    body = {"messages": messages, "max_tokens": 8, "seed": 7, "ignore_eos": True} | given
    reply = server.fetch("/v1/chat/completions", body)
    assert reply.status == 200, reply.text
    return json.loads(reply.text)


@pytest.mark.parametrize(
    "extra",
    [
        {"prompt_cache_options": {"mode": "implicit", "ttl": "30m"}, "verbosity": "low"},
        {"cache_prompt": True, "mirostat_tau": 5, "keep_alive": "5m", "\ud83d": 1},
        {"stream_options": {"include_obfuscation": False}, "debug_config": {"new": 1}},
        {"response_format": {"type": "text", "new": 1}, "stop": "", "logit_bias": []},
        {"best_of": 1, "modalities": ["text"], "min_tokens": 0, "grammar": "", "stop": [""]},
        {"messages": [{"role": "user", "content": [{"text": "Hello", "cache_control": {}}]}]},
        {"prediction": {"type": "content", "content": [{"type": "text", "text": "Hello"}]}},
    ],
    ids=lambda extra: next(iter(extra)),
)
def test_what_cannot_change_the_answer_is_ignored(server, extra):
    assert ask(server, **extra)["choices"] == ask(server)["choices"]


def test_each_unknown_name_is_logged_once_in_bounded_memory(monkeypatch, caplog):
    monkeypatch.setattr(fields, "_noted", set())
    for _ in range(2):
        ChatBody.parse({"messages": [HELLO[0] | {"deep\n": 1}], "shallow": 1, "absent": None})
    assert caplog.messages == [
        "The request field 'shallow' is ignored.",
        "The request field 'deep\\n' is ignored.",
    ]
    ChatBody.parse({"messages": HELLO} | {f"{i}" + "a" * 1000: 1 for i in range(1000)})
    assert len(caplog.messages) == len(fields._noted) == 256
    assert max(map(len, fields._noted)) <= 70


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens"])
@pytest.mark.parametrize("limit", [-1, 65535])
def test_max_tokens_is_a_ceiling(server, name, limit):
    reply = ask(server, [{"role": "user", "content": "a" * 220}], **{name: limit})
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (256, "length")


def test_seed_minus_one_is_a_fresh_seed(server):
    assert len({ask(server, seed=-1)["usage"]["extra"]["seed"] for _ in range(3)}) == 3


def test_an_earlier_answer_may_be_null_or_absent(server):
    def after(answer):
        return ask(server, [*HELLO, {"role": "assistant"} | answer, *HELLO])["choices"]

    assert after({"content": None}) == after({}) == after({"content": ""})


def test_an_earlier_image_becomes_a_placeholder(server):
    def after(content):
        return ask(server, [{"role": "user", "content": content}, *HELLO])["choices"]

    assert after([IMAGE]) == after(placeholder("image"))
