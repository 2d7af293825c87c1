"""Sampling in two launches: see compiler/sampling.py.

The first spreads a row over many blocks, which score its tokens, add their noise, and sum up each
group of 32. The second has one block for the row, which reads a group's tokens only where its
summary does not settle the question. Few groups of a trained model's logits reach above a floor.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tvm import tirx
from tvm.tirx.script import builder as T

from mlcspec.artifact import sampling as field
from mlcspec.artifact.layout import PADDING_ID, TILE
from mlcspec.artifact.library import NO_TOKEN
from mlcspec.compiler import sampling
from mlcspec.compiler.formulas import gumbel
from mlcspec.compiler.gpu import simt
from mlcspec.compiler.gpu.dialect import Dialect, exp, fma, log, real
from mlcspec.compiler.gpu.simt import QUAD, Array, Block, Reduction, divide, extent, tensor
from mlcspec.compiler.sampling import LOWEST, just_below
from mlcspec.compiler.tir import Expr, bits_as, cast, let, when

# A group's columns lie GROUPS apart in their chunk, so that threads read neighbouring words.
GROUP, GROUPS = 32, 64
CHUNK = GROUP * GROUPS
# A summary's first quad is (best score, worst score, weight relative to the best, highest noisy
# score). Its second is (sum of exp(noisy - the highest), and the entry that leads the group).
SUMMARY = 2 * QUAD
_THREADS = 256  # for a chunk
_TURNS = CHUNK // _THREADS

Entry = Sequence[Expr]  # a token's noisy score, its column as a float, and its score


class _Inputs:
    """Both kernels' first arguments."""

    def __init__(self) -> None:
        self.columns, self.count, self.chunks = map(extent, ("columns", "count", "chunks"))
        self.logits = tensor("logits", (extent("rows"), self.columns))
        self._out_tiles = tensor("out_tiles", (extent("tiles"),), "int32")
        self._ids = tensor("ids", (extent("outputs"),), "int32")
        self.draws = tensor("draws", (self.count, field.DRAW_FIELDS), "int32")
        self.scores = tensor("scores", (self.count, self.chunks, CHUNK))
        self.noisy = tensor("noisy", (self.count, self.chunks, CHUNK))
        self.summaries = tensor("summaries", (self.count, self.chunks, GROUPS * SUMMARY))

    def output(self, column: Expr) -> Expr:
        tile, place = divide(column, TILE)
        return self._out_tiles[tile] * TILE + place

    def token(self, column: Expr) -> Expr:
        return let(self._ids[self.output(column)])


def _no_entry() -> Entry:
    return real(LOWEST), real(0), real(LOWEST)


def _beats(a: Entry, b: Entry) -> Expr:
    return tirx.any(a[0] > b[0], tirx.all(a[0] >= b[0], a[1] < b[1]))


def _better(a: Entry, b: Entry) -> Entry:
    first = let(_beats(a, b))
    return [tirx.Select(first, x, y) for x, y in zip(a, b, strict=True)]


def _held(*values: Expr) -> Array:
    registers = simt.private(len(values))
    _assign(registers, values)
    return registers


def _assign(registers: Array, values: Sequence[Expr]) -> None:
    for index, value in enumerate(values):
        registers[index] = value


def _read(registers: Array) -> list[Expr]:
    return [let(registers[index]) for index in range(registers.shape[0])]


