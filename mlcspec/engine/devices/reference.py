"""The CPU's result, by which a GPU's is judged. A GPU's library holds a portable CPU library."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlcspec.artifact.library import Manifest
from mlcspec.engine.devices.probes import Outputs, Probe, Values
from mlcspec.host.files import in_memory
from mlcspec.runtime.cpu import ALIGNMENT, Cpu
from mlcspec.runtime.device import Tensor
from mlcspec.runtime.library import Library

# Of a row's distance from the CPU's, over its length. docs/devices.md has what real models show.
SHALLOW_TOLERANCE, DEEP_TOLERANCE = 0.08, 0.4
_ROWS_AT_ONCE, _NEAR_TIES = 8, 2


class _MappedCpu(Cpu):
    """It reads weights from their file's pages, so the host needs no memory for the model."""

    def place_all(self, weights: list[NDArray[Any]]) -> list[Tensor]:
        return [self.upload(w) if w.ctypes.data % ALIGNMENT else self.place(w) for w in weights]


class Reference:
    def __init__(self, probe: Probe, outputs: Outputs) -> None:
        self._probe, self.outputs = probe, outputs

    @staticmethod
    def of(
        library: Path, tensors: dict[str, NDArray[Any]], probe_for: Callable[[Library], Probe]
    ) -> "Reference | None":
        """None if the library holds no CPU library."""

        def run() -> Reference:
            with in_memory(code) as path:  # /tmp may forbid running code, and the cache writing
                probe = probe_for(Library(cpu := _MappedCpu(), path, tensors))
            cpu.enter_thread(None)
            return Reference(probe, probe.outputs(_ROWS_AT_ONCE, _ROWS_AT_ONCE))

        if not (code := Manifest.cpu_library_in(library)):
            return None
        with ThreadPoolExecutor(1) as pool:  # since the CPU may pin the thread that it runs on
            return pool.submit(run).result()

    def distances(self, outputs: Outputs) -> list[float]:
        """Of the shallow states, and then of each deep output."""
        found, expected = ((each.shallow, *each.deep) for each in (outputs, self.outputs))
        return [*map(_distance, found, expected)]

    def objection(self, outputs: Outputs) -> str | None:
        if not self.outputs.finite:
            return None
        if not outputs.finite:
            return "its results are not finite"
        shallow, *deep = distances = self.distances(outputs)
        if shallow > SHALLOW_TOLERANCE or max(deep, default=0) > DEEP_TOLERANCE:
            return f"it is off the CPU's results by {', '.join(f'{d:.0%}' for d in distances)}"
        if np.count_nonzero(outputs.drawn != self._probe.draw(outputs)) > _NEAR_TIES:
            return "it draws other tokens than the CPU from the same logits"
        return None


def _distance(found: Values, expected: Values) -> float:
    """The median row's, in the worse half of the rows. The halves have different contexts.

    A single row proves little: a near tie may send it to other experts.
    """
    errors, sizes = (np.linalg.norm(x.astype(float), axis=1) for x in (found - expected, expected))
    return max(float(np.median(half)) for half in np.array_split(errors / (sizes + 1e-30), 2))
