"""No request starves another, and no prompt is read twice. The tests run the rounds themselves."""

import pytest
from drafting import SEEDED, bits, loop_of, tiny

from mlcspec import Output


class Bench:
    def __init__(self, core, loop):
        self.core, self.loop, self.scheduler = core, loop, loop.scheduler
        self.outputs = {}

    def arrive(self, prompt, n=1, max_tokens=12):
        sampling = self.core.sampling(max_tokens=max_tokens, return_logits=True, **SEEDED)
        group, requests = object(), []
        for choice in range(n):
            output = Output()
            request = self.core.request(prompt, sampling, output.extend, choice=choice)
            request.group, self.outputs[request] = group, output
            requests.append(request)
        self.scheduler.waiting.extend(requests)
        return requests

    def rounds_until(self, condition):
        rounds = 0
        while not condition():
            self.loop.step()
            rounds += 1
        return rounds

    def finish(self):
        self.rounds_until(lambda: self.scheduler.idle)
        assert self.scheduler.slots.in_use == 0


@pytest.fixture(scope="module")
def taken_over():
    """A loop whose own thread has ended."""
    with tiny(mode="disable") as engine:
        loop = loop_of(engine)
    return engine.core, loop


@pytest.fixture
def bench(taken_over):
    bench = Bench(*taken_over)
    bench.loop.forget_prefixes()
    bench.scheduler.max_running, bench.scheduler.prefill_chunk = 4, 16
    return bench


@pytest.mark.parametrize(("places", "most_rounds"), [(4, 1), (1, 12)])
def test_a_newcomer_takes_its_turn_among_many_answers(bench, places, most_rounds):
    alone = bench.arrive("many", n=8)
    bench.finish()
    bench.scheduler.max_running = places
    crowd = bench.arrive("many", n=8)
    bench.rounds_until(lambda: crowd[places - 1].generated)
    (newcomer,) = bench.arrive("one", max_tokens=1)
    assert bench.rounds_until(lambda: newcomer.done) <= most_rounds
    bench.finish()
    assert [bits(bench.outputs[r]) for r in crowd] == [bits(bench.outputs[r]) for r in alone]


def test_newcomers_do_not_starve_many_answers(bench):
    bench.scheduler.max_running = 1
    crowd = bench.arrive("many", n=3, max_tokens=2)
    for _ in range(3):
        (newcomer,) = bench.arrive("one", max_tokens=2)
        bench.rounds_until(lambda newcomer=newcomer: newcomer.done)
    assert all(request.done for request in crowd)


def test_a_short_prompt_passes_a_long_one_which_still_advances(bench):
    (long,) = bench.arrive([1] * 200)
    bench.rounds_until(lambda: long.computed)
    (short,) = bench.arrive([2] * 16, max_tokens=1)
    assert bench.rounds_until(lambda: short.done) == 2 and long.computed == 32
    bench.finish()


@pytest.mark.parametrize("length", [5, 16, 100])
def test_answers_to_one_prompt_read_it_once(bench, length):
    before = bench.core.stats.prefill_tokens
    bench.arrive(list(range(length)), n=3)
    bench.finish()
    assert bench.core.stats.prefill_tokens - before == length + 2  # each runs the last token


def test_a_shared_prefix_is_read_once_and_holds_back_nobody_else(bench):
    before, shared = bench.core.stats.prefill_tokens, list(range(96))
    bench.arrive([*shared, *[200] * 100])
    (sharer,), (stranger,) = bench.arrive([*shared, 201]), bench.arrive([7], max_tokens=1)
    assert bench.rounds_until(lambda: stranger.done) == 1
    assert bench.rounds_until(lambda: sharer.generated) <= 7
    bench.finish()
    assert bench.core.stats.prefill_tokens - before == 96 + 100 + 1 + 1
