"""Vector loads, loops and maths for TVM's LLVM back end."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import tvm
from tvm import tirx
from tvm.tirx.script import builder as T

from mlcspec.compiler.formulas import LOG2_E
from mlcspec.compiler.tir import Buffer, Expr, bits_as, cast, i64, lanes_of, let, like

LANES = 16  # of most float sums whose order matters; LLVM splits them for narrower registers
LOWEST = -1e30
ROUNDER = 1.5 * 2**23  # added to a float, it leaves the nearest integer in the low bits


def _index(index: Sequence[Expr], lanes: int) -> list[Expr]:
    *outer, last = map(i64, index)
    return [*outer, tirx.Ramp(last, i64(1), lanes) if lanes > 1 else last]


def load(buffer: Buffer, index: Sequence[Expr], lanes: int = 1) -> Expr:
    return tirx.BufferLoad(buffer, _index(index, lanes))


def store(buffer: Buffer, index: Sequence[Expr], value: Expr) -> None:
    T.buffer_store(buffer, value, _index(index, lanes_of(value)))


def splat(value: Expr, lanes: int = LANES) -> Expr:
    if isinstance(value, int | float):
        value = tirx.const(value, "int32" if isinstance(value, int) else "float32")
    return tirx.Broadcast(value, lanes) if lanes > 1 else value


def pick(vectors: Sequence[Expr], lanes: Iterable[int]) -> Expr:
    """These lanes of the vectors laid end to end."""
    return tirx.Shuffle(vectors, [tirx.const(lane, "int32") for lane in lanes])


def fenced(vector: Expr) -> Expr:
    """Hidden from LLVM, which would otherwise merge cheap shuffles into slow ones."""
    dtype = str(vector.ty.dtype)
    words = vector.ty.dtype.bits * lanes_of(vector) // 32
    floats = tirx.reinterpret(f"float32x{words}" if words > 1 else "float32", vector)
    return opaque(tirx.reinterpret(dtype, unary("arithmetic.fence", floats)))


def as_parts(element: str, count: int, words: Expr) -> Expr:
    """Each word's bits as `count` narrower numbers."""
    return tirx.reinterpret(f"{element}x{count * lanes_of(words)}", words)


