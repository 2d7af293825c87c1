import functools
from dataclasses import replace

import numpy as np
import pytest
from kernel_cases import SLOW, cpu_path, on_every_device

from mlcspec.artifact.layout import QUANTIZATIONS
from mlcspec.artifact.library import ROW_FIELDS, RotaryTable
from mlcspec.compiler.ops import AttentionArgs, AttentionShape, Matrix, RowInputs, Tables
from mlcspec.host.cpu import CPU_FEATURES, host_cpu_path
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
for shapes in (SHAPES, LONG_SHAPES):
    shapes |= {f"{name}-int8": replace(shape, cache_dtype="int8") for name, shape in shapes.items()}
QUICK = ["grouped-int8", "everything"]
# On GPUs, test_split_kv.py covers these in less time.
CPU_ONLY = [*(name for name in SHAPES | LONG_SHAPES if name.endswith("int8")), "sinks"]
FLOATS = Matrix(1, 1, QUANTIZATIONS["q0f32"], ())  # a reader that needs no quantized activations


def norm_weights(shape, rng):
    """Of q and k. A shape with sinks has no norms, and its sinks take the place of the first."""
    gains = 1 + rng.random((2, shape.cache_dim), np.float32)
    if shape.sinks:
        gains[0, :4] = -200, 200, 0, 5  # the first two are far from every score
    return gains


