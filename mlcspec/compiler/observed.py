"""A library of one layer that also gives what its matrices read. Calibration runs it.

enter(embeddings [M, H]) -> x
observe(x, *batch, caches, weights) -> (next x, its final norm, each matrix's inputs...)
"""

from typing import Any

from tvm import relax

from mlcspec.artifact.precision import Precision
from mlcspec.compiler.cpu.backend import CpuOps
from mlcspec.compiler.graph import Graph, floats
from mlcspec.compiler.ops import Matrix, Norm, Ops, Value
from mlcspec.compiler.tir import size
from mlcspec.loaders.spec import ModelSpec


class _Observing(CpuOps):
    seen: list[Value]

    def _records(self, x: Value, norm: Norm | None, reader: Matrix) -> Value:
        self.seen.append(self.norm(x, norm) if norm else x)
        return super()._records(self.seen[-1], None, reader)


class ObservedLayer(Graph):
    ops: _Observing

    def __init__(self, spec: ModelSpec, precision: Precision, ops: Ops) -> None:
        assert isinstance(ops, CpuOps) and len(spec.layers) == 1
        super().__init__(spec, precision, _Observing(ops.isa, ops.target))

    def module(self) -> Any:
        x = floats("x", size("rows"), self.width)
        with self._function("enter", x, weighted=False):
            self._return(self._entered(x))
        rows, self.ops.seen = size("rows"), []
        x, batch = floats("x", rows, self.width), self._batch(rows)
        with self._function("observe", x, *vars(batch).values(), cached=True):
            y = self._block(0, batch, x)
            final = self.ops.norm(y, self._norm("final_norm"))
            self._return(relax.Tuple([y, final, *self.ops.seen]))
        return self.ops.builder.get()
