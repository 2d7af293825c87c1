"""Rotary position angles. The host computes them in float64, so every device gets the same."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from mlcspec.artifact.library import RotaryTable
from mlcspec.spec.layers import Rope

_BLOCK = 64  # positions


class Rotations:
    """A pair that does not turn has cosine 1 and sine 0, so the kernels need no case for it."""

    def __init__(self, tables: Mapping[RotaryTable, int]) -> None:
        pairs = sum(table.pairs for table in tables)
        self._frequencies, magnitudes = np.zeros((2, pairs)), np.ones(pairs)  # short, then long
        self._growing: list[tuple[Rope, NDArray[np.intp]]] = []
        for (rope, count), first in tables.items():
            if rope is None:
                continue
            turning = rope.pairs or count
            dim = 2 * (count if rope.scaling == "proportional" else turning)
            self._frequencies[:, first : first + turning] = _frequencies(rope, dim)[..., :turning]
            magnitudes[first : first + turning] = rope.attention_factor
            if rope.query_growth:
                columns = first + np.arange(count)
                self._growing.append((rope, np.concatenate([columns, pairs + columns])))
        self._magnitudes = np.tile(magnitudes, 2)
        self._table, self._tabled = np.empty((_BLOCK, 2 * pairs), np.float32), 0

    def looked_up(self, positions: list[int]) -> NDArray[np.float32]:
        """`at`, with the long factors. Each position is worked out once."""
        if (last := max(positions)) >= self._tabled:
            start, self._tabled = self._tabled, (last // _BLOCK + 1) * _BLOCK
            if self._tabled > len(self._table):  # memory is taken only as it is written
                old, self._table = self._table, np.empty_like(self._table, shape=self._room())
                self._table[:start] = old[:start]
            for first in range(start, self._tabled, _BLOCK):
                block = np.arange(first, first + _BLOCK, dtype=np.int32)
                self._table[first : first + _BLOCK] = self.at(block, long_rope=True)
        return self._table.take(positions, axis=0)

    def _room(self) -> tuple[int, int]:
        return 2 * self._tabled, self._table.shape[1]

    def at(
        self, positions: NDArray[np.int32], long_rope: Sequence[bool] | bool = False
    ) -> NDArray[np.float32]:
        """[rows, 2 * pairs]: every table's cosines, then every table's sines."""
        angles = positions[:, None] * self._frequencies[np.asarray(long_rope, np.intp)]
        waves = np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * self._magnitudes
        for rope, columns in self._growing:
            laps = positions[:, None] // rope.original_context
            waves[:, columns] *= 1 + rope.query_growth * np.log1p(laps)
        return np.asarray(waves, np.float32)


def _frequencies(rope: Rope, dim: int) -> NDArray[np.float64]:
    index = np.arange(dim // 2, dtype=np.float64)
    base = rope.theta ** (-2 * index / dim)
    if rope.scaling == "longrope":
        return np.asarray(base / np.array([rope.short_factors, rope.long_factors]))
    kept = np.full(dim // 2, float(rope.scaling == "none"))  # the share left unscaled
    if rope.scaling == "llama3":
        turns = rope.original_context * base / (2 * math.pi)
        kept = (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
    elif rope.scaling == "yarn":
        angles = (2 * math.pi * turns for turns in (rope.beta_fast, rope.beta_slow))
        logs = (math.log(rope.original_context / angle) for angle in angles)
        low, high = (dim * log / (2 * math.log(rope.theta)) for log in logs)
        if rope.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, dim - 1)
        kept = 1 - (index - low) / (high - low or 1e-3)
    kept = kept.clip(0, 1)
    return np.asarray(kept * base + (1 - kept) * base / rope.factor)
