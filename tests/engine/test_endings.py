"""Limits and stops fall on the same token whatever a round accepted."""

import json
import re

import pytest
from drafting import GREEDY, SEEDED, TREE, loop_of, script, tiny

from mlcspec import RequestError
from mlcspec.text.grammars.grammar import Grammar

PROMPT = [*range(51, 58)]


@pytest.fixture(scope="module")
def engine():
    with tiny(spec_draft_length=8, spec_tree_nodes=64) as engine:
        yield engine


def forced(tokens):
    """A logits processor that makes the answer `tokens`."""

    def process(seen, logits):
        logits[tokens[len(seen) - len(PROMPT)]] += 1000
        return logits

    return process


def perfectly_drafted(engine, answer, decoys=0, **settings):
    settings |= {"logits_processor": forced(answer), "temperature": 0}
    whole = engine.generate(
        PROMPT,
        **settings | GREEDY | {"speculative": False, "max_tokens": len(answer), "stop": None},
    )
    script(engine, [PROMPT], [whole], depth=(5, 5), decoys=decoys)
    return list(engine.stream(PROMPT, **{"max_tokens": len(answer)} | settings))


@pytest.mark.parametrize("limit", range(1, 13))
def test_max_tokens_is_exact_under_a_perfect_draft(engine, limit):
    pieces = perfectly_drafted(
        engine, engine.tokenize("abcdefghijklmnopqrstuvwxyz")[1:], max_tokens=limit
    )
    assert "".join(piece.text for piece in pieces) == "abcdefghijkl"[:limit]
    assert (pieces[-1].finish_reason, pieces[-1].usage.completion_tokens) == ("length", limit)
    assert pieces[-1].usage.verify_rounds == -(-(limit - 1) // 6)


@pytest.mark.parametrize("place", range(8))
def test_everything_ends_at_an_accepted_eos(engine, place):
    pieces = perfectly_drafted(
        engine, [*engine.tokenize("abcdefgh")[1 : 1 + place], 257, *range(70, 80)]
    )
    usage = pieces[-1].usage
    assert "".join(piece.text for piece in pieces) == "abcdefgh"[:place]
    assert (pieces[-1].finish_reason, usage.completion_tokens) == ("stop", place + 1)
    assert usage.accepted_tokens == place - place // 6
    assert engine.core.stats.kv_in_use == 0


def test_a_rejected_eos_ends_nothing(engine):
    pieces = perfectly_drafted(engine, [256] * 12, decoys=2)  # the decoys are 257 and 258
    assert (pieces[-1].finish_reason, pieces[-1].usage.completion_tokens) == ("length", 12)


def test_a_stop_string_inside_an_accepted_run(engine):
    pieces = perfectly_drafted(
        engine, engine.tokenize("one; two END three four")[1:], stop=["END", "four"]
    )
    assert "".join(piece.text for piece in pieces) == "one; two "
    assert (pieces[-1].finish_reason, pieces[-1].usage.completion_tokens) == ("stop", 12)


def test_characters_split_over_tokens_and_rounds(engine):
    text = "a😀世界é😀😀b界"
    pieces = perfectly_drafted(engine, engine.tokenize(text)[1:])
    assert "".join(piece.text for piece in pieces) == text and len(pieces) > 3


def test_a_schema_holds_against_drafts_that_break_it_or_run_on(engine):
    schema = {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}, "pet": {"enum": ["cat", "dog"]}},
        "required": ["ok", "pet"],
        "additionalProperties": False,
    }
    expected = engine.generate(PROMPT, json_schema=schema, seed=1, speculative=False)
    assert set(json.loads(expected.text)) == {"ok", "pet"} and expected.finish_reason == "stop"
    script(engine, [PROMPT], [expected], depth=(3, 8))
    loop_of(engine).drafters[0].texts[0] += engine.tokenize("}} and more")[1:]
    output = engine.generate(PROMPT, json_schema=schema, seed=1)
    assert (output.text, output.token_ids) == (expected.text, expected.token_ids)
    assert output.usage.accepted_tokens > 10


@pytest.mark.parametrize(
    ("settings", "pattern"),
    [
        ({"regex": "[a-f]{12}-[0-9]{8}"}, "[a-f]{12}-[0-9]{8}"),
        ({"choices": ["the first of them", "or else the second"]}, "the f.*m|or e.*d"),
        ({"grammar": 'root ::= "(" [a-c]{15} ")"'}, r"\([a-c]{15}\)"),
        ({"grammar": 'start: "(" /[a-c]/~15 ")"'}, r"\([a-c]{15}\)"),
        ({"min_tokens": 15, "logit_bias": {257: 100, 70: 60}}, "g{15}"),
    ],
)
def test_constraints_give_the_same_tokens_with_a_draft(engine, settings, pattern):
    expected = engine.generate(PROMPT, seed=1, speculative=False, **settings)
    assert re.fullmatch(pattern, expected.text) and expected.finish_reason == "stop"
    script(engine, [PROMPT], [expected], depth=(3, 8))
    output = engine.generate(PROMPT, seed=1, **settings)
    assert (output.text, output.token_ids) == (expected.text, expected.token_ids)
    assert output.usage.accepted_tokens > 8


