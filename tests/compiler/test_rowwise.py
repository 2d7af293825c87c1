import math

import numpy as np

from mlcspec.compiler import formulas
from mlcspec.compiler.ops import Norm


def test_columns_meet_a_gate_and_a_vector(build, device):
    def body(ops, x, vector):
        gated = ops.pointwise(formulas.Gated("silu"), ops.columns(x, 96, 64), ops.columns(x, 0, 64))
        return ops.pointwise(formulas.multiply, gated, vector)

    call = build(device, {"gated": ([("float32", "rows", 160), ("float32", 64)], body)})
    rng = np.random.default_rng(0)
    x, vector = rng.standard_normal((7, 160), np.float32), rng.standard_normal(64, np.float32)
    whole = call("gated", x, vector)
    np.testing.assert_allclose(
        whole, x[:, 96:] / (1 + np.exp(-x[:, 96:])) * x[:, :64] * vector, 1e-5
    )
    assert call("gated", x[5:6], vector).tobytes() == whole[5].tobytes()


def test_layer_norm_and_gelu_leave_the_padding_out(build, device):
    def body(ops, x, weight, bias):
        return ops.pointwise(formulas.gelu, ops.norm(x, Norm(weight, 77, 1e-12, bias)))

    signature = [("float32", "rows", 96), ("float32", 96), ("float32", 96)]
    call = build(device, {"normed": (signature, body)})
    values = np.zeros((9, 96), np.float32)
    values[:, :77] = 2 * np.random.default_rng(0).standard_normal((9, 77))
    values[:7, :77] += 20
    x, weight, bias = values[:7], values[7], values[8]
    centred = x[:, :77] - x[:, :77].mean(1, np.float64, keepdims=True)
    normed = np.pad(centred / centred.std(1, keepdims=True), ((0, 0), (0, 19))) * weight + bias
    expected = normed / 2 * (1 + np.vectorize(math.erf)(normed / math.sqrt(2)))
    whole = call("normed", x, weight, bias)
    np.testing.assert_allclose(whole, expected, 1e-5, 1e-5)
    assert call("normed", x[5:6], weight, bias).tobytes() == whole[5].tobytes()
