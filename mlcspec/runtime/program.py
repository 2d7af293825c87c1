"""Calls of libraries' functions that were recorded, so as to go to a device together."""

import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from mlcspec.runtime.rows import Ragged

Functions = Callable[[str], Any]  # a library's, by name


class Callee(Protocol):
    """A library."""

    path: Path
    fast_paths: tuple[str, ...]

    @property
    def function(self) -> Functions: ...


class Call(NamedTuple):
    callee: Callee | None  # None: its result is its first argument, indexed by the second
    name: str
    arguments: tuple[int, ...]  # indices of values
    result: int


class Pending:
    """The result of a recorded call. It gets its tensor once the call has been launched."""

    __slots__ = ("__weakref__", "index", "tensor")

    def __init__(self, index: int) -> None:
        self.index = index
        self.tensor: Any = None


class Program:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.values: list[Any] = []  # the arguments, with None for each result
        self.inputs: list[int] = []  # which of them are the host's arrays
        self.rows = 0  # of its largest pass
        self.reads_earlier = False  # results of another program
        self._indices: dict[int, int] = {}  # by id
        self._results: list[weakref.ref[Pending]] = []

    def record(self, callee: Callee | None, name: str, arguments: Sequence[Any]) -> Pending:
        values, indices, given = self.values, self._indices, []
        for value in arguments:
            if (kind := type(value)) is Pending:
                if value.tensor is None:
                    given.append(value.index)
                    continue
                value, self.reads_earlier = value.tensor, True
            given.append(index := indices.setdefault(id(value), len(values)))
            if index == len(values):
                values.append(value)
                if kind is np.ndarray or kind is Ragged:
                    self.inputs.append(index)
        result = Pending(len(values))
        values.append(None)
        self.calls.append(Call(callee, name, tuple(given), result.index))
        self._results.append(weakref.ref(result))
        return result

    def kept(self) -> list[Pending]:
        """The results that anyone still refers to."""
        return [result for reference in self._results if (result := reference())]

    def run(self, inputs: Sequence[Any], functions: Callable[[Callee], Functions]) -> None:
        """With these tensors for its `inputs`. Other results are freed after their last use."""
        values, kept = [*self.values], self.kept()
        for index, tensor in zip(self.inputs, inputs, strict=True):
            values[index] = tensor
        last_use = {index: call for call in self.calls for index in (call.result, *call.arguments)}
        for result in kept:
            del last_use[result.index]
        for call in self.calls:
            function = functions(call.callee)(call.name) if call.callee else _item
            values[call.result] = function(*[values[index] for index in call.arguments])
            for index in (call.result, *call.arguments):
                if last_use.get(index) is call:
                    values[index] = None
        for result in kept:
            result.tensor = values[result.index]


def _item(results: Sequence[Any], index: int) -> Any:
    return results[index]
