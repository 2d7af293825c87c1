"""The official client against a real server process."""

import json
import os
import shutil
import string
import subprocess

import numpy as np
import openai
import pytest
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from serving import examples
from support import VECTORS

TOKENIZER = Tokenizer.from_file(str(VECTORS / "target" / "tokenizer.json"))
ONLY_LETTERS = {TOKENIZER.token_to_id(letter): 100 for letter in string.ascii_lowercase}
HELLO = [{"role": "user", "content": "Hello there"}]
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "size": {"enum": ["small", "large"]}},
    "required": ["ok", "size"],
    "additionalProperties": False,
}
FEATURES = {
    "greedy": {"temperature": 0},
    "top_p": {"top_p": 0.5},
    "top_k": {"top_k": 3},
    "min_p": {"min_p": 0.6},
    "presence": {"presence_penalty": -2},
    "frequency": {"frequency_penalty": -2},
    "repetition": {"repetition_penalty": 0.3},
    "bias": {"logit_bias": ONLY_LETTERS},
    "n": {"n": 3},
    "logprobs": {"logprobs": True, "top_logprobs": 4},
    "json_object": {"response_format": {"type": "json_object"}, "ignore_eos": False},
}


def chat(server, messages=HELLO, stream=False, **fields):
    fields = {"max_tokens": 32, "seed": 7, "ignore_eos": True} | fields
    return server.client.chat.completions.create(
        model="any", messages=messages, stream=stream, extra_body=fields
    )


def complete(server, prompt, stream=False, **fields):
    fields = {"max_tokens": 12, "seed": 7, "ignore_eos": True} | fields
    return server.client.completions.create(
        model="any", prompt=prompt, stream=stream, extra_body=fields
    )


@pytest.mark.parametrize("fields", FEATURES.values(), ids=FEATURES)
def test_a_feature_has_an_effect_and_the_draft_has_none(server, fields):
    drafted, plain = chat(server, **fields), chat(server, **fields, speculative=False)
    assert drafted.choices == plain.choices
    assert drafted.usage.total_tokens == plain.usage.total_tokens
    assert drafted.choices != chat(server).choices
    assert drafted.usage.extra["drafted_tokens"] > 0 == plain.usage.extra["drafted_tokens"]


def test_usage_accounts_for_every_token(server):
    usage = chat(server, max_tokens=100).usage
    extra = usage.extra
    assert usage.prompt_tokens == len("user: Hello thereassistant: ") + 2
    assert (usage.completion_tokens, extra["seed"]) == (100, 7)
    assert 0 < extra["accepted_tokens"] < extra["drafted_tokens"]
    assert 1 + extra["verify_rounds"] + extra["accepted_tokens"] in (100, 101)
    assert min(extra["prefill_tokens_per_s"], extra["decode_tokens_per_s"], extra["ttft_s"]) > 0


def test_the_reported_seed_repeats_every_choice(server):
    first = chat(server, seed=None, n=3)
    assert len({choice.message.content for choice in first.choices}) == 3
    assert chat(server, seed=first.usage.extra["seed"], n=3).choices == first.choices
    assert chat(server, seed=None).usage.extra["seed"] != first.usage.extra["seed"]


def test_chunks_join_to_the_whole_reply(server):
    fields = {"n": 2, "logprobs": True, "top_logprobs": 2}
    whole = chat(server, **fields)
    *chunks, last = chat(server, stream=True, stream_options={"include_usage": True}, **fields)
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}
    for choice in whole.choices:
        pieces = [c.choices[0] for c in chunks if c.choices[0].index == choice.index]
        assert "".join(piece.delta.content for piece in pieces) == choice.message.content
        assert [e for piece in pieces for e in piece.logprobs.content] == choice.logprobs.content
        assert [piece.delta.role for piece in pieces] == ["assistant"] + [None] * len(pieces[1:])
        assert [piece.finish_reason for piece in pieces] == [None] * len(pieces[1:]) + ["length"]
    assert all(chunk.choices for chunk in chat(server, stream=True))


