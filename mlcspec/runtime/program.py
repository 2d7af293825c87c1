"""Calls of libraries' functions that were recorded, so as to go to a device together."""

import operator
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

from numpy import ndarray

from mlcspec.runtime.rows import Ragged

Functions = Callable[[str], Any]  # a library's, by name


class Callee(Protocol):
    """A library."""

    path: Path
    fast_paths: tuple[str, ...]

    @property
    def function(self) -> Functions: ...


# A function, and which values are its arguments and its result. With no library, the result is
# the first argument indexed by the second.
Call = tuple[Callee | None, str, tuple[int, ...], int]


class Pending:
    """The result of a recorded call. It gets its tensor once the call has been launched."""

    __slots__ = ("__weakref__", "index", "tensor")

    def __init__(self, index: int) -> None:
        self.index = index
        self.tensor: Any = None


class Program:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.callees: set[Callee] = set()
        self.values: list[Any] = []  # the arguments, with None for each result
        self.inputs: list[int] = []  # which of them are the host's arrays
        self.passes: list[int] = []  # their rows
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
            if (index := indices.get(key := id(value))) is None:
                index = indices[key] = len(values)
                values.append(value)
                if kind is ndarray or kind is Ragged:
                    self.inputs.append(index)
            given.append(index)
        result = Pending(index := len(values))
        values.append(None)
        self.calls.append((callee, name, tuple(given), index))
        self._results.append(weakref.ref(result))
        if callee:
            self.callees.add(callee)
        return result

    def arrays(self) -> list[Any]:
        return [self.values[index] for index in self.inputs]

    def kept(self) -> list[Pending]:
        """The results that anyone still refers to."""
        return [result for reference in self._results if (result := reference())]

    def run(
        self,
        inputs: Sequence[Any],
        functions: Callable[[Callee], Functions] = lambda callee: callee.function,
    ) -> None:
        """With these tensors for its `inputs`. Results not kept are freed after their last use."""
        values, kept = [*self.values], self.kept()
        for index, tensor in zip(self.inputs, inputs, strict=True):
            values[index] = tensor
        last_user = {index: own for *_, given, own in self.calls for index in (own, *given)}
        for result in kept:
            del last_user[result.index]
        for callee, name, given, own in self.calls:
            function = functions(callee)(name) if callee else operator.getitem
            values[own] = function(*[values[index] for index in given])
            for index in (own, *given):
                if last_user.get(index) == own:
                    values[index] = None
        for result in kept:
            result.tensor = values[result.index]
