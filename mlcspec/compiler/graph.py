"""A model's Relax functions, for any device. artifact/library.py lists their signatures."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tvm import relax

from mlcspec.artifact.layout import TILE, padded
from mlcspec.artifact.library import function_name
from mlcspec.artifact.quant_config import QuantConfig
from mlcspec.artifact.sampling import DRAW_FIELDS, MAX_SCORED
from mlcspec.compiler import formulas
from mlcspec.compiler.blocks import DecoderLayers
from mlcspec.compiler.ops import Ops, SampleArgs, Value
from mlcspec.compiler.parameters import Parameters, floats, indices
from mlcspec.compiler.tir import size
from mlcspec.spec.draft_methods import part
from mlcspec.spec.model import ModelSpec
from mlcspec.spec.vision import BOTH_WAYS_FAMILIES, MOST_ROWS_BOTH_WAYS


class Graph:
    def __init__(
        self, spec: ModelSpec, quant_config: QuantConfig, ops: Ops, target: "Graph | None" = None
    ) -> None:
        """With the graph of the model as `target`, this is that of the model's own draft."""
        self.ops, self.weights = ops, Parameters(spec, quant_config, ops, own_draft=bool(target))
        self.spec, shapes = self.weights.spec, self.weights.shapes
        self.fast_paths = ops.fast_paths()
        self.width = padded(spec.hidden_size)

        outputs = [name for name in shapes if name.endswith("output")]
        is_tied = "embedding" in shapes and not (self.spec.is_head or outputs)
        self.outputs = ["embedding"] if is_tied else outputs
        self.max_out_tiles: int = shapes[self.outputs[0]][0] if self.outputs else 1
        if spec.family in BOTH_WAYS_FAMILIES and not spec.is_head:
            ops.max_rows = max(ops.max_rows, MOST_ROWS_BOTH_WAYS)
        self.max_rows: int = target.max_rows if target else ops.max_rows
        self._draft: Graph | None = None
        if self.spec.mtp:
            self._draft = part(spec.own_draft().method.graph)(spec, quant_config, ops, self)
        self.parts = self.weights.parts + (self._draft.weights.parts if self._draft else ())

    def module(self) -> Any:
        self._add_functions()
        if self._draft:
            self._draft._add_functions()
        return self.ops.builder.get()

    def _add_functions(self) -> None:
        if "embedding" in self.weights:
            self._embed()
            self._follow()
        self._forward()
        for name in self.outputs:
            head = name.split(".")[1:2]
            self._project("_".join(["project", *head]), name)
        if self.outputs:
            self._sample()

    def _embed(self) -> None:
        tokens = indices("tokens", size("rows"))
        with self._function("embed", tokens):
            self._return(self.ops.embed(tokens, self.weights.matrix("embedding")))

    def _forward(self) -> None:
        """A language model's. Each head's graph has its own: see heads.py."""
        ops, rows, layers = self.ops, size("rows"), len(self.spec.layers)
        x, blocks = floats("x", rows, self.width), DecoderLayers(ops, self.weights, rows)
        taps = indices("taps", size("taps"))
        features = floats("features", size("slots"), size("feature_width"))
        with self._function("forward", x, *blocks.batch, taps, features, caches=blocks.caches):
            x = embedded = self._entered(x)
            for layer in range(layers):
                ops.tap(x, self.weights.unit, layer, blocks.rows, taps, features)
                x = blocks.layer(layer, x, embedded=embedded)
            x = self._normed(x, "final_norm")
            ops.tap(x, 1.0, layers, blocks.rows, taps, features)
            self._return(x)

    def _project(self, function: str, matrix: str) -> None:
        hidden = floats("hidden", size("sources"), self.width)
        picks, out_tiles = indices("picks", size("scored")), indices("out_tiles", size("out_tiles"))
        with self._function(function, hidden, picks, out_tiles):
            norm = self.weights.norm("final_norm") if self.spec.norms_to_score else None
            x = self.ops.take(hidden, picks)
            logits = self.ops.linear(x, self.weights.matrix(matrix), norm=norm, out_tiles=out_tiles)
            logits = self._scaled(logits, self.spec.logit_scale)
            if self.spec.logit_cap:
                logits = self.ops.pointwise(formulas.SoftCap(self.spec.logit_cap), logits)
            self._return(logits)

    def _sample(self) -> None:
        args = SampleArgs(
            floats("logits", size("scored"), size("columns")),
            indices("out_tiles", size("out_tiles")),
            indices("ids", size("outputs")),
            indices("draws", size("draws"), DRAW_FIELDS),
        )
        lists, drawn = indices("lists", size("listed")), indices("drawn", size("words"))
        with self._function("sample", *args, lists, drawn, weighted=False):
            self.ops.sample(args, lists, drawn)
            self._return(relax.Tuple([]))

    def _follow(self) -> None:
        drawn, places = indices("drawn", size("words")), indices("places", size("rows"))
        with self._function("follow", drawn, places, weighted=False):
            self._return(self.ops.follow(drawn, places, self.spec.vocab_size or 0))

    def _normed(self, x: Value, norm: str) -> Value:
        return self.ops.norm(x, self.weights.norm(norm))

    def _entered(self, embeddings: Value) -> Value:
        return self._scaled(embeddings, self.spec.embedding_scale / self.weights.unit)

    def _scaled(self, x: Value, factor: float) -> Value:
        return x if factor == 1 else self.ops.pointwise(formulas.Scale(factor), x)

    @contextmanager
    def _function(
        self, name: str, *inputs: Value, caches: Value | None = None, weighted: bool = True
    ) -> Iterator[None]:
        state = [] if caches is None else [caches]
        if weighted:
            state.append(self.weights.declare())
            if self.fast_paths:
                self.ops.fast = size("fast")
                state.append(self.ops.fast)
        # With bounds, each call takes the same few buffers from the pool whatever its size.
        bounds = {"rows": self.max_rows, "out_tiles": self.max_out_tiles}
        bounds |= {"scored": MAX_SCORED, "draws": MAX_SCORED}
        attributes = {
            "num_input": len(inputs),  # the VM does not check the arguments after these
            "tir_var_upper_bound": bounds | {"columns": TILE * self.max_out_tiles},
            "relax.memory_plan_dynamic_func_output": True,
        }
        name = function_name(self.spec, name)
        with self.ops.builder.function(name, [*inputs, *state], attributes, pure=False):
            yield

    def _return(self, value: Value) -> None:
        self.ops.builder.emit_func_output(value)
