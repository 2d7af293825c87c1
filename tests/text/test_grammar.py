import json

import numpy as np
import pytest

from mlcspec.errors import RequestError
from mlcspec.text.grammar import Grammar

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "other": {"enum": ["the dog", "漢"]},
        "items": {"type": "array", "items": {"type": "boolean"}, "maxItems": 3},
    },
    "required": ["name", "other", "items"],
    "additionalProperties": False,
}


def after(tokenizer, schema, text):
    grammar = Grammar.for_schema(tokenizer, schema)
    for token in tokenizer.encode(text):
        assert grammar.allowed()[token]
        grammar.accept(token)
    return grammar


@pytest.mark.parametrize("seed", range(8))
def test_any_walk_through_the_masks_ends_in_valid_json(tokenizer, seed):
    random, grammar, tokens = np.random.default_rng(seed), Grammar.for_schema(tokenizer, PERSON), []
    while not grammar.finished:
        allowed = np.flatnonzero(grammar.allowed())
        assert all(map(tokenizer.text_bytes, allowed)) and len(tokens) < 120
        tokens.append(int(random.choice(allowed)))
        grammar.accept(tokens[-1])
    value = json.loads(tokenizer.decode(tokens))
    assert list(value) == PERSON["required"] and len(value["name"]) <= 6
    assert value["other"] in ("the dog", "漢")
    assert tuple(np.flatnonzero(grammar.allowed())) == tokenizer.stop_token_ids


@pytest.mark.parametrize("legacy", [True, False])
def test_sentencepiece_adds_no_space_to_text_that_the_schema_dictates(
    checkpoint, tokenizer_of, legacy
):
    files = {"tokenizer_config.json": {"legacy": legacy}}
    tokenizer = tokenizer_of(checkpoint(files, kind="sentencepiece"))
    grammar, text = Grammar.for_schema(tokenizer, {"const": "the other"}), b""
    while not grammar.finished:
        token = int(np.flatnonzero(grammar.allowed())[-1])
        grammar.accept(token)
        text += tokenizer.token_bytes(token)
    assert text == b'"the other"'


def test_stop_tokens_wait_for_a_complete_value(bytewise):
    stops = list(bytewise.stop_token_ids)
    assert not after(bytewise, {"type": "integer"}, "-").allowed()[stops].any()
    grammar = after(bytewise, {"type": "integer"}, "-12")
    assert grammar.allowed()[stops].all() and not grammar.finished


def test_any_object_but_only_an_object(bytewise):
    assert after(bytewise, {"type": "object"}, '{"a": [1,2, {"b":null}]}').finished
    assert np.flatnonzero(after(bytewise, {"type": "object"}, "").allowed()) == bytewise.encode("{")


@pytest.mark.parametrize("text", ["", "{", '{"a": ', '{"a": 1', '{"a": 1, ', '{"a": 1}'])
def test_whitespace_cannot_go_on(bytewise, text):
    assert not after(bytewise, {"type": "object"}, text).allowed()[bytewise.encode(" \n\t\r")].any()


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "thing"},
        {"$ref": "#/nowhere"},
        {"type": "string", "pattern": "("},
        {"type": "array", "uniqueItems": True},
        {"type": "integer", "minimum": 2, "maximum": 1},
        {"const": float("nan")},
        {"const": "\ud800"},
        {"const": {1, 2}},
        ["type"],
    ],
)
def test_a_schema_that_cannot_be_enforced_is_a_request_error(bytewise, schema):
    with pytest.raises(RequestError, match="cannot be enforced") as error:
        Grammar.for_schema(bytewise, schema)
    assert error.value.param == "response_format" and "\n" not in str(error.value)
