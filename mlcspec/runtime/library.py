"""A compiled library and its weights on a device. artifact/library.py describes its functions."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import tvm_ffi
from numpy.typing import NDArray

from mlcspec.artifact.library import TENSOR_CORES, WIDE, Manifest
from mlcspec.runtime.device import Device
from mlcspec.runtime.token_table import TokenTable
from mlcspec.spec.model import MTP, TOKEN_TABLE


class Library:
    def __init__(
        self, device: Device, path: Path, tensors: dict[str, NDArray[Any]], own_draft: bool = False
    ) -> None:
        """With `own_draft`, this is the draft that the model's files also hold."""
        self.device, self.path = device, path
        manifest = Manifest.read(path)
        device.check_library(manifest)
        self.spec = spec = manifest.spec.own_draft() if own_draft else manifest.spec
        self.max_rows, self.kv_cache_dtype = manifest.max_rows, manifest.kv_cache_dtype
        self.fast_paths = device.fast_paths(manifest)  # any may be left out between two calls
        self.function = cache(device.load(path).__getitem__)
        self._takes_fast = bool(manifest.fast_paths)
        # One of format 1 or 2 can only `rank`, under noise, and cannot `follow`.
        self.samples, self.follows = (name in manifest.workspace for name in ("sample", "follow"))

        own = (part for part in manifest.parts if part.tensor.startswith(MTP) == own_draft)
        parts = [tensors[part.tensor][part.start : part.stop] for part in own]
        self._weights = tvm_ffi.Array(device.place_all(parts))
        self.weight_bytes = sum(part.nbytes for part in parts)
        # The host reads these two: each output's token, and the layers' own embeddings.
        outputs = spec.draft_vocab_size or spec.vocab_size or 0
        self.token_map = np.array(tensors.get("token_map", range(outputs))[:outputs])
        self.token_table: Callable[[Sequence[int]], NDArray[np.float32]] | None = None
        if spec.token_width:
            self.token_table = TokenTable(spec, tensors[TOKEN_TABLE], manifest.quant_config)

    def __del__(self) -> None:
        self.device.abandon_if_lost(self)

    @property
    def last_arguments(self) -> tuple[Any, ...]:
        """Of every function that reads weights."""
        fast = TENSOR_CORES in self.fast_paths or WIDE in self.fast_paths
        return (self._weights, int(fast)) if self._takes_fast else (self._weights,)

    def call(self, name: str, *inputs: Any) -> Any:
        return self.function(name)(*inputs, *self.last_arguments)
