"""Check, on the user's own device and driver, that a row's bits are the same however it is run.

The reference is the plain kernels on one row at a time. Batches are made of copies of a few such
rows, so every row of a large batch is compared at the cost of a few small passes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, product

import numpy as np
from numpy.typing import NDArray

from mlcspec.engine.devices.check_cache import CheckCache
from mlcspec.errors import MlcspecError
from mlcspec.log import logger
from mlcspec.runtime.device import MOST_REPLAYED_ROWS
from mlcspec.runtime.draws import Draw
from mlcspec.runtime.encoder import EncoderModel, Layout, Text, finished
from mlcspec.runtime.library import Library
from mlcspec.runtime.model import Model
from mlcspec.runtime.rows import Rows

Paths = tuple[str, ...]

# One for each range of counts that has kernels of its own. None fills its last tile.
GPU_ROW_COUNTS = (1, 3, 7, 13, 29, 45, 131)
CPU_ROW_COUNTS = (1, 2, 3, 4, 5, 6, 23)  # with VNNI, each up to 6 has code of its own
_REPEATS = 2  # a pass that has run once is next captured in a graph, then replayed
_CHAIN = 3  # rows that see each other. Odd, so that rows a tile apart differ
_CONTEXT = 127  # so each chain crosses from one of attention's spans into the next
_ENCODER_LAYERS = 2  # the others have the same kernels
_OUT_TILES, _RANKED, _TOP_K, _TOP_P = 70, 4, 40, 0.8


@dataclass(frozen=True)
class CheckResult:
    faulty_paths: Paths = ()
    batches_differ: bool = False  # even on the plain kernels

    def faults(self) -> str:
        """Empty if there are none."""
        found = [f"it is not exact with {path}" for path in self.faulty_paths]
        return "; ".join(["a row's bits depend on its batch"] * self.batches_differ + found)

    def restrict(self, library: Library) -> None:
        """To the ways of running it that were found exact."""
        library.fast_paths = tuple(p for p in library.fast_paths if p not in self.faulty_paths)
        if self.batches_differ:
            library.max_rows = 1


def check(library: Library, *, again: bool = False) -> CheckResult:
    """Remembered, unless asked for again."""
    device, offered = library.device, library.fast_paths
    remembered = CheckCache(CheckResult, device, library.path, *offered)
    if not again and (result := remembered.recall()):
        return result
    probe = _EncoderProbe(library) if library.spec.encoder else _Probe(library)
    wanted = CPU_ROW_COUNTS if device.kind == "cpu" else GPU_ROW_COUNTS
    counts = sorted({min(count, library.max_rows) for count in wanted})
    batches_differ = not probe.agrees((), counts)
    try:
        faulty = _faulty_paths(probe, offered, [1] if batches_differ else counts)
    except (MlcspecError, RuntimeError) as error:
        remembered.keep(CheckResult(offered, batches_differ))
        raise MlcspecError(
            f"{device.name} was lost while checking its fast paths: {error} "
            "Start again, and it will run without them."
        ) from error
    library.fast_paths, result = offered, CheckResult(faulty, batches_differ)
    if probe.finite:  # broken weights say nothing of the library, which others may use
        remembered.keep(result)
    return result


def _faulty_paths(probe: "_Probe | _EncoderProbe", offered: Paths, counts: Sequence[int]) -> Paths:
    def works(paths: Paths) -> bool:
        try:
            return probe.agrees(paths, counts)
        except (MlcspecError, RuntimeError) as error:
            logger.warning(f"With {' and '.join(paths)}, {probe.model.device.name} fails: {error}")
            probe.agrees((), [1])  # raises if the device is lost
            return False

    if not offered or works(offered):
        return ()
    sound: Paths = ()
    for path in offered:  # each beside those before it, since two may fail only together
        if (*sound, path) != offered and works((*sound, path)):
            sound += (path,)
    return tuple(path for path in offered if path not in sound)


class _Probe:
    """Runs two chains of tokens after one context, which lists the first slots over and over."""

    def __init__(self, library: Library) -> None:
        library.fast_paths = ()
        self.model = model = Model(library, 2 * _CHAIN + max(GPU_ROW_COUNTS))
        ids = model.column_ids(np.ones(model.output_size, np.bool_))
        out_tiles = np.unique(np.linspace(0, len(ids) - 1, _OUT_TILES, dtype=np.int32))
        self._columns = model.columns(ids, out_tiles)
        tokens = np.random.default_rng(0).choice(model.output_size, (3, _CHAIN))
        context, *self._chains = tokens.tolist()
        for slot, token in enumerate(context):
            rows = Rows()
            rows.add(token, rows.share(range(slot + 1)), slot + 1)
            model.forward(rows)
        places = product(range(2), range(_CHAIN))
        self._expected = {place: self._run([place])[0] for place in places}
        self.finite = not np.isnan([*self._expected.values()]).any()
        # Passes start with each chain in turn, so that what the last one left behind is wrong.
        self._first_chains = cycle(range(2))

    def agrees(self, paths: Paths, counts: Sequence[int]) -> bool:
        self.model.library.fast_paths = paths
        replayed = [count for count in counts if paths and count <= MOST_REPLAYED_ROWS]
        return all(map(self._batch_agrees, sorted([*counts, *replayed * _REPEATS])))

    def _batch_agrees(self, count: int) -> bool:
        first = next(self._first_chains)
        places = [((first + row // _CHAIN) % 2, row % _CHAIN) for row in range(count)]
        expected = np.stack([self._expected[place] for place in places])
        return self._run(places).tobytes() == expected.tobytes()

    def _run(self, places: list[tuple[int, int]]) -> NDArray[np.float64]:
        """Each (chain, depth)'s state, logits and best tokens. Its ancestors ran just before it."""
        model, rows = self.model, Rows()
        context = rows.share([position % _CHAIN for position in range(_CONTEXT)])
        for row, (chain, depth) in enumerate(places):
            root = _CHAIN + row - row % _CHAIN
            rows.add(self._chains[chain][depth], context, _CONTEXT, range(root, root + depth + 1))
        draws = [Draw(_RANKED, 1.0, place, _TOP_K, _TOP_P) for place in places]
        with model.queue.together():
            hidden = model.forward(rows)
            logits, drawn_at = model.draw(hidden, range(len(rows)), self._columns, draws)
        drawn, download = model.draws.read(), model.queue.download
        best = [np.ravel(drawn.candidates(place, _RANKED)) for place in drawn_at]
        values = np.hstack(
            [download(hidden), np.vstack([download(x.tensor) for x in logits]), best]
        )
        return np.where(np.isnan(values), np.nan, values)  # a NaN's own bits are arbitrary


