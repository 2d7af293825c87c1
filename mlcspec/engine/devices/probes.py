"""The passes that the self-check runs: a few rows alone, and copies of them in batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, product
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from mlcspec.runtime.device import Tensor
from mlcspec.runtime.draws import Draw
from mlcspec.runtime.encoder import EncoderModel, Layout, Text, finished, with_padding
from mlcspec.runtime.library import Library
from mlcspec.runtime.logits import DeviceLogits
from mlcspec.runtime.model import Model
from mlcspec.runtime.rows import Rows

Values = NDArray[np.floating]  # by row

_SEEN = 6  # tokens whose slots a context lists over and over, so that a long one is cheap
_PATHS = ((0,), (0, 1), (0, 2), (0, 1, 3), (0, 1, 4))  # of a tree. Odd, so rows a tile apart differ
_BLOCK = 64  # of attention, or a multiple of that. Trees start two positions before one's end
_OUT_TILES, _RANKED, _TOP_K, _TOP_P = 70, 4, 40, 0.8
_ENCODER_LAYERS = 2  # the others have the same kernels
_ENCODED = 66  # tokens of the longest text


@dataclass(frozen=True)
class Outputs:
    """Of the rows that batches are made of."""

    shallow: Values  # states after the first layers, where little rounding has added up
    deep: Sequence[Values] = ()  # final states, and logits
    drawn: Values | None = None  # a token from each row of those logits

    @property
    def finite(self) -> bool:
        return all(np.isfinite(values).all() for values in (self.shallow, *self.deep))


class Probe(Protocol):
    """Each call runs on the fast paths that its library has at the time."""

    def outputs(self, rows_at_once: int, most_rows: int) -> Outputs:
        """No pass has over `most_rows`. What follows is compared with these."""

    def batch_agrees(self, count: int) -> bool: ...

    def prompt_agrees(self, counts: Sequence[int]) -> bool:
        """Whether a prompt of the most rows gives the same in pieces of the other counts."""

    def draw(self, outputs: Outputs) -> Values | None:
        """What this device draws from another's logits."""


class _Node(NamedTuple):
    text: int  # 0 has the long context, and 1 the short
    number: int  # in _PATHS


class DecoderProbe:
    def __init__(self, library: Library, most_rows: int, longest: int, cuts: bool) -> None:
        """`longest` bounds the contexts. With `cuts`, draws have top-k and top-p."""
        self._model = model = Model(library, _SEEN + most_rows + len(_PATHS), taps=[1])
        ids = model.column_ids(np.ones(model.output_size, np.bool_))
        out_tiles = np.unique(np.linspace(0, len(ids) - 1, _OUT_TILES, dtype=np.int32))
        self._columns, self._cuts = model.columns(ids, out_tiles), cuts
        generator = np.random.default_rng(0)
        self._seen, self._prompt, *self._tokens = (
            generator.choice(model.output_size, size).tolist()
            for size in (_SEEN, most_rows, len(_PATHS), len(_PATHS))
        )
        blocks = min(longest, library.spec.context_size or longest) // _BLOCK
        self._contexts = [_context(count * _BLOCK - 2) for count in (max(blocks - 1, 1), 1)]
        self._nodes = [_Node(*pair) for pair in product(range(2), range(len(_PATHS)))]
        self._expected: dict[_Node, Values] = {}
        self._turns = cycle(range(2))

    def outputs(self, rows_at_once: int, most_rows: int) -> Outputs:
        self._read(self._seen, [], [most_rows])
        found, shallow = [], []
        for text in range(2):
            nodes = [node for node in self._nodes if node.text == text]
            for first in range(0, len(nodes), rows_at_once):
                found.append(self._run([nodes[first : first + rows_at_once]]))
            features = self._model.device.download(self._model.caches.features)
            shallow.append(features[_SEEN : _SEEN + len(_PATHS)])
        hidden, logits, drawn = map(np.vstack, zip(*found, strict=True))
        self._expected = dict(zip(self._nodes, _joined([hidden, logits, drawn]), strict=True))
        return Outputs(np.vstack(shallow), (hidden, logits), drawn[:, 0])

    def batch_agrees(self, count: int) -> bool:
        """Two requests, of which one verifies many copies of its tree."""
        # The texts take turns to come first, so that what the last pass left behind is wrong.
        text, few = next(self._turns), min(count, len(_PATHS))
        sizes = [(text, few), (1 - text, count - few)]
        if count > 4 * len(_PATHS):  # the long context would take too long
            sizes = [(text, count - few if text else few), (1 - text, few if text else count - few)]
        requests = [[_Node(t, row % len(_PATHS)) for row in range(size)] for t, size in sizes]
        expected = np.stack([self._expected[node] for nodes in requests for node in nodes])
        return _joined(self._run(requests)).tobytes() == expected.tobytes()

    def prompt_agrees(self, counts: Sequence[int]) -> bool:
        results, tokens = [], self._prompt[: max(counts)]
        for sizes in ([max(counts)], counts):
            self._read(self._seen, [], counts[-1:])  # for recurrent layers, whose state moves on
            results.append(self._read(tokens, self._contexts[1], sizes).tobytes())
        return results[0] == results[1]

    def draw(self, outputs: Outputs) -> Values:
        model, logits = self._model, outputs.deep[1].astype(np.float32)
        given = model.device.upload(logits), len(logits), self._columns
        draws = [*map(self._draw, self._nodes)]
        best = model.draws.best(DeviceLogits(model.queue, model.library, *given), draws)
        return np.array([tokens[0] for tokens, _ in best], float)

    def _draw(self, node: _Node) -> Draw:
        top_k, top_p = (_TOP_K, _TOP_P) if self._cuts else (0, 1.0)
        return Draw(_RANKED, 1.0, node, top_k, top_p)

    def _read(self, tokens: list[int], context: list[int], sizes: Sequence[int]) -> Values:
        """A prompt's states, from pieces of these sizes in turn."""
        model, states, done, pieces = self._model, [], 0, cycle(sizes)
        first = _SEEN if context else 0
        while done < len(tokens):
            rows = Rows()
            place = rows.share([*context, *range(first, first + len(tokens))])
            for index in range(done, done := min(done + next(pieces), len(tokens))):
                rows.add(tokens[index], place, len(context) + index + 1)
            with model.queue.together():
                states.append(model.queue.download(model.forward(rows)))
        return _joined([np.vstack(states)])

    def _run(self, requests: list[list[_Node]]) -> list[Values]:
        """States, logits and draws. A node's ancestors are in the pass, or ran just before it."""
        model, rows, draws = self._model, Rows(), []
        for nodes in filter(None, requests):
            context = self._contexts[nodes[0].text]
            place, start = rows.share(context), _SEEN + len(rows)
            for row, node in enumerate(nodes):
                root = start + row - row % len(_PATHS)
                branch = [root + index for index in _PATHS[node.number]]
                rows.add(self._tokens[node.text][node.number], place, len(context), branch)
                draws.append(self._draw(node))
        with model.queue.together():
            hidden = model.forward(rows)
            logits, places = model.draw(hidden, range(len(rows)), self._columns, draws)
        drawn, download = model.draws.read(), model.queue.download
        best = np.array([np.ravel(drawn.candidates(place, _RANKED)) for place in places])
        return [download(hidden), np.vstack([download(chunk.tensor) for chunk in logits]), best]


