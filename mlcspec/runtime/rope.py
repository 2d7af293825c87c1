"""Rotary position angles. The host computes them in float64, so every device gets the same."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from mlcspec.artifact.library import RotaryTable
from mlcspec.loaders.spec import Rope

Floats = NDArray[np.float64]


class Rotations:
    def __init__(self, tables: Iterable[RotaryTable], context: int = 0) -> None:
        """`context` is the length that texts may reach. It chooses among longrope's factors."""
        self._tables = [_Waves(rope or Rope(pairs=0), dim // 2, context) for rope, dim in tables]

    def at(self, positions: NDArray[np.int32]) -> NDArray[np.float32]:
        """[rows, the tables' head_dims]: each one's cosines, then its sines."""
        column = positions[:, None]
        waves = [wave for table in self._tables for wave in table.at(column)]
        return np.concatenate(waves, axis=1, dtype=np.float32)


class _Waves:
    """A pair that does not turn has frequency 0, so the kernels need no case for it."""

    def __init__(self, rope: Rope, pairs: int, context: int) -> None:
        turning = pairs if rope.pairs is None else rope.pairs
        self._rope = rope
        self._frequencies, self._magnitudes = np.zeros(pairs), np.ones(pairs)
        self._frequencies[:turning] = _frequencies(rope, 2 * turning, context)
        self._magnitudes[:turning] = rope.attention_factor

    def at(self, positions: NDArray[np.int32]) -> tuple[Floats, Floats]:
        angles, magnitudes = positions * self._frequencies, self._magnitudes
        if growth := self._rope.query_growth:
            laps = positions // self._rope.original_context
            magnitudes = magnitudes * (1 + growth * np.log1p(laps))
        return np.cos(angles) * magnitudes, np.sin(angles) * magnitudes


def _frequencies(rope: Rope, dim: int, context: int) -> Floats:
    index = np.arange(dim // 2, dtype=np.float64)
    base = rope.theta ** (-2 * index / dim)
    if rope.scaling == "longrope":
        return base / (rope.long_factors if context > rope.original_context else rope.short_factors)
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
