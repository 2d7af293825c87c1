"""Random stored matrices, and activations as the kernels read them."""

import ml_dtypes
import numpy as np

from mlcspec.artifact.layout import pack, pack_floats
from mlcspec.loaders.arrays import Codes


def random_matrix(rng, rows, columns, kind):
    """(tiles, the weights that they stand for)"""
    if kind.float_type:
        weights = (rng.standard_normal((rows, columns)) / 8).astype(kind.float_dtype)
        weights[1, :8] = 3e-7  # subnormal in float16
        return pack_floats(weights, kind), weights.astype(float)
    matrix = random_codes(rng, rows, columns, kind.coding(columns // 32))
    return pack(matrix, kind), values_of(matrix, kind.coding(columns // 32))


def random_codes(rng, rows, columns, coding):
    codes = rng.integers(0, 2**coding.bits, (rows, columns), np.uint8)
    codes[0] = 2**coding.bits - 1  # the largest integer sums
    groups, size = (rows, -(-columns // coding.group)), 1 / 128 if coding.sub_group else 1
    scales = (rng.standard_normal(groups) * size / 2 ** (coding.bits + 1)).astype(np.float16)
    offsets = sub_scales = sub_offsets = None
    if coding.offsets == "added":
        offsets = (rng.standard_normal(groups) * size / 4).astype(np.float16)
    elif coding.offsets == "zero points":
        offsets = rng.integers(0, 2**coding.bits + 1, groups).astype(np.float16)
    if coding.sub_group:
        most = min(128, 2 ** (13 - coding.bits))  # so that float32 holds a scale times a code
        both = rng.integers(-most, most, (2, rows, columns // coding.sub_group), np.int8)
        sub_scales, sub_offsets = both[0], None if offsets is None else both[1]
    return Codes(codes, scales, offsets, sub_scales, sub_offsets)


def values_of(matrix, coding):
    """In float64, where nothing is rounded."""
    codes = matrix.codes.astype(float)

    def spread(factors, run):
        return 1 if factors is None else factors.astype(float)[:, np.arange(codes.shape[1]) // run]

    scales = spread(matrix.scales, coding.group) * spread(matrix.sub_scales, coding.sub_group)
    offsets = spread(matrix.offsets, coding.group) * spread(matrix.sub_offsets, coding.sub_group)
    if coding.fp4:
        return 2 * matrix.codes.view(ml_dtypes.float4_e2m1fn).astype(float) * scales
    if coding.offsets == "added":
        return codes * scales + offsets
    return (codes - (2 ** (coding.bits - 1) if coding.offsets == "none" else offsets)) * scales


def rotated(x):
    """In the type of x, and in the order in which the kernels add."""
    for step in (1, 2, 4, 8, 16):
        low, high = np.moveaxis(x.reshape(-1, 2, step), 1, 0)
        x = np.stack([low + high, low - high], axis=1).reshape(x.shape)
    return x


def rounds_to_tf32(kind, device):
    """In the fast set of kernels."""
    return device == "cuda" and kind.bits == 16


def as_read(x, kind, input_scales, device):
    """Quantized weights meet int8 activations, with a scale for each tile.

    On the CPU, rotated ones have the weights' scale groups.
    """
    if rounds_to_tf32(kind, device):
        x = ((x.astype(np.float32).view(np.int32) + 0x1000) & ~0x1FFF).view(np.float32)
    if kind.float_type:
        return x.astype(float)
    tiles = kind.scale_group(x.shape[1] // 32) if device == "cpu" and kind.rotated else 1
    x, scale_group = x.astype(np.float32), 32 * tiles
    x = rotated(x * input_scales) if kind.rotated else x
    peak = np.abs(x).reshape(len(x), -1, scale_group).max(-1).repeat(scale_group, axis=1)
    return np.rint(x * (np.float32(127) / np.maximum(peak, np.float32(1e-30)))) * (peak / 127.0)