def scratch(length: int, dtype: str = "float32") -> Buffer:
    # Without the annotation this is a heap call, and LLVM cannot keep it in registers.
    on_stack = {"disable_lower_builtin": True}
    if length <= 2 * LANES:
        return T.alloc_buffer((i64(length),), dtype, scope="local", annotations=on_stack)
    # TVM aligns scalars to 16 bytes, and then most vectors would lie across two cache lines.
    shape = (i64(-(-length // LANES)),)
    lines = T.alloc_buffer(shape, f"{dtype}x{LANES}", scope="local", annotations=on_stack)
    return T.decl_buffer((i64(length),), dtype, data=lines.data, scope="local")


def opaque(value: Expr) -> Expr:
    """`let`, hidden from TVM (but not LLVM), whose analysis is exponential in a chain of them."""
    cell = scratch(lanes_of(value), str(value.ty.dtype).split("x")[0])
    store(cell, [0], value)
    return let(load(cell, [0], lanes_of(value)))


class Variable:
    """An integer that the kernel changes."""

    def __init__(self, value: Expr) -> None:
        self._cell = scratch(1, "int64")
        self.set(value)

    def get(self) -> Expr:
        return opaque(load(self._cell, [0]))

    def set(self, value: Expr) -> None:
        store(self._cell, [0], i64(value))


def loop(extent: Expr) -> Any:
    return T.serial(i64(extent))


def rolled_loop(extent: Expr) -> Any:
    """LLVM cannot see its step, and so leaves it as it is written.

    Unrolled, a loop takes longer to compile, and its loads might all be hoisted and then spilled.
    """
    if isinstance(extent, int) and extent == 1:
        return loop(extent)
    return T.serial(i64(0), i64(extent), step=i64(fenced(splat(1, 1))))


@contextmanager
def parallel(extent: Expr) -> Iterator[Expr]:
    T.evaluate(tirx.call_extern("void", "mlcspec_announce", i64(extent).astype("int32")))
    with T.parallel(i64(extent)) as task:
        yield task


def thread_count() -> Expr:
    """That parallel loops run on. It may decide how work is cut, but never the order of a sum."""
    return let(i64(tirx.call_extern("int32", "mlcspec_threads")))


def announce_weights(tiles: Buffer) -> None:
    """To pool.cc, before a parallel loop whose tasks read them in order."""
    start, words = load(tiles, [0] * len(tiles.shape)), math.prod(map(int, tiles.shape))
    T.evaluate(tirx.call_extern("void", "mlcspec_reads", tirx.address_of(start), i64(4 * words)))


@contextmanager
def each_row(rows: Expr, rows_per_task: int = 4) -> Iterator[Expr]:
    """For light work: a few rows are not worth waking another thread, unless many are waiting."""
    step = opaque(tirx.min(tirx.ceildiv(rows * 2, thread_count()), rows_per_task))
    with parallel(tirx.ceildiv(rows, step)) as task:
        first = task * step
        with loop(tirx.min(rows - first, step)) as offset:
            yield first + offset


def llvm(dtype: str, name: str, *args: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(dtype, "llvm." + name, *args)


def unary(name: str, x: Expr) -> Expr:
    return llvm(str(x.ty.dtype), name, x)


def prefetch(element: Expr, byte_offset: int = 0) -> None:
    address = tirx.handle_add_byte_offset(tirx.address_of(element), byte_offset)
    flags = (tirx.const(value, "int32") for value in (0, 2, 1))  # read, into L2, data
    T.evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", address, *flags))


def _baseline_x86() -> bool:
    """Such a CPU would call library routines for fused multiply-adds and for float16."""
    return bool(tvm.target.Target.current().attrs.get("mcpu") == "x86-64-v2")


def fma(a: Expr, b: Expr, c: Expr) -> Expr:
    # Explicit, so that the compiler never chooses where to round.
    return a * b + c if _baseline_x86() else llvm(str(c.ty.dtype), "fma", a, b, c)


def load_halves(words: Buffer, index: Sequence[Expr], lanes: int, dtype: str = "float16") -> Expr:
    """`lanes` finite 16-bit floats from a buffer of int32 pairs, as float32."""
    pairs = load(words, index, lanes // 2)
    if dtype == "float16" and not _baseline_x86():
        return cast(tirx.reinterpret(f"float16x{lanes}", pairs), "float32")
    bits = let(cast(tirx.reinterpret(f"uint16x{lanes}", pairs), "int32"))
    if dtype == "bfloat16":
        return bits_as(bits << like(bits, 16), "float32")
    magnitude = let(bits & like(bits, 0x7FFF))
    normal = bits_as((magnitude << like(bits, 13)) + like(bits, 112 << 23), "float32")
    subnormal = cast(magnitude, "float32") * like(normal, 2.0**-24)
    value = tirx.Select(magnitude < like(bits, 0x400), subnormal, normal)
    return bits_as(bits_as(value, "int32") | ((bits ^ magnitude) << like(bits, 16)), "float32")


def load_bytes(words: Buffer, index: Sequence[Expr], lanes: int) -> Expr:
    """`lanes` signed bytes from a buffer of int32, as float32."""
    return cast(cast(as_parts("int8", 4, load(words, index, lanes // 4)), "int32"), "float32")


def lane_max(vector: Expr) -> Expr:
    """LLVM's own reduction minds NaNs, and so takes the lanes one at a time."""
    vector = opaque(vector)
    while half := lanes_of(vector) // 2:
        vector = opaque(
            tirx.Max(pick([vector], range(half)), pick([vector], range(half, 2 * half)))
        )
    return vector


def any_lane(condition: Expr) -> Expr:
    return opaque(cast(llvm("bool", "vector.reduce.or", condition), "int32")) > 0


def _pair_sums(*vectors: Expr) -> Expr:
    lanes = sum(map(lanes_of, vectors))
    return opaque(pick(vectors, range(0, lanes, 2)) + pick(vectors, range(1, lanes, 2)))


def lane_sum(vector: Expr) -> Expr:
    vector = let(vector)
    while lanes_of(vector) > 1:
        vector = _pair_sums(vector)
    return vector


def _unzipped(vectors: Sequence[Expr], stage: int) -> tuple[list[Expr], list[Expr]]:
    """The even parts of each two vectors, and the odd parts.

    The first two stages move words within 128-bit blocks and later ones move whole blocks, which
    are the shuffles that every vector unit does in one step.
    """
    lanes, step = lanes_of(vectors[0]), 1 if stage < 2 else 4
    if stage < 2:
        even = [block + i for block in range(0, lanes, 4) for i in (0, 2, lanes, lanes + 2)]
    else:
        even = [block + i for block in range(0, 2 * lanes, 8) for i in range(4)]
    pairs = [[*map(fenced, vectors[i : i + 2])] for i in range(0, len(vectors), 2)]
    odd = [i + step for i in even]
    return [opaque(pick(pair, even)) for pair in pairs], [opaque(pick(pair, odd)) for pair in pairs]


def _folded(vectors: Sequence[Expr], combine: Callable[[Expr, Expr], Expr]) -> Expr:
    """As many vectors as lanes -> one whose lane i combines those of vector i, as a fixed tree."""
    for stage in range(len(vectors).bit_length() - 1):
        even, odd = _unzipped(vectors, stage)
        vectors = [opaque(combine(fenced(a), fenced(b))) for a, b in zip(even, odd, strict=True)]
    return vectors[0]


def lane_maxima(vectors: Sequence[Expr]) -> Expr:
    return _folded(vectors, tirx.Max)


def lane_sums(vectors: Sequence[Expr]) -> Expr:
    return _folded(vectors, tirx.Add)


def transposed(rows: Sequence[Expr]) -> list[Expr]:
    """The columns of 4, 8 or 16 rows, each of which has at least 4 words and at most as many."""
    count, width = len(rows), lanes_of(rows[0])
    step = 4 * count // width
    vectors = [
        pick(rows[first + i : first + step : 4], range(count))
        for first in range(0, count, step)
        for i in range(4)
    ]
    for stage in range(width.bit_length() - 1):
        even, odd = _unzipped(vectors, stage)
        vectors = even + odd
    return vectors


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    value = like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        value = fma(value, x, like(x, coefficient))
    return value


def exp(x: Expr) -> Expr:
    """Held within 2**-100 and 2**100, clear of denormals and of infinity."""
    power = opaque(tirx.Min(tirx.Max(x * like(x, LOG2_E), like(x, -100)), like(x, 100)))
    whole = let(unary("roundeven", power))
    taylor = [math.log(2) ** n / math.factorial(n) for n in range(7)]
    value = bits_as(_polynomial(let(power - whole), taylor), "int32")
    return let(bits_as(value + (cast(whole, "int32") << like(value, 23)), "float32"))


def exp2(x: Expr, factor: float = 1.0, degree: int = 6) -> Expr:
    """factor * 2**x, for x up to 0. It is exactly the factor at 0, and exactly 0 far below."""
    power, shift = opaque(tirx.Max(x, like(x, -127))), like(x, ROUNDER + 127)
    shifted = opaque(power + shift)
    taylor = [factor * math.log(2) ** n / math.factorial(n) for n in range(degree + 1)]
    exponent = bits_as(shifted, "int32")
    whole = bits_as(exponent << like(exponent, 23), "float32")
    return opaque(_polynomial(let(power - (shifted - shift)), taylor) * whole)


def log(x: Expr) -> Expr:
    """For positive normal x, with a small relative error even next to 1."""
    bits = opaque(bits_as(x, "int32"))
    power = let((bits - like(bits, 0x3F3504F3)) >> like(bits, 23))  # leaves √½ to √2
    rest = let(bits_as(bits - (power << like(bits, 23)), "float32"))
    z = opaque((rest - like(rest, 1)) / (rest + like(rest, 1)))
    twice_atanh = z * _polynomial(let(z * z), [2 / n for n in (1, 3, 5, 7, 9)])
    return let(fma(cast(power, "float32"), like(z, math.log(2)), twice_atanh))
