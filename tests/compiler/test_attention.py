import functools
from dataclasses import replace

import numpy as np
import pytest
from kernel_cases import on_every_device

from mlcspec.artifact.layout import QUANTIZATIONS
from mlcspec.artifact.library import ROW_FIELDS, RotaryTable
from mlcspec.compiler.ops import AttentionArgs, AttentionShape, Matrix, RowInputs, Tables
from mlcspec.runtime.rope import Rotations
from mlcspec.runtime.rows import Rows
from mlcspec.spec.layers import Rope

PREFIX, NODES, SLOTS = 190, 24, 300
SHAPES = {
    "grouped": AttentionShape(6, 2, 64, 64**-0.5, cap=None, window=0, norm_eps=None),
    "one-product": AttentionShape(2, 1, 16, 0.25, cap=None, window=0, norm_eps=None),
    "everything": AttentionShape(3, 3, 20, 0.3, cap=4.0, window=70, norm_eps=1e-6),
    "gated": AttentionShape(2, 1, 256, 1 / 16, cap=None, window=0, norm_eps=1e-6, gated=True),
    "sinks": AttentionShape(4, 1, 32, 0.2, cap=None, window=128, norm_eps=None, sinks=True),
    "keys-as-values": AttentionShape(
        2, 1, 512, 0.02, None, 0, 1e-6, value_norm=True, projected="qk"
    ),
}
LONG_SHAPES = {
    "llama-3": AttentionShape(8, 2, 128, 128**-0.5, cap=None, window=0, norm_eps=None),
    "wide-and-windowed": AttentionShape(2, 1, 150, 0.1, cap=None, window=1100, norm_eps=None),
    "fewer-scores-than-threads": AttentionShape(
        3, 1, 128, 128**-0.5, cap=None, window=0, norm_eps=None
    ),
    "phi-3": AttentionShape(2, 2, 96, 96**-0.5, cap=None, window=0, norm_eps=None),
}
TABLES = {"everything": Tables(30, 20, 10)}
FLOATS = Matrix(1, 1, QUANTIZATIONS["q0f32"], ())  # a reader that needs no quantized activations


def norm_weights(shape, rng):
    """Of q and k. A shape with sinks has no norms, and its sinks take the place of the first."""
    gains = 1 + rng.random((2, shape.cache_dim), np.float32)
    if shape.sinks:
        gains[0, :4] = -200, 200, 0, 5  # the first two are far from every score
    return gains


