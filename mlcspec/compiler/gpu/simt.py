"""Blocks of threads and the arrays that they work on.

Indices are int32, and threads meet only at barriers: nothing depends on a subgroup's size.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import Any

from tvm import sym, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from mlcspec.compiler.tir import Buffer, Expr, cast, let, when

QUAD = 4  # words in the widest load


def extent(name: str) -> Expr:
    """A size that each call reads from its arguments' shapes."""
    return tirx.Var(name, "int32")


def integer(value: Expr) -> Expr:
    return tirx.const(value, "int32") if isinstance(value, int) else value


def divide(index: Expr, size: Expr) -> tuple[Expr, Expr]:
    """divmod, for an index that is not negative."""
    index = let(integer(index))
    if isinstance(size, int) and size.bit_count() == 1:  # the device's compiler would allow a sign
        return let(index >> (size.bit_length() - 1)), let(index & (size - 1))
    return let(tirx.truncdiv(index, size)), let(tirx.truncmod(index, size))


def pieces(total: Expr, size: int) -> Expr:
    return let(tirx.truncdiv(integer(total) + (size - 1), size))


@dataclass(frozen=True)
class Array:
    """Indices are flattened here, so one may run on past the end of its axis."""

    buffer: Buffer
    shape: Sequence[Expr]

    def _offset(self, index: Any) -> Expr:
        offset, *rest = index if isinstance(index, tuple) else (index,)
        for size, position in zip(self.shape[1:], rest, strict=True):
            offset = offset * size + position
        return integer(offset)

    @property
    def flat(self) -> "Array":
        return Array(self.buffer, (_volume(self.shape),))

    def _words(self) -> Buffer:
        if len(self.buffer.shape) == 1:
            return self.buffer
        return T.decl_buffer((_volume(self.shape),), self.buffer.dtype, data=self.buffer.data)

    def __getitem__(self, index: Any) -> Expr:
        return tirx.BufferLoad(self._words(), [self._offset(index)])

    def __setitem__(self, index: Any, value: Expr) -> None:
        if isinstance(value, int | float):
            value = tirx.const(value, self.buffer.dtype)
        T.buffer_store(self._words(), value, [self._offset(index)])

    def run(self, *index: Expr, words: int = QUAD) -> list[Expr]:
        """Neighbouring words in one load. The index is a multiple of their number."""
        if words == 1:
            return [let(self[index])]
        loaded = tirx.BufferLoad(self._words(), [self._ramp(index, words)])
        # TVM's WGSL generator fails on a `let` of an integer vector.
        vector = private(1, dtype=f"{self.buffer.dtype}x{words}")
        vector[0] = loaded
        return [tirx.Shuffle([vector[0]], [integer(lane)]) for lane in range(words)]

    def store_run(self, *index: Expr, values: Sequence[Expr]) -> None:
        """The converse of `run`."""
        words, lanes = len(values), private(len(values), dtype=str(self.buffer.dtype))
        for lane, value in enumerate(values):
            lanes[lane] = value
        vector = private(1, dtype=f"{self.buffer.dtype}x{words}")
        vector[0] = tirx.BufferLoad(lanes.buffer, [tirx.Ramp(integer(0), 1, words)])
        T.buffer_store(self._words(), vector[0], [self._ramp(index, words)])

    def _ramp(self, index: Any, words: int) -> Expr:
        # Kept outside the shift, a constant costs the device no instruction.
        offset, constant = sym.Analyzer().simplify(self._offset(index)), 0
        if isinstance(offset, tirx.Add) and isinstance(offset.b, tirx.IntImm):
            constant = offset.b.value // words * words
            offset = offset.a + (offset.b.value - constant)
        # TVM moves word by word unless it sees a plain multiple.
        return tirx.Ramp(let(offset >> (words.bit_length() - 1)) * words + constant, 1, words)

    def address(self, *index: Expr) -> Expr:
        return tirx.address_of(self[index])


def _volume(shape: Sequence[Expr]) -> Expr:
    return integer(reduce(lambda a, b: a * b, shape))


def tensor(name: str, shape: Sequence[Expr], dtype: str = "float32") -> Array:
    """The kernel's next argument."""
    return Array(T.arg(name, T.buffer([integer(size) for size in shape], dtype)), shape)


def scalar(name: str) -> Expr:
    """The kernel's next argument, an integer."""
    return let(cast(T.arg(name, tirx.Var(name, "int64")), "int32"))


