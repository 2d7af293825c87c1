"""/tokenize and /detokenize."""

import json

import pytest

from tool_models import user


def call(server, path, **body):
    return json.loads(server.fetch(path, body).text)


def test_a_text_goes_there_and_back_even_beyond_the_context(server, engine):
    text = "Café 🙂 " * 40
    reply = call(server, "/tokenize", prompt=text)
    assert reply["tokens"] == engine.tokenize(text) and reply["token_strs"] is None
    assert reply["count"] == len(reply["tokens"]) > reply["max_model_len"] == 256
    bare = call(server, "/tokenize", prompt=text, add_special_tokens=False)["tokens"]
    assert call(server, "/detokenize", tokens=bare) == {"prompt": text}
    assert call(server, "/detokenize", tokens=[]) == {"prompt": ""}
    pieces = call(server, "/tokenize", prompt="a b", return_token_strs=True)["token_strs"]
    assert pieces[-3:] == ["a", "Ġ", "b"]


def test_a_chat_has_the_tokens_that_the_model_would_read(server, engine):
    messages = [user("Hi")]
    whole = call(server, "/tokenize", model="any", messages=messages, add_special_tokens=False)
    assert whole["tokens"] == engine.tokenize(messages)
    closed = call(server, "/tokenize", messages=messages, add_generation_prompt=False)
    assert closed["count"] < whole["count"]
    spelled = call(server, "/detokenize", tokens=whole["tokens"])["prompt"]
    assert call(server, "/tokenize", prompt=spelled)["tokens"] == whole["tokens"]


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": [user("a")]}, "prompt"),
        ("/tokenize", {"prompt": "\ud800"}, "prompt"),
        ("/tokenize", {"messages": [{}]}, "messages"),
        ("/detokenize", {"tokens": [10**9]}, "tokens"),
        ("/detokenize", {"tokens": "a"}, "tokens"),
    ],
)
def test_a_mistake_names_its_field(server, path, body, param):
    reply = server.fetch(path, body)
    assert (reply.status, json.loads(reply.text)["error"]["param"]) == (400, param)
