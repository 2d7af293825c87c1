"""Sampling, with a task for each draw: see compiler/sampling.py.

Each output tile's best score is kept, so a pass over the scores above a floor skips most tiles.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from tvm import tirx
from tvm.tirx.script import builder as T

from mlcspec.artifact import sampling as field
from mlcspec.artifact.layout import PADDING_ID, TILE
from mlcspec.artifact.library import MAX_RANKED, NO_TOKEN
from mlcspec.compiler import sampling
from mlcspec.compiler.cpu import vector as v
from mlcspec.compiler.cpu.vector import LANES, load, loop, splat, store
from mlcspec.compiler.formulas import gumbel
from mlcspec.compiler.sampling import LOWEST, just_below
from mlcspec.compiler.tir import Buffer, Expr, argument, bits_as, cast, i64, let, like, size, when


def _cell(value: Expr) -> Buffer:
    """A variable."""
    cell = v.scratch(LANES, str(value.ty.dtype).split("x")[0])
    store(cell, [0], value)
    return cell


class _Row:
    """The kernel's arguments, and then one draw's scores."""

    def __init__(self) -> None:
        columns, self._tiles, self.count = size("columns"), size("tiles"), size("count")
        self._logits = argument("logits", (size("rows"), columns))
        self._out_tiles = argument("out_tiles", (self._tiles,), "int32")
        self._ids = argument("ids", (size("outputs"),), "int32")
        self._draws = argument("draws", (self.count, field.DRAW_FIELDS), "int32")
        self._scores = argument("scores", (self.count, columns))
        self._peaks = argument("peaks", (self.count, self._tiles))
        self._lists = argument("lists", (size("listed"),), "int32")

    def score(self, draw: Expr) -> None:
        self._draw = draw
        self._source, self.temperature = self.integer(field.SOURCE), self.real(field.TEMPERATURE)
        self._inverted = sampling.inverse(self.temperature)
        self._copy()
        self._mask()
        self._edit()
        peak = _cell(splat(LOWEST, 1))
        with loop(self._tiles) as tile:
            halves = (self.scores(tile * TILE + start) for start in range(0, TILE, LANES))
            store(self._peaks, [draw, tile], best := v.lane_max(tirx.Max(*halves)))
            store(peak, [0], tirx.Max(load(peak, [0]), best))
        self.peak = let(load(peak, [0]))

    def integer(self, name: Expr) -> Expr:
        return let(load(self._draws, [self._draw, name]))

    def real(self, name: int) -> Expr:
        return let(bits_as(self.integer(name), "float32"))

    def logits(self, column: Expr, lanes: int = LANES) -> Expr:
        return let(load(self._logits, [self._source, column], lanes))

    def scores(self, column: Expr, lanes: int = LANES) -> Expr:
        return let(load(self._scores, [self._draw, column], lanes))

    def output(self, column: Expr) -> Expr:
        return i64(load(self._out_tiles, [column >> 5])) * TILE + (column & (TILE - 1))

    def tokens(self, column: Expr, lanes: int = LANES) -> Expr:
        return let(load(self._ids, [self.output(column)], lanes))

    def _copy(self) -> None:
        # A cut must not count the columns of NO_TOKEN, and log-probabilities must.
        last_left_out = let(tirx.Select(self.temperature > 0, NO_TOKEN, PADDING_ID))
        with loop(self._tiles * (TILE // LANES)) as vector:
            counts = self.tokens(column := let(vector * LANES)) > splat(last_left_out)
            scores = tirx.Select(counts, sampling.finite(self.logits(column)), splat(LOWEST))
            store(self._scores, [self._draw, column], scores)

    def _mask(self) -> None:
        mask, words = self.integer(field.MASK), self.integer(field.MASK_WORDS)
        with when(words > 0), loop(self._tiles * TILE) as column:
            token = self.tokens(column, 1)
            is_listed = let(tirx.all(token >= 0, token < 32 * words))
            word = load(self._lists, [mask + tirx.Select(is_listed, token >> 5, 0)])
            is_allowed = tirx.all(is_listed, sampling.is_set(word, token))
            score = tirx.Select(is_allowed, self.scores(column, 1), splat(LOWEST, 1))
            store(self._scores, [self._draw, column], score)

    def _edit(self) -> None:
        with loop(2) as kind:  # the shared edits, and then its own
            start, count = (self.integer(field.EDITS + 2 * kind + word) for word in range(2))
            with loop(count) as index:
                at = let(i64(start) + index * field.EDIT_FIELDS)
                column, *words = (load(self._lists, [at + n]) for n in range(field.EDIT_FIELDS))
                with when(self.scores(column, 1) > LOWEST):
                    score = sampling.edited(self.logits(column, 1), *words)
                    store(self._scores, [self._draw, column], sampling.finite(score))

    @contextmanager
    def above(self, floor: Expr, goes_on: Expr = True) -> Iterator[tuple[Expr, Expr]]:
        """The first column of each vector that may have a score above it, and its scores."""
        tile = _cell(i64(0))
        with T.While(tirx.all(load(tile, [0]) < self._tiles, goes_on)):
            here = let(load(tile, [0]))
            store(tile, [0], here + 1)
            with when(load(self._peaks, [self._draw, here]) > floor), loop(TILE // LANES) as half:
                column = let(here * TILE + half * LANES)
                yield column, self.scores(column)

    def count_above(self, floor: Expr, enough: Expr) -> Expr:
        count = _cell(splat(0, 1))
        with self.above(floor, load(count, [0]) <= enough) as (_, scores):
            more = v.llvm("int32", "vector.reduce.add", cast(scores > splat(floor), "int32"))
            store(count, [0], load(count, [0]) + more)
        return let(load(count, [0]))

    def weight_above(self, floor: Expr) -> Expr:
        total = _cell(splat(0.0))
        with self.above(floor) as (_, scores):
            vectors = map(splat, (self.temperature, self._inverted))
            weights = sampling.weight(v.exp, scores - splat(self.peak), *vectors)
            counted = tirx.Select(scores > splat(floor), weights, splat(0.0))
            store(total, [0], load(total, [0], LANES) + counted)
        return v.lane_sum(load(total, [0], LANES))


class _Ranking:
    """The best tokens under the noise. Entry 0 is a sentinel that beats everything."""

    def __init__(self, row: _Row, count: Expr) -> None:
        self._row, self._count = row, count
        self._best, self._columns = v.scratch(MAX_RANKED + 1), v.scratch(MAX_RANKED + 1, "int32")
        self._total, self._peak = v.scratch(LANES), v.scratch(1)  # of the softmax

    def fill(self, floor: Expr) -> None:
        row, best, total, peak = self._row, self._best, self._total, self._peak
        store(best, [0], splat(LOWEST, MAX_RANKED + 1))
        store(best, [0], splat(float("inf"), 1))
        store(self._columns, [0], splat(0, MAX_RANKED + 1))
        store(total, [0], splat(0.0))
        store(peak, [0], splat(LOWEST, 1))
        keys = [splat(let(bits_as(row.integer(field.KEY + half), "uint32"))) for half in range(2)]

        with row.above(floor) as (column, scores):
            lanes = _cell(tirx.Select(scores > splat(floor), scores, splat(LOWEST)))
            with when(row.temperature > 0):
                noise = gumbel(v.log, bits_as(row.tokens(column), "uint32"), *keys)
                store(lanes, [0], v.fma(splat(row.temperature), noise, load(lanes, [0], LANES)))
            noisy = let(load(lanes, [0], LANES))

            # The peak is at least the last ranked score, so most vectors skip both updates.
            beats = cast(noisy > splat(load(best, [self._count])), "int32")
            with when(v.llvm("int32", "vector.reduce.or", beats) != 0):
                old_peak = let(load(peak, [0]))
                store(peak, [0], tirx.max(old_peak, v.lane_max(noisy)))
                shrink = v.exp(splat(old_peak - load(peak, [0])))
                store(total, [0], load(total, [0], LANES) * shrink)
                with loop(LANES) as lane, when(row.tokens(column + lane, 1) >= 0):
                    self._insert(let(load(lanes, [lane])), cast(column + lane, "int32"))
            store(total, [0], load(total, [0], LANES) + v.exp(noisy - splat(load(peak, [0]))))

    def _insert(self, noisy: Expr, column: Expr) -> None:
        """An equal score stays behind the earlier one."""
        best, columns, count = self._best, self._columns, i64(self._count)
        is_ranked = noisy > load(best, [count])
        with when(is_ranked), loop(count) as i, when(noisy > load(best, [at := count - i])):
            moves_up = let(noisy > load(best, [at - 1]))
            store(best, [at], tirx.Select(moves_up, load(best, [at - 1]), noisy))
            store(columns, [at], tirx.Select(moves_up, load(columns, [at - 1]), column))

    def entry(self, rank: Expr) -> tuple[Expr, Expr]:
        """Whether there is one, and its column."""
        return load(self._best, [rank + 1]) > LOWEST, i64(load(self._columns, [rank + 1]))

    def logprob(self, rank: Expr) -> Expr:
        log_total = v.log(v.lane_sum(load(self._total, [0], LANES)))
        return load(self._best, [rank + 1]) - load(self._peak, [0]) - log_total


def sample() -> None:
    """(logits, out_tiles, ids, draws, scores, their tiles' peaks, lists, drawn)"""
    row = _Row()
    drawn = argument("drawn", (size("words"),), "int32")

    def top_k_floor() -> Expr:
        top_k, bounds = row.integer(field.TOP_K), v.scratch(2)
        low = just_below(sampling.within_reach(row.peak, row.temperature))
        store(bounds, [0], low := tirx.Select(row.temperature > 0, low, like(low, LOWEST)))
        store(bounds, [1], tirx.Select(top_k > 0, row.peak, low))
        return sampling.bisect(bounds, lambda floor: row.count_above(floor, top_k), top_k)

    def weight_above(floor: Expr) -> Expr:
        return row.weight_above(let(tirx.Select(top_p < 1, floor, row.peak)))

    with v.parallel(row.count) as draw:
        row.score(draw)
        place, count = i64(row.integer(field.PLACE)), row.integer(field.COUNT)
        top_p, span_floor = row.real(field.TOP_P), just_below(row.peak - row.real(field.SPAN))
        floor, is_cut = _cell(top_k_floor()), _cell(splat(1, 1))
        most_weight, ranking = let(top_p * weight_above(load(floor, [0]))), _Ranking(row, count)
        with T.While(load(is_cut, [0]) > 0):
            ranking.fill(let(load(floor, [0])))
            is_found, column = ranking.entry(0)
            score = row.scores(column, 1)
            is_light = tirx.all(top_p < 1, weight_above(score) >= most_weight)
            fails = tirx.all(is_found, tirx.any(is_light, score <= span_floor))
            store(is_cut, [0], cast(fails, "int32"))
            store(floor, [0], tirx.Max(score, span_floor))

        with loop(count) as rank:
            (is_found, column), at = ranking.entry(rank), place + rank * field.TOKEN_FIELDS
            store(drawn, [at + field.ID], tirx.Select(is_found, row.tokens(column, 1), NO_TOKEN))
            store(drawn, [at + field.LOGPROB], bits_as(ranking.logprob(rank), "int32"))
            store(drawn, [at + field.OUTPUT], cast(row.output(column), "int32"))
            store(drawn, [at + field.LOGIT], bits_as(row.logits(column, 1), "int32"))
        asked = row.logits(row.integer(field.ASKED), 1)
        store(drawn, [place + i64(count) * field.TOKEN_FIELDS], bits_as(asked, "int32"))


def follow(vocabulary: int) -> None:
    rows = size("rows")
    drawn, places = (
        argument("drawn", (size("words"),), "int32"),
        argument("places", (rows,), "int32"),
    )
    tokens = argument("tokens", (rows,), "int32")
    with loop(rows) as row:
        token = load(drawn, [load(places, [row])])
        store(tokens, [row], tirx.min(tirx.max(token, 0), vocabulary - 1))
