"""A draft whose steps are all sent at once, as on a GPU. The budget is on a fake clock."""

from drafting import GREEDY, Machine, loop_of, tiny


def every_other(tokens, logits):
    """A processor under which half of a perfect draft's guesses are wrong."""
    logits[len(tokens) * 37 % 256] += 1000 * (len(tokens) % 2)
    return logits


def test_it_goes_as_deep_as_its_hit_rate_pays_for(unquantized):
    with tiny(unquantized["target"], mode="small_draft") as engine:
        machine, drafted, depths = Machine(engine), engine.core.stats.drafted_at_depth, []
        (drafter,) = loop_of(engine).drafters
        drafter.looks_ahead = True
        for processors, least_speed_up in (([], 1.6), ([every_other], 1)):
            settings = {"max_tokens": 120, "logits_processor": processors, **GREEDY}
            machine.speed_up(["a"], **settings)
            drafted.clear()
            assert machine.speed_up(["a"], **settings)[0] > least_speed_up
            depths.append(drafted.total() / drafted[1])
    assert depths[0] > 3.5 and depths[1] < 2.5
