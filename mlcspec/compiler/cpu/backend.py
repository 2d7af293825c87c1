"""The graph's operations as CPU kernels."""

import platform
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.tirx import compilation_pipeline

from mlcspec.artifact.layout import TILE
from mlcspec.compiler.backend import Backend
from mlcspec.compiler.cpu import (
    activations,
    attention,
    experts,
    matmul,
    recurrence,
    rowwise,
    sampling,
)
from mlcspec.compiler.cpu.isa import ISAS, Isa
from mlcspec.compiler.cpu.kv_cache import AttentionPlan, rotate_and_cache
from mlcspec.compiler.cpu.main_loop import Product
from mlcspec.compiler.ops import (
    AttentionArgs,
    Matrix,
    Mixture,
    Norm,
    Ops,
    Reader,
    SampleArgs,
    Value,
    shape_of,
)
from mlcspec.compiler.tir import Expr
from mlcspec.errors import MlcspecError
from mlcspec.host.cpu import CPU_FEATURES, host_cpu_path

_X86 = {"kind": "llvm", "mtriple": "x86_64-linux-gnu"}
_ARM = {"kind": "llvm", "mtriple": "aarch64-linux-gnu"}
TARGETS: dict[tuple[str, str], dict[str, Any]] = {
    ("x86_64", "avx512vnni"): _X86 | {"mcpu": "x86-64-v4", "mattr": ["+avx512vnni"]},
    ("x86_64", "avx512"): _X86 | {"mcpu": "x86-64-v4"},
    ("x86_64", "avxvnni"): _X86 | {"mcpu": "x86-64-v3", "mattr": ["+avxvnni"]},
    ("x86_64", "avx2"): _X86 | {"mcpu": "x86-64-v3"},
    ("x86_64", "portable"): _X86 | {"mcpu": "x86-64-v2"},
    ("aarch64", "aarch64-i8mm"): _ARM | {"mattr": ["+neon", "+dotprod", "+i8mm"]},
    ("aarch64", "aarch64-dotprod"): _ARM | {"mattr": ["+neon", "+dotprod"]},
    ("aarch64", "portable"): _ARM | {"mattr": ["+neon"]},
}


def _plain_ramps(kernel: Any) -> Any:
    """Flattening leaves some vectors' indices as 0 + ramp, and those would be read lane by lane."""

    def fold(node: Expr) -> Expr:
        if isinstance(node.a, tirx.Broadcast) and isinstance(node.b, tirx.Ramp):
            return tirx.Ramp(node.a.value + node.b.base, node.b.stride, node.b.lanes)
        return node

    return kernel.with_body(tvm_ffi.structural_map(kernel.body, (tirx.Add, fold)))


def _as_written() -> tuple[Any, Any, Any]:
    """The kernels need no scheduling, and TVM's simplifiers take ten times as long as this."""
    _, *finalizers = tirx.get_tir_pipeline("default")
    passes = tirx.transform
    flattening = [passes.FlattenBuffer(), passes.Apply(_plain_ramps)]
    lowering = [*flattening, passes.SplitHostDevice(), passes.MakePackedAPI()]
    return tvm.transform.Sequential(lowering), *finalizers


compilation_pipeline.register_tir_pipeline("as_written", _as_written)


def cpu_backend(arch: Sequence[str]) -> Backend:
    name = ",".join(arch) or host_cpu_path()
    if name not in (*ISAS, "aarch64"):
        raise MlcspecError(
            f"For the CPU, --arch is one of {', '.join(ISAS)} or aarch64, not {name}."
        )
    family = name.partition("-")[0]
    machine = {"aarch64": "aarch64", "portable": platform.machine()}.get(family, "x86_64")
    path = "portable" if name == "aarch64" else name
    target = tvm.target.Target(TARGETS.get((machine, path), {"kind": "llvm"}))
    pool = Path(__file__).with_name("pool.cc")
    ops = CpuOps(ISAS[path], target)
    return Backend(ops, target, machine, (path,), CPU_FEATURES[path], (pool,), "as_written")


