import numpy as np

from mlcspec.compiler import formulas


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
