"""Layers with a window keep less KV than the others, and no bit changes."""

import ctypes
import math

import pytest
from drafting import SEEDED, TREE, Recorder, bits, loop_of, script
from published import alone, answers, expected

from mlcspec.engine.setup import cache_sizes as room
from mlcspec.spec.vision import MOST_ROWS_BOTH_WAYS

pytestmark = pytest.mark.families

TOKENS = expected("gemma4")["tokens"].tolist()
TWO = TREE | {"max_num_sequence": 2}


@pytest.fixture(autouse=True)
def little_to_spare(monkeypatch):
    monkeypatch.setattr(room, "SPARE_WINDOW_SLOTS", 0)


def slots_by_cache(engine):
    return [cache.shape[1] for cache in loop_of(engine).target.caches.tensors]


def test_a_rolling_pool_changes_neither_answers_nor_guesses(serve, tmp_path):
    long = TOKENS + TOKENS[::-1]
    prompts = [long, long, [*long[:590], 1], [*long[:100], 2], long[7:430], long[:30]]
    results, cached = [], []
    for folder, near in ((tmp_path, 2048), (None, 2 * 13 + MOST_ROWS_BOTH_WAYS)):
        with serve("gemma4", overrides=TWO, prefix_cache_dir=folder) as engine:
            assert slots_by_cache(engine) == [near, 2048, near]
            loop = loop_of(engine)
            for cache in loop.target.caches.tensors:  # NaN
                ctypes.memset(cache.data_ptr(), 0xFF, 4 * math.prod(cache.shape))
            loop.drafters.append(recorder := Recorder())
            outputs = [answers(engine, prompt, SEEDED) for prompt in prompts]
            cached.append([output.usage.cached_tokens for output in outputs])
            results.append(([*map(bits, outputs)], recorder.rounds))

            engine.core.reset()
            script(engine, prompts[3:], outputs[3:])
            together = answers(engine, prompts[3:] * 2, SEEDED)
            assert [*map(bits, together)] == [*map(bits, outputs[3:] * 2)]
    assert results[0] == results[1]
    assert cached == [[0, 599, 590, 100, 0, 29], [0, 599, 590, 0, 0, 0]]


def test_memory_that_windows_leave_goes_to_a_longer_context():
    pool = room.KvPool(slot_bytes=100, window_slots=10, window_bytes=80)
    assert [pool.size(slots) for slots in (5, 10, 60)] == [500, 1000, 2000]
    assert [pool.fitting(size) for size in (599, 1000, 2019)] == [5, 10, 60]


def test_a_text_keeps_its_window_when_its_slots_give_way_to_older_twins(serve):
    """Those have lost their places in the pool."""
    with serve("gemma4", overrides=TWO | {"prefill_chunk_size": 9}) as engine:
        (plain,) = alone(engine, [TOKENS[:60]], SEEDED)
        for text in (TOKENS[:70], TOKENS[::-1] + TOKENS[:130]):
            engine.eval(text)
        output = answers(engine, TOKENS[:60], SEEDED)
    assert bits(output) == bits(plain) and not output.usage.cached_tokens
