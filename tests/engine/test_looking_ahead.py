"""A draft whose steps are all sent at once, as on a GPU. The budget is on a fake clock."""

import pytest
from drafting import GREEDY, Machine, loop_of, tiny


def every_other(tokens, logits):
    """A processor under which half of a perfect draft's guesses are wrong."""
    logits[len(tokens) * 37 % 256] += 1000 * (len(tokens) % 2)
    return logits


@pytest.mark.parametrize("processors", [[], [every_other]], ids=["always right", "half right"])
def test_it_gains_about_as_much_as_a_draft_that_looks_at_each_step(unquantized, processors):
    settings, speed_ups = {"max_tokens": 120, "logits_processor": processors, **GREEDY}, []
    with tiny(unquantized["target"], mode="small_draft") as engine:
        (drafter,) = loop_of(engine).drafters
        for looks_ahead in (False, True):
            machine, drafter.looks_ahead = Machine(engine), looks_ahead
            speed_ups.append(machine.speed_up(["a"], **settings)[0])
    assert speed_ups[1] > 0.93 * speed_ups[0] > 1
