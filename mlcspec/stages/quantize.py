"""Rounding weights to integer codes, with a float16 scale for each group of 32 inputs."""

import numpy as np
from numpy.typing import NDArray

from mlcspec.artifact.layout import TILE

Floats = NDArray[np.float32]

_REACHES = (7.0, 7.5, 8.0)  # where a 4-bit group's extreme value may land, in steps from zero
_GROUPS_AT_ONCE = 4096  # keeps the working arrays in a core's cache
_SMALLEST_SCALE = np.float32(2.0**-24)


def quantize(matrix: Floats, bits: int) -> tuple[NDArray[np.uint8], NDArray[np.float16]]:
    """A padded matrix [N, K] -> codes [N, K] and scales [N, K/32]; infinite if out of range."""
    groups = matrix.reshape(-1, TILE)
    codes, scales = np.empty(groups.shape, np.uint8), np.empty(len(groups), np.float16)
    with np.errstate(all="ignore"):
        for start in range(0, len(groups), _GROUPS_AT_ONCE):
            chunk = slice(start, start + _GROUPS_AT_ONCE)
            rounder = _Rounder(groups[chunk], zero_code=1 << (bits - 1))
            scales[chunk] = scale = rounder.best_scale() if bits == 4 else rounder.plain_scale()
            codes[chunk] = rounder.codes(scale)
    return codes.reshape(matrix.shape), scales.reshape(len(matrix), -1)


class _Rounder:
    """Works on [32, groups], so that every sum and product runs along whole rows."""

    def __init__(self, groups: Floats, zero_code: int) -> None:
        self.values = np.ascontiguousarray(groups.T)
        self.zero_code = zero_code
        self._levels = np.empty_like(self.values)
        low, high = self.values.min(axis=0), self.values.max(axis=0)
        self.extreme = np.where(high > -low, high, low)

    def plain_scale(self) -> Floats:
        """Signed, to put the extreme on the lowest level, which has no positive twin."""
        return _as_stored(self.extreme / -self.zero_code)

    def best_scale(self) -> Floats:
        """For the levels that point most nearly along the values, the scale that keeps their size.

        Least squares would shrink every weight a little. Unlike rounding noise, that adds up over
        the layers, and moves a real model's predictions more than no search at all.
        """
        energy = _dot(self.values, self.values)
        best, closest = self.plain_scale(), np.zeros_like(energy)
        for reach in _REACHES:
            levels = self._round(self.extreme / -reach)
            overlap = _dot(levels, self.values)
            cosine = abs(overlap) / np.sqrt(energy * _dot(levels, levels))  # a NaN is never chosen
            best = np.where(cosine > closest, energy / overlap, best)
            closest = np.fmax(cosine, closest)
        return _as_stored(best)

    def codes(self, scale: Floats) -> NDArray[np.uint8]:
        levels = self._round(scale)
        levels += self.zero_code
        return levels.astype(np.uint8).T

    def _round(self, scale: Floats) -> Floats:
        step = np.where(np.abs(scale) < _SMALLEST_SCALE, np.float32(np.inf), scale)
        levels = np.multiply(self.values, 1 / step, out=self._levels)
        np.rint(levels, out=levels)
        return levels.clip(-self.zero_code, self.zero_code - 1, out=levels)


def _dot(left: Floats, right: Floats) -> Floats:
    sums: Floats = np.einsum("ig,ig->g", left, right)
    return sums


def _as_stored(scale: Floats) -> Floats:
    return scale.astype(np.float16).astype(np.float32)
