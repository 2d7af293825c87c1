"""Engines of one process: whose round comes next, and how much memory each plans for."""

import threading
from collections import Counter

import pytest

from mlcspec.engine.setup.limits import LOCAL_TOKENS, plan_limits
from mlcspec.engine.setup.options import EngineOptions
from mlcspec.engine.sharing import Share, Turns
from mlcspec.runtime.cpu import Cpu
from mlcspec.stages.prepare import prepare
from serving import PATIENCE_S, wait_until
from support import VECTORS


@pytest.mark.parametrize("rests", [False, True], ids=["one long batch", "many short ones"])
def test_short_rounds_get_as_much_time_as_long_ones(rests):
    now, order, inside = [0.0], [], []
    turns = Turns(lambda: now[0])

    def work(name, seconds, rounds):
        for _ in range(rounds):
            with turns.round(name):
                inside.append(name)
                wait_until(lambda: len(turns._busy) == 2 or len(order) >= 40)
                now[0] += seconds
                order.append(tuple(inside))
                inside.pop()
            if rests and name == "batch":
                turns.rest(name)
        turns.rest(name)

    with turns.round("chat"):  # an hour alone is not held against it
        now[0] += 3600
    with turns.round("chat"):
        pass
    engines = [("batch", 10, 6), ("chat", 1, 60)]
    threads = [threading.Thread(target=work, args=each, daemon=True) for each in engines]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(PATIENCE_S)
    assert Counter(order) == {("batch",): 6, ("chat",): 60}  # never both at once
    assert order[:33].count(("batch",)) == 3


def test_each_of_several_engines_leaves_room_for_the_others():
    artifact, most = prepare(VECTORS / "target", None, "cpu", "q0f32"), 1 << 30

    def limits(engines, overrides=""):
        crowd = f"max_num_sequence=65536;{overrides}"
        options = EngineOptions(model="any", mode="server", overrides=crowd)
        return plan_limits(Cpu(), [artifact], 0, options, Share(most, engines))

    assert limits(1).memory_bytes == pytest.approx(0.85 * most, rel=1e-3)
    assert limits(3).memory_bytes == pytest.approx(0.85 * most / 3, rel=1e-3)
    assert limits(3, "gpu_memory_utilization=0.5").memory_bytes == pytest.approx(most / 2, rel=1e-3)
    assert limits(50).slots == LOCAL_TOKENS
    assert limits(50, "context_window_size=20000").context == 20000
