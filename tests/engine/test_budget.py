"""The measured budget on a fake clock, where a one-row pass of the target takes one second."""

import random
from unittest.mock import Mock

import pytest
from drafting import GREEDY, Machine, loop_of, tiny

from mlcspec.engine.speculation import timing
from mlcspec.engine.speculation.budget import Budget
from mlcspec.engine.speculation.costs import KNOTS, ContextCost, CostCurve
from mlcspec.engine.speculation.tree import root_of


def steer(token_at):
    """A processor that forces token_at(position), where that is not None."""

    def process(tokens, logits):
        if (token := token_at(len(tokens))) is not None:
            logits[token] += 1000
        return logits

    return process


NOISE = random.Random(0).sample(range(256), 256)


@pytest.fixture
def perfect(unquantized):
    with tiny(unquantized["target"], mode="small_draft") as engine:
        yield engine


def test_a_good_draft_pays_and_follows_a_change_of_speed(perfect):
    machine = Machine(perfect)
    for slowness in (1, 1, 5, 0.3):
        machine.slowness = slowness
        speed_up, _ = machine.speed_up(["a"], max_tokens=120, **GREEDY)
        assert speed_up > 1.6


def test_a_draft_as_slow_as_the_target_is_dropped(perfect):
    speed_up, (output,) = Machine(perfect, draft_share=1).speed_up(["a"], max_tokens=250, **GREEDY)
    assert speed_up > 0.95 and not any(output.guessed_by[100:])


def test_a_wrong_draft_is_dropped_warned_of_and_taken_up_again(perfect, caplog):
    machine, wrong = Machine(perfect), steer(NOISE.__getitem__)
    for _ in range(4):  # the warning waits for enough probes
        speed_up, _ = machine.speed_up(["a"], max_tokens=250, logits_processor=wrong, **GREEDY)
        assert speed_up > 0.95 and perfect.core.stats.draft_size == 0
    assert "The draft predicted only" in caplog.text
    speed_up, (output,) = machine.speed_up(["a"], max_tokens=250, **GREEDY)
    assert speed_up > 1.3 and sum(map(bool, output.guessed_by[-50:])) > 25


def test_a_probe_that_is_right_pays_for_the_next(perfect):
    machine, wrong = Machine(perfect, 0.25, lambda rows: 0.7 + 0.3 * rows), steer(NOISE.__getitem__)
    for _ in range(3):
        perfect.generate("a", max_tokens=250, logits_processor=wrong, **GREEDY)
    *_, (speed_up, _) = (machine.speed_up(["a"], max_tokens=250, **GREEDY) for _ in range(2))
    assert speed_up > 1.03  # only a draft that is nearly always right pays here


def test_plain_work_saves_up_no_burst_of_probes(perfect):
    machine, wrong = Machine(perfect, draft_share=0.3), steer(NOISE.__getitem__)
    machine.speed_up(["a"], max_tokens=250, logits_processor=wrong, **GREEDY)
    for _ in range(100):
        perfect.eval(NOISE[:250], logits_all=True)
    speed_up, _ = machine.speed_up(["a"], max_tokens=250, logits_processor=wrong, **GREEDY)
    assert speed_up > 0.95


def test_reading_prompts_buys_no_probes(perfect):
    machine, wrong = Machine(perfect), steer(NOISE.__getitem__)
    machine.speed_up(["a"], max_tokens=250, logits_processor=wrong, **GREEDY)
    settings = {"max_tokens": 50, "logits_processor": wrong, **GREEDY}
    speed_ups = [machine.speed_up([NOISE[:200]], **settings)[0] for _ in range(12)]
    assert sum(speed_ups) / len(speed_ups) > 0.98


def test_a_good_draft_is_dropped_when_rows_become_dear(perfect):
    machine = Machine(perfect)
    machine.speed_up(["a"], max_tokens=120, **GREEDY)
    machine.pass_time = lambda rows: rows**1.1  # no guess can pay, yet no plain round says so
    for _ in range(8):
        perfect.generate("a", max_tokens=250, **GREEDY)
    assert machine.speed_up(["a"], max_tokens=250, **GREEDY)[0] > 0.95


def test_a_busy_moment_at_start_up_does_not_silence_a_draft_for_good(perfect):
    machine = Machine(perfect, 0.2, lambda rows: 0.35 + 0.65 * rows)
    machine.pass_time = lambda rows: 0.9 + 0.1 * rows
    for _ in range(6):
        perfect.generate("a", max_tokens=250, **GREEDY)
    assert machine.speed_up(["a"], max_tokens=250, **GREEDY)[0] > 1.3


