import numpy as np
import pytest

from checkpoints import noise, refusal
from mlcspec.artifact.quantize import find_quantization, quantize


def squared_errors(matrix, levels, scales):
    """For each group, in float64."""
    groups = matrix.reshape(-1, 32).astype(np.float64)
    return ((levels.reshape(-1, 32) * scales.reshape(-1, 1).astype(float) - groups) ** 2).sum(1)


def our_errors(matrix, bits):
    codes, scales = quantize(matrix, bits)
    assert codes.max() < 2**bits
    return squared_errors(matrix, codes.astype(int) - 2 ** (bits - 1), scales)


def q4_0_errors(matrix):
    """llama.cpp's rule: the value of largest magnitude is level -8."""
    groups = matrix.reshape(-1, 32)
    scales = np.take_along_axis(groups, np.abs(groups).argmax(axis=1)[:, None], axis=1) / -8
    levels = np.minimum(np.floor(groups / scales + 8.5), 15) - 8
    return squared_errors(matrix, levels, scales.astype(np.float16))


@pytest.mark.parametrize("magnitude", [1e-7, 1e-5, 0.02, 1000])
@pytest.mark.parametrize("power", [1, 3])  # 3 gives heavy tails
def test_no_group_is_worse_than_with_q4_0(magnitude, power):
    matrix = noise(160, 1024) ** power * np.float32(magnitude)  # more than one chunk
    assert (our_errors(matrix, 4) <= q4_0_errors(matrix) * (1 + 1e-5)).all()


def test_the_search_gains_on_q4_0():
    matrix = 0.02 * noise(64, 1024)
    assert our_errors(matrix, 4).sum() < 0.96 * q4_0_errors(matrix).sum()


def test_eight_bits_are_some_250_times_closer_than_four():
    matrix = 0.02 * noise(64, 1024)
    assert our_errors(matrix, 8).sum() < q4_0_errors(matrix).sum() / 230


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("sign", [1, -1])
def test_values_on_the_grid_are_kept_exactly(bits, sign):
    half = 2 ** (bits - 1)
    levels = np.random.default_rng(0).integers(1 - half, half, (32, 32))
    levels[:, 5], levels[7] = -half, 0
    assert not our_errors((sign * levels / 64).astype(np.float32), bits).any()


def test_an_unsupported_quantization_names_the_nearest():
    assert "q3f16_1 is not supported; the nearest is q4f16_1" in refusal(
        find_quantization, "q3f16_1"
    )
    assert "Choose from q0f32" in refusal(find_quantization, "int4")
