"""Matrix products, straight from the stored tiles.

A block takes a panel (or a gate and an up panel) and a tile of rows. Eight threads span a panel,
four outputs each, so that their 16-byte loads join into whole lines. The inputs are dealt to
`splits` such teams, whose sums then meet in shared memory. `splits` follows from the matrix's
shape alone, so the tile of rows changes how often weights are read, and never a bit of a result.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from tvm import tirx

from mlcspec.artifact.layout import TILE, Quantization
from mlcspec.compiler.formulas import ACTIVATIONS
from mlcspec.compiler.gpu import simt
from mlcspec.compiler.gpu.dialect import Dialect, exp, fma
from mlcspec.compiler.gpu.records import OFFSET, Records
from mlcspec.compiler.gpu.simt import QUAD, Array, Block, divide, extent, tensor, unrolled
from mlcspec.compiler.tir import Expr, bits_as, cast, let, when

TEAM = TILE // QUAD
FEW_PANELS = 256  # about a block for each multiprocessor, so each must keep more loads in flight


@dataclass(frozen=True)
class Product:
    dialect: Dialect
    weights: Quantization
    panels: int
    groups: int
    abreast: int = 1  # panels in a block

    @property
    def inputs(self) -> Records:
        return Records.read_by(self.dialect, self.weights, self.groups)

    @property
    def stride(self) -> int:
        """Inputs that a thread takes at a time: 64 bytes of floats, or a group of codes."""
        return 128 // self.weights.bits if self.weights.float_type else TILE

    @property
    def strides(self) -> int:
        return self.groups * TILE // self.stride

    @property
    def splits(self) -> int:
        threads = self.dialect.max_threads if self.panels <= FEW_PANELS else 256
        most = min(threads // (TEAM * self.abreast), self.strides // 2)
        return 1 << max(1, most.bit_length() - 1)

    def tiles_argument(self) -> tuple[Array, Expr]:
        """A part of the matrix, and the first panel in it."""
        tiles = tensor("tiles", (extent("held"), self.groups, self.weights.tile_words), "int32")
        return tiles, simt.scalar("first_panel")


@dataclass(frozen=True)
class Task:
    """One block's share of a product."""

    product: Product
    block: Block
    index: Expr  # among the panels, or the pairs of them
    tile: int
    first_row: Expr
    rows: Expr

    def sweep(
        self, records: Array, tiles: Array, panel: Expr, wanted: Expr = True
    ) -> Callable[..., Expr]:
        """Multiply, and return a function that adds up the output at (row, column)."""
        product, splits = self.product, self.product.splits
        split, lane = divide(self.block.thread, TEAM * product.abreast)
        side, member = divide(lane, TEAM)
        sums = simt.private(self.tile, QUAD)
        with unrolled(self.tile * QUAD) as i:
            sums[0, i] = 0.0

        # Each turn starts its loads, then works on the previous turn's while they are under way.
        scale_words = 0 if product.weights.float_type else QUAD // 2
        words = product.stride * product.weights.bits // 8 + scale_words
        coming = simt.private(words, dtype="int32")
        for i in range(words):
            coming[i] = 0
        turns = -(-product.strides // splits) + 1
        with simt.loop(turns if wanted is True else let(tirx.Select(wanted, turns, 0))) as turn:
            held, stride = [let(coming[i]) for i in range(words)], let(turn * splits + split)
            with when(stride < product.strides):
                for i, word in enumerate(self._load(tiles, panel + side, stride, member)):
                    coming[i] = word
            with when(tirx.all(turn > 0, stride - splits < product.strides)):
                add = self._add_floats if product.weights.float_type else self._add_codes
                add(records, held, let(stride - splits), sums)
        return self._meet(sums, split, lane)

    def _load(self, tiles: Array, panel: Expr, stride: Expr, member: Expr) -> list[Expr]:
        product, bits = self.product, self.product.weights.bits
        if product.weights.float_type:
            width = QUAD * bits // 32
            at = let(stride * (product.stride * bits) + member * width)
            runs = [tiles.run(panel, 0, at + j * bits, words=width) for j in range(product.stride)]
        else:
            runs = [tiles.run(panel, stride, j * TILE + member * QUAD) for j in range(bits)]
            runs.append(tiles.run(panel, stride, bits * TILE + member * 2, words=2))
        return [word for run in runs for word in run]

    @contextmanager
    def _each_row(self) -> Iterator[tuple[Expr, Expr]]:
        """(place in the tile, row). Repeating the last row spares a branch between the loads."""
        branches = len(self.product.dialect.row_tiles) == 1
        with unrolled(self.tile) as r, when(r < self.rows) if branches else nullcontext():
            yield r, let(self.first_row + tirx.min(r, self.rows - 1))

    def _add_codes(self, records: Array, held: list[Expr], group: Expr, sums: Array) -> None:
        dialect, bits = self.product.dialect, self.product.weights.bits
        scales = [scale for word in held[-2:] for scale in dialect.widen(word)]
        by_output = [held[output:-2:QUAD] for output in range(QUAD)]
        if bits == 4:
            codes = [[let((w >> s) & 0x0F0F0F0F) for w in own for s in (0, 4)] for own in by_output]
        else:  # flipping a byte's top bit takes 128 from it
            codes = [[let(w ^ (0x80808080 - (1 << 32))) for w in own] for own in by_output]
        at = let(group * self.product.inputs.words)
        with self._each_row() as (r, row):
            inputs = [*records.run(row, at), *records.run(row, at + QUAD)]
            offset, scale = records.run(row, at + OFFSET, words=2)
            start = offset if bits == 4 else simt.integer(0)
            scale = let(bits_as(scale, "float32"))
            for output in range(QUAD):
                dot = dialect.dot(codes[output], inputs, start)
                sums[r, output] = fma(dot, scales[output] * scale, sums[r, output])

    def _add_floats(self, records: Array, held: list[Expr], stride: Expr, sums: Array) -> None:
        product, kind = self.product, self.product.weights.float_type
        if product.weights.bits == 32:
            weights = [let(bits_as(word, "float32")) for word in held]
        else:
            weights = [w for word in held for w in product.dialect.widen(word, str(kind))]
        with self._each_row() as (r, row):
            starts = range(0, product.stride, QUAD)
            inputs = [x for j in starts for x in records.run(row, stride * product.stride + j)]
            for output in range(QUAD):
                total = sums[r, output]
                for weight, x in zip(weights[output::QUAD], inputs, strict=True):
                    total = fma(weight, x, total)
                sums[r, output] = total

    def _meet(self, sums: Array, split: Expr, lane: Expr) -> Callable[..., Expr]:
        """The upper half of the teams go first, which halves the shared memory."""
        half = self.product.splits // 2
        met = simt.shared(half, self.tile, self.product.abreast * TILE)
        for upper in (True, False):
            with when(split >= half if upper else split < half), self._each_row() as (r, _):
                for output in range(QUAD):
                    at = (split - half if upper else split, r, lane * QUAD + output)
                    met[at] = sums[r, output] if upper else met[at] + sums[r, output]
            simt.barrier()

        def total(r: Expr, column: Expr) -> Expr:
            running = simt.private(1)
            running[0] = 0.0
            with unrolled(half) as team:
                running[0] = running[0] + met[team, r, column]
            return let(running[0])

        return total


def _for_each_task(product: Product, rows: Expr, count: Expr, work: Callable[[Task], None]) -> None:
    """Launch the smallest tile that holds the rows. Blocks that read one panel are neighbours."""
    sizes = product.dialect.row_tiles
    for smaller, tile in zip((0, *sizes), sizes, strict=False):
        with when(rows > smaller if tile == sizes[-1] else tirx.all(rows > smaller, rows <= tile)):
            row_tiles, threads = simt.pieces(rows, tile), TEAM * product.abreast * product.splits
            with simt.grid_line(count) as index, simt.launch(row_tiles, threads) as block:
                first = let(block.index * tile)
                work(Task(product, block, index, tile, first, let(tirx.min(rows - first, tile))))


def matmul(product: Product, biased: bool, with_residual: bool, listed: bool) -> None:
    """(records, tiles, first panel, [bias], [residual], [panels], y)"""
    rows, columns = extent("rows"), extent("columns")
    records = product.inputs.argument("records", rows)
    tiles, first_panel = product.tiles_argument()
    bias = tensor("bias", (columns,)) if biased else None
    residual = tensor("residual", (rows, columns)) if with_residual else None
    panels = tensor("panels", (extent("listed"),), "int32") if listed else None
    y = tensor("y", (rows, columns))

    def work(task: Task) -> None:
        panel, place, here = task.index, task.index + first_panel, True
        if panels:  # other launches have the other parts
            panel, place = let(panels[task.index] - first_panel), task.index
            here = tirx.all(panel >= 0, panel < tiles.shape[0])
        total = task.sweep(records, tiles, panel, here)
        with task.block.spread(task.rows * TILE) as item, when(here) if panels else nullcontext():
            r, output = divide(item, TILE)
            value, at = total(r, output), (task.first_row + r, place * TILE + output)
            value = value + bias[at[1]] if bias else value
            y[at] = value + residual[at] if residual else value

    _for_each_task(product, rows, (panels or tiles).shape[0], work)


def gated_matmul(product: Product, activation: str) -> None:
    """(records, tiles, first panel, next records). Two panels make a group of the next product."""
    rows, form = (
        extent("rows"),
        Records.read_by(product.dialect, product.weights, product.panels // 2),
    )
    records = product.inputs.argument("records", rows)
    tiles, first_panel = product.tiles_argument()
    out = form.argument("gated", rows)

    def work(task: Task) -> None:
        total = task.sweep(records, tiles, task.index * 2)
        gated = simt.shared(task.tile, TILE + 1)  # the odd word keeps rows in different banks
        with task.block.spread(task.rows * TILE) as item:
            r, output = divide(item, TILE)
            gated[r, output] = ACTIVATIONS[activation](exp, total(r, output)) * total(
                r, TILE + output
            )
        simt.barrier()
        r, group = task.block.thread, task.index + (first_panel >> 1)
        with when(r < task.rows):
            form.store(
                out, task.first_row + r, group, lambda j: [gated[r, j + i] for i in range(QUAD)]
            )

    _for_each_task(product, rows, tiles.shape[0] >> 1, work)


def embed(product: Product) -> None:
    """(tokens, tiles, first panel, y): a token's weights are one output of a panel."""
    rows, width, kind = extent("rows"), product.groups * TILE, product.weights
    tokens = tensor("tokens", (rows,), "int32")
    tiles, first_panel = product.tiles_argument()
    y = tensor("y", (rows, width))

    def half(start: Expr, dtype: str) -> Expr:
        low, high = product.dialect.widen(let(tiles[panel, group, start + (output >> 1)]), dtype)
        return tirx.Select((output & 1) > 0, high, low)

    with simt.each(rows * width) as item:
        row, column = divide(item, width)
        token = let(tokens[row] - first_panel * TILE)
        with when(tirx.all(token >= 0, token < tiles.shape[0] * TILE)):
            (panel, output), (group, j) = divide(token, TILE), divide(column, TILE)
            if kind.bits == 32:
                y[row, column] = bits_as(tiles[panel, group, j * TILE + output], "float32")
            elif kind.float_type:
                y[row, column] = half(j * (TILE // 2), kind.float_type)
            else:
                line, place = divide(j, 32 // kind.bits)
                shift = (place & 3) * 8 + (place & 4)
                code = (tiles[panel, group, line * TILE + output] >> shift) & ((1 << kind.bits) - 1)
                scale = half(kind.bits * TILE, "float16")
                y[row, column] = cast(code - kind.zero_code, "float32") * scale
