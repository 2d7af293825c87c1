"""What the engine remembers of a text serves only requests with the same cache salt."""

import random

import numpy as np
import pytest
from drafting import CHAIN, GREEDY, Machine, bits, dictate, loop_of, tiny

from mlcspec import Engine
from mlcspec.engine.drafters import shortlist
from support import VECTORS

SECRET = random.Random(0).choices(range(256), k=200)


def hits(engine, salts):
    outputs = [
        engine.generate(SECRET, max_tokens=4, cache_salt=salt, return_logits=True, **GREEDY)
        for salt in salts
    ]
    assert all(bits(output) == bits(outputs[0]) for output in outputs)
    return [output.usage.cached_tokens for output in outputs]


def test_prefixes_in_memory(plain):
    plain.core.reset()
    assert hits(plain, ["a", "b", "", "a", "b", "\ud800"]) == [0, 0, 0, 199, 199, 0]


def test_prefixes_on_disk(tmp_path):
    def restarted(salts):
        options = {"quantization": "q0f32", "prefix_cache_dir": tmp_path}
        with Engine(VECTORS / "target", "cpu", **options) as engine:
            return hits(engine, salts)

    assert restarted(["a"]) == [0]
    assert restarted(["b", "", "a"]) == [0, 0, 192]


@pytest.mark.families
@pytest.mark.parametrize("name", ["qwen3_5", "gemma4"])
def test_snapshots_and_windows(serve, name):
    with serve(name) as engine:
        assert hits(engine, ["a", "b", "a", "b"]) == [0, 0, 199, 199]
        # Its own KV reaches this far, but the only snapshot at the fork is another caller's.
        for salt, wanted in (("a", 0), ("a", 100), ("b", 0)) if name == "qwen3_5" else ():
            fork = [*SECRET[:100], len(salt) + wanted]
            assert (
                engine.generate(fork, max_tokens=1, cache_salt=salt).usage.cached_tokens == wanted
            )


def test_no_request_waits_for_another_callers_prompt(plain):
    core = plain.core
    core.reset()

    def admitted(loop, salts):
        requests = [core.request(SECRET, core.sampling(cache_salt=salt), print) for salt in salts]
        loop.scheduler.waiting.extend(requests)
        loop.scheduler.allot()
        count = len(loop.scheduler.running)
        for request in requests:
            loop.scheduler.remove(request)
        return count

    assert core.worker.call(lambda loop: [admitted(loop, "aa"), admitted(loop, "ab")]) == [1, 2]


def test_earlier_answers():
    text = [1, *random.Random(2).sample(range(256), 60)]
    with tiny() as engine:
        Machine(engine)

        def accepted(salt):
            settings = {"logits_processor": dictate(text), "cache_salt": salt, **GREEDY}
            return engine.generate(text[:1], max_tokens=60, **settings).usage.accepted_tokens

        assert [accepted("a"), accepted("b"), accepted("")] == [0, 0, 0]
        assert accepted("a") > 30


def test_a_batch_of_callers_shares_no_shortlist(monkeypatch):
    monkeypatch.setattr(shortlist, "COMMON_TOKENS", 32)
    with tiny("target", **CHAIN) as engine:
        core, drafter = engine.core, loop_of(engine).drafters[0]
        cut = shortlist.Shortlist(drafter.model, core.tokenizer.has_token, cut=True)

        def scored(*salts):
            requests = [
                core.request([token], core.sampling(cache_salt=salt), print)
                for token, salt in zip((40, 200), salts, strict=True)
            ]
            return np.count_nonzero(cut.columns(requests).ids >= 0)

        assert [scored("a", "a"), scored("a", "b")] == [96, 259]
