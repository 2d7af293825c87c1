"""Routing for a mixture of experts, in launches whose sizes do not depend on what is chosen.

Each pair of a row and one of its experts gets a place. A group is ACT_ROWS places with one
expert, of which the last may be spare, and matmul.py takes each as a batch of its own. An
expert's groups are neighbours, so they share their reading of its weights.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from tvm import tirx

from mlcspec.artifact.layout import padded
from mlcspec.compiler.formulas import sigmoid
from mlcspec.compiler.gpu import simt
from mlcspec.compiler.gpu.activations import ACT_ROWS
from mlcspec.compiler.gpu.dialect import exp, fma, real
from mlcspec.compiler.gpu.simt import Array, divide, extent, tensor
from mlcspec.compiler.ops import Mixture
from mlcspec.compiler.tir import Expr, bits_as, let, when

EXPERT, PLACES = range(2)  # of a group. One that is not needed has no places
MOST_THREADS = 256


def most_groups(mixture: Mixture, rows: Expr) -> Expr:
    pairs = rows * mixture.taken
    return tirx.min(pairs, pairs // ACT_ROWS + mixture.stacked)


def groups_argument() -> Array:
    return tensor("groups", (extent("group_count"), 2), "int32")


def _in_order(score: Expr) -> Expr:
    """An integer that compares as the float does. Even a NaN then has a rank of its own."""
    bits = let(bits_as(score, "int32"))
    return tirx.Select(bits < 0, -(bits & 0x7FFFFFFF), bits)


def choose(mixture: Mixture, scaled: bool) -> None:
    """(scores, [scales], weights, experts). A block takes a row, and a thread ranks an expert."""
    rows, count = extent("rows"), mixture.experts
    scores = tensor("scores", (rows, mixture.score_width))
    scales = tensor("scales", (padded(count),)) if scaled else None
    weights = tensor("weights", (rows, mixture.taken))
    chosen = tensor("chosen", (rows, mixture.taken), "int32")
    with simt.launch(rows, min(padded(count), MOST_THREADS)) as block:
        row = block.index
        keys, ranked = simt.shared(count, dtype="int32"), simt.shared(count, dtype="int32")
        with block.spread(count) as expert:
            keys[expert] = _in_order(scores[row, expert])
        simt.barrier()
        with block.spread(count) as expert:
            key, rank = let(keys[expert]), simt.private(1, dtype="int32")
            rank[0] = 0
            with simt.loop(count) as other:
                ahead = tirx.Select(other < expert, keys[other] >= key, keys[other] > key)
                rank[0] = rank[0] + tirx.Select(ahead, 1, 0)
            ranked[rank[0]] = expert
        simt.barrier()
        with block.spread(mixture.chosen) as j:
            expert, peak, total = let(ranked[j]), let(scores[row, ranked[0]]), simt.zeros(1)
            with simt.loop(mixture.chosen if mixture.normalized else count) as other:
                total[0] = total[0] + exp(scores[row, ranked[other]] - peak)
            weight = exp(scores[row, expert] - peak) / total[0]
            chosen[row, j], weights[row, j] = expert, weight * scales[expert] if scales else weight
        if mixture.shared:
            with block.spread(mixture.shared) as j:
                chosen[row, mixture.chosen + j] = count + j
                weights[row, mixture.chosen + j] = sigmoid(exp, scores[row, count])


def arrange(mixture: Mixture) -> None:
    """(experts, places, each place's row, groups). One block, whose threads each take an expert."""
    rows = extent("rows")
    chosen, places = (tensor(name, (rows, mixture.taken), "int32") for name in ("chosen", "places"))
    sources, groups = tensor("sources", (extent("place_count"),), "int32"), groups_argument()

    @contextmanager
    def each_pair(expert: Expr) -> Iterator[Expr]:
        with simt.loop(rows * mixture.taken) as pair, when(tirx.EQ(chosen[0, pair], expert)):
            yield pair

    def groups_before(expert: Expr) -> Expr:
        counter[0] = 0
        with simt.loop(expert) as other:
            counter[0] = counter[0] + simt.pieces(counts[other], ACT_ROWS)
        return let(counter[0])

    def describe(group: Expr, expert: Expr, count: Expr) -> None:
        groups[group, EXPERT], groups[group, PLACES] = expert, count
        with simt.loop(ACT_ROWS) as r:
            sources[group * ACT_ROWS + r] = 0

    with simt.launch(1, min(padded(mixture.stacked), MOST_THREADS)) as block:
        counts = simt.shared(mixture.stacked, dtype="int32")
        counter = simt.private(1, dtype="int32")
        with block.spread(mixture.stacked) as expert:
            counter[0] = 0
            with each_pair(expert):
                counter[0] = counter[0] + 1
            counts[expert] = counter[0]
        simt.barrier()
        with block.spread(mixture.stacked) as expert, when(counts[expert] > 0):
            first, count = groups_before(expert), let(counts[expert])
            with simt.loop(simt.pieces(count, ACT_ROWS)) as i:
                describe(first + i, expert, tirx.min(count - i * ACT_ROWS, ACT_ROWS))
            counter[0] = first * ACT_ROWS
            with each_pair(expert) as pair:
                places[0, pair], sources[counter[0]] = counter[0], divide(pair, mixture.taken)[0]
                counter[0] = counter[0] + 1
        needed = groups_before(mixture.stacked)
        with block.spread(groups.shape[0] - needed) as spare:
            describe(needed + spare, 0, 0)


def mix(mixture: Mixture, width: int, biased: bool, with_residual: bool) -> None:
    """(outputs by place, weights, places, experts, [down's bias], [residual], y)"""
    rows = extent("rows")
    outputs = tensor("outputs", (extent("place_count"), width))
    weights = tensor("weights", (rows, mixture.taken))
    places, chosen = (tensor(name, (rows, mixture.taken), "int32") for name in ("places", "chosen"))
    bias = tensor("bias", (mixture.stacked * width,)) if biased else None
    residual = tensor("residual", (rows, width)) if with_residual else None
    y = tensor("y", (rows, width))
    with simt.each(rows * width) as item:
        (row, column), total = divide(item, width), real(0)
        for j in range(mixture.taken):
            output = outputs[places[row, j], column]
            output = output + bias[chosen[row, j] * width + column] if bias else output
            total = fma(weights[row, j], output, total)
        y[row, column] = total + residual[row, column] if residual else total