class _EncoderProbe:
    """Runs a long text between two short ones, in pieces of each count of rows."""

    def __init__(self, library: Library) -> None:
        self.model = EncoderModel(library, max(GPU_ROW_COUNTS))
        longest = min(library.spec.context_size or 1, _CONTEXT // 2 + _CHAIN)
        tokens = np.random.default_rng(0).choice(library.spec.vocab_size or 1, longest).tolist()
        self._texts = [Text(tokens[:_CHAIN]), Text(tokens), Text(tokens[-_CHAIN:])]
        self._expected = self._run((), 1)
        self.finite = not np.isnan(self._expected).any()

    def agrees(self, paths: Paths, counts: Sequence[int]) -> bool:
        results = (self._run(paths, count) for count in counts if paths or count > 1)
        return all(result.tobytes() == self._expected.tobytes() for result in results)

    def _run(self, paths: Paths, count: int) -> NDArray[np.float32]:
        model, library = self.model, self.model.library
        layout, most = Layout.of([len(text.tokens) for text in self._texts], 0), library.max_rows
        library.fast_paths, library.max_rows = paths, count
        try:
            steps = model.run_layers(model.embed(self._texts, layout), layout, _ENCODER_LAYERS)
            states = np.concatenate([*map(model.device.download, finished(steps))])
        finally:
            library.max_rows = most
        return np.where(np.isnan(states), np.float32(np.nan), states)
