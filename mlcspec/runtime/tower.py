"""A vision tower on a device: a view of a picture becomes rows for the language model."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlcspec.artifact.library import Manifest, RotaryTable, cache_shapes
from mlcspec.runtime.encoder import EncoderModel, Ints, Layout, Steps, with_padding
from mlcspec.runtime.library import Library
from mlcspec.runtime.pooling import Floats
from mlcspec.runtime.rope import Rotations


class Tower:
    def __init__(self, library: Library, tensors: Mapping[str, NDArray[Any]]) -> None:
        assert library.spec.encoder and library.spec.encoder.patches
        self._library, self._tensors, self._hidden = library, tensors, library.spec.hidden_size
        self.patches = patches = library.spec.encoder.patches
        table = tensors["patch_positions"][: patches.position_count * self._hidden]
        self._positions = table.reshape(-1, patches.positions, self._hidden)

    def encode(self, pixels: Floats) -> Steps[Floats]:
        """Normalized [y, x, channel] to a row for each cell, line by line."""
        library, device, size = self._library, self._library.device, self.patches.size
        lines, columns = len(pixels) // size, pixels.shape[1] // size
        patches, count = _blocks(pixels, size).reshape(lines * columns, -1), lines * columns
        y, x = np.divmod(np.arange(count, dtype=np.int32), np.int32(columns))
        model, states = EncoderModel(library, slots=count), []
        for piece in model.pieces(count):
            inputs = patches[piece], self._learned(y[piece], x[piece], lines, columns)
            states.append(library.call("embed", *(device.upload(with_padding(v)) for v in inputs)))
            yield
        if library.spec.layers:
            layout = Layout.of([count], first_slot=0)
            states = yield from model.run_layers(states, layout, rotations=self._rotations(y, x))
        rows = np.concatenate([device.download(piece)[:, : self._hidden] for piece in states])
        cells = _blocks(rows.reshape(lines, columns, -1), self.patches.merge)
        return model.head(self._merged(cells))

    def _learned(self, y: Ints, x: Ints, lines: int, columns: int) -> Floats:
        table, last = self._positions, self.patches.positions - 1
        if self.patches.by_axis:
            return np.asarray(table[0, x] + table[1, y])
        if lines == columns == last + 1:
            return np.asarray(table[y, x])
        total = np.zeros((len(y), self._hidden), np.float32)
        for line, down in _neighbours(np.linspace(0, last, lines)[y], last):
            for column, across in _neighbours(np.linspace(0, last, columns)[x], last):
                total += table[line, column] * (down * across)[:, None]
        return total

    def _rotations(self, y: Ints, x: Ints) -> Floats:
        """The first half of a head's pairs turns by y, and the second by x."""
        mixer = self._library.spec.attentions[0]
        pairs, count = mixer.head_dim // 2, len(y)
        if not mixer.rope:
            return Rotations({RotaryTable(None, pairs): 0}).at(y[:1]).repeat(count, axis=0)
        at = Rotations({RotaryTable(mixer.rope, pairs // 2): 0}).at
        return np.dstack([at(axis).reshape(count, 2, -1) for axis in (y, x)]).reshape(count, -1)

    def _merged(self, cells: Floats) -> Floats:
        if self.patches.merging == "join":
            return cells.reshape(len(cells), -1)
        shift, scale = (self._tensors[f"merged_{n}"][: self._hidden] for n in ("shift", "scale"))
        assert self._library.spec.decoder
        rows, eps = (cells.mean(axis=1) + shift) * scale, self._library.spec.decoder.norm_eps
        return np.asarray(rows / np.sqrt(np.square(rows).mean(axis=1, keepdims=True) + eps))


def working_bytes(manifest: Manifest, pixels: int) -> int:
    """Of the states and the KV of a view."""
    spec = manifest.spec
    assert spec.encoder and spec.encoder.patches
    count = pixels // spec.encoder.patches.size**2
    shapes = cache_shapes(spec, count, dtype=manifest.kv_cache_dtype)
    return 4 * sum(map(math.prod, [(count, spec.hidden_size), *shapes]))


def _blocks(grid: Floats, side: int) -> Floats:
    """[y, x, depth] as [square blocks, places in one, depth], both line by line."""
    _, width, depth = grid.shape
    blocks = grid.reshape(-1, side, width // side, side, depth).swapaxes(1, 2)
    return blocks.reshape(-1, side * side, depth)


def _neighbours(places: NDArray[np.floating], last: int) -> list[tuple[Ints, Floats]]:
    """The whole places on either side, and their weights."""
    below = places.astype(np.int32)
    share = (places - below).astype(np.float32)
    return [(below, 1 - share), (np.minimum(below + 1, last), share)]
