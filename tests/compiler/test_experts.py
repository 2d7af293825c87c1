import numpy as np
import pytest
from kernel_cases import SLOW, cpu_path, on_every_device
from products import as_read, random_matrix, rounds_to_tf32

from mlcspec.artifact.layout import FORMATS, padded
from mlcspec.artifact.library import TensorSlice
from mlcspec.compiler.ops import Matrix, Mixture, Norm

ROWS, WIDTH, INNER, EPS = 70, 128, 64, 1e-5
# By quantization: the mixture, and whether it has scales and a residual.
CASES = {
    "q4": (Mixture(20, 3, shared=1), False, True),
    "q8f16_1": (Mixture(32, 2, shared=2, activation="gelu_tanh"), True, False),
    "q0f16": (Mixture(5, 2, normalized=False), True, True),
    "mxfp4": (Mixture(6, 4, activation="clamped_swiglu"), False, True),  # with biases, as gpt-oss
}
GATINGS = {
    "silu": lambda g, u: g / (1 + np.exp(-g)) * u,
    "gelu_tanh": lambda g, u: g / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (g + 0.044715 * g**3))) * u,
    "clamped_swiglu": lambda g, u: (
        GATINGS["silu"](1.702 * g.clip(max=7), u.clip(-7, 7) + 1) / 1.702
    ),
}


def shares(mixture, scores, scales):
    """[rows, stacked]: how much of each expert a row takes."""
    routed = scores[:, : mixture.experts].astype(float)
    chosen = np.argsort(np.argsort(-routed, axis=1, kind="stable"), axis=1) < mixture.chosen
    weights = np.exp(routed - routed.max(1, keepdims=True))
    weights /= (weights * chosen if mixture.normalized else weights).sum(1, keepdims=True)
    gate = 1 / (1 + np.exp(-scores[:, [mixture.experts] * mixture.shared]))
    return np.concatenate([weights * chosen * scales, gate], axis=1)


def check_experts(build, device, quantization, arch=()):
    kind, rng = FORMATS[quantization], np.random.default_rng(0)
    mixture, scaled, with_residual = CASES[quantization]
    gate_up_tiles, gate_up = random_matrix(rng, mixture.stacked * 2 * INNER, WIDTH, kind)
    down_tiles, down = random_matrix(rng, mixture.stacked * WIDTH, INNER, kind)
    x, residual = rng.standard_normal((2, ROWS, WIDTH), np.float32)
    scores = np.rint(4 * rng.standard_normal((ROWS, mixture.score_width), np.float32)) / 2  # ties
    scores[:, 1] += 6  # more rows than one pass of the main loop takes
    scores[:, 2] = -50  # none
    scores[0, : mixture.experts], scores[1, 3] = -300, 300
    gain, scales = (1 + rng.random(n, np.float32) for n in (WIDTH, padded(mixture.experts)))
    input_scales = [rng.choice(np.float32([-1 / 4, 1 / 8]), n) for n in (WIDTH, INNER)]
    cut = 10 if device != "cpu" else None  # a GPU's buffer may end within an expert
    pieces = [np.split(tiles, [cut] if cut else []) for tiles in (gate_up_tiles, down_tiles)]
    biases = [kind.fp4 * 3 * rng.standard_normal(len(w), np.float32) for w in (gate_up, down)]
    fixed = [gain, scales, *biases, *input_scales, *pieces[0], *pieces[1]]

    def body(ops, x, scores, residual, gain, scales, first_bias, second_bias, *given):
        def matrix(i, out_tiles, inputs):
            ends = [0, cut, out_tiles] if cut else [0, out_tiles]
            tiles = given[2 + i * len(pieces[0]) :]
            parts = tuple(
                (TensorSlice("w", *ends[j : j + 2]), tiles[j]) for j in range(len(ends) - 1)
            )
            return Matrix(out_tiles, inputs // 32, kind, parts, given[i] if kind.rotated else None)

        matrices = matrix(0, len(gate_up_tiles), WIDTH), matrix(1, len(down_tiles), INNER)
        extras = {
            "scales": scales if scaled else None,
            "biases": (first_bias, second_bias) if kind.fp4 else (None, None),
            "residual": residual if with_residual else None,
        }
        return ops.experts(x, Norm(gain, WIDTH, EPS), scores, mixture, *matrices, **extras)

    signature = [("float32", "rows", a.shape[1]) for a in (x, scores, residual)]
    signature += [(a.dtype.name, *a.shape) for a in fixed]
    call = build(device, {"experts": (signature, body)}, arch)

    def run(pick, **way):
        return call("experts", x[pick], scores[pick], residual[pick], *fixed, **way)

    normed = x / np.sqrt((x.astype(float) ** 2).mean(1, keepdims=True) + EPS) * gain
    both = as_read(normed, kind, input_scales[0], device) @ gate_up.T + biases[0]
    gate, up = both.reshape(ROWS, -1, 2, 32).transpose(2, 0, 1, 3)
    gated = GATINGS[mixture.activation](gate, up).reshape(-1, INNER)
    gated = as_read(gated, kind, input_scales[1], device).reshape(ROWS, -1, INNER)
    taken = shares(mixture, scores, scales[: mixture.experts] if scaled else 1)
    expected = np.einsum("re,rei,eoi->ro", taken, gated, down.reshape(-1, WIDTH, INNER))
    expected += taken @ biases[1].reshape(-1, WIDTH)
    whole = run(range(ROWS))
    # A value on the edge of an int8 step may round either way, which touches a few rows.
    errors = np.abs(whole - residual * with_residual - expected).max(1) / np.abs(expected).max(1)
    assert np.median(errors) < 1e-5 and errors.max() < 2e-2

    by_set = run(range(ROWS), fast=0) if rounds_to_tf32(kind, device) else whole, whole
    for turn, count in enumerate([1, 1, 2, 4, 9, 33]):
        pick, fast = rng.permutation(ROWS)[:count], turn % 2
        assert run(pick, threads=1 + turn % 3, fast=fast).tobytes() == by_set[fast][pick].tobytes()
    scores[3] = np.nan  # a row that has gone wrong harms no other
    assert run(range(8))[4:].tobytes() == whole[4:8].tobytes()


@on_every_device(CASES, quick=["q4"], cpu_only=["q8f16_1"])
def test_experts_equal_numpy_and_ignore_the_other_rows(build, device, name):
    check_experts(build, device, name)


@SLOW
@pytest.mark.parametrize("path", ["avx2", "portable"])
def test_other_cpu_paths(build, path):
    check_experts(build, "cpu", "q4", cpu_path(path))
