from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from kernel_cases import SLOW, cpu_path
from products import as_read, random_matrix, rotated, rounds_to_tf32

from mlcspec.artifact.layout import FORMATS
from mlcspec.artifact.library import TensorSlice
from mlcspec.compiler.cpu.backend import TARGETS
from mlcspec.compiler.cpu.isa import ISAS
from mlcspec.compiler.ops import Matrix, Norm
from mlcspec.host.cpu import host_features

N, ROWS, EPS = 192, 140, 1e-5  # wide tiles then run past the last output tile and the last row
ROTATED = [("q4", 68 * 32), ("q5", 36 * 32), ("q6", 30 * 32), ("q8", 12 * 32)]
# Formats that keep a checkpoint's codes. The first four have every kind of code and factor.
KEPT = ["q4_k", "q6_k", "q8g64zp", "mxfp4"]
KEPT += ["q5_k", "q5_0", "q4_1", "q5_1", "q4g128z", "q4g256", "q6g32s16m"]


def check_products(build, device, quantization, arch=(), width=1056):
    kind, rng = FORMATS[quantization], np.random.default_rng(0)
    scales = {n: rng.choice(np.float32([-1 / 4, -1 / 8, 1 / 8, 1 / 4]), n) for n in (width, N // 2)}
    scaled = [("float32", n) for n in scales]  # every function's last arguments

    def matrix(tiles, rows, columns, given):
        input_scales = given[columns != width] if kind.rotated else None
        parts = ((TensorSlice("w", 0, rows // 32), tiles),)
        return Matrix(rows // 32, columns // 32, kind, parts, input_scales)

    def read(x):
        return as_read(x, kind, scales[x.shape[1]], device)

    tiles, w = random_matrix(rng, N, width, kind)
    down_tiles, down = random_matrix(rng, 32, N // 2, kind)
    x = rng.standard_normal((ROWS, width), np.float32)
    x[1], x[2] = 0, 1
    gain, bias = 1 + rng.random(width, np.float32), rng.random(N, np.float32)
    residual = rng.random((ROWS, N), np.float32)
    xs, ws = ("float32", "rows", width), ("int32", *tiles.shape)

    if kind.rotated:  # sums of these are exact in any order, so no int8 value is in doubt
        x = np.rint(x * 256) / 256

    def chained(ops, x, w, gain, down, *s, hinted):
        norm, down = Norm(gain, N // 2, EPS), matrix(down, 32, N // 2, s)
        y = ops.linear(x, matrix(w, N // 2, width, s), reader=(norm, down) if hinted else None)
        return ops.linear(y, down, norm=norm)

    chain = [xs, ("int32", N // 64, *ws[2:]), ("float32", N // 2), ("int32", *down_tiles.shape)]
    functions = {
        "hinted": (chain, partial(chained, hinted=True)),
        "unhinted": (chain, partial(chained, hinted=False)),
        "linear": (
            [xs, ws, ("float32", N), ("float32", "rows", N)],
            lambda ops, x, w, b, r, *s: ops.linear(x, matrix(w, N, width, s), bias=b, residual=r),
        ),
        "listed": (
            [xs, ws, ("int32", "out_tiles")],
            lambda ops, x, w, out_tiles, *s: ops.linear(
                x, matrix(w, N, width, s), out_tiles=out_tiles
            ),
        ),
        "mlp": (
            [xs, ws, ("float32", width), ("int32", *down_tiles.shape)],
            lambda ops, x, w, gain, down, *s: ops.mlp(
                x,
                Norm(gain, width, EPS),
                matrix(w, N, width, s),
                "silu",
                matrix(down, 32, N // 2, s),
                None,
            ),
        ),
        "embed": (
            [("int32", "rows"), ws],
            lambda ops, ids, w, *s: ops.embed(ids, matrix(w, N, width, s)),
        ),
    }
    functions = {name: (types + scaled, body) for name, (types, body) in functions.items()}
    built = build(device, functions, arch)

    def call(name, *arrays, **way):
        return built(name, *arrays, *scales.values(), **way)

    product = read(x) @ w.T
    linear = call("linear", x, tiles, bias, residual)
    np.testing.assert_allclose(linear, product + bias + residual, rtol=2e-5, atol=2e-5)
    listed = call("listed", x, tiles, np.int32([0, 2, 3, 4, 5]))
    np.testing.assert_allclose(listed, np.delete(product, np.s_[32:64], 1), rtol=2e-5, atol=2e-5)
    if kind.float_type:  # a card's NaN has every bit of its fraction set, so rounding carries far
        broken = x[:2].copy()
        broken.view(np.int32)[:, 0] = 0x7FFFFFFF, -1
        assert np.isnan(call("linear", broken, tiles, bias, residual[:2])).all()
    ids = rng.permutation(N).astype(np.int32)
    table = rotated(w) * scales[width] if kind.rotated else w
    np.testing.assert_array_equal(call("embed", ids, tiles), table[ids].astype(np.float32))

    normed = x / np.sqrt((x.astype(float) ** 2).mean(1, keepdims=True) + EPS) * gain
    gate, up = (read(normed) @ w.T).reshape(ROWS, -1, 2, 32).transpose(2, 0, 1, 3)
    expected = read((gate / (1 + np.exp(-gate)) * up).reshape(ROWS, -1)) @ down.T
    mlp = call("mlp", x, tiles, gain, down_tiles)
    # A value on the edge of an int8 step may round either way, which touches a few rows.
    errors = np.abs(mlp - expected).max(1) / np.abs(expected).max(1).clip(1e-9)
    # So may one on the edge of TF32's far finer steps, which touches most rows a little.
    assert np.median(errors) < (2e-4 if rounds_to_tf32(kind, device) else 1e-5)
    assert errors.max() < 2e-2

    chain = (tiles[: N // 64], gain[: N // 2], down_tiles)
    expected = {True: (linear, mlp, call("unhinted", x, *chain))}
    expected[False] = expected[True]
    if rounds_to_tf32(kind, device):  # the one case in which the sets of kernels differ
        plain = partial(call, fast=False)
        linear = plain("linear", x, tiles, bias, residual)
        np.testing.assert_allclose(linear, x @ w.T + bias + residual, rtol=2e-5, atol=2e-5)
        mlp = plain("mlp", x, tiles, gain, down_tiles)
        expected[False] = linear, mlp, plain("unhinted", x, *chain)
    for turn, count in enumerate(
        [1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 16, 17, 21, 22, 32, 33, 64, 65, 129]
    ):
        pick = rng.permutation(ROWS)[:count]
        for fast in (True, False) if device != "cpu" and count in (1, 5, 33) else (True,):
            way, (linear, mlp, unhinted) = {"threads": 1 + turn % 3, "fast": fast}, expected[fast]
            again = call("linear", x[pick], tiles, bias, residual[pick], **way)
            assert again.tobytes() == linear[pick].tobytes()
            again = call("mlp", x[pick], tiles, gain, down_tiles, **way)
            assert again.tobytes() == mlp[pick].tobytes()
            assert call("hinted", x[pick], *chain, **way).tobytes() == unhinted[pick].tobytes()


def check_segments(build, device, names, arch=(), width=40 * 32):
    """One matrix, with a segment of two output tiles in each format."""
    rng, kinds = np.random.default_rng(0), [FORMATS[name] for name in names]
    tiles, weights = zip(*(random_matrix(rng, 64, width, kind) for kind in kinds), strict=True)
    x, order = rng.standard_normal((ROWS, width), np.float32), np.int32(rng.permutation(width))
    x[1], x[2] = 0, 1
    bias = rng.random(64 * len(kinds), np.float32)
    residual = rng.random((ROWS, len(bias)), np.float32)

    def segment(kind, own, order=None, below=None):
        parts = ((TensorSlice("w", 0, 2), own),)
        return Matrix(2, width // 32, kind, parts, None, order if kind.permuted else None, below)

    def linear(ops, x, residual, bias, order, *stored):
        matrix = None
        for kind, own in zip(kinds[::-1], stored[::-1], strict=True):
            matrix = segment(kind, own, order, matrix)
        return ops.linear(x, matrix, bias=bias, residual=residual)

    fixed = [bias, order, *tiles]
    types = [("float32", "rows", width), ("float32", "rows", len(bias))]
    functions = {"linear": (types + [(a.dtype.name, *a.shape) for a in fixed], linear)}
    for kind, own in zip(kinds, tiles, strict=True):
        functions[kind.name] = (
            [("int32", "rows"), ("int32", *own.shape)],
            lambda ops, ids, own, kind=kind: ops.embed(ids, segment(kind, own)),
        )
    call, ids = build(device, functions, arch), np.int32(rng.permutation(64))

    products = []
    for kind, own, w in zip(kinds, tiles, weights, strict=True):
        np.testing.assert_array_equal(call(kind.name, ids, own), w[ids].astype(np.float32))
        products.append(as_read(x[:, order] if kind.permuted else x, kind, None, device) @ w.T)
    whole = call("linear", x, residual, *fixed)
    np.testing.assert_allclose(whole, np.hstack(products) + bias + residual, rtol=2e-5, atol=5e-5)
    for turn, count in enumerate([1, 2, 3, 4, 5, 8, 9, 17, 21, 22, 33, 65]):
        pick = rng.permutation(ROWS)[:count]
        for fast in (True, False) if device != "cpu" and count in (1, 5, 33) else (True,):
            again = call("linear", x[pick], residual[pick], *fixed, threads=1 + turn % 3, fast=fast)
            assert again.tobytes() == whole[pick].tobytes()


def test_kept_codes_equal_numpy_and_ignore_the_other_rows(build, device):
    check_segments(build, device, KEPT if device == "cpu" else KEPT[:4])


@SLOW
@pytest.mark.parametrize(("path", "width"), [("avx512", 192), ("avx2", 1280), ("portable", 384)])
def test_kept_codes_on_other_cpu_paths(build, path, width):
    check_segments(build, "cpu", KEPT, cpu_path(path), width)


@pytest.mark.slow_on("vulkan", "q0f32")
@pytest.mark.parametrize("quantization", ["q4f16_1", "q8f16_1", "q0f16", "q0bf16", "q0f32"])
def test_products_equal_numpy_and_ignore_the_other_rows(build, device, quantization):
    check_products(build, device, quantization)


@pytest.mark.slow_on("opencl", "q6")
@pytest.mark.slow_on("vulkan", "q5", "q8")
@pytest.mark.parametrize(("quantization", "width"), ROTATED)
def test_rotated_products_in_scale_groups_of_two_and_four_tiles(build, device, quantization, width):
    check_products(build, device, quantization, width=width)


@pytest.mark.parametrize(
    ("path", "quantization", "width"),
    [
        pytest.param(path, *case, marks=() if path != "avx512" and case[0] == "q4" else SLOW)
        for path in ("avx512", "avx2", "portable")
        for case in (*ROTATED, ("q4f16_1", 1056), ("q8f16_1", 1056), ("q0f16", 1056))
    ],
)
@pytest.mark.faults
def test_other_cpu_paths(build, path, quantization, width):
    check_products(build, "cpu", quantization, cpu_path(path), width)


@pytest.mark.faults
def test_avxvnni_gives_the_right_products(build, monkeypatch):
    """AVX-512 has the same instruction in another encoding. AVX2 can still run the same loops."""
    path = "avxvnni"
    if "avx512_vnni" in host_features() and "avx_vnni" not in host_features():
        monkeypatch.setitem(TARGETS, ("x86_64", path), TARGETS["x86_64", "avx512vnni"])
    elif "avx_vnni" not in host_features():
        (path,) = cpu_path("avx2")
        monkeypatch.setitem(ISAS, path, replace(ISAS["avxvnni"], dot=ISAS[path].dot))
    check_products(build, "cpu", "q5", [path], 36 * 32)
    check_segments(build, "cpu", [*KEPT[:2], "mxfp4"], [path])


@pytest.mark.slow_on("opencl", "q4f16_1")
@pytest.mark.slow_on("vulkan", "q8f16_1")
@pytest.mark.parametrize("quantization", ["q4f16_1", "q8f16_1"])
def test_steps_taken_several_at_a_time_with_a_short_last_range(build, device, quantization):
    check_products(build, device, quantization, width=68 * 32)
