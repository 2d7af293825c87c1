"""A language model on a device: a library, its caches, and the one forward pass."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlcspec.artifact.layout import PADDING_ID, TILE, padded
from mlcspec.artifact.library import NO_TOKEN, rotary_tables
from mlcspec.runtime.caches.base import CacheSizes
from mlcspec.runtime.caches.storage import Caches
from mlcspec.runtime.device import Functions, Pass, Tensor
from mlcspec.runtime.library import Library
from mlcspec.runtime.logits import Columns, DeviceLogits
from mlcspec.runtime.rope import Rotations
from mlcspec.runtime.rows import Ragged, Rows


class Model:
    def __init__(
        self,
        library: Library,
        slots: int,
        taps: Sequence[int] = (),
        sizes: CacheSizes | None = None,
        target: "Model | None" = None,
    ) -> None:
        """`taps` are the layers whose inputs it keeps for a head. `target` is a draft's."""
        self.library, self.device, self.spec = library, library.device, library.spec
        self.max_rows, self.output_size = library.max_rows, len(library.token_map)
        self._target = target
        if target and self.spec.method.kv == "target":
            self.caches: Caches = target.caches.shared_with(self.spec)
        else:
            self.caches = Caches(library, slots, taps, sizes or CacheSizes())
        self._rotations = Rotations(rotary_tables(self.spec))
        # A draft changes longrope's factors when its target does, or else keeps to the long ones.
        self._changes_rope = bool((target or self).spec.short_rope_context)

    @property
    def lm_head(self) -> "Model":
        """The model whose output matrix scores this one's states."""
        return self

    def embed(self, tokens: Sequence[int]) -> Tensor:
        return self.library.call("embed", self.device.indices(self._known(tokens)))

    def forward(self, rows: Rows) -> Tensor:
        """The rows' final states."""

        def run(function: Functions, tokens: Tensor, *batch: Tensor) -> Tensor:
            caches, last = self.caches, self.library.last_arguments
            x, stored = function("embed")(tokens, *last), (caches.features, caches.tensors)
            return function("forward")(x, *batch, caches.tap_indices, *stored, *last)

        return self._run(run, rows, self._known(rows.tokens))

    def column_ids(self, has_token: NDArray[np.bool_]) -> NDArray[np.int32]:
        """[output tiles, 32]: each output's id, given which of the target's ids have a token."""
        tokens = self.library.token_map
        known = np.append(has_token, False)[np.minimum(tokens, len(has_token))]
        ids = np.full(padded(self.output_size), PADDING_ID, np.int32)
        ids[: self.output_size] = np.where(known, tokens, NO_TOKEN)
        return ids.reshape(-1, TILE)

    def columns(self, ids: NDArray[np.int32], out_tiles: NDArray[Any] | None = None) -> Columns:
        chosen = np.arange(len(ids)) if out_tiles is None else out_tiles
        return Columns(self.device.indices(chosen), self.device.indices(ids[chosen].ravel()))

    def project(
        self, hidden: Tensor, picks: Sequence[int], columns: Columns, function: str = "project"
    ) -> DeviceLogits:
        logits = self.library.call(function, hidden, self.device.indices(picks), columns.out_tiles)
        return DeviceLogits(self.library, logits, columns)

    def _known(self, tokens: Sequence[int]) -> NDArray[np.int32]:
        """Only a draft can meet a token past its table, and then any row will do."""
        assert self.spec.vocab_size
        return np.minimum(tokens, self.spec.vocab_size - 1, dtype=np.int32)

    def _run(self, run: Pass, rows: Rows, *first: Tensor | NDArray[Any]) -> Tensor:
        """run(functions, *first, *batch)"""
        assert 0 < len(rows) <= self.max_rows
        fields, table, positions = rows.arrays()
        rotations = self._rotations.at(positions, rows.long_rope() if self._changes_rope else True)
        inputs = [*first, fields, Ragged(table), rotations, *self.caches.hybrid.inputs(rows)]
        if self.library.token_table:
            inputs.append(self.library.token_table(rows.tokens))
        return self.library.run(run, inputs, len(rows), self.caches)
