"""Scalar maths, and the little in which the three kernel languages differ."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx
from tvm.tirx.script import builder as T

from mlcspec.compiler.formulas import HALF_MAX, LOG2_E
from mlcspec.compiler.gpu.simt import Array, integer
from mlcspec.compiler.tir import Expr, bits_as, cast, let, like

LOWEST = -1e30


def _call(name: str, *arguments: Expr, dtype: str = "float32") -> Expr:
    return tirx.call_pure_extern(dtype, name, *arguments)


def instruction(name: str, *arguments: Expr) -> None:
    """A function of ptx.h."""
    T.evaluate(tirx.call_extern("int32", name, *arguments))


def returning(dtype: str, name: str, *arguments: Expr) -> Expr:
    """A function of ptx.h that has a result."""
    return let(tirx.call_extern(dtype, name, *map(integer, arguments)))


def real(value: float) -> Expr:
    """A float32 constant. Sources print seven digits, so one that needs more goes as its bits."""
    bits = struct.pack("f", value)
    if struct.pack("f", float(f"{value:e}")) == bits:
        return tirx.const(struct.unpack("f", bits)[0], "float32")
    return bits_as(integer(struct.unpack("i", bits)[0]), "float32")


def fma(a: Expr, b: Expr, c: Expr) -> Expr:
    # Explicit, so that the compiler never chooses where to round.
    return _call("fma", a, b, c)


def magnitude(x: Expr) -> Expr:
    return tirx.max(x, -x)


def signed_byte(word: Expr, index: Expr) -> Expr:
    """As a float."""
    top = bits_as(word, "uint32") << cast(integer(24 - 8 * index), "uint32")
    return cast(bits_as(top, "int32") >> 24, "float32")


def inverse_root_mean(total: Expr, count: int, eps: float) -> Expr:
    return let(real(1) / _call("sqrt", fma(total, real(1 / count), real(eps))))


def exp2(x: Expr) -> Expr:
    """Held within 2**-100 and 2**100, clear of denormals and of infinity."""
    return let(_call("exp2", tirx.min(tirx.max(x, real(-100)), real(100))))


def exp(x: Expr) -> Expr:
    return exp2(x * real(LOG2_E))


def log(x: Expr) -> Expr:
    """For positive normal x. Next to 1, Vulkan's own may even have the wrong sign."""
    bits = let(bits_as(x, "int32"))
    power = let((bits - 0x3F3504F3) >> 23)  # leaves √½ to √2
    rest = let(bits_as(bits - power * (1 << 23), "float32"))
    z = let((rest - real(1)) / (rest + real(1)))
    series = real(2 / 9)
    for n in (7, 5, 3, 1):
        series = fma(series, z * z, real(2 / n))
    return let(fma(cast(power, "float32"), real(math.log(2)), z * series))


@dataclass(frozen=True)
class Dialect:
    """The defaults ask little of an OpenCL or Vulkan GPU. None needs float16."""

    max_buffer_bytes: int = 128 << 20
    max_threads: int = 256
    max_shared_bytes: int = 16 << 10  # for a matmul. Attention takes what its shape needs
    # Rows that share a weight load. With one size, a tile branches past the rows that it lacks.
    row_tiles: tuple[int, ...] = (8,)
    max_rows: int = 256
    stages: int = 1  # in shared memory. With 2, one is filled while the other is read
    has_tensor_cores: bool = False

    def copy(self, to: Array, at: Expr, source: Array, *index: Expr) -> None:
        """A quad of words into shared memory, there once awaited."""
        to.store_run(at, values=source.run(*index))

    def await_copies(self) -> None:
        """Until this thread's have arrived."""

    def limit_registers(self, threads: int, most: int) -> None:
        """For each thread of the kernel being written, in place of the compiler's own choice."""

    def prefetch(self, source: Array, *index: Expr, words: Expr) -> None:
        """A hint that they will soon be read."""

    def await_earlier_kernels(self) -> None:
        """A kernel that calls this may start early, and until then touches only weights."""

    def nearest(self, x: Expr) -> Expr:
        """The nearest integer; a tie takes the even one."""
        return cast(_call("rint", x), "int32")

    def dot(self, weights: Sequence[Expr], inputs: Sequence[Expr]) -> Expr:
        """The sum of the products of the words' signed bytes: an integer, exact in float32."""
        total = integer(0)
        for words in zip(weights, inputs, strict=True):
            total = self._dot4(*words, total)
        return cast(total, "float32")

    def _dot4(self, a: Expr, b: Expr, start: Expr) -> Expr:
        return _call("dot4", a, b, start, dtype="int32")  # runtime/gpu/opencl.cc defines it

    def widen(self, word: Expr, dtype: str = "float16") -> list[Expr]:
        """The two finite 16-bit floats in a word."""
        word = let(bits_as(word, "uint32"))
        tops = [let(word << like(word, 16)), let(word & like(word, 0xFFFF0000))]
        return [
            let(self._half(top) if dtype == "float16" else bits_as(top, "float32")) for top in tops
        ]

    def _half(self, top: Expr) -> Expr:
        rebased = let(((top & like(top, 0x7FFF0000)) >> like(top, 3)) + like(top, 112 << 23))
        normal = let(bits_as(rebased, "float32"))
        # The second is the value of a subnormal half, and is the smaller only then.
        size = let(tirx.min(normal, fma(normal, real(2), real(-(2.0**-14)))))
        return bits_as(let(bits_as(size, "uint32") | (top & like(top, 1 << 31))), "float32")

    def narrow(self, x: Expr) -> Expr:
        """The bits of the nearest finite float16."""
        x = let(x)
        size = let(tirx.min(magnitude(x), real(HALF_MAX)))
        bits = let(bits_as(size, "int32"))
        normal = (bits + (0xFFF - (112 << 23)) + ((bits >> 13) & 1)) >> 13
        half = tirx.Select(size < real(2.0**-14), self.nearest(size * real(2.0**24)), normal)
        return let(half | ((bits_as(x, "int32") >> 16) & 0x8000))


@dataclass(frozen=True)
class Wgsl(Dialect):
    def nearest(self, x: Expr) -> Expr:
        return cast(_call("round", x), "int32")

    def _dot4(self, a: Expr, b: Expr, start: Expr) -> Expr:
        return start + _call("dot4I8Packed", *(bits_as(x, "uint32") for x in (a, b)), dtype="int32")


@dataclass(frozen=True)
class CudaC(Dialect):
    max_buffer_bytes: int = 4 << 30
    max_threads: int = 512
    max_shared_bytes: int = 64 << 10
    row_tiles: tuple[int, ...] = (2, 8)
    max_rows: int = 512
    stages: int = 2
    has_tensor_cores: bool = True

    def copy(self, to: Array, at: Expr, source: Array, *index: Expr) -> None:
        instruction("copy_async", to.address(at), source.address(*index))

    def await_copies(self) -> None:
        instruction("await_copies")

    def limit_registers(self, threads: int, most: int) -> None:
        blocks = max(1, min(16, 65536 // most // threads))
        with T.attr(0, "tirx.launch_bounds_min_blocks_per_sm", integer(blocks)):
            T.evaluate(0)

    def prefetch(self, source: Array, *index: Expr, words: Expr) -> None:
        instruction("prefetch", source.address(*index), integer(words * 4))

    def await_earlier_kernels(self) -> None:
        instruction("await_earlier_kernels")

    def _dot4(self, a: Expr, b: Expr, start: Expr) -> Expr:
        return _call("__dp4a", a, b, start, dtype="int32")

    def _half(self, top: Expr) -> Expr:
        return _call("from_half", top)
