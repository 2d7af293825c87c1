"""Takes texts through a checkpoint, a layer at a time, and shows what each matrix reads."""

from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlcspec.artifact.layout import TILE, padded, stored_shape, stored_width
from mlcspec.artifact.precision import Precision, input_scales_of
from mlcspec.loaders.checkpoint import Checkpoint
from mlcspec.loaders.spec import ModelSpec
from mlcspec.runtime.cpu import Cpu
from mlcspec.runtime.model import Model
from mlcspec.runtime.rows import Rows
from mlcspec.stages.encode import Encoder
from mlcspec.stages.libraries import cached_library
from mlcspec.stages.quantize import Floats, Rounder

# Close enough to the floats for statistics, and several times as fast.
_PRECISION = Precision.find("q6")


class Observer:
    def __init__(self, checkpoint: Checkpoint, texts: list[list[int]], pool: Executor) -> None:
        self._checkpoint, self._texts, self._pool = checkpoint, texts, pool
        self._states: list[Floats] = []  # of each text, before the next layer

    def inputs(self, index: int) -> Iterator[dict[str, Floats]]:
        """Rows of inputs by matrix, a batch at a time. Layers must be taken whole, and in order."""
        spec, model = self._checkpoint.spec, self._load(index)
        names = [name for name in spec.matrices() if name.startswith(f"layers.{index}.")]
        if index == len(spec.layers) - 1:
            names.append("embedding" if spec.tied_embeddings else "output")
        self._states = self._states or [self._embed(model, text) for text in self._texts]
        for text, x in zip(self._texts, self._states, strict=True):
            for start in range(0, len(text), model.max_rows):
                rows, chunk = Rows(), slice(start, start + model.max_rows)
                table = rows.share(range(len(text)))
                for position, token in enumerate(text[chunk], start):
                    rows.add(token, table, position + 1)
                x[chunk], final, *read = model.observe(rows, x[chunk])
                yield dict(zip(names, [*read, final], strict=False))

    def _embed(self, model: Model, text: list[int]) -> Floats:
        table = self._checkpoint.tensors["embedding"]
        rows = np.concatenate([table.floats(token, token + 1) for token in text])
        rows = np.pad(rows, ((0, 0), (0, padded(rows.shape[1]) - rows.shape[1])))
        chunks = np.split(rows, range(model.max_rows, len(rows), model.max_rows))
        enter, device = model.function("enter"), model.device
        return np.concatenate([device.download(enter(device.upload(chunk))) for chunk in chunks])

    def _load(self, index: int) -> Model:
        """Layers of one kind share a library."""
        whole = self._checkpoint.spec
        assert whole.decoder
        decoder = replace(whole.decoder, layers=(whole.layers[index],))
        spec = replace(whole, decoder=decoder, vocab_size=TILE, tied_embeddings=True)
        library = cached_library("a layer to calibrate", spec, _PRECISION, "cpu", (), observed=True)
        model = Model(Cpu(), library, self._tensors(spec, index))
        model.allocate(max(map(len, self._texts)))
        model.device.enter_thread(None)
        return model

    def _tensors(self, spec: ModelSpec, index: int) -> dict[str, NDArray[Any]]:
        tensors: dict[str, NDArray[Any]] = {}
        for name, shape in spec.tensors().items():
            tensor = self._checkpoint.tensors[name.replace("layers.0.", f"layers.{index}.")]
            rounder = Rounder.plain(_PRECISION.usual, stored_width(shape))
            pieces = Encoder(tensor, shape, rounder, tensor.label).pieces()
            words = self._pool.map(lambda piece: piece[1]().ravel(), pieces)
            tensors[name] = np.concatenate([*words]).reshape(stored_shape(shape, _PRECISION.usual))
            if rounder.input_scales is not None:
                tensors[input_scales_of(name)] = rounder.input_scales
        return tensors
