import numpy as np
import pytest

from hardware import usable
from mlcspec.artifact.layout import QUANTIZATIONS, pack_codes, pack_floats
from mlcspec.artifact.library import Part
from mlcspec.artifact.processor import CPU_FEATURES, host_features
from mlcspec.compiler.build import BACKENDS
from mlcspec.compiler.gpu.backend import gpu_backend
from mlcspec.compiler.gpu.dialect import Cuda, Dialect
from mlcspec.compiler.ops import Matrix, Norm

K, N, ROWS, EPS = 1056, 128, 70, 1e-5


def random_matrix(rng, rows, columns, kind):
    """(tiles, the weights that they stand for)"""
    if kind.float_type:
        weights = (rng.standard_normal((rows, columns)) / 8).astype(kind.float_dtype)
        weights[1, :8] = 3e-7  # subnormal in float16
        return pack_floats(weights, kind), weights.astype(float)
    codes = rng.integers(0, 2**kind.bits, (rows, columns), np.uint8)
    codes[0] = 2**kind.bits - 1  # the largest integer sums
    scales = (rng.standard_normal((rows, columns // 32)) / 2 ** (kind.bits + 1)).astype(np.float16)
    weights = (codes.astype(float) - kind.zero_code) * scales.astype(float).repeat(32, axis=1)
    return pack_codes(codes, scales, kind), weights


def as_read(x, kind):
    """Quantized weights meet int8 activations, with a scale for each 32."""
    if kind.float_type:
        return x.astype(float)
    x = x.astype(np.float32)
    peak = np.abs(x).reshape(len(x), -1, 32).max(-1).repeat(32, axis=1)
    return np.rint(x * (np.float32(127) / np.maximum(peak, np.float32(1e-30)))) * (peak / 127.0)


def matrix(tiles, rows, columns):
    return Matrix(rows // 32, columns // 32, ((Part("w", 0, rows // 32), tiles),))


def check_products(build, device, quantization, arch=()):
    kind, rng = QUANTIZATIONS[quantization], np.random.default_rng(0)
    tiles, w = random_matrix(rng, N, K, kind)
    down_tiles, down = random_matrix(rng, 32, N // 2, kind)
    x = rng.standard_normal((ROWS, K), np.float32)
    x[1], x[2] = 0, 1
    gain, bias = 1 + rng.random(K, np.float32), rng.random(N, np.float32)
    residual = rng.random((ROWS, N), np.float32)
    xs, ws = ("float32", "rows", K), ("int32", *tiles.shape)
    functions = {
        "linear": (
            [xs, ws, ("float32", N), ("float32", "rows", N)],
            lambda ops, x, w, b, r: ops.linear(x, matrix(w, N, K), bias=b, residual=r),
        ),
        "listed": (
            [xs, ws, ("int32", "panels")],
            lambda ops, x, w, panels: ops.linear(x, matrix(w, N, K), panels=panels),
        ),
        "mlp": (
            [xs, ws, ("float32", K), ("int32", *down_tiles.shape)],
            lambda ops, x, w, gain, down: ops.mlp(
                x, Norm(gain, K, EPS), matrix(w, N, K), "silu", matrix(down, 32, N // 2), None
            ),
        ),
        "embed": ([("int32", "rows"), ws], lambda ops, ids, w: ops.embed(ids, matrix(w, N, K))),
    }
    call = build(device, quantization, functions, arch)

    product = as_read(x, kind) @ w.T
    linear = call("linear", x, tiles, bias, residual)
    np.testing.assert_allclose(linear, product + bias + residual, rtol=2e-5, atol=2e-5)
    listed = call("listed", x, tiles, np.int32([0, 2, 3]))
    np.testing.assert_allclose(listed, np.delete(product, np.s_[32:64], 1), rtol=2e-5, atol=2e-5)
    ids = rng.permutation(N).astype(np.int32)
    np.testing.assert_array_equal(call("embed", ids, tiles), w[ids].astype(np.float32))

    normed = x / np.sqrt((x.astype(float) ** 2).mean(1, keepdims=True) + EPS) * gain
    gate, up = (as_read(normed, kind) @ w.T).reshape(ROWS, -1, 2, 32).transpose(2, 0, 1, 3)
    expected = as_read((gate / (1 + np.exp(-gate)) * up).reshape(ROWS, -1), kind) @ down.T
    mlp = call("mlp", x, tiles, gain, down_tiles)
    # A value on the edge of an int8 step may round either way, which touches a few rows.
    errors = np.abs(mlp - expected).max(1) / np.abs(expected).max(1).clip(1e-9)
    assert np.median(errors) < 1e-5 and errors.max() < 2e-2

    for turn, count in enumerate([1, 2, 3, 4, 5, 8, 9, 16, 17, 33, 64, 65]):
        pick, threads = rng.permutation(ROWS)[:count], 1 + turn % 3
        again = call("linear", x[pick], tiles, bias, residual[pick], threads=threads)
        assert again.tobytes() == linear[pick].tobytes()
        again = call("mlp", x[pick], tiles, gain, down_tiles, threads=threads)
        assert again.tobytes() == mlp[pick].tobytes()


@pytest.mark.parametrize("quantization", ["q4f16_1", "q8f16_1", "q0f16", "q0bf16", "q0f32"])
def test_products_equal_numpy_and_ignore_the_other_rows(build, device, quantization):
    check_products(build, device, quantization)


@pytest.mark.parametrize("quantization", ["q4f16_1", "q8f16_1", "q0f16"])
@pytest.mark.parametrize("path", ["avx512", "avx2", "portable"])
def test_other_cpu_paths(build, path, quantization):
    if not host_features() >= set(CPU_FEATURES[path]):
        pytest.skip(f"this CPU cannot run the {path} path")
    check_products(build, "cpu", quantization, [path])


@pytest.mark.gpu
def test_cudas_tiles_of_rows_on_opencl(build, monkeypatch):
    """CUDA's kernels in all but their dot product and float16 instruction, with no card."""
    dialect = Dialect(**vars(Cuda()))
    monkeypatch.setitem(
        BACKENDS, "opencl", lambda kind, arch: gpu_backend(kind, {"kind": "opencl"}, dialect)
    )
    check_products(build, usable("opencl"), "q4f16_1")
