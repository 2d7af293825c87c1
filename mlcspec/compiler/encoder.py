"""An encoder's Relax functions. artifact/library.py lists their signatures.

Each layer is a function of its own. Attention both ways needs all of a text's keys before any row
attends, so a text with more rows than a pass takes has to go through one layer at a time.
"""

from mlcspec.artifact.layout import padded
from mlcspec.artifact.quant_config import QuantConfig
from mlcspec.compiler import formulas
from mlcspec.compiler.blocks import DecoderLayers
from mlcspec.compiler.graph import Graph
from mlcspec.compiler.ops import Ops, Value
from mlcspec.compiler.parameters import floats, indices
from mlcspec.compiler.tir import size
from mlcspec.spec.layers import Attention
from mlcspec.spec.model import ModelSpec

MAX_ROWS = 512  # BERT's longest text
MAX_PATCHES = 1024  # on the CPU: a tile of SmolVLM's. Past one piece, keys are made twice


class ClippedLayers(DecoderLayers):
    """Gemma's, but each projection clamps what it reads and what it gives."""

    def layer(
        self, index: int, x: Value, attended: Value | None = None, *, embedded: Value | None = None
    ) -> Value:
        ops, at = self._ops, f"layers.{index}."
        mixed = self._clipped(self.mix(index, x), at + "attention_out")
        x = self._added(x, mixed, at + "attention_out_norm")
        read = ops.norm(x, self._weights.norm(at + "mlp_norm"))
        gate, up = (self._clipped(read, at + name) for name in ("gate", "up"))
        gated = ops.pointwise(formulas.Gated(self._spec.layers[index].feed.activation), gate, up)
        return self._added(x, self._clipped(gated, at + "down"), at + "down_norm")

    def mix(self, index: int, x: Value, attended: Value | None = None) -> Value:
        ops, at, mixer = self._ops, f"layers.{index}.", self._spec.layers[index].mixer
        assert isinstance(mixer, Attention)
        read = ops.norm(x, self._weights.norm(at + "attention_norm"))
        qkv = ops.join(*(self._clipped(read, at + name) for name in "qkv"))
        return self._attention(index, mixer, qkv)

    def _clipped(self, x: Value, name: str) -> Value:
        def clamped(x: Value, side: str) -> Value:
            limits = (self._weights.vector(f"{name}_{side}_{end}") for end in ("min", "max"))
            return self._ops.pointwise(formulas.clamp, x, *limits)

        return clamped(self._ops.linear(clamped(x, "input"), self._weights.matrix(name)), "output")


class EncoderGraph(Graph):
    def __init__(self, spec: ModelSpec, quant_config: QuantConfig, ops: Ops) -> None:
        assert spec.encoder
        ops.max_rows = max(ops.max_rows, MAX_ROWS)
        if (patches := spec.encoder.patches) and not ops.max_buffer_bytes:
            ops.max_rows = MAX_PATCHES
        super().__init__(spec, quant_config, ops)
        self._encoder, self.max_rows = spec.encoder, ops.max_rows  # it has no logits to hold
        self._blocks = ClippedLayers if patches and patches.clipped else DecoderLayers

    def _add_functions(self) -> None:
        if patches := self._encoder.patches:
            self._embed_patches(patches.width)
        else:
            self._embed()
        for index in range(len(self.spec.layers)):
            if not self._encoder.causal:
                self._keys(index)
            self._layer(index)
        if self._encoder.head:
            self._head()

    def _embed(self) -> None:
        ops, weights, rows = self.ops, self.weights, size("rows")
        tables = ("embedding", "position_embedding", "segment_embedding")
        ids = {table: indices(f"{table}_ids", rows) for table in tables if table in weights}
        with self._function("embed", *ids.values()):
            x, *others = (ops.embed(each, weights.matrix(table)) for table, each in ids.items())
            for other in others:
                x = ops.pointwise(formulas.add, x, other)
            self._return(self._normed(x, "embedding_norm") if "embedding_norm" in weights else x)

    def _embed_patches(self, width: int) -> None:
        ops, rows, weights = self.ops, size("rows"), self.weights
        patches, added = floats("patches", rows, padded(width)), floats("added", rows, self.width)
        with self._function("embed", patches, added):
            matrix, bias = weights.matrix("patches"), weights.vector("patches_bias")
            if "pixels_norm" in weights:
                x = ops.norm(patches, weights.norm("pixels_norm", width))
                x = self._normed(ops.linear(x, matrix, bias=bias), "patches_norm")
                x = ops.pointwise(formulas.add, x, added)
            else:
                x = ops.linear(patches, matrix, bias=bias, residual=added)
            self._return(self._normed(x, "embedding_norm") if "embedding_norm" in weights else x)

    def _keys(self, index: int) -> None:
        rows = size("rows")
        x, blocks = floats("x", rows, self.width), self._blocks(self.ops, self.weights, rows)
        with self._function(f"keys_{index}", x, *blocks.batch, caches=blocks.caches):
            self._return(blocks.mix(index, x))

    def _layer(self, index: int) -> None:
        rows, ends = size("rows"), index + 1 == len(self.spec.layers)
        x, blocks = floats("x", rows, self.width), self._blocks(self.ops, self.weights, rows)
        with self._function(f"layer_{index}", x, *blocks.batch, caches=blocks.caches):
            x = blocks.layer(index, x)
            is_normed = ends and "final_norm" in self.weights
            self._return(self._normed(x, "final_norm") if is_normed else x)

    def _head(self) -> None:
        ops, weights, encoder = self.ops, self.weights, self._encoder
        x = floats("x", size("rows"), padded(encoder.head_inputs(self.spec.hidden_size)))
        with self._function("head", x):
            for index, dense in enumerate(encoder.head):
                at = f"head.{index}."
                bias = weights.vector(at + "dense_bias")
                x = ops.linear(x, weights.matrix(at + "dense"), bias=bias)
                if dense.activation != "identity":
                    x = ops.pointwise(formulas.DENSE_ACTIVATIONS[dense.activation], x)
                if dense.normed:
                    x = ops.norm(x, weights.norm(at + "norm", dense.size))
            self._return(x)
