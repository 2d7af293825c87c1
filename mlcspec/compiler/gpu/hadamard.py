"""Hadamard's transform of values that neighbouring threads hold."""

from collections.abc import Sequence

from tvm import tirx

from mlcspec.compiler.gpu import simt
from mlcspec.compiler.gpu.dialect import fma, real
from mlcspec.compiler.gpu.simt import QUAD, Block
from mlcspec.compiler.tir import Expr, let

_RADIX = 8


def hadamard_sign(row: Expr, column: Expr) -> Expr:
    """Of layout.HADAMARD. Bit n of the constant is the parity of n."""
    odd = (simt.integer(0x96696996 - (1 << 32)) >> (row & column)) & 1
    return let(tirx.Select(odd > 0, real(-1), real(1)))


class Hadamard:
    """Sylvester's matrix, unnormalized, on runs of 32 to 256 values. Each thread has a quad."""

    def __init__(self, block: Block, length: int) -> None:
        self._thread, self._threads = block.thread, length // QUAD
        steps = (step for step in (1, _RADIX) if step < self._threads)
        self._stages = {step: simt.shared(block.threads, QUAD) for step in steps}

    def __call__(self, quad: Sequence[Expr]) -> list[Expr]:
        """All threads must call, and meet at a barrier between calls."""
        a, b, c, d = map(let, quad)
        a, b, c, d = let(a + b), let(a - b), let(c + d), let(c - d)
        values = [a + c, b + d, a - c, b - d]
        for step, quads in self._stages.items():
            quads.store_run(self._thread, 0, values=values)
            simt.barrier()
            radix, sums = min(_RADIX, self._threads // step), simt.zeros(QUAD)
            member = let(simt.divide(self._thread, step)[0] & (radix - 1))
            with simt.unrolled(radix) as other:
                sign = hadamard_sign(member, other)
                for i, x in enumerate(quads.run(self._thread + (other - member) * step, 0)):
                    sums[i] = fma(x, sign, sums[i])
            values = [let(sums[i]) for i in range(QUAD)]
        return values
