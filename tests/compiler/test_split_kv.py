"""A GPU's attention in each set of kernels: tiles of rows, trees, splits and kinds of cache."""

import numpy as np
import pytest

import hardware
from mlcspec.artifact.layout import QUANTIZATIONS
from mlcspec.artifact.library import ROW_FIELDS
from mlcspec.compiler.ops import AttentionArgs, AttentionShape, Matrix, RowInputs, Tables
from mlcspec.runtime.rows import Rows

FOLDED_ROWS = 129  # from here on, a thread block folds the splits itself
PARENTS = [None, 0, 0, 1, 1, 2, 3, 3]  # a tree with four leaves


def attention(heads, kv_heads, dim, dtype, cap=None, window=0, sinks=False):
    settings = {"sinks": sinks, "cache_dtype": dtype}
    return AttentionShape(heads, kv_heads, dim, dim**-0.5, cap, window, None, **settings)


CASES = {  # with a context, whose tree crosses into another block
    "llama-3": (attention(8, 2, 128, "float16"), 253),
    "llama-3-int8": (attention(4, 1, 128, "int8"), 125),
    "splits-wrap-around": (attention(3, 1, 32, "int8", window=2000, sinks=True), 2301),
    "padded": (attention(2, 1, 150, "int8", cap=4.0), 61),
    "sliced-values": (attention(2, 1, 256, "float16", window=70), 125),
    "widest": (attention(2, 1, 512, "int8"), 45),
}


class Layer:
    """Token i has slot i. Those of the context are in the cache."""

    def __init__(self, build, device, shape, context):
        self.shape, self.context, tokens = shape, context, context + len(PARENTS)
        rng = np.random.default_rng(0)
        self.qkv = 2 * rng.standard_normal((tokens, shape.qkv_width), np.float32)
        self.sinks = np.linspace(8, -200, 32, dtype=np.float32)
        # All bits set is NaN, and the last slots are never written.
        sizes = [(2 * shape.kv_heads, tokens + 64, words) for words in (shape.cache_words, 1)]
        signature = [
            ("float32", "rows", shape.qkv_width),
            ("int32", "rows", ROW_FIELDS),
            ("int32", "seen"),
            ("float32", "rows", shape.head_dim),
            ("float32", 32),
            *(("int32", *size) for size in sizes),
        ]

        def body(ops, qkv, rows, table, rotations, sinks, cache, scales):
            batch, tables = RowInputs(rows, table, rotations), Tables(shape.head_dim // 2)
            extras = (sinks if shape.sinks else None, scales if shape.int8 else None)
            args = AttentionArgs(qkv, shape, None, None, batch, tables, cache, *extras)
            return ops.attention(args, Matrix(1, 1, QUANTIZATIONS["q0f32"], ()))

        self.call = build(device, {"attention": (signature, body)})
        self.cache = [self.call.device.upload(np.full(size, -1, np.int32)) for size in sizes]
        self.run([([0], token) for token in range(tokens)], fast=True)

    def run(self, wanted, fast, tables=1):
        """For each (slots that it sees, token). Rows take that many tables in turn, by runs."""
        rows = Rows()
        places = [rows.share(range(self.context)) for _ in range(tables)]
        for index, (seen, token) in enumerate(wanted):
            branch = [slot for slot in seen if slot >= self.context]
            place = places[index * tables // len(wanted)]
            rows.add(token, place, len(seen) - len(branch), branch, slot=token)
        unturned = np.tile(np.repeat(np.float32([1, 0]), self.shape.head_dim // 2), (len(rows), 1))
        inputs = (self.qkv[rows.tokens], *rows.arrays()[:2], unturned, self.sinks, *self.cache)
        return self.call("attention", *inputs, fast=fast)

    def tree(self, parents):
        paths = []
        for node, parent in enumerate(parents, self.context):
            paths.append([*(range(self.context) if parent is None else paths[parent]), node])
        return [(path, path[-1]) for path in paths]

    def expected(self, seen, token):
        shape, dim = self.shape, self.shape.head_dim
        heads = self.qkv[:, : (shape.heads + 2 * shape.kv_heads) * dim].astype(float)
        heads = heads.reshape(len(heads), -1, dim)
        cached = heads[seen[-shape.window :], shape.heads :]
        k, v = (x.repeat(shape.heads // shape.kv_heads, 1) for x in np.split(cached, 2, axis=1))
        scores = np.einsum("hd,thd->ht", heads[token, : shape.heads], k) * shape.scale
        weights = np.exp(shape.cap * np.tanh(scores / shape.cap) if shape.cap else scores)
        total = weights.sum(1) + np.exp(self.sinks[: shape.heads].astype(float)) * shape.sinks
        return np.einsum("ht,thd->hd", weights / total[:, None], v).ravel()


@pytest.mark.parametrize("device", hardware.GPUS, indirect=True)
@pytest.mark.parametrize("name", CASES)
def test_a_row_has_the_same_bits_in_any_tile_and_wherever_its_splits_are_folded(
    build, device, name
):
    shape, context = CASES[name]
    layer, width = Layer(build, device, shape, context), shape.heads * shape.head_dim
    wanted = [(list(range(token + 1)), token) for token in (0, context - 2, context - 1)]
    wanted += layer.tree(PARENTS)
    expected = np.stack([layer.expected(*row) for row in wanted])
    for fast in (False, True) if device == "cuda" else (False,):
        together = layer.run(wanted, fast)
        error = np.linalg.norm(together[:, :width] - expected) / np.linalg.norm(expected)
        assert error < (0.025 if shape.int8 else 0.002)
        assert not together[:, width:].any()

        filled = wanted + wanted[:1] * (FOLDED_ROWS - len(wanted))
        assert layer.run(filled, fast)[: len(wanted)].tobytes() == together.tobytes()
        assert layer.run(wanted, fast, tables=len(wanted)).tobytes() == together.tobytes()
        assert layer.run(wanted[::-1], fast, tables=2)[::-1].tobytes() == together.tobytes()


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_eight_rows_load_hardly_more_keys_and_values_than_one(build, device):
    """CUDA's plain kernel is the one that OpenCL and Vulkan run."""
    if not hardware.uses_stand_in():
        pytest.skip("only the stand-in counts loads")
    layer = Layer(build, device, CASES["splits-wrap-around"][0], 1100)

    def loaded(parents, fast):
        before = hardware.cuda_stand_in.counters().cache_bytes_read
        layer.run(layer.tree(parents), fast)
        return hardware.cuda_stand_in.counters().cache_bytes_read - before

    for fast in (False, True):
        one = loaded([None], fast)
        assert one >= 2 * 1100 * 32
        assert loaded([None, *range(7)], fast) == one
        assert loaded(PARENTS, fast) <= 1.2 * one
