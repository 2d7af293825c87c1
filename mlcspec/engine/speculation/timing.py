"""Time a model's passes. They write to the first KV slots, so no request may hold those."""

import time
from collections.abc import Callable

from mlcspec.artifact.library import GRAPHS
from mlcspec.engine.speculation.costs import KNOTS
from mlcspec.runtime.draws import Draw
from mlcspec.runtime.logits import Columns
from mlcspec.runtime.model import Model
from mlcspec.runtime.rows import Rows

START_UP_SECONDS = 0.7
_TOKEN_STEP, _COMMON_TOKENS = 1237, 8191


def chain_of(count: int, context: int = 0, vocabulary: int = 1) -> Rows:
    """`count` tokens after `context` others. Equal ones would share experts, and look cheap."""
    rows = Rows()
    place = rows.share(range(context + count))
    for position in range(context, context + count):
        rows.add(_TOKEN_STEP * position % min(vocabulary, _COMMON_TOKENS), place, position + 1)
    return rows


def pass_seconds(model: Model, columns: Columns, count: int, context: int = 0) -> float:
    """Verifying a chain of `count` tokens after `context` others."""
    start, rows = time.perf_counter(), chain_of(count, context, model.output_size)
    with model.queue.together():
        model.draw(model.forward(rows), range(count), columns, [Draw()] * count)
    model.draws.read()
    return time.perf_counter() - start


def measure_costs(
    model: Model, seconds: Callable[[int], float], most_rows: int
) -> dict[int, float]:
    """Seconds by row count: the best of a few sweeps, since noise only adds."""
    counts = [knot for knot in KNOTS if knot <= min(most_rows, 16)]
    if GRAPHS in model.library.fast_paths:
        for count in counts * 2:  # the second pass makes one
            seconds(count)
    deadline = time.perf_counter() + START_UP_SECONDS
    best: dict[int, float] = {}
    for count in counts * 3:
        if len(best) >= 3 and time.perf_counter() > deadline:
            break
        best[count] = min(seconds(count), best.get(count, float("inf")))
    return best
