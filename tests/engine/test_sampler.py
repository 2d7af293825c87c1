import numpy as np
import pytest
from drafting import GREEDY, SEEDED, TREE, tiny

from mlcspec import RequestError
from mlcspec.engine.request import Sampling
from mlcspec.engine.sampler import Sampler

CHANCES = np.array([0.1, 0.2, 0.3, 0.4])


def pick(logits, seed=0, tokens=(), **settings):
    sampler = Sampler(Sampling(**settings), seed, 0, np.ones(len(logits), bool), None)
    return sampler.pick(np.float32(logits), list(tokens), 0)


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
    settings = Sampling(temperature=0, presence_penalty=0.5, frequency_penalty=1)
    sampler = Sampler(settings, 0, 0, np.ones(3, bool), None)
    assert [sampler.pick(np.float32([3, 1, 0]), [0], n) for n in range(5)] == [0, 0, 1, 0, 2]


def test_host_and_device_draw_the_same_noise(plain):
    on_host = plain.generate("a", max_tokens=100, logits_processor=lambda tokens, x: x, **SEEDED)
    assert on_host.token_ids == plain.generate("a", max_tokens=100, **SEEDED).token_ids


def test_a_perfect_draft_is_always_accepted_under_sampling(unquantized):
    with tiny(unquantized["target"], spec_draft_length=4) as engine:
        usage = engine.generate("a", max_tokens=51, **SEEDED).usage
    assert (usage.verify_rounds, usage.drafted_tokens, usage.accepted_tokens) == (10, 40, 40)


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
        assert entry.logprob == pytest.approx(row[entry.token_id], abs=1e-9)
        assert [token for token, _ in entry.top] == np.argsort(-row[:259])[:3].tolist()


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ([], {}, "prompt is empty"),
        ([288], {}, "from 0 to 287"),
        ([1.5], {}, "integers"),
        ("a", {"temperature": float("nan")}, "temperature must be"),
        ("a", {"max_tokens": 2.5}, "max_tokens must be an integer"),
        ("a", {"logit_bias": {-1: 1}}, "logit_bias holds -1"),
        ("a", {"stop": ""}, "not empty"),
        ("a", {"temprature": 1}, "temprature is not a setting"),
        ("a", {"logits_processor": lambda tokens, x: x[:5]}, "returned shape"),
        ("a", {"logits_processor": lambda tokens, x: x - np.inf}, "ruled out"),
    ],
)
def test_bad_requests_are_named(plain, prompt, settings, message):
    with pytest.raises(RequestError, match=message):
        plain.generate(prompt, **settings)
