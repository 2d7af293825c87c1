"""Time a model's passes. They write to the first KV slots, so no request may hold those."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import product

from mlcspec.artifact.library import GRAPHS
from mlcspec.engine.speculation.costs import KNOTS, ContextCost
from mlcspec.runtime.draws import Draw
from mlcspec.runtime.logits import Columns
from mlcspec.runtime.model import Model
from mlcspec.runtime.rows import Rows

START_UP_SECONDS = 0.7
_FEW_ROWS = 4  # their costs decide whether to draft at all, so they are timed twice in any case
_TOKEN_STEP, _COMMON_TOKENS = 1237, 8191
LONG_CONTEXT = 4096
_LEAST_LONG_CONTEXT = 1024  # an engine with a shorter one hardly feels it
_DISTINCT_SLOTS = 272  # a longer context lists these again, and so takes no more memory


def chain_of(count: int, context: int = 0, vocabulary: int = 1) -> Rows:
    """`count` tokens after `context` others. Equal ones would share experts, and look cheap."""
    rows = Rows()
    place = rows.share([at % max(_DISTINCT_SLOTS, count) for at in range(context + count)])
    for position in range(context, context + count):
        rows.add(_TOKEN_STEP * position % min(vocabulary, _COMMON_TOKENS), place, position + 1)
    return rows


def pass_seconds(model: Model, columns: Columns, count: int, context: int = 0) -> float:
    """Verifying a chain of `count` tokens after `context` others."""
    rows, start = chain_of(count, context, model.output_size), time.perf_counter()
    with model.queue.together():
        model.draw(model.forward(rows), range(count), columns, [Draw()] * count)
    model.draws.read()
    return time.perf_counter() - start


def measure_costs(
    model: Model, seconds: Callable[[int], float], most_rows: int, counts: Sequence[int] = KNOTS
) -> dict[int, float]:
    """Seconds by row count: the best of a few sweeps, since noise only adds."""
    counts = [count for count in counts if count <= min(most_rows, 16)]
    if GRAPHS in model.library.fast_paths:
        for count in counts * 2:  # the second pass makes one
            seconds(count)
    deadline = time.perf_counter() + START_UP_SECONDS
    best: dict[int, float] = {}
    for sweep, count in product(range(3), counts):
        is_needed = sweep < 2 if count <= _FEW_ROWS else len(best) < 2  # a slope takes two
        if is_needed or time.perf_counter() < deadline:
            best[count] = min(seconds(count), best.get(count, float("inf")))
    return best


def measure_context_cost(
    model: Model, columns: Columns, passes: Mapping[int, float], context: int
) -> ContextCost | None:
    """`passes` are the seconds with no context, and `context` is the most that a request has."""
    if context < _LEAST_LONG_CONTEXT or not model.spec.attentions:
        return None
    context, most = min(context, LONG_CONTEXT), max(rows for rows in passes if rows <= 8)
    long = measure_costs(
        model, partial(pass_seconds, model, columns, context=context), most, (1, most)
    )
    return ContextCost((mixer.window for mixer in model.spec.attentions), context, passes, long)
