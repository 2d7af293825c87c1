"""The sizes of the hybrid caches, and what they take of a device's memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from mlcspec.artifact.library import Manifest, Shape, cache_shapes, state_shapes
from mlcspec.runtime.caches.base import CacheSizes
from mlcspec.runtime.caches.recurrent import state_count
from mlcspec.runtime.caches.sliding_window import window_span
from mlcspec.spec.model import ModelSpec

SNAPSHOTS, LEAST_SNAPSHOTS = 16, 2  # a conversation's turn leaves about four
DRAFT_TOKENS = 128
SPARE_WINDOW_SLOTS = 4096  # for the windows of cached prefixes


def plan_cache_sizes(
    specs: Sequence[ModelSpec], requests: int, is_firm: bool, free_bytes: int, buffer_bytes: int
) -> CacheSizes:
    """Recurrent states may take half of what is free. Requests give way, unless `is_firm`."""
    state_bytes = [_bytes([shape]) for spec in specs for shape in state_shapes(spec, 1, 0)]
    if not state_bytes:
        return CacheSizes(requests)
    most = min(free_bytes // 2 // sum(state_bytes), buffer_bytes // max(state_bytes))
    most -= state_count(CacheSizes())
    sequences = requests if is_firm else max(min(requests, most - LEAST_SNAPSHOTS), 1)
    snapshots = max(min(max(SNAPSHOTS, sequences // 2), most - sequences), LEAST_SNAPSHOTS)
    return CacheSizes(sequences, snapshots, max(DRAFT_TOKENS, 2 * sequences))


def recurrent_bytes(specs: Sequence[ModelSpec], sizes: CacheSizes) -> int:
    return sum(_bytes(state_shapes(spec, state_count(sizes), sizes.draft_tokens)) for spec in specs)


@dataclass(frozen=True)
class KvPool:
    slot_bytes: int
    window_slots: int = 0  # layers with rolling windows stop at so many
    window_bytes: int = 0  # their part of a slot

    def with_windows(self, library: Manifest, requests: int) -> "KvPool":
        window_slots = requests * window_span(library.spec) + library.max_rows + SPARE_WINDOW_SLOTS
        window_bytes = _bytes(cache_shapes(library.spec, 0, 1, library.kv_cache_dtype))
        return KvPool(self.slot_bytes, window_slots, window_bytes)

    def size(self, slots: int) -> int:
        return slots * self.slot_bytes - max(slots - self.window_slots, 0) * self.window_bytes

    def fitting(self, size: int) -> int:
        left = size - self.window_slots * self.window_bytes  # beside a full pool of windows
        return max(size // self.slot_bytes, left // (self.slot_bytes - self.window_bytes))


def _bytes(shapes: Sequence[Shape]) -> int:
    return sum(4 * math.prod(shape) for shape in shapes)