def hadamard(shape):
    """Of a padded head."""
    i = np.arange(shape.cache_dim)
    signs = (-1.0) ** np.bitwise_count(i[:, None] & i & (shape.hadamard - 1))
    return signs * (i[:, None] // shape.hadamard == i // shape.hadamard)


def as_codes(shape, heads):
    rotated = heads @ hadamard(shape)[: shape.head_dim]
    scales = np.abs(rotated).max(-1, keepdims=True) / 127
    return np.round(rotated / scales), scales


def as_cached(shape, heads):
    if not shape.int8:
        return heads.astype(np.float16).astype(float)
    codes, scales = as_codes(shape, heads)
    return codes * scales @ hadamard(shape)[:, : shape.head_dim] / shape.hadamard


def assert_close(call, shape, out, expected, atol):
    """With an int8 cache, a device may round the queries and the weights to 8 bits as well."""
    if not shape.int8:
        atol += 6e-3 * (call.device.kind == "cuda")  # tensor cores take both in float16
        return np.testing.assert_allclose(out[:, : expected.shape[1]], expected, atol=atol)
    errors = np.linalg.norm(out[:, : expected.shape[1]] - expected, axis=1)
    errors /= np.linalg.norm(expected, axis=1)
    assert errors.mean() < 0.025 and errors.max() < 0.06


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
    k, v = (as_cached(shape, x).repeat(heads // kv_heads, axis=1) for x in (k, v))
    out = []
    for row, path in enumerate(paths):
        seen = path[-shape.window :]
        scores = np.einsum("hd,thd->ht", q[row], k[seen]) * shape.scale
        weights = np.exp(shape.cap * np.tanh(scores / shape.cap) if shape.cap else scores)
        total = weights.sum(1) + (np.exp(gains[0, :heads].astype(float)) if shape.sinks else 0)
        out.append(np.einsum("ht,thd->hd", weights / total[:, None], v[seen]))
    return np.reshape(out / (1 + np.exp(-gates)) if shape.gated else out, (len(paths), -1))


def poisoned_cache(shape, slots=SLOTS):
    """And any scales. All ones are NaN in either kind of float."""
    widths = [shape.cache_words, 1][: 1 + shape.int8]
    return [np.full((2 * shape.kv_heads, slots, width), -1, np.int32) for width in widths]


def rotations_at(positions, shape, tables):
    half = shape.head_dim // 2
    starts = {RotaryTable(Rope(1e4 / (1 + at)), half): at for at in range(0, tables.pairs, half)}
    return Rotations(starts).at(np.int32(positions))


@functools.cache
def compiled(build, device, name, slots=SLOTS, path=None):
    shape = (SHAPES | LONG_SHAPES)[name]
    tables = TABLES.get(name.removesuffix("-int8"), Tables(shape.head_dim // 2))
    signature = [
        ("float32", "rows", shape.qkv_width),
        *[("float32", shape.cache_dim)] * 2,
        ("int32", "rows", ROW_FIELDS),
        ("int32", "seen"),
        ("float32", "rows", 2 * tables.pairs),
        *[("int32", *tensor.shape) for tensor in poisoned_cache(shape, slots)],
    ]

    def body(ops, qkv, q_norm, k_norm, rows, table, rotations, cache, scales=None):
        norms = (q_norm, k_norm) if shape.norm_eps else (None, None)
        batch = RowInputs(rows, table, rotations)
        sinks = q_norm if shape.sinks else None
        args = AttentionArgs(qkv, shape, *norms, batch, tables, cache, sinks, scales)
        return ops.attention(args, FLOATS)

    arch = cpu_path(path) if path else ()
    return shape, tables, build(device, {"attention": (signature, body)}, arch)


@pytest.mark.slow_on("vulkan", "gated", "keys-as-values")
@on_every_device(SHAPES, quick=QUICK, cpu_only=CPU_ONLY)
def test_attention_equals_numpy_and_depends_on_logical_order_alone(build, device, name):
    check_prompt_and_tree(*compiled(build, device, name))


@SLOW
@pytest.mark.parametrize("path", [path for path in CPU_FEATURES if path != host_cpu_path()])
def test_each_cpu_path_multiplies_codes_in_its_own_way(build, path):
    check_prompt_and_tree(*compiled(build, "cpu", "grouped-int8", path=path))


def check_prompt_and_tree(shape, tables, call):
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
        arrays = (qkv[order], *gains, fields, table, rotations[order], *cache)
        return dict(zip(order, call("attention", *arrays, threads=threads), strict=True))

    whole = run(range(len(paths)), 0)
    out, width = np.stack([whole[row] for row in range(len(paths))]), shape.heads * shape.head_dim
    # A key on the edge of a float16 step may round either way.
    assert_close(
        call, shape, out, reference(shape, qkv, gains, rotations, tables, paths), atol=1e-3
    )
    assert not out[:, width:].any()
    for turn, last in enumerate([0, 15, 16, 63, 64, 128, *range(PREFIX + 3, len(paths), 4)]):
        for row, result in run(paths[last], 40, threads=1 + turn % 3).items():
            assert result.tobytes() == whole[row].tobytes()

    rows = Rows()  # in one table, as a prompt and its tree are, the rows can share their loads
    shared = rows.share(range(PREFIX))
    for path in paths:
        rows.add(0, shared, min(len(path), PREFIX), path[PREFIX:])
    together = call("attention", qkv, *gains, *rows.arrays()[:2], rotations, *cache)
    assert together.tobytes() == out.tobytes()


@on_every_device(["grouped", *QUICK], quick=QUICK, cpu_only=CPU_ONLY)
@pytest.mark.parametrize("size", [3, 75], ids=["few", "many"])
def test_a_block_of_rows_that_see_one_another(build, device, name, size):
    """A row's own slot may be anywhere in what it sees, or not in it, whatever its position."""
    shape, tables, call = compiled(build, device, name)
    rng, context = np.random.default_rng(size), list(range(70))
    count = len(context) + size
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
        return call("attention", qkv[wanted], *gains, fields, table, rotations[wanted], *cache)

    for seen in (
        lambda row: context + block,
        lambda row: block[::-1] + context,  # a window may then leave the row itself out
        lambda row: context + [other for other in block if other != row],
        lambda row: context,
    ):
        paths = [context[: row + 1] for row in context] + [seen(row) for row in block]
        cache = [*map(call.device.upload, poisoned_cache(shape))]
        run(context, paths, 0, cache)
        together = run(block, paths, 0, cache)  # each reads slots that later rows write
        expected = reference(shape, qkv, gains, rotations, tables, paths)[block]
        assert_close(call, shape, together, expected, atol=1e-3)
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


@pytest.mark.slow_on("vulkan")  # which gets long contexts in test_split_kv.py
@pytest.mark.slow_on("cuda", "wide-and-windowed", "phi-3")
@on_every_device(LONG_SHAPES, quick=["phi-3-int8"], cpu_only=CPU_ONLY)
def test_long_contexts_of_several_sequences(build, device, name):
    """Past 1,024 positions a GPU's splits take several turns, and past 8,192 the CPU's do."""
    lengths = [8800 if device == "cpu" and name.startswith("fewer") else 2300, 1025, 1024, 3]
    ends, rng = np.cumsum(lengths), np.random.default_rng(0)
    shape, tables, call = compiled(build, device, name, int(ends[-1]))
    paths = [list(range(end - length, end)) for end, length in zip(ends, lengths, strict=True)]
    qkv = rng.standard_normal((ends[-1], shape.qkv_width), np.float32) * (1 if shape.int8 else 2)
    unturned = np.tile(np.repeat(np.float32([1, 0]), shape.head_dim // 2), (len(qkv), 1))
    gains, asked = norm_weights(shape, rng), slice(shape.heads * shape.head_dim)
    cache = [*map(call.device.upload, poisoned_cache(shape, len(qkv)))]

    def run(tables, threads=None):
        """Each is a list of slots, and the lengths of the rows that read it."""
        rows, own = Rows(), [slots[length - 1] for slots, lengths in tables for length in lengths]
        for slots, lengths in tables:
            shared = rows.share(slots)
            for length in lengths:
                rows.add(0, shared, length)
        batch = *rows.arrays()[:2], unturned[own]
        return call("attention", qkv[own], *gains, *batch, *cache, threads=threads)

    for first in range(0, len(qkv), 256):  # fills the cache, with rows that see only themselves
        run([([slot], [1]) for slot in range(first, min(first + 256, len(qkv)))])
    whole = [(path, [len(path)]) for path in paths]
    together, asking = run(whole), qkv.copy()
    asking[: len(paths), asked] = qkv[ends - 1, asked]
    assert_close(
        call, shape, together, reference(shape, asking, gains, unturned, tables, paths), 1e-4
    )
    for threads in (1, 5):  # with more threads, the CPU's splits are tasks of their own
        assert [run([one], threads).tobytes() for one in whole] == [*map(bytes, together)]

    for count, threads in ((23, 3), (40, 3), (170, 1)):  # the last fills Phi-3's tiles
        chunk = range(lengths[1] - count + 1, lengths[1] + 1)
        apart = run([(paths[1][:length], [length]) for length in chunk])
        assert run([(paths[1], chunk)], threads).tobytes() == apart.tobytes()


@on_every_device(["grouped-int8"], quick=QUICK)
def test_an_int8_cache_holds_rotated_heads_and_survives_zeros_and_outliers(build, device, name):
    shape, tables, call = compiled(build, device, name)
    rng, rows, count = np.random.default_rng(0), Rows(), 70
    heads = rng.standard_normal((count, shape.heads + 2 * shape.kv_heads, shape.head_dim), "f")
    keys, values = np.split(heads[:, shape.heads :], 2, axis=1)
    keys[..., 5] += 8  # as real models' keys have. It shifts all of a row's scores alike
    values[0] *= 0.01  # as an attention sink's are
    shared = rows.share(range(count))
    for row in range(count):
        rows.add(0, shared, row + 1)
    unturned = np.tile(np.repeat(np.float32([1, 0]), shape.head_dim // 2), (count, 1))
    qkv, gains = heads.reshape(count, -1), norm_weights(shape, rng)
    cache = [*map(call.device.upload, poisoned_cache(shape))]

    def run():
        return call("attention", qkv, *gains, *rows.arrays()[:2], unturned, *cache)

    paths = [list(range(row + 1)) for row in range(count)]
    assert_close(call, shape, run(), reference(shape, qkv, gains, unturned, tables, paths), None)
    codes, scales = (call.device.download(tensor)[:, :count].swapaxes(0, 1) for tensor in cache)
    expected_codes, expected_scales = as_codes(shape, heads[:, shape.heads :])
    np.testing.assert_allclose(scales.view(np.float32), expected_scales, rtol=1e-5)
    in_order = np.sort(np.ascontiguousarray(codes).view(np.int8))  # a device has its own order
    assert np.abs(in_order - np.sort(expected_codes)).mean() < 1e-3
    keys[:] = values[:] = 0
    assert not run().any()
