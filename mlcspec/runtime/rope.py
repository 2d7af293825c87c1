"""Rotary position angles. The host computes them in float64, so every device gets the same."""

import math

import numpy as np
from numpy.typing import NDArray

from mlcspec.loaders.spec import Rope


class Rotations:
    def __init__(self, rope: Rope, head_dim: int) -> None:
        self._frequencies = _frequencies(rope, head_dim)
        self._magnitude = rope.attention_factor

    def at(self, positions: NDArray[np.int32]) -> NDArray[np.float32]:
        """[rows, head_dim]: cosines, then sines."""
        angles = positions[:, None] * self._frequencies
        waves = np.concatenate([np.cos(angles), np.sin(angles)], axis=1)
        return np.asarray(waves * self._magnitude, np.float32)


def _frequencies(rope: Rope, dim: int) -> NDArray[np.float64]:
    index = np.arange(dim // 2, dtype=np.float64)
    base = rope.theta ** (-2 * index / dim)
    kept = np.full(dim // 2, float(rope.scaling == "none"))  # the share left unscaled
    if rope.scaling == "llama3":
        turns = rope.original_context * base / (2 * math.pi)
        kept = (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
    elif rope.scaling == "yarn":
        low, high = (
            dim
            * math.log(rope.original_context / (2 * math.pi * turns))
            / (2 * math.log(rope.theta))
            for turns in (rope.beta_fast, rope.beta_slow)
        )
        if rope.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, dim - 1)
        kept = 1 - (index - low) / (high - low or 1e-3)
    kept = kept.clip(0, 1)
    return np.asarray(kept * base + (1 - kept) * base / rope.factor)