def private(*shape: int, dtype: str = "float32") -> Array:
    """Registers, so long as only constants and `unrolled` loops index them."""
    return Array(T.alloc_buffer((_volume(shape),), dtype, scope="local"), shape)


def zeros(*shape: int) -> Array:
    registers = private(*shape)
    with unrolled(math.prod(shape)) as index:
        registers.flat[index] = 0.0
    return registers


def variable(start: Expr) -> Array:
    """An integer that can change, at index 0."""
    register = private(1, dtype="int32")
    register[0] = start
    return register


def assign(variables: Sequence[Array], values: Sequence[Expr]) -> None:
    _assign(variables, 0, values)


def shared(*shape: int, dtype: str = "float32") -> Array:
    scope = "shared.dyn" if 4 * math.prod(shape) > 48 << 10 else "shared"  # CUDA must be asked
    return Array(T.alloc_buffer((_volume(shape),), dtype, scope=scope), shape)


def loop(count: Expr) -> Any:
    return T.serial(integer(count))


@contextmanager
def unrolled(count: int) -> Iterator[Expr]:
    """The device's compiler unrolls it, so the source stays short. opencl.cc goes by the name."""
    with T.unroll(integer(count)) as index:
        yield IRBuilder.name("unrolled", index)


def barrier() -> None:
    """Every thread of the block must reach it: never put one under a condition."""
    T.evaluate(tirx.op.tvm_storage_sync("shared"))


@dataclass(frozen=True)
class Block:
    index: Expr
    thread: Expr
    threads: int

    @contextmanager
    def spread(self, count: Expr) -> Iterator[Expr]:
        """The items below `count`, dealt to the threads in turn."""
        few = isinstance(count, int) and count <= 4 * self.threads
        turns = unrolled(-(-count // self.threads)) if few else loop(pieces(count, self.threads))
        with turns as turn:
            item = let(turn * self.threads + self.thread)
            with when(item < count):
                yield item


@contextmanager
def launch(blocks: Expr, threads: int) -> Iterator[Block]:
    with (
        T.launch_thread("blockIdx.x", integer(blocks)) as index,
        T.launch_thread("threadIdx.x", integer(threads)) as thread,
    ):
        yield Block(index, thread, threads)


def grid_line(lines: Expr) -> Any:
    """Around a `launch`, repeats its blocks up to 65,535 times."""
    return T.launch_thread("blockIdx.y", integer(lines))


@contextmanager
def each(count: Expr, threads: int = 128) -> Iterator[Expr]:
    """A thread for each item."""
    count = let(count)
    with launch(pieces(count, threads), threads) as block:
        item = let(block.index * threads + block.thread)
        with when(item < count):
            yield item


Combine = Callable[[Sequence[Expr], Sequence[Expr]], Sequence[Expr]]


class Reduction:
    """Combines a tuple from each thread of a block, in a fixed order, and tells them all."""

    def __init__(self, block: Block, combine: Combine, dtypes: Sequence[str]) -> None:
        self.block, self.combine = block, combine
        self.leaders = 8 if block.threads % 8 == 0 else 1
        self.of_threads = [shared(block.threads, dtype=dtype) for dtype in dtypes]
        self.of_leaders = [shared(self.leaders, dtype=dtype) for dtype in dtypes]
        self.held = [private(1, dtype=dtype) for dtype in dtypes]

    def __call__(self, *values: Expr) -> list[Expr]:
        thread = self.block.thread
        _assign(self.of_threads, thread, values)
        barrier()
        with when(thread < self.leaders):
            count = self.block.threads // self.leaders
            folded = self._fold(self.of_threads, thread, self.leaders, count)
            _assign(self.of_leaders, thread, folded)
        barrier()
        return self._fold(self.of_leaders, 0, 1, self.leaders)

    def _fold(self, arrays: Sequence[Array], first: Expr, step: int, count: int) -> list[Expr]:
        _assign(self.held, 0, [array[first] for array in arrays])
        with loop(count - 1) as i:
            others = [let(array[first + (i + 1) * step]) for array in arrays]
            _assign(self.held, 0, self.combine([let(held[0]) for held in self.held], others))
        return [let(held[0]) for held in self.held]


def _assign(arrays: Sequence[Array], index: Expr, values: Sequence[Expr]) -> None:
    for array, value in zip(arrays, values, strict=True):
        array[index] = value


def summing(block: Block) -> Reduction:
    return Reduction(block, lambda a, b: [a[0] + b[0]], ("float32",))