def test_a_slow_models_few_rows_are_timed_twice(perfect, monkeypatch):
    monkeypatch.setattr(timing, "START_UP_SECONDS", 0)
    readings = iter([1, 3, 5, 2, 1.1, 1.3])
    costs = timing.measure_costs(loop_of(perfect).target, lambda _: next(readings), 16)
    assert costs == {1: 1, 2: 1.1, 4: 1.3}


def test_no_short_answer_pays_for_reading_its_long_prompt(perfect):
    machine = Machine(perfect, draft_share=0.3)
    for _ in range(30):
        assert machine.speed_up([NOISE[:230]], max_tokens=8, **GREEDY)[0] > 0.99


def test_answers_that_stop_early_teach_it_not_to_read_long_prompts(perfect):
    machine = Machine(perfect, draft_share=0.3)
    stop_soon = {"logits_processor": steer(lambda n: 257 if n == 206 else None), "temperature": 0}
    speed_ups = [machine.speed_up([NOISE[:200]], **stop_soon)[0] for _ in range(5)]
    assert min(speed_ups[2:]) > 0.99
    assert machine.speed_up(["a"], max_tokens=120, **GREEDY)[0] > 1.3


def test_a_draft_larger_than_its_target_costs_nothing_from_the_first_request(perfect):
    machine = Machine(perfect, draft_share=10)
    assert machine.speed_up([NOISE[:100]], max_tokens=100, **GREEDY)[0] > 0.99


def test_a_text_that_defies_the_draft_does_not_silence_it_for_the_next(perfect):
    machine, wrong = Machine(perfect), steer(NOISE.__getitem__)
    machine.speed_up(["a"], max_tokens=60, **GREEDY)
    assert machine.speed_up(["a"], max_tokens=250, logits_processor=wrong, **GREEDY)[0] > 0.95
    assert machine.speed_up(["a"], max_tokens=30, **GREEDY)[0] > 1.6


def test_lookup_is_charged_its_own_time():
    with tiny(mode="lookup") as engine:
        machine, (lookup,) = Machine(engine), loop_of(engine).drafters
        propose = lookup.propose

        def slowly(roots, policy):
            machine.now += 0.3
            propose(roots, policy)

        lookup.propose = slowly
        fresh = {"max_tokens": 250, "logits_processor": steer(NOISE.__getitem__), **GREEDY}
        assert machine.speed_up([[256]], **fresh)[0] > 0.98
        repeating = fresh | {"logits_processor": steer(lambda position: position % 5)}
        assert machine.speed_up([[256]], **repeating)[0] > 1.5


def test_lookup_rests_on_fresh_text_and_strides_once_it_repeats():
    sizes = []

    def token_at(position):
        sizes.append(engine.core.stats.draft_size)
        return NOISE[position % 100]

    with tiny(mode="lookup") as engine:
        settings = {"max_tokens": 250, "logits_processor": steer(token_at), **GREEDY}
        speed_up, (output,) = Machine(engine).speed_up([[256]], **settings)
    assert not any(sizes[250:345]) and min(sizes[400:490]) > 3
    assert speed_up > 1.7 and sum(map(bool, output.guessed_by[110:])) > 115


def test_drafts_shrink_as_the_batch_grows(perfect):
    machine, drafted = Machine(perfect), []
    for batch in (1, 8):
        prompts = [f"Prompt {n}" for n in range(batch)]
        speed_up, outputs = machine.speed_up(prompts, max_tokens=100, **GREEDY)
        assert speed_up > 0.95
        drafted.append(outputs[0].usage.drafted_tokens / outputs[0].usage.verify_rounds)
    assert drafted[1] < drafted[0] / 2


def four_rows_free(rows):
    return max(1 + 0.001 * (rows - 1), rows / 4)


def dear_second_row(rows):
    return 1 if rows == 1 else 1.6 + 0.005 * rows


def shown(engine, chances, pass_time=four_rows_free, step_time=0.1, siblings=False):
    """A budget, and the root and guesses that it has been shown: a chain, or siblings."""
    request = engine.core.request("a", engine.core.sampling(max_tokens=100), print)
    verify = {rows: pass_time(rows) for rows in KNOTS}
    budget = Budget(verify, lambda: 0.0, draft=dict.fromkeys(KNOTS, step_time))
    nodes = [root_of(request)]
    for token, chance in enumerate(chances):
        nodes.append(nodes[0 if siblings else -1].child(token))
        nodes[-1].chance = chance
    budget.begin_round(1, 1)
    budget.run_drafter(Mock(), nodes[:1])
    return budget, nodes