def test_characters_split_over_tokens_arrive_whole(server):
    text = "日本語🙂é"
    schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": text}}}
    chunks = list(
        chat(server, stream=True, response_format=schema, ignore_eos=False, logprobs=True)
    )
    assert json.loads("".join(chunk.choices[0].delta.content for chunk in chunks)) == text
    entries = [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content]
    assert text.encode() in bytes(byte for entry in entries for byte in entry.bytes)
    assert "bytes:\\xe6" in [entry.token for entry in entries]


@pytest.mark.parametrize(
    "response_format",
    [
        {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA, "strict": True}},
        {"type": "json_object", "schema": json.dumps(SCHEMA)},
    ],
    ids=["openai", "mlc"],
)
def test_a_schema_is_followed(server, response_format):
    fields = {"response_format": response_format, "ignore_eos": False, "max_tokens": 200}
    (choice,) = chat(server, **fields).choices
    assert [choice] == chat(server, **fields, speculative=False).choices
    assert choice.finish_reason == "stop"
    assert list(json.loads(choice.message.content)) == ["ok", "size"]


@pytest.mark.parametrize("speculative", [True, False])
def test_endings(server, speculative):
    def ending(**fields):
        reply = chat(server, speculative=speculative, **fields)
        choice = reply.choices[0]
        return choice.message.content, choice.finish_reason, reply.usage.completion_tokens

    letters = {"logit_bias": ONLY_LETTERS}
    text, *_ = ending(**letters)
    at = text.index(text[9:12])
    assert ending(**letters, stop=text[9:12]) == (text[:at], "stop", at + 3)
    at = text.index(text[9])
    stop = {"stop_token_ids": [TOKENIZER.token_to_id(text[9])], "ignore_eos": False}
    assert ending(**letters, **stop) == (text[:at], "stop", at + 1)
    assert ending(**letters, max_completion_tokens=5) == (text[:5], "length", 5)

    eos = {"logit_bias": {257: 100}, "ignore_eos": None}
    assert ending(**eos) == ("", "stop", 1)
    assert ending(**eos, debug_config={"ignore_eos": True}) == ("", "length", 32)


