"""The way to a device for the calls of a model and its draft: one by one, or many together."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mlcspec.runtime.device import Device
from mlcspec.runtime.program import Callee, Pending, Program
from mlcspec.runtime.rows import Ragged

Value: TypeAlias = Any  # a tensor; or a Pending, if it was computed inside `together`
_MOST_HELD_ROWS = 1024  # or a draft that reads a long text would upload all its inputs at once


class Queue:
    def __init__(self, device: Device) -> None:
        self.device, self._launch = device, device.launcher()
        self._program: Program | None = None

    def __del__(self) -> None:
        self.device.abandon_if_lost(self)

    def together(self) -> "Queue":
        """The calls in this context are sent at its end, with one upload and as one graph.

        Until then their arrays must not change. Their results are good until the next such context
        that does not read one of them, since graphs share their buffers.
        """
        assert not self._program
        return self

    def __enter__(self) -> None:
        self._program = Program()

    def __exit__(self, error_type: object, *_: object) -> None:
        program, self._program = self._program, None
        if program and program.calls and not error_type:
            self._launch(program)

    def call(self, library: Callee, name: str, *arguments: Any, rows: int = 0) -> Value:
        """Arrays are uploaded. `rows` are those of a forward pass."""
        if not self._program:
            return library.function(name)(*map(self._tensor, arguments))
        if rows:
            if sum(self._program.passes) > _MOST_HELD_ROWS:
                self._send()
            self._program.passes.append(rows)
        return self._program.record(library, name, arguments)

    def item(self, results: Value, index: int) -> Value:
        """Of a function that returns several."""
        if self._program:
            return self._program.record(None, "", (results, index))
        return results[index]

    def download(self, value: Value, row: int | None = None) -> NDArray[Any]:
        """Sends what has been recorded, and waits for it."""
        self._send()
        return self.device.download(value.tensor if type(value) is Pending else value, row)

    def _send(self) -> None:
        if self._program and self._program.calls:
            program, self._program = self._program, Program()
            self._launch(program)

    def _tensor(self, value: Any) -> Any:
        if isinstance(value, np.ndarray | Ragged):
            return self.device.upload(np.asarray(value))
        return value.tensor if isinstance(value, Pending) else value