@contextmanager
def _in_eights(group: Expr) -> Iterator[Expr]:
    """Its items. Unrolled further, they take registers that would let more blocks run at once."""
    with simt.loop(GROUP // 8) as eight, simt.unrolled(8) as turn:
        yield let((eight * 8 + turn) * GROUPS + group)


def score_chunks(dialect: Dialect) -> None:
    """(*_Inputs, lists)"""
    given = _Inputs()
    lists, draws = tensor("lists", (extent("listed"),), "int32"), given.draws

    def edit(start: Expr) -> None:
        column = let(lists[start])
        with when(tirx.all(column >= first, column < first + CHUNK)):
            words = (lists[start + word] for word in range(1, field.EDIT_FIELDS))
            scores[column - first] = sampling.edited(given.logits[row, column], *words)

    def counted_token(column: Expr) -> Expr:
        """PADDING_ID, if it is ruled out."""
        token = given.token(tirx.min(column, last))
        is_listed = let(tirx.all(token >= 0, token < 32 * mask_words))
        word = let(lists[tirx.Select(is_listed, mask + (token >> 5), 0)])
        is_allowed = tirx.any(mask_words < 1, tirx.all(is_listed, sampling.is_set(word, token)))
        return tirx.Select(tirx.all(column <= last, is_allowed), token, PADDING_ID)

    def add_noise(item: Expr, token: Expr) -> None:
        score = sampling.finite(let(scores[item]))
        score = let(tirx.Select(token > PADDING_ID, score, real(LOWEST)))
        noisy[item] = fma(temperature, gumbel(log, let(bits_as(token, "uint32")), *keys), score)
        scores[item] = tirx.Select(token >= 0, score, real(LOWEST))
        given.scores[draw, chunk, item], given.noisy[draw, chunk, item] = scores[item], noisy[item]

    def sum_up(group: Expr) -> None:
        ends, leader = _held(real(LOWEST), real(-LOWEST), real(LOWEST)), _held(*_no_entry())
        with _in_eights(group) as item:
            score, value = let(scores[item]), let(noisy[item])
            ends[0], ends[2] = tirx.max(ends[0], score), tirx.max(ends[2], value)
            with when(score > real(LOWEST)):
                ends[1] = tirx.min(ends[1], score)
                with when(value > leader[0]):
                    _assign(leader, [value, cast(first + item, "float32"), score])
        (best, worst, highest), sums = _read(ends), simt.zeros(2)
        inverted = sampling.inverse(temperature)
        with _in_eights(group) as item:
            sums[0] += sampling.weight(exp, scores[item] - best, temperature, inverted)
            sums[1] += exp(noisy[item] - highest)
        at = (draw, chunk, group * SUMMARY)
        given.summaries.store_run(*at, values=[best, worst, sums[0], highest])
        given.summaries.store_run(*at[:2], at[2] + QUAD, values=[sums[1], *_read(leader)])

    with simt.launch(given.count * given.chunks, _THREADS) as block:
        dialect.limit_registers(_THREADS, 48)
        draw, chunk = divide(block.index, given.chunks)
        row, first, last = let(draws[draw, field.SOURCE]), let(chunk * CHUNK), given.columns - 1
        temperature = let(bits_as(draws[draw, field.TEMPERATURE], "float32"))
        keys = [let(bits_as(draws[draw, field.KEY + half], "uint32")) for half in range(2)]
        mask, mask_words = let(draws[draw, field.MASK]), let(draws[draw, field.MASK_WORDS])
        scores, noisy = simt.shared(CHUNK), simt.shared(CHUNK)
        tokens = simt.private(_TURNS, dtype="int32")
        with simt.unrolled(_TURNS) as turn:  # all loads come before any store, and so overlap
            item = let(turn * _THREADS + block.thread)
            scores[item] = given.logits[row, tirx.min(first + item, last)]
            tokens[turn] = counted_token(let(first + item))
        simt.barrier()
        with simt.loop(2) as kind:  # the shared edits, and then its own
            start, count = (let(draws[draw, field.EDITS + 2 * kind + word]) for word in range(2))
            with block.spread(count) as index:
                edit(let(start + index * field.EDIT_FIELDS))
            simt.barrier()
        with simt.unrolled(_TURNS) as turn:
            add_noise(let(turn * _THREADS + block.thread), let(tokens[turn]))
        simt.barrier()
        with when(block.thread < GROUPS):
            sum_up(block.thread)


class _Row:
    """What a block can find out about one draw's scores. Every thread gets each answer."""

    def __init__(self, given: _Inputs, block: Block, temperature: Expr) -> None:
        self._given, self._block, self._sum = given, block, simt.summing(block)
        self._temperature, self._inverted = temperature, sampling.inverse(temperature)
        self._best_of = Reduction(block, _better, ("float32",) * 3)

        own = _held(real(LOWEST), real(LOWEST))
        with self._groups() as (_, (best, _, _, highest)):
            own[0], own[1] = tirx.max(own[0], best), tirx.max(own[1], highest)
        highest_of = Reduction(block, lambda a, b: [*map(tirx.max, a, b)], ("float32",) * 3)
        self.peak, self.noisy_peak, negated = highest_of(own[0], own[1], -own[0])
        self.common_score = let(-negated)  # every thread has a token that reaches it

    @contextmanager
    def _groups(self) -> Iterator[tuple[Expr, list[Expr]]]:
        """This thread's, each with the first quad of its summary."""
        with self._block.spread(self._given.chunks * GROUPS) as group:
            yield group, self._quad(group, 0)

    def _quad(self, group: Expr, which: int) -> list[Expr]:
        return self._given.summaries.run(self._block.index, 0, group * SUMMARY + which * QUAD)

    @contextmanager
    def _tokens(self, group: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Their columns and scores."""
        chunk, first = divide(group, GROUPS)
        with simt.unrolled(GROUP) as turn:
            column = let(chunk * CHUNK + first + turn * GROUPS)
            yield column, let(self._given.scores[self._block.index, 0, column])

    def _weight(self, score: Expr) -> Expr:
        return sampling.weight(exp, score - self.peak, self._temperature, self._inverted)

    def count_above(self, floor: Expr) -> Expr:
        count = simt.zeros(1)
        with self._groups() as (group, quad), when(quad[0] > floor), self._tokens(group) as token:
            count[0] += tirx.Select(token[1] > floor, real(1), real(0))
        return self._sum(count[0])[0]

    def weight_above(self, floor: Expr) -> Expr:
        total = simt.zeros(1)
        with self._groups() as (group, (best, worst, weight, _)), when(best > floor):
            with when(worst > floor):
                total[0] = fma(weight, self._weight(best), total[0])
            with when(worst <= floor), self._tokens(group) as (_, score):
                total[0] += tirx.Select(score > floor, self._weight(score), real(0))
        return self._sum(total[0])[0]

    def log_denominator(self) -> Expr:
        """Of the noisy scores' softmax, less their peak."""
        total = simt.zeros(1)
        with self._groups() as (group, (*_, highest)):
            total[0] = fma(self._quad(group, 1)[0], exp(highest - self.noisy_peak), total[0])
        return log(self._sum(total[0])[0])

    def leader(self, floor: Expr, ahead: Entry) -> Entry:
        """Of the tokens above the floor and behind that entry."""
        own = _held(*_no_entry())

        def may_lead(entry: Entry) -> Expr:
            return let(tirx.all(entry[2] > floor, _beats(ahead, entry)))

        with self._groups() as (group, (best, *_)):
            _, *first = self._quad(group, 1)
            with when(tirx.all(best > floor, _beats(first, _read(own)))):
                is_settled = may_lead(first)
                with when(is_settled):
                    _assign(own, first)
                with when(tirx.Not(is_settled)), self._tokens(group) as (column, score):
                    value = let(self._given.noisy[self._block.index, 0, column])
                    entry = [value, let(cast(column, "float32")), score]
                    with when(tirx.all(may_lead(entry), _beats(entry, _read(own)))):
                        _assign(own, entry)
        return self._best_of(*_read(own))


def draw_tokens(dialect: Dialect) -> None:
    """(*_Inputs, drawn)"""
    given = _Inputs()
    drawn, threads = tensor("drawn", (extent("words"),), "int32"), dialect.max_threads

    def integer(name: int) -> Expr:
        return let(given.draws[block.index, name])

    def top_k_floor() -> Expr:
        top_k = integer(field.TOP_K)
        start = tirx.Select(top_k <= threads, row.common_score, real(LOWEST))
        low = just_below(tirx.max(start, sampling.within_reach(row.peak, temperature)))
        bounds = _held(*(tirx.Select(top_k > 0, end, real(LOWEST)) for end in (low, row.peak)))
        return sampling.bisect(bounds.buffer, row.count_above, let(cast(top_k, "float32")))

    def weight_above(floor: Expr, is_needed: Expr) -> Expr:
        return row.weight_above(let(tirx.Select(is_needed, floor, row.peak)))

    def write(at: Expr, entry: Entry) -> None:
        column = let(cast(entry[1], "int32"))
        drawn[at + field.ID] = tirx.Select(entry[2] > real(LOWEST), given.token(column), NO_TOKEN)
        drawn[at + field.LOGPROB] = bits_as(entry[0] - row.noisy_peak - log_denominator, "int32")
        drawn[at + field.OUTPUT] = given.output(column)
        drawn[at + field.LOGIT] = bits_as(given.logits[source, column], "int32")

    with simt.launch(given.count, threads) as block:
        dialect.limit_registers(threads, 128)  # room to have a whole group's loads under way
        source, place, count = map(integer, (field.SOURCE, field.PLACE, field.COUNT))
        reals = (field.TEMPERATURE, field.TOP_P, field.SPAN)
        temperature, top_p, span = (let(bits_as(integer(name), "float32")) for name in reals)
        row = _Row(given, block, temperature)
        floor, has_top_p = _held(top_k_floor()), let(top_p < real(1))
        most_weight = let(top_p * weight_above(floor[0], has_top_p))
        span_floor, log_denominator = just_below(row.peak - span), row.log_denominator()

        ahead, found = _held(real(3e38), real(0), real(0)), simt.private(1, dtype="int32")
        found[0] = 0
        with T.While(found[0] < count):
            entry = row.leader(let(floor[0]), _read(ahead))
            is_tried = let(tirx.all(found[0] < 1, entry[2] > real(LOWEST)))
            is_weighed = let(tirx.all(is_tried, has_top_p))
            is_light = tirx.all(is_weighed, weight_above(entry[2], is_weighed) >= most_weight)
            is_cut = let(tirx.any(is_light, tirx.all(is_tried, entry[2] <= span_floor)))
            with when(is_cut):
                floor[0] = tirx.max(entry[2], span_floor)
            with when(tirx.Not(is_cut)):
                with when(block.thread < 1):
                    write(let(place + found[0] * field.TOKEN_FIELDS), entry)
                _assign(ahead, entry)
                found[0] += 1
        with when(block.thread < 1):
            asked = given.logits[source, integer(field.ASKED)]
            drawn[place + count * field.TOKEN_FIELDS] = bits_as(asked, "int32")


def follow(vocabulary: int) -> None:
    rows = extent("rows")
    drawn, places = tensor("drawn", (extent("words"),), "int32"), tensor("places", (rows,), "int32")
    tokens = tensor("tokens", (rows,), "int32")
    with simt.each(rows) as row:
        tokens[row] = tirx.min(tirx.max(drawn[places[row]], 0), vocabulary - 1)