def test_spellings_of_one_conversation(server):
    def answer(role, content, **fields):
        return chat(server, [{"role": role, "content": content}], **fields).choices

    parts = [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief"}]
    harmless = {"user": "u1", "tools": [], "tool_choice": "auto", "store": False, "stop": None}
    assert answer("developer", parts, **harmless) == answer("system", "Be\nbrief")


def test_special_token_text_in_a_message_stays_text(server):
    def size(content):
        return chat(server, [{"role": "user", "content": content}]).usage.prompt_tokens

    assert size("<|end|>") == size("1234567")


def test_a_second_turn_reads_only_what_is_new(server):
    opening = [{"role": "user", "content": "A question that no other test asks"}]
    first = chat(server, opening, logit_bias=ONLY_LETTERS)
    turns = [*opening, first.choices[0].message, *HELLO]
    warm = chat(server, turns, logprobs=True)
    assert warm.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 2
    assert server.fetch("/debug/reset_engine", {}).status == 200
    cold = chat(server, turns, logprobs=True)
    assert cold.usage.prompt_tokens_details.cached_tokens == 0
    assert warm.choices == cold.choices


def test_a_batch_equals_its_prompts_alone(server):
    prompts = ["one", "two words"]
    batch = complete(server, prompts, n=2)
    alone = [choice.text for text in prompts for choice in complete(server, text, n=2).choices]
    assert [(choice.index, choice.text) for choice in batch.choices] == list(enumerate(alone))
    assert batch.usage.completion_tokens == 4 * 12

    ids = [TOKENIZER.encode(f"<s>{text}").ids for text in prompts]
    assert batch.usage.prompt_tokens == sum(map(len, ids))
    assert complete(server, ids, n=2).choices == batch.choices
    assert complete(server, ids[0]).choices[0].text == alone[0]


def test_prompt_logprobs_are_the_reference_models(server):
    expected = load_file(VECTORS / "expected.safetensors")
    tokens, logits = expected["tokens"], expected["target.logits"]
    reference = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    for _ in range(2):  # the second would find the prompt in the cache
        reply = complete(server, tokens.tolist(), echo=True, logprobs=1, max_tokens=0)
        scores = reply.choices[0].logprobs
        assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
        assert scores.token_logprobs[1:] == pytest.approx(
            reference[range(47), tokens[1:]], abs=2e-2
        )
        assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (0, "length")


def test_logprobs_false_is_off_and_zero_is_on(server):
    assert complete(server, "Hi", logprobs=False).choices[0].logprobs is None
    assert len(complete(server, "Hi", logprobs=0).choices[0].logprobs.tokens) == 12


def test_echo_puts_each_token_at_its_offset(server):
    fields = {"echo": True, "logprobs": 2, "logit_bias": ONLY_LETTERS}
    (whole,) = complete(server, "é<|end|>b", **fields).choices
    assert [whole] == complete(server, "é<|end|>b", **fields, speculative=False).choices
    scores = whole.logprobs
    assert whole.text == "é<|end|>b" + "".join(scores.tokens[-12:])
    assert scores.tokens[-16:-12] == ["bytes:\\xc3", "bytes:\\xa9", "<|end|>", "b"]
    assert scores.text_offset[-16:] == [0, 0, 1, *range(8, 21)]
    assert scores.top_logprobs[-1][scores.tokens[-1]] == scores.token_logprobs[-1]

    pieces = [chunk.choices[0] for chunk in complete(server, "é<|end|>b", stream=True, **fields)]
    assert "".join(piece.text for piece in pieces) == whole.text
    for name, values in scores:
        assert [value for piece in pieces for value in getattr(piece.logprobs, name)] == values


IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
BAD_SCHEMA = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "thing"}}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"temperature": -1}, "temperature", "from 0"),
        ({"max_tokens": "many"}, "max_tokens", "integer"),
        ({"n": 0}, "n", "1"),
        ({"n": 65}, None, "the queue holds 64"),
        ({"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        ({"logit_bias": {"9999": 1}}, "logit_bias", "9999"),
        ({"stop": ["a"] * 257}, "stop", "at most 256"),
        ({"typical_p": 0.9}, "typical_p", "not supported"),
        ({"function_call": {"name": "f"}}, "function_call", "not supported"),
        ({"modalities": ["text", "audio"]}, "modalities", "not supported"),
        ({"tools": [{"type": "function"}]}, "tools", "function: Field required"),
        ({"tools": [{"function": {"name": "f"}}]}, "tools", "template"),
        ({"tool_choice": "required"}, "tool_choice", "give tools too"),
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": [{"role": "user", "text": "Hi"}]}, "messages", "needs content"),
        ({"messages": [{"role": "function", "content": "1"}]}, "messages", "role"),
        ({"messages": [HELLO[0] | {"function_call": {"name": "f"}}]}, "messages", "not supported"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages", "no vision tower"),
        ({"messages": [HELLO[0] | {"images": ["AAAA"]}]}, "messages", "no vision tower"),
        ({"response_format": {"type": "text", "schema": SCHEMA}}, "response_format", "its type"),
        ({"messages": [{"role": "user", "content": "x" * 300}]}, ..., "256"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "json_schema.schema"),
        ({"response_format": BAD_SCHEMA}, "response_format", "thing"),
    ],
)
def test_a_wrong_request_is_told_why(server, fields, param, words, stream):
    with pytest.raises(openai.BadRequestError, match=words) as refusal:
        chat(server, stream=stream, **fields)
    assert refusal.value.type == "invalid_request_error"
    assert param in (refusal.value.param, ...)
    assert refusal.value.code == ("context_length_exceeded" if words == "256" else None)


@pytest.mark.parametrize("prompt", [[], [[]], [1, "a"], [288], [-1], [2**70], 5, ["a", [1]]])
def test_a_wrong_prompt_is_refused(server, prompt):
    with pytest.raises(openai.BadRequestError) as refusal:
        complete(server, prompt)
    assert refusal.value.param == "prompt"


def test_the_python_examples_in_the_docs(server):
    code = "\n".join(examples("server.md")).replace(":8000", f":{server.port}")
    exec(code.replace('"unused"', repr(server.key)), {})


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_curl_example_in_the_docs(server):
    (example,) = examples("server.md", "sh")
    command = example.strip().replace(":8000", f":{server.port}") + f" --oauth2-bearer {server.key}"
    reply = subprocess.check_output(command, shell=True, env=os.environ | {"no_proxy": "*"})
    assert json.loads(reply)["choices"][0]["message"]["role"] == "assistant"
