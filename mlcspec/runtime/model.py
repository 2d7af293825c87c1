"""A language model on a device: a library, its caches, and the one forward pass."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlcspec.artifact.layout import PADDING_ID, TILE, padded
from mlcspec.artifact.library import NO_TOKEN, rotary_tables
from mlcspec.artifact.sampling import MAX_SCORED
from mlcspec.runtime.caches.base import CacheSizes
from mlcspec.runtime.caches.storage import Caches
from mlcspec.runtime.draws import Draw, Draws
from mlcspec.runtime.library import Library
from mlcspec.runtime.logits import Columns, DeviceLogits
from mlcspec.runtime.queue import Queue, Value
from mlcspec.runtime.rope import Rotations
from mlcspec.runtime.rows import Ragged, Rows


class Model:
    max_scored = MAX_SCORED  # rows in one call of `project`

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
        self.queue: Queue = target.queue if target else Queue(self.device)
        self.draws: Draws = target.draws if target else Draws(self.queue, self.max_rows)
        if target and self.spec.method.kv == "target":
            self.caches: Caches = target.caches.shared_with(self.spec)
        else:
            self.caches = Caches(library, slots, taps, sizes or CacheSizes())
        self._rotations = Rotations(rotary_tables(self.spec))
        # A draft changes longrope's factors when its target does, or else keeps to the long ones.
        self._changes_rope = bool((target or self).spec.short_rope_context)
        self._has_window_pool = self.spec.has_window_pool

    @property
    def lm_head(self) -> "Model":
        """The model whose output matrix scores this one's states."""
        return self

    @property
    def embedding(self) -> "Model":
        """The model that embeds this one's tokens."""
        return self

    @property
    def follows(self) -> bool:
        """Whether it can run tokens that are still being drawn."""
        libraries = self.embedding.library.follows and self.lm_head.library.samples
        return libraries and not self.library.token_table

    def call(self, function: str, *inputs: Any, rows: int = 0) -> Value:
        """One that reads weights."""
        library = self.library
        return self.queue.call(library, function, *inputs, *library.last_arguments, rows=rows)

    def tokens(self, tokens: Sequence[int]) -> Value:
        """As an input. Either all are known, or each is the ~place where it is being drawn."""
        owner, given = self.embedding, np.array(tokens, np.int32)
        if tokens[0] < 0:
            return self.queue.call(owner.library, "follow", self.draws.tensor, ~given)
        # Only a draft can meet a token past its table, and then any row will do.
        last = (owner.spec.vocab_size or 0) - 1
        return given.clip(max=last) if max(tokens) > last else given

    def embed(self, tokens: Sequence[int]) -> Value:
        return self.embedding.call("embed", self.tokens(tokens))

    def embed_rows(self, rows: Rows) -> Value:
        """With a tower's output in the place of a picture's tokens."""
        x = self.embed(rows.tokens)
        if rows.images and rows.images.embeddings:
            return rows.images.embedded(self.queue.download(x), self.spec.embedding_scale)
        return x

    def forward(self, rows: Rows) -> Value:
        """The rows' final states."""
        tapping = self.caches.tap_indices, self.caches.features
        return self._run(rows, "forward", self.embed_rows(rows), after=tapping)

    def column_ids(self, has_token: NDArray[np.bool_]) -> NDArray[np.int32]:
        """[output tiles, 32]: each output's id, given which of the target's ids have a token."""
        tokens = self.library.token_map
        known = np.append(has_token, False)[np.minimum(tokens, len(has_token))]
        ids = np.full(padded(self.output_size), PADDING_ID, np.int32)
        ids[: self.output_size] = np.where(known, tokens, NO_TOKEN)
        return ids.reshape(-1, TILE)

    def columns(self, ids: NDArray[np.int32], out_tiles: NDArray[Any] | None = None) -> Columns:
        whole = Columns(ids, self.device.indices(ids.ravel()), self.device.indices(range(len(ids))))
        return whole if out_tiles is None else whole.only(out_tiles)

    def project(
        self, hidden: Value, picks: Sequence[int], columns: Columns, function: str = "project"
    ) -> DeviceLogits:
        assert len(picks) <= self.max_scored
        logits = self.call(function, hidden, np.array(picks, np.int32), columns.out_tiles)
        return DeviceLogits(self.queue, self.library, logits, len(picks), columns)

    def draw(
        self, hidden: Value, picks: Sequence[int], columns: Columns, draws: Sequence[Draw]
    ) -> tuple[list[DeviceLogits], list[int]]:
        """One draw from each pick's logits, which come in chunks. Gives those, and the places."""
        chunks, places = [], []
        for first in range(0, len(picks), self.max_scored):
            chunk = slice(first, first + self.max_scored)
            places += [self.draws.add(draw, row) for row, draw in enumerate(draws[chunk])]
            chunks.append(self.project(hidden, picks[chunk], columns))
            self.draws.run(chunks[-1])
        return chunks, places

    def _run(self, rows: Rows, function: str, *first: Any, after: Sequence[Any] = ()) -> Value:
        """function(*first, *batch, *after, caches, weights)"""
        count = len(rows)
        assert 0 < count <= self.max_rows
        if self._changes_rope:
            rotations = self._rotations.at(np.array(rows.positions, np.int32), rows.long_rope())
        else:
            rotations = self._rotations.looked_up(rows.positions)
        # A shared table may yet grow, and the pool's copy of it must be as long.
        table = Ragged(rows.arrays()[1]) if self._has_window_pool else rows.table
        batch: list[Any] = [rows.fields(), table, rotations, *self.caches.hybrid.inputs(rows)]
        if images := rows.images:
            batch[2] = images.turned(rotations, rows.positions, self._rotations.looked_up)
            if images.vision.both_ways == "all":
                batch[0] = images.both_ways(batch[0])
            if images.vision.both_ways != "none" and self._has_window_pool:
                batch[3] = images.both_ways(batch[3])
        if self.library.token_table:
            batch.append(self.library.token_table(rows.tokens))
        return self.call(function, *first, *batch, *after, self.caches.tensors, rows=count)
