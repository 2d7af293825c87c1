"""A block draft's calls. spec/block_draft.py says what a block is."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlcspec.artifact.layout import PADDING_ID, TILE, padded
from mlcspec.artifact.sampling import TOKEN_FIELDS
from mlcspec.runtime.caches.base import CacheSizes
from mlcspec.runtime.draws import Draw
from mlcspec.runtime.heads import HeadModel
from mlcspec.runtime.library import Library
from mlcspec.runtime.logits import Columns, DeviceLogits
from mlcspec.runtime.model import Model
from mlcspec.runtime.queue import Value
from mlcspec.runtime.rows import Rows

_MOST_BLOCK_ROWS = 512


class Block(NamedTuple):
    anchor: int
    context: Sequence[int]  # the slots of the tokens before it


class BlockModel(HeadModel):
    """Its KV has a slot for each row of a pass's blocks, after those that its target has too."""

    def __init__(
        self,
        library: Library,
        slots: int,
        taps: Sequence[int] = (),
        sizes: CacheSizes | None = None,
        target: Model | None = None,
    ) -> None:
        spec = library.spec
        assert target and spec.block
        self.block, self.max_block_rows = spec.block, min(library.max_rows, _MOST_BLOCK_ROWS)
        super().__init__(library, slots + self.max_block_rows, taps, sizes, target)
        self._first_block_slot, self._changes_rope = slots, False
        self._views = sorted({bool(mixer.window) for mixer in spec.attentions})  # full ones first
        self._has_convolutions = spec.has_convolutions
        scale = spec.embedding_scale * (target.spec.embedding_scale**self.block.scaled_like_target)
        self._scale = self.device.upload(np.full(padded(spec.hidden_size), scale, np.float32))
        self._flags = self.device.upload(np.indices((2, padded(spec.hidden_size)), np.float32)[0])
        self._one_column = self.columns(np.array([[0] + [PADDING_ID] * (TILE - 1)], np.int32))

    @property
    def reach(self) -> int | None:
        """How much of a context any layer sees, if not all."""
        return self.block.window if all(self._views) else None

    def read_context(self, slots: Sequence[int], positions: Sequence[int]) -> None:
        """Cache the keys and values that follow from the target's states in these slots."""
        rows = Rows()
        place = rows.share(slots)
        for index, position in enumerate(positions):
            rows.add(0, place + index, 1, position=position)  # what it sees goes unused
        inputs = self._target.caches.features, np.array(slots, np.int32)
        self._run_views([rows] * len(self._views), "read", 1, *inputs)

    def block_forward(self, blocks: Sequence[Block], size: int) -> Value:
        """The final states of `size` rows for each block."""
        assert len(blocks) * size <= self.max_block_rows
        views = [first := Rows()]
        places = [first.share(block.context) for block in blocks]
        for is_windowed in self._views:
            if len(views[-1]):
                views.append(Rows(earlier=first))
            for index, (block, place) in enumerate(zip(blocks, places, strict=True)):
                start = self._first_block_slot + index * size
                self._add_rows(views[-1], block, place, range(start, start + size), is_windowed)
        inputs: list[Value] = [self.embed(first.tokens), self._scale]
        if self.block.own_mask:
            inputs += self._flags, (np.arange(len(first)) % size > 0).astype(np.int32)
        return self._run_views(views, "forward", size, *inputs)

    def logits(self, states: Value, picks: Sequence[int], columns: Columns) -> DeviceLogits:
        """Before any transition. A selector's candidates are all that it leaves."""
        logits = self.lm_head.project(states, picks, columns)
        if not self.block.has_steps:
            return logits
        logits.library = self.library  # an earlier release's library cannot feed the next step
        if count := self.block.transition and self.block.transition.candidates:
            places = [self.draws.add(Draw(count), row) for row in range(len(picks))]
            self.draws.run(logits)
            least = np.array(places, np.int32) + (count * TOKEN_FIELDS - 1)  # the last one's logit
            inputs = logits.tensor, self.draws.tensor, least
            logits.tensor = self.queue.call(self.library, "keep_best", *inputs)
        return logits

    def after_tokens(
        self,
        logits: DeviceLogits,
        scored: Sequence[int],
        states: Value,
        picks: Sequence[int],
        tokens: Sequence[int],
    ) -> DeviceLogits:
        """The rows `scored` of the logits, which are those of states[picks], after these tokens."""
        step = self._step(states, picks, tokens)
        biased = self.call("transition", logits.tensor, np.array(scored, np.int32), *step)
        return DeviceLogits(self.queue, self.library, biased, len(picks), logits.columns)

    def confidence(
        self, states: Value, picks: Sequence[int], tokens: Sequence[int]
    ) -> DeviceLogits:
        """In one column, the log-odds that the guesses after these tokens will be accepted."""
        odds = self.call("confidence", *self._step(states, picks, tokens))
        return DeviceLogits(self.queue, self.library, odds, len(picks), self._one_column)

    def _step(self, states: Value, picks: Sequence[int], tokens: Sequence[int]) -> list[Value]:
        before: Value = np.array(tokens, np.int32)
        if tokens[0] < 0:
            before = self.queue.call(self.library, "follow", self.draws.tensor, ~before)
        return [states, np.array(picks, np.int32), before]

    def _add_rows(
        self, rows: Rows, block: Block, place: int, slots: range, is_windowed: bool
    ) -> None:
        """They share the context that all of them see. The rest is each one's branch."""
        settings, length, size = self.block, len(block.context), len(slots)
        is_causal = settings.causal_in_window if is_windowed else settings.causal
        # Each row's positions, from first to stop.
        firsts, stops = (
            [0] * size,
            [length + (row + 1 if is_causal else size) for row in range(size)],
        )
        if is_windowed and settings.window_from_anchor:
            firsts = [max(length - settings.window, 0)] * size
        elif is_windowed:
            firsts = [max(length + row + 1 - settings.window, 0) for row in range(size)]
            stops = [min(stop, length + row + settings.window) for row, stop in enumerate(stops)]
        common = min(firsts[-1], length)
        for row, (first, stop) in enumerate(zip(firsts, stops, strict=True)):
            branch = [*block.context[first:common], *slots[max(first - length, 0) : stop - length]]
            token, seen = settings.mask_token if row else block.anchor, length - common
            rows.add(token, place + common, seen, branch, position=length + row, slot=slots[row])

    def _run_views(self, views: list[Rows], function: str, size: int, *first: Value) -> Value:
        after: list[Value] = [part for rows in views[1:] for part in (rows.fields(), rows.table)]
        if self._has_convolutions:
            after.append(np.arange(len(views[0]), dtype=np.int32) % size)
        return self._run(views[0], function, *first, after=after)