@pytest.mark.parametrize(("chances", "goes_on"), [([0.4], True), ([0.9, 0.9, 0.5], False)])
def test_a_deeper_guess_must_pay_for_the_row_that_it_would_take(perfect, chances, goes_on):
    budget, nodes = shown(perfect, chances)
    assert budget.frontier(nodes[-1:], free=False) == (nodes[-1:] if goes_on else [])


def test_a_deeper_guess_may_take_the_row_of_a_worse_one(perfect):
    budget, (_, best, *_) = shown(perfect, [0.4, 0.1, 0.05], step_time=0.05, siblings=True)
    assert budget.frontier([best], free=False) == [best]


def test_guesses_share_a_step_in_the_cost_of_a_pass(perfect):
    budget, (_, alone) = shown(perfect, [0.58], dear_second_row, step_time=0.03)
    assert budget.frontier([alone], free=False) == [alone]
    budget, nodes = shown(perfect, [0.75, 0.14, 0.06, 0.04], dear_second_row, siblings=True)
    assert budget.select(nodes[:1]) == nodes[1:]


def test_a_hopeless_guess_gets_no_row_and_no_children_even_where_rows_seem_free(perfect):
    budget, (root, likely, hopeless) = shown(perfect, [0.9, 0.02], step_time=0.05, siblings=True)
    assert budget.select([root]) == [likely]
    assert budget.frontier([likely, hopeless], free=False) == [likely]


@pytest.mark.parametrize(("pass_time", "pays"), [(four_rows_free, True), (dear_second_row, False)])
def test_a_drafter_is_paid_only_for_guesses_that_get_a_row(perfect, pass_time, pays):
    request = perfect.core.request("a", perfect.core.sampling(max_tokens=100), print)
    drafter = Mock()
    drafter.propose.side_effect = lambda roots, _: setattr(roots[0].child(0), "chance", 0.5)
    budget = Budget({n: pass_time(n) for n in KNOTS}, lambda: 0.1 * drafter.propose.call_count)
    for _ in range(100):
        budget.begin_round(1, 1)
        budget.run_drafter(drafter, [root_of(request)])
    assert drafter.propose.call_count == 100 if pays else drafter.propose.call_count < 10


def long_context_cost(windows):
    """At 4,000 tokens, reading the context takes 0.4 of a pass, and each row 0.1 more."""
    short = {rows: four_rows_free(rows) for rows in (1, 8)}
    return ContextCost(windows, 4000, short, {n: short[n] + 0.4 + 0.1 * n for n in short})


def test_attention_is_priced_by_each_requests_context_and_stops_growing_at_a_window():
    assert long_context_cost([0, 0]).of([8000]) == pytest.approx((0.8, 0.2))
    assert long_context_cost([0, 0]).of([2000, 0]) == pytest.approx((0.2, 0.025))
    assert long_context_cost([0, 1000]).of([9000]) == pytest.approx((0.8, 0.2))


def test_a_doubtful_guess_gets_a_row_in_a_short_context_but_not_in_a_long_one(perfect):
    request = perfect.core.request("a", perfect.core.sampling(max_tokens=100), print)
    verify = {rows: four_rows_free(rows) for rows in KNOTS}
    budget = Budget(verify, lambda: 0.0, context=long_context_cost([0]))
    for context, rows in ((10, 2), (40_000, 1), (10, 2)):  # at once, with no pass to learn from
        root = root_of(request)
        root.child(0).chance, root.child(1).chance = 0.8, 0.1
        budget.begin_round(1, 1, [context])
        budget.run_drafter(Mock(), [root])
        assert len(budget.select([root])) == rows


def test_a_long_contexts_passes_leave_the_costs_of_short_ones_as_they_were():
    curve, cost = CostCurve({n: four_rows_free(n) for n in KNOTS}, 0.25), long_context_cost([0])
    for turn in range(200):
        rows, context = 1 + turn % 7, 8000 * (turn % 3)
        curve.attention = cost.of([context])
        curve.observe(rows, four_rows_free(rows) + (0.4 + 0.1 * rows) * context / 4000)
    curve.attention = cost.of([0])
    assert [curve.cost(n) for n in (1, 4, 8)] == pytest.approx(
        [four_rows_free(n) for n in (1, 4, 8)], rel=0.05
    )


def test_costs_stay_positive_and_rising_whatever_is_measured():
    noise = random.Random(0)
    for _ in range(50):
        curve = CostCurve(
            {n: noise.lognormvariate(0, 2) for n in KNOTS[: noise.randint(2, 7)]}, 0.25
        )
        for _ in range(50):
            curve.observe(noise.randint(1, 600), noise.lognormvariate(0, 3))
        costs = [curve.cost(rows) for rows in range(1, 600)]
        assert costs[0] > 0 and costs == sorted(costs)
