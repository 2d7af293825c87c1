"""Takes texts through a checkpoint, a layer at a time, and shows what each matrix reads."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlcspec.artifact.layout import TILE, padded, stored_shape, stored_width
from mlcspec.artifact.library import cache_owners
from mlcspec.artifact.quant_config import QuantConfig, input_scales_of
from mlcspec.loaders.checkpoint import Checkpoint
from mlcspec.runtime.cpu import Cpu
from mlcspec.runtime.device import Tensor
from mlcspec.runtime.library import Library
from mlcspec.runtime.model import Model
from mlcspec.runtime.rows import Rows
from mlcspec.runtime.token_table import token_factor
from mlcspec.spec.model import TOKEN_ROWS, TOKEN_TABLE, ModelSpec
from mlcspec.stages.compile import cached_library
from mlcspec.stages.quantization.encode import encoding_jobs
from mlcspec.stages.quantization.quantize import Floats, Rounder

# Close enough to the floats for statistics, and several times as fast.
_QUANT_CONFIG = QuantConfig.find("q6")


class _ObservedLayer(Model):
    """One layer of a checkpoint, in the library of compiler/observed.py."""

    def observe(self, rows: Rows, *states: Floats) -> list[Floats]:
        return [self.device.download(tensor) for tensor in self._run(rows, "observe", *states)]


class Observer:
    def __init__(self, checkpoint: Checkpoint, texts: list[list[int]], pool: Executor) -> None:
        self._checkpoint, self._texts, self._pool = checkpoint, texts, pool
        self._embedded: list[Floats] = []  # each text, before the first layer
        self._states: list[Floats] = []  # and before the next
        self._caches: dict[int, list[Tensor]] = {}  # of every text, by the layer that shares its KV

    def states(self) -> dict[str, NDArray[Any]]:
        """All that the next layer needs of those before it. They are not copied."""
        states: dict[str, NDArray[Any]] = {
            f"text.{index}": x for index, x in enumerate(self._states)
        }
        for owner, tensors in self._caches.items():
            states |= {f"kv.{owner}.{n}": np.from_dlpack(each) for n, each in enumerate(tensors)}
        return states

    def restore(self, states: dict[str, NDArray[Any]]) -> None:
        """Takes them out of `states`, which is in the order that it was given in."""
        for name in list(states):
            kind, index, *_ = name.split(".")
            if kind == "text":
                self._states.append(states.pop(name))
            else:
                self._caches.setdefault(int(index), []).append(Cpu().upload(states.pop(name)))

    def inputs(self, index: int) -> Iterator[dict[str, Floats]]:
        """Rows of inputs by matrix, a batch at a time. Layers must be taken whole, and in order."""
        spec, model = self._checkpoint.spec, self._load(index)
        names = [name for name in spec.matrices() if name.startswith(f"layers.{index}.")]
        if index == len(spec.layers) - 1:
            names.append("embedding" if spec.tied_embeddings else "output")
        self._embedded = self._embedded or [self._embed(model, text) for text in self._texts]
        self._states = self._states or [x.copy() for x in self._embedded]
        first = 0
        for text, x, embedded in zip(self._texts, self._states, self._embedded, strict=True):
            for start in range(0, len(text), model.max_rows):
                rows, chunk = Rows(), slice(start, start + model.max_rows)
                table = rows.share(range(first, first + len(text)))
                for position, token in enumerate(text[chunk], start):
                    rows.add(token, table, position + 1)
                x[chunk], final, *read = model.observe(rows, x[chunk], embedded[chunk])
                yield dict(zip(names, [*read, final], strict=False))
            first += len(text)

    def _embed(self, model: Model, text: list[int]) -> Floats:
        table = self._checkpoint.tensors["embedding"]
        rows = np.concatenate([table.floats(token, token + 1) for token in text])
        rows = np.pad(rows, ((0, 0), (0, padded(rows.shape[1]) - rows.shape[1])))
        chunks = np.split(rows, range(model.max_rows, len(rows), model.max_rows))
        enter, device = model.library.function("enter"), model.device
        return np.concatenate([device.download(enter(device.upload(chunk))) for chunk in chunks])

    def _load(self, index: int) -> _ObservedLayer:
        """Layers of one kind share a library."""
        whole = self._checkpoint.spec
        assert whole.decoder
        decoder = replace(whole.decoder, layers=(whole.layers[index],))
        spec = replace(whole, decoder=decoder, vocab_size=TILE, tied_embeddings=True, mtp=None)
        library = cached_library(
            "a layer to calibrate", spec, _QUANT_CONFIG, "cpu", (), observed=True
        )
        tokens = sum(map(len, self._texts))
        model = _ObservedLayer(Library(Cpu(), library, self._tensors(spec, index)), tokens)
        if model.library.token_table:
            model.library.token_table = partial(self._token_inputs, index)
        model.device.enter_thread(None)
        owners = cache_owners(whole)
        if any(owner == owners.get(index) != reader for reader, owner in owners.items()):
            shared = self._caches.setdefault(owners[index], [*model.caches.tensors])
            model.caches.tensors = type(model.caches.tensors)(shared)
        return model

    def _token_inputs(self, index: int, tokens: Sequence[int]) -> Floats:
        spec, table = self._checkpoint.spec, self._checkpoint.tensors[TOKEN_TABLE]
        rows = (table.floats(TOKEN_ROWS * token, TOKEN_ROWS * (token + 1)) for token in tokens)
        own = [row.reshape(len(spec.layers), -1)[index] for row in rows]
        return np.array(own, np.float32) * token_factor(spec)

    def _tensors(self, spec: ModelSpec, index: int) -> dict[str, NDArray[Any]]:
        tensors: dict[str, NDArray[Any]] = {}
        for name, shape in spec.tensors().items():
            kind = _QUANT_CONFIG.of(name)
            if name == TOKEN_TABLE:  # _token_inputs stands in for it
                tensors[name] = np.zeros(stored_shape(shape, kind), np.int32)
                continue
            tensor = self._checkpoint.tensors[name.replace("layers.0.", f"layers.{index}.")]
            rounder = Rounder.plain(kind, stored_width(shape))
            jobs = encoding_jobs(name, tensor, shape, _QUANT_CONFIG, rounder, tensor.label)
            own = [encode for stored, _, encode in jobs if stored == name]
            words = self._pool.map(lambda encode: encode().ravel(), own)
            tensors[name] = np.concatenate([*words]).reshape(stored_shape(shape, kind))
            if rounder.input_scales is not None:
                tensors[input_scales_of(name)] = rounder.input_scales
        return tensors