@pytest.mark.parametrize("least", range(8))
def test_no_stop_string_counts_before_min_tokens(engine, least):
    pieces = perfectly_drafted(
        engine, engine.tokenize("a;é;bc;d")[1:], stop=[";"], min_tokens=least
    )
    expected = "a" if least < 2 else "a;é" if least < 5 else "a;é;bc"
    assert "".join(piece.text for piece in pieces) == expected


def test_a_grammar_that_is_complete_ends_before_min_tokens(plain):
    assert plain.generate(PROMPT, choices=["no"], min_tokens=9).text == "no"


def test_a_batch_prepares_its_schema_once_and_each_answer_follows_it_alone(plain, monkeypatch):
    prepared, prepare = [], Grammar.for_constraint
    monkeypatch.setattr(Grammar, "for_constraint", lambda *a: prepared.append(a) or prepare(*a))
    outputs = plain.generate(["a", "b", "c"], json_schema={"enum": ["cat", "dog"]}, seed=1)
    assert len(prepared) == 1 and {output.text for output in outputs} <= {'"cat"', '"dog"'}


def test_special_tokens_show_when_asked_for(plain):
    settings = {"logits_processor": forced([64, 256, 65]), "max_tokens": 3, **GREEDY}
    texts = [plain.generate(PROMPT, skip_special_tokens=s, **settings).text for s in (True, False)]
    assert texts == ["ab", "a<s>b"]


def test_lookup_under_a_penalty_equals_penalized_plain(plain):
    prompt, settings = "ab ab ab ab ab ab ab", {"max_tokens": 150, **GREEDY}
    with tiny(mode="lookup", **TREE) as engine:
        output = engine.generate(prompt, frequency_penalty=2, **settings)
    assert output.token_ids == plain.generate(prompt, frequency_penalty=2, **settings).token_ids
    assert output.token_ids != plain.generate(prompt, **settings).token_ids
    assert output.usage.drafted_tokens


def test_tied_logits_and_a_wrong_draft_take_a_round_a_token(engine):
    def tie(seen, logits):
        logits[[70, 71]] = 1000
        return logits

    settings = {"logits_processor": tie, "max_tokens": 20, **GREEDY}
    script(engine, [PROMPT], [engine.generate(PROMPT, speculative=False, **settings)], depth=(0, 0))
    output = engine.generate(PROMPT, **settings)
    assert output.token_ids == [70] * 20
    assert (output.usage.verify_rounds, output.usage.accepted_tokens) == (19, 0)


def test_rows_without_a_token_are_never_emitted(plain):
    for extra in ({}, {"logit_bias": {280: 100}}):
        assert (
            max(
                plain.generate("a", max_tokens=400, **SEEDED | {"temperature": 5} | extra).token_ids
            )
            < 259
        )


def test_the_context_ends_an_unlimited_answer_and_refuses_what_cannot_fit():
    with tiny("target", context_window_size=30, **TREE) as engine:
        output = engine.generate([1] * 10, **GREEDY)
        assert (len(output.token_ids), output.finish_reason) == (20, "length")
        for ceiling in (-1, 21, 65535):
            again = engine.generate([1] * 10, max_tokens=ceiling, **GREEDY)
            assert (again.token_ids, again.finish_reason) == (output.token_ids, "length")
        assert engine.generate([1] * 30, max_tokens=0).finish_reason == "length"
        for length, ceiling in ((30, None), (30, 1), (31, 0)):
            with pytest.raises(RequestError, match=rf"{length} tokens leave no room .* of 30"):
                engine.generate([1] * length, max_tokens=ceiling)


def test_a_seed_of_minus_one_is_drawn_afresh_and_reported(plain):
    settings = {"temperature": 2, "max_tokens": 12, "ignore_eos": True}
    first, second = (plain.generate("a", seed=-1, **settings) for _ in range(2))
    assert first.token_ids != second.token_ids
    assert plain.generate("a", seed=first.usage.seed, **settings).token_ids == first.token_ids


def test_a_draft_with_a_shorter_context_ends_nothing(plain):
    with tiny("target", context_window_size=400, **TREE) as engine:
        output = engine.generate([5] * 240, max_tokens=100, **SEEDED)
    assert output.token_ids == plain.generate([5] * 240, max_tokens=100, **SEEDED).token_ids
    assert output.usage.drafted_tokens and any(output.guessed_by[30:])
