import numpy as np
import pytest
from drafting import GREEDY, TREE, WAYS, loop_of, tiny

from mlcspec import RequestError
from mlcspec.engine.drafters.base import Drafter
from mlcspec.engine.sampling.masks import Masks
from mlcspec.engine.sampling.noise import gumbel
from mlcspec.engine.sampling.sampler import Sampler
from mlcspec.engine.types import Sampling

CHANCES = np.array([0.1, 0.2, 0.3, 0.4])


def sampler_of(tokens, seed=0, vocabulary=3, **settings):
    return Sampler(Sampling(**settings), seed, 0, tokens, Masks(np.ones(vocabulary, bool)))


def pick(logits, seed=0, tokens=(), **settings):
    return sampler_of([*tokens], seed, len(logits), **settings).pick(np.float32(logits))


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [1, 2, 3, 4]),
        ({"temperature": 0.5}, [1, 4, 9, 16]),
        ({"top_k": 2}, [0, 0, 3, 4]),
        ({"top_p": 0.75}, [0, 2, 3, 4]),
        ({"top_k": 3, "top_p": 0.75}, [0, 0, 3, 4]),
        ({"min_p": 0.6}, [0, 0, 3, 4]),
        ({"top_p": 0}, [0, 0, 0, 1]),
        ({"logit_bias": {0: np.log(5)}}, [5, 2, 3, 4]),
    ],
)
def test_distribution(settings, weights):
    counts = np.bincount(
        [pick(np.log(CHANCES), seed, **settings) for seed in range(2000)], minlength=4
    )
    expected = 2000 * np.array(weights) / sum(weights)
    assert not counts[expected == 0].any()
    assert ((counts - expected) ** 2 / expected.clip(1)).sum() < 16.3  # chi-square, p = 0.001


def test_penalties():
    assert pick([2, 1.5, -1], tokens=[0], temperature=0, repetition_penalty=1.5) == 1
    assert pick([-1, -1.2, -3], tokens=[0], temperature=0, repetition_penalty=1.5) == 1
    sampler = sampler_of(tokens := [0], temperature=0, presence_penalty=0.5, frequency_penalty=1)
    for _ in range(5):
        tokens.append(sampler.pick(np.float32([3, 1, 0])))
    assert tokens[1:] == [0, 0, 1, 0, 2]


@pytest.mark.parametrize("window", [-1, 0, 1, 3, 6])
def test_a_guess_has_the_penalties_that_it_would_have_if_its_ancestors_were_committed(window):
    settings = {"presence_penalty": 0.5, "frequency_penalty": 0.25, "repetition_penalty": 1.5}
    settings |= {"logit_bias": {2: 1, 7: -1}, "repeat_last_n": window}
    prompt, answer = [0, 1, 1, 2], [1, 3, 3, 0, 4, 3, 2]

    def expected(text):
        counted = text[max(len(text) - window, 0) :] if window >= 0 else text[len(prompt) :]
        counts, seen = np.bincount(counted, minlength=8), counted if window >= 0 else text
        factors = np.where(np.isin(range(8), seen), 1.5, 1)
        return np.stack([[0, 0, 1, 0, 0, 0, 0, -1], factors, (counts > 0) * (0.5 + counts / 4)], 1)

    sampler = sampler_of(tokens := [*prompt], **settings)
    for committed in (0, 1, 4):
        tokens[len(prompt) :] = answer[:committed]
        for end in range(committed, len(answer) + 1):
            draw, found = sampler.draw(answer[committed:end]), np.tile([0.0, 1, 0], (8, 1))
            for edits in (draw.edits, *[draw.own_edits] * (end > committed)):
                found[edits[:, 0]] = edits[:, 1:].view(np.float32)
            assert found.tolist() == expected(prompt + answer[:end]).tolist()


@pytest.mark.parametrize("penalty", [{"repetition_penalty": 3}, {"presence_penalty": 2}])
def test_penalties_within_a_window(penalty):
    def picked(last):
        return pick([2, 1.5, 1], tokens=[1, 0], temperature=0, repeat_last_n=last, **penalty)

    assert [*map(picked, (0, 1, 2, 64))] == [0, 1, 2, 2]


@pytest.mark.parametrize("way", WAYS)
def test_host_and_device_draw_the_same_tokens(plain, way):
    settings = {"max_tokens": 40, **WAYS[way]}
    on_host = plain.generate("a", logits_processor=lambda tokens, x: x, **settings)
    assert on_host.token_ids == plain.generate("a", **settings).token_ids


def test_a_perfect_draft_is_always_accepted_however_it_is_sampled(unquantized):
    with tiny(unquantized["target"], spec_draft_length=4) as engine:
        for way in WAYS.values():
            usage = engine.generate("a", max_tokens=31, **way).usage
            rounds = 2 if "min_tokens" in way else 6
            assert usage.completion_tokens == 1 + 5 * usage.verify_rounds == 1 + 5 * rounds
            assert usage.drafted_tokens == usage.accepted_tokens == 4 * rounds


