"""How often a round copies to a GPU, and waits for it."""

import gc
from collections import Counter

import pytest
from drafting import TREE, WAYS, loop_of, tiny

import cuda_stand_in
from hardware import GPUS, uses_stand_in

pytestmark = pytest.mark.parametrize("device", GPUS, indirect=True)
ROUNDS = 6


def count_rounds(engine, monkeypatch, **settings):
    """For each round of decoding two requests, what it did."""
    loop, device, calls, rounds = loop_of(engine), engine.core.device, Counter(), []

    def totals():
        if device.kind != "cuda" or not uses_stand_in():
            return Counter(calls)
        # Its driver tells, whichever way the calls come.
        counters = cuda_stand_in.counters()
        names = "uploads", "downloads", "waits", "graph_launches"
        return Counter({name: getattr(counters, name) for name in names})

    def counted(method, *names):
        call = getattr(device, method)
        monkeypatch.setattr(device, method, lambda *a: calls.update(names) or call(*a))

    def step(step=loop.step):
        is_decoding, before = any(r.decoding for r in loop.scheduler.running), totals()
        step()
        rounds.extend([totals() - before] * is_decoding)

    for method in ("fill", "place", *["write"] * (device.kind == "cuda")):
        counted(method, "uploads")
    counted("download", "downloads", "waits")
    monkeypatch.setattr(loop, "step", step)
    gc.collect()  # freeing an earlier engine waits for the device too
    outputs = engine.generate(["a", "bc"], max_tokens=ROUNDS + 1, **{"seed": 0} | settings)
    engine.core.reset()  # the last round has ended
    monkeypatch.undo()
    return rounds, outputs


def copies(rounds):
    return {(done["uploads"], done["downloads"], done["waits"]) for done in rounds}


def test_a_plain_round_copies_once_each_way_however_it_is_sampled(device, monkeypatch):
    with tiny(device=device, mode="disable") as engine:
        for way in WAYS.values():
            rounds, _ = count_rounds(engine, monkeypatch, **way | {"min_tokens": ROUNDS})
            assert len(rounds) == ROUNDS and copies(rounds) == {(1, 1, 1)}
            if device == "cuda" and uses_stand_in():
                assert rounds[-1]["graph_launches"] == 1
        rounds, _ = count_rounds(engine, monkeypatch, logits_processor=lambda tokens, x: x)
        assert copies(rounds) == {(1, 3, 3)}  # and a row of logits for each request


@pytest.mark.parametrize("draft", ["eagle", "target", "medusa", "dflash2", "dspark"])
def test_a_draft_adds_one_copy_each_way_at_any_depth(device, monkeypatch, unquantized, draft):
    with tiny(unquantized[draft], device, **TREE) as engine:
        rounds, outputs = count_rounds(engine, monkeypatch, **WAYS["window"])
        assert max(engine.core.stats.drafted_at_depth) >= 3
    assert all(output.usage.drafted_tokens for output in outputs)
    assert copies(rounds[:1]) == {(2, 2, 2)} and copies(rounds) <= {(2, 2, 2), (1, 1, 1)}