def reference(shape, qkv, gains, rotations, tables, paths):
    dim, heads, kv_heads = shape.head_dim, shape.heads, shape.kv_heads
    split = qkv[:, : qkv.shape[1] // dim * dim].astype(float).reshape(len(qkv), -1, dim)
    ends = np.cumsum([heads, kv_heads, kv_heads * ("v" in shape.projected), heads])
    q, k, v, gates, _ = np.split(split, ends, axis=1)
    v = v if v.size else k
    if shape.value_norm:
        v = v / np.sqrt((v**2).mean(-1, keepdims=True) + shape.norm_eps)

    def rotated(x, gain, table):
        cos, sin = (rotations[:, None, at : at + dim // 2] for at in (table, tables.pairs + table))
        if shape.norm_eps:
            x = x / np.sqrt((x**2).mean(-1, keepdims=True) + shape.norm_eps) * gain[:dim]
        low, high = np.split(x, 2, axis=-1)
        return np.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1)

    q, k = rotated(q, gains[0], tables.query), rotated(k, gains[1], tables.key)
    k, v = (x.astype(np.float16).astype(float).repeat(heads // kv_heads, axis=1) for x in (k, v))
    out = []
    for row, path in enumerate(paths):
        seen = path[-shape.window :]
        scores = np.einsum("hd,thd->ht", q[row], k[seen]) * shape.scale
        weights = np.exp(shape.cap * np.tanh(scores / shape.cap) if shape.cap else scores)
        total = weights.sum(1) + (np.exp(gains[0, :heads].astype(float)) if shape.sinks else 0)
        out.append(np.einsum("ht,thd->hd", weights / total[:, None], v[seen]))
    return np.reshape(out / (1 + np.exp(-gates)) if shape.gated else out, (len(paths), -1))


def poisoned_cache(shape):
    return np.full((2 * shape.kv_heads, SLOTS, shape.cache_dim), np.nan, np.float16).view(np.int32)


def rotations_at(positions, shape, tables):
    half = shape.head_dim // 2
    starts = {RotaryTable(Rope(1e4 / (1 + at)), half): at for at in range(0, tables.pairs, half)}
    return Rotations(starts).at(np.int32(positions))


@functools.cache
def compiled(build, device, name):
    shape = SHAPES[name]
    tables = TABLES.get(name, Tables(shape.head_dim // 2))
    signature = [
        ("float32", "rows", shape.qkv_width),
        *[("float32", shape.cache_dim)] * 2,
        ("int32", "rows", ROW_FIELDS),
        ("int32", "seen"),
        ("float32", "rows", 2 * tables.pairs),
        ("int32", *poisoned_cache(shape).shape),
    ]

    def body(ops, qkv, q_norm, k_norm, rows, table, rotations, cache):
        norms = (q_norm, k_norm) if shape.norm_eps else (None, None)
        batch = RowInputs(rows, table, rotations)
        args = AttentionArgs(
            qkv, shape, *norms, batch, tables, cache, q_norm if shape.sinks else None
        )
        return ops.attention(args, FLOATS)

    return shape, tables, build(device, {"attention": (signature, body)})


@on_every_device(SHAPES, quick=["grouped", "everything"], cpu_only=["sinks"])
def test_attention_equals_numpy_and_depends_on_logical_order_alone(build, device, name):
    shape, tables, call = compiled(build, device, name)
    cache, rng = poisoned_cache(shape), np.random.default_rng(0)
    paths = [list(range(row + 1)) for row in range(PREFIX)]  # a prompt, then a tree on its end
    for row in range(PREFIX, PREFIX + NODES):
        paths.append([*paths[rng.integers(max(PREFIX - 1, row - 3), row)], row])
    qkv = rng.standard_normal((len(paths), shape.qkv_width), np.float32)
    gains = norm_weights(shape, rng)
    rotations = rotations_at([len(path) - 1 for path in paths], shape, tables)

    def run(wanted, longest_branch, threads=None):
        """These rows in random order and slots, each split anywhere into table and branch."""
        order, slot_of, rows = rng.permutation(wanted), rng.permutation(SLOTS), Rows()
        for row in order:
            slots = slot_of[paths[row]].tolist()
            shared = len(slots) - rng.integers(min(longest_branch, len(slots) - 1) + 1)
            rows.add(0, rows.share(slots[:shared]), shared, slots[shared:])
        fields, table, _ = rows.arrays()
        arrays = (qkv[order], *gains, fields, table, rotations[order], cache)
        return dict(zip(order, call("attention", *arrays, threads=threads), strict=True))

    whole = run(range(len(paths)), 0)
    out, width = np.stack([whole[row] for row in range(len(paths))]), shape.heads * shape.head_dim
    # A key on the edge of a float16 step may round either way.
    np.testing.assert_allclose(
        out[:, :width], reference(shape, qkv, gains, rotations, tables, paths), atol=1e-3
    )
    assert not out[:, width:].any()
    for turn, last in enumerate([0, 15, 16, 63, 64, 128, *range(PREFIX + 3, len(paths), 4)]):
        for row, result in run(paths[last], 40, threads=1 + turn % 3).items():
            assert result.tobytes() == whole[row].tobytes()

    rows = Rows()  # in one table, as a prompt and its tree are, the rows can share their loads
    shared = rows.share(range(PREFIX))
    for path in paths:
        rows.add(0, shared, min(len(path), PREFIX), path[PREFIX:])
    together = call("attention", qkv, *gains, *rows.arrays()[:2], rotations, cache)
    assert together.tobytes() == out.tobytes()


@on_every_device(["grouped", "everything"], quick=["grouped", "everything"])
@pytest.mark.parametrize("size", [3, 75], ids=["few", "query-tiled"])
def test_a_block_of_rows_that_see_one_another(build, device, name, size):
    """A row's own slot may be anywhere in what it sees, or not in it, whatever its position."""
    shape, tables, call = compiled(build, device, name)
    rng, context = np.random.default_rng(size), list(range(70))
    count, width = len(context) + size, shape.heads * shape.head_dim
    block, slot_of = list(range(len(context), count)), rng.permutation(SLOTS)
    qkv = rng.standard_normal((count, shape.qkv_width), np.float32)
    gains = 1 + rng.random((2, shape.cache_dim), np.float32)
    positions = rng.integers(0, 4000, count)
    rotations = rotations_at(positions, shape, tables)

    def run(wanted, paths, branch, cache):
        """The last `branch` slots that a row sees are its branch, and rows share equal tables."""
        rows = Rows()
        share = functools.cache(rows.share)
        for row in wanted:
            slots = tuple(slot_of[paths[row]].tolist())
            cut = max(len(slots) - branch, 0)
            rows.add(0, share(slots[:cut]), cut, slots[cut:], slot=slot_of[row])
        fields, table, _ = rows.arrays()
        return call("attention", qkv[wanted], *gains, fields, table, rotations[wanted], cache)

    for seen in (
        lambda row: context + block,
        lambda row: block[::-1] + context,  # a window may then leave the row itself out
        lambda row: context + [other for other in block if other != row],
        lambda row: context,
    ):
        paths = [context[: row + 1] for row in context] + [seen(row) for row in block]
        cache = call.device.upload(poisoned_cache(shape))
        run(context, paths, 0, cache)
        together = run(block, paths, 0, cache)  # each reads slots that later rows write
        expected = reference(shape, qkv, gains, rotations, tables, paths)[block]
        np.testing.assert_allclose(together[:, :width], expected, atol=1e-3)
        for branch in (size, count):
            assert run(block, paths, branch, cache).tobytes() == together.tobytes()
        for i in (0, size // 2, size - 1):
            assert run(block[i : i + 1], paths, i, cache).tobytes() == together[i].tobytes()


@on_every_device(["sliding"])
def test_a_layer_reads_anothers_cache_without_the_slots_before_its_window(build, device, name):
    writer = AttentionShape(2, 1, 32, 0.2, cap=None, window=40, norm_eps=1e-6, value_norm=True)
    reader, rng = replace(writer, projected="q"), np.random.default_rng(0)
    cache = np.zeros((2, PREFIX, 16), np.int32)

    def function(shape):
        def body(ops, qkv, gain, rows, table, rotations, cache):
            norms, batch = (
                (gain, gain if shape is writer else None),
                RowInputs(rows, table, rotations),
            )
            args = AttentionArgs(qkv, shape, *norms, batch, Tables(16), cache)
            return ops.attention(args, FLOATS)

        batch = [("int32", "rows", ROW_FIELDS), ("int32", "seen"), ("float32", "rows", 32)]
        inputs = [("float32", "rows", shape.qkv_width), ("float32", 32)]
        return [*inputs, *batch, ("int32", *cache.shape)], body

    call = build(device, {"write": function(writer), "read": function(reader)})
    qkv, gain = rng.standard_normal((PREFIX, 128), np.float32), 1 + rng.random(32, np.float32)
    rotations = Rotations({RotaryTable(Rope(1e4), 16): 0}).at(np.arange(PREFIX))
    cache = call.device.upload(cache)

    def run(name, qkv, first, dropped):
        rows = Rows()
        shared = rows.share(range(dropped, PREFIX))
        for row in range(first, PREFIX):
            rows.add(0, shared, row + 1 - dropped)
        return call(name, qkv[first:].copy(), gain, *rows.arrays()[:2], rotations[first:], cache)

    written = run("write", qkv, 0, 0)
    for first, dropped in ((0, 0), (103, 64), (PREFIX - 1, 128)):
        assert run("read", qkv[:, :64], first, dropped).tobytes() == written[first:].tobytes()


@on_every_device(LONG_SHAPES, quick=["phi-3"])
def test_long_contexts_of_several_sequences(build, device, name):
    """Past 1,024 positions a GPU's blocks take several turns."""
    shape = LONG_SHAPES[name]
    rng, lengths, dim = np.random.default_rng(0), [2300, 1025, 1024, 3], shape.head_dim
    ends = np.cumsum(lengths)
    paths = [list(range(end - length, end)) for end, length in zip(ends, lengths, strict=True)]
    qkv = 2 * rng.standard_normal((ends[-1], shape.qkv_width), np.float32)
    unturned = np.tile(np.repeat(np.float32([1, 0]), dim // 2), (len(qkv), 1))
    cache = np.zeros((2 * shape.kv_heads, len(qkv), shape.cache_dim), np.float16)
    by_head = qkv[:, : (shape.heads + 2 * shape.kv_heads) * dim].reshape(len(qkv), -1, dim)
    cache[..., :dim] = by_head[:, shape.heads :].transpose(1, 0, 2)
    cache = cache.view(np.int32)
    signature = [
        ("float32", "rows", shape.qkv_width),
        ("int32", "rows", ROW_FIELDS),
        ("int32", "seen"),
        ("float32", "rows", dim),
        ("int32", *cache.shape),
    ]

    def body(ops, qkv, rows, table, rotations, cache):
        batch = RowInputs(rows, table, rotations)
        args = AttentionArgs(qkv, shape, None, None, batch, Tables(dim // 2), cache)
        return ops.attention(args, FLOATS)

    call = build(device, {"attention": (signature, body)})

    def run(paths):
        rows, last = Rows(), [path[-1] for path in paths]
        for path in paths:
            rows.add(0, rows.share(path), len(path))
        return call("attention", qkv[last], *rows.arrays()[:2], unturned[last], cache)

    together, asking = run(paths), qkv.copy()
    asking[: len(paths), : shape.heads * dim] = qkv[ends - 1, : shape.heads * dim]
    expected = reference(shape, asking, [None, None], unturned, Tables(dim // 2), paths)
    np.testing.assert_allclose(together[:, : shape.heads * dim], expected, atol=1e-4)
    assert [run([path]).tobytes() for path in paths] == [row.tobytes() for row in together]

    rows, chunk = Rows(), paths[1][-23:]
    shared = rows.share(paths[1])
    for length in range(lengths[1] - len(chunk), lengths[1]):
        rows.add(0, shared, length + 1)
    chunked = call("attention", qkv[chunk], *rows.arrays()[:2], unturned[chunk], cache)
    assert chunked.tobytes() == run([paths[1][: row - ends[0] + 1] for row in chunk]).tobytes()
