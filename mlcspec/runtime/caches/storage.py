"""A model's caches on its device: KV, recurrent states, and the states tapped for a head."""

from collections.abc import Sequence
from copy import copy

import tvm_ffi

from mlcspec.artifact.layout import TILE, padded
from mlcspec.artifact.library import cache_shapes, cached_layers, lent_caches, state_shapes
from mlcspec.runtime.caches.base import CacheList, CacheSizes
from mlcspec.runtime.caches.recurrent import RecurrentStates, state_count
from mlcspec.runtime.caches.sliding_window import FullWindowPool, WindowPool, window_span
from mlcspec.runtime.library import Library
from mlcspec.spec.model import ModelSpec


class Caches:
    def __init__(
        self, library: Library, slots: int, taps: Sequence[int], sizes: CacheSizes
    ) -> None:
        device, spec, self._dtype = library.device, library.spec, library.kv_cache_dtype
        self._device, self._spec, allocate = device, spec, device.allocate
        shapes = cache_shapes(spec, slots, sizes.window_slots, self._dtype)
        kv = [allocate(shape, "int32") for shape in shapes]
        shapes = state_shapes(spec, state_count(sizes), sizes.draft_tokens)
        recurrent = [allocate(shape, "float32") for shape in shapes]
        self.tensors = tvm_ffi.Array(kv + recurrent)
        shape = (slots, len(taps) * padded(spec.hidden_size)) if taps else (1, TILE)
        self.features = allocate(shape, "float32")
        self.taps, self.tap_indices = tuple(taps), device.indices(taps)

        def copy_state(source: int, target: int) -> None:
            for states in recurrent[::2]:
                device.copy_row(states, source, target)

        self.hybrid = CacheList()  # in the order of their inputs in a batch
        if spec.has_window_pool and sizes.window_slots:
            self.hybrid.kinds.append(WindowPool(slots, sizes.window_slots, window_span(spec)))
        elif spec.has_window_pool:
            self.hybrid.kinds.append(FullWindowPool())
        if spec.is_recurrent:
            self.hybrid.kinds.append(RecurrentStates(sizes, copy_state))

    def __del__(self) -> None:
        self._device.abandon_if_lost(self)

    def shared_with(self, draft: ModelSpec) -> "Caches":
        """As a draft that has no KV of its own reads them."""
        lent, shared = lent_caches(self._spec, draft), copy(self)
        assert lent is not None
        if self._dtype == "int8":  # and their scales
            lent += [len(cached_layers(self._spec)) + index for index in lent]
        shared.tensors = tvm_ffi.Array([self.tensors[index] for index in lent])
        return shared