class EncoderProbe:
    """Runs a long text between two short ones, in pieces of each count of rows."""

    def __init__(self, library: Library) -> None:
        longest = min(library.spec.context_size or _ENCODED, _ENCODED)
        tokens = np.random.default_rng(0).choice(library.spec.vocab_size or 1, longest).tolist()
        self._texts = [Text(tokens[:3]), Text(tokens), Text(tokens[-3:])]
        self._model = EncoderModel(library, sum(len(text.tokens) for text in self._texts))
        self._expected = b""

    def outputs(self, rows_at_once: int, most_rows: int) -> Outputs:
        states = self._run(rows_at_once)
        self._expected = states.tobytes()
        return Outputs(states)

    def batch_agrees(self, count: int) -> bool:
        return self._run(count).tobytes() == self._expected

    def prompt_agrees(self, counts: Sequence[int]) -> bool:
        return True  # its batches are prompts

    def draw(self, outputs: Outputs) -> None:
        return None

    def _run(self, count: int) -> Values:
        model, library = self._model, self._model.library
        layout, most = Layout.of([len(text.tokens) for text in self._texts], 0), library.max_rows
        library.max_rows = count
        try:
            steps = model.run_layers(self._inputs(layout), layout, _ENCODER_LAYERS)
            return _joined([np.vstack([*map(model.device.download, finished(steps))])])
        finally:
            library.max_rows = most

    def _inputs(self, layout: Layout) -> list[Tensor]:
        model, rows = self._model, len(layout.positions)
        if not model.encoder.patches:
            return model.embed(self._texts, layout)
        states = np.random.default_rng(0).standard_normal(
            (rows, model.spec.hidden_size), np.float32
        )
        return [model.device.upload(with_padding(states[piece])) for piece in model.pieces(rows)]


def _context(length: int) -> list[int]:
    """Slots. Their mix changes along it, so that a part which is left out or read twice shows."""
    drift = np.arange(1, length) * (_SEEN - 2) // length
    return [0, *(1 + drift + np.random.default_rng(0).integers(0, 2, length - 1)).tolist()]


def _joined(parts: Sequence[Values]) -> Values:
    values = np.hstack(parts)
    return np.where(np.isnan(values), np.nan, values)  # a NaN's own bits are arbitrary