def test_a_reversed_draft_biases_nothing():
    """The draft's chances are the target's reversed, and it ranks them with the same noise."""

    def four_tokens(tokens, logits):
        return np.pad(np.log(CHANCES), (0, len(logits) - 4), constant_values=-np.inf)

    class Reversed(Drafter):
        def propose(self, roots, policy):
            for root in roots:
                noise = gumbel(np.arange(4), root.draw().key)
                root.child(int((np.log(CHANCES[::-1]) + noise).argmax()))

    def answers(speculative):
        settings = {"max_tokens": 401, "logits_processor": four_tokens, "speculative": speculative}
        return [engine.generate("a", seed=seed, temperature=1, **settings) for seed in range(5)]

    with tiny(spec_draft_length=1, context_window_size=402) as engine:
        loop_of(engine).drafters = [Reversed()]
        drafted, alone = answers(True), answers(False)
    assert [output.token_ids for output in drafted] == [output.token_ids for output in alone]
    assert all(100 < o.usage.accepted_tokens < o.usage.drafted_tokens for o in drafted)
    counts = np.bincount([token for output in drafted for token in output.token_ids])
    expected = counts.sum() * CHANCES
    assert ((counts - expected) ** 2 / expected).sum() < 16.3  # chi-square, p = 0.001


def test_numpy_scalars_count_as_their_values(plain):
    settings = {"top_k": 5, "max_tokens": 20, "seed": 1}
    narrow = {name: np.uint8(value) for name, value in settings.items()}
    output = plain.generate("a", ignore_eos=np.True_, **narrow)
    assert output.token_ids == plain.generate("a", ignore_eos=True, **settings).token_ids
    given = Sampling(stop_token_ids=np.arange(2), stop={"a"}, logit_bias={1: np.float32(2)})
    assert given == Sampling(stop_token_ids=[0, 1], stop=["a"], logit_bias={1: 2})


def test_the_reported_seed_repeats_the_answer(plain):
    first, other = (plain.generate("a", max_tokens=20, ignore_eos=True) for _ in range(2))
    again = plain.generate("a", max_tokens=20, ignore_eos=True, seed=first.usage.seed)
    assert again.token_ids == first.token_ids != other.token_ids


def test_logprobs_are_the_models_own_for_prompt_and_answer(plain):
    prompt = list(range(60, 100))
    with tiny("target", prefill_chunk_size=7, **TREE) as engine:
        engine.eval(prompt)  # cached, but every row must still be returned
        output = engine.generate(prompt, max_tokens=9, logprobs=3, prompt_logprobs=True, **GREEDY)
    text = prompt + output.token_ids
    logits = plain.eval(text[:-1], logits_all=True).astype(float)
    logprobs = logits - np.logaddexp.reduce(logits, 1, keepdims=True)
    entries = output.prompt_logprobs + output.logprobs
    assert [entry.token_id for entry in entries] == text[1:]
    for entry, row in zip(entries, logprobs, strict=True):
        assert entry.logprob == pytest.approx(row[entry.token_id], abs=1e-5)
        assert [token for token, _ in entry.top] == np.argsort(-row[:259])[:3].tolist()


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ([], {}, "prompt is empty"),
        ([288], {}, "from 0 to 287"),
        ([1.5], {}, "integers"),
        (None, {}, "A prompt is text"),
        (b"abc", {}, "A prompt is text"),
        ({"role": "user", "content": "Hi"}, {}, "a list of messages"),
        ([[1], 5], {}, "not 5"),
        ("a", {"logprobs": True}, "logprobs must be a valid integer"),
        ("a", {"stop": 5}, "stop must be a list"),
        ("a", {"stop": iter("a")}, "stop must be a list"),
        ("a", {"stop_token_ids": 5}, "must be a list"),
        ("a", {"logit_bias": [1]}, "must be a valid dict"),
        ("a", {"logit_bias": {1: "a"}}, "Each entry of logit_bias must be a valid number"),
        ("a", {"json_schema": "{}"}, "must be a valid dict"),
        ("a", {"logits_processor": [5]}, "must be callable"),
        ("a", {"ignore_eos": "false"}, "must be a valid boolean"),
        ("a", {"speculative": np.ones(2)}, "must be a valid boolean"),
        ("a", {"temperature": float("nan")}, "temperature must be"),
        ("a", {"max_tokens": 2.5}, "max_tokens must be a valid integer"),
        ("a", {"logit_bias": {-1: 1}}, "logit_bias holds -1"),
        ("a", {"stop": ""}, "at least 1 character"),
        ("a", {"min_tokens": 3, "max_tokens": 2}, "at most max_tokens"),
        ("a", {"regex": "a", "json_schema": {}}, "json_schema and regex cannot"),
        ("a", {"choices": "ab"}, "choices must be a list"),
        ("a", {"temprature": 1}, "temprature is not a setting"),
        ("a", {"logits_processor": lambda tokens, x: x[:5]}, "returned shape"),
        ("a", {"logits_processor": lambda tokens, x: x - np.inf}, "ruled out"),
    ],
)
def test_bad_requests_are_named(plain, prompt, settings, message):
    with pytest.raises(RequestError, match=message) as error:
        plain.generate(prompt, **settings)
    assert error.value.param in (*settings, "prompt") or message == "ruled out"