class CpuOps(Ops):
    max_rows = 256
    rowwise, recurrence, sampling = rowwise, recurrence, sampling

    def __init__(self, isa: Isa, target: Any) -> None:
        super().__init__()
        self.isa, self.target = isa, target

    def launch(self, body: Callable[..., None], settings: tuple[Any, ...], *args: Any) -> None:
        with self.target:
            super().launch(body, settings, *args)

    def _product(self, matrix: Matrix, first: int = 0, of: int = 0) -> tuple[Product, Value]:
        ((_, tiles),) = matrix.parts
        shape = (matrix.out_tiles, matrix.in_tiles, first, of or matrix.out_tiles)
        return Product(self.isa, matrix.quantization, *shape), tiles

    def _activations(self, x: Value, norm: Norm | None, reader: Matrix) -> Value:
        x, norm = self._in_order(x, norm, reader)
        form = activations.ActivationFormat.read_by(reader.quantization, reader.in_tiles)
        settings, shape = (form, norm and (norm.size, norm.eps)), form.shape(shape_of(x)[0])
        inputs = [x, norm.weight if norm else None, reader.input_scales]
        return self._emit(activations.quantize, settings, inputs, shape, "int32")

    def _multiply(
        self,
        body: Callable[..., None],
        settings: tuple[Any, ...],
        inputs: tuple[Value, Norm | None],
        matrix: Matrix,
        extras: Sequence[Value | None],
        shape: Sequence[Expr],
    ) -> Value:
        """body(product, *settings) for each segment, on (activations, tiles, *extras, result)."""
        read = [self._activations(*inputs, segment) for _, segment in matrix.segments()]
        y = self.new(shape)
        for x, (first, segment) in zip(read, matrix.segments(), strict=True):
            product, tiles = self._product(segment, first, matrix.all_out_tiles)
            self.launch(body, (product, *settings), x, tiles, *extras, y)
        return y

    def embed(self, tokens: Value, matrix: Matrix) -> Value:
        product, tiles = self._product(matrix)
        shape = (shape_of(tokens)[0], matrix.in_tiles * TILE)
        return self._emit(matmul.embed, (product,), [tokens, tiles, matrix.input_scales], shape)

    def linear(
        self,
        x: Value,
        matrix: Matrix,
        *,
        norm: Norm | None = None,
        bias: Value | None = None,
        residual: Value | None = None,
        out_tiles: Value | None = None,
        reader: Reader | None = None,
    ) -> Value:
        extras = (bias, residual, out_tiles)
        count = matrix.all_out_tiles if out_tiles is None else shape_of(out_tiles)[0]
        settings, shape = tuple(e is not None for e in extras), (shape_of(x)[0], count * TILE)
        return self._multiply(matmul.matmul, settings, (x, norm), matrix, extras, shape)

    def mlp(
        self,
        x: Value,
        norm: Norm | None,
        gate_up: Matrix,
        activation: str,
        down: Matrix,
        residual: Value | None,
        reader: Reader | None = None,
    ) -> Value:
        shape = (shape_of(x)[0], down.in_tiles * TILE)
        gated = self._multiply(matmul.gated_matmul, (activation,), (x, norm), gate_up, (), shape)
        return self.linear(gated, down, residual=residual)

    def experts(
        self,
        x: Value,
        norm: Norm,
        scores: Value,
        mixture: Mixture,
        gate_up: Matrix,
        down: Matrix,
        *,
        scales: Value | None = None,
        biases: tuple[Value | None, Value | None] = (None, None),
        residual: Value | None = None,
    ) -> Value:
        rows, width = shape_of(x)
        pairs, by_row = rows * mixture.taken, (rows, mixture.taken)
        weights, places = self.new(by_row), self.new(by_row, "int32")
        sources, *groups = (self.new(shape, "int32") for shape in ((pairs,), (pairs, 3), (1,)))
        routes = (weights, places, sources, *groups)
        self.launch(experts.route, (mixture, scales is not None), scores, scales, *routes)

        shape, extras = (pairs, down.in_tiles * TILE), (*groups, sources, biases[0])
        kind = (mixture, biases[0] is not None)
        gated = self._multiply(experts.gate_up, kind, (x, norm), gate_up, extras, shape)
        shape, extras = (pairs, width), (*groups, biases[1])
        outputs = self._multiply(experts.down, kind, (gated, None), down, extras, shape)
        settings = (mixture, width, residual is not None)
        return self._emit(experts.mix, settings, [outputs, weights, places, residual], shape_of(x))

    def attention(self, args: AttentionArgs, read_by: Matrix) -> Value:
        qkv, shape, q_norm, k_norm, batch, tables, cache, sinks, scales = args
        rows, plan = shape_of(qkv)[0], AttentionPlan(shape, self.isa)
        inputs = [qkv, q_norm, k_norm, batch.rows, batch.rotations, cache, scales]
        by_head = plan.queries_shape(rows)
        queries = self._emit(rotate_and_cache, (plan, tables), inputs, by_head, "int32")
        tiles, partials = attention.workspace_shapes(plan, rows)
        inputs = [queries, batch.rows, batch.table, cache, scales, qkv if shape.gated else None]
        inputs += [sinks, self.new(tiles, "int32"), self.new(partials)]
        return self._emit(attention.attend, (plan,), inputs, (rows, shape.out_width))

    def sample(self, args: SampleArgs, lists: Value, drawn: Value) -> None:
        count, columns = shape_of(args.draws)[0], shape_of(args.logits)[1]
        scores, peaks = self.new((count, columns)), self.new((count, shape_of(args.out_tiles)[0]))
        self.launch(sampling.sample, (), *args, scores, peaks, lists, drawn)
