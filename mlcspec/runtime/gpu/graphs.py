"""CUDA graphs: a pass's launches are captured once for each shape, then replayed by one call.

A graph keeps the addresses that it saw, so a model's graphs share a workspace that never returns
to TVM's pool. Inputs are copied into it, and the output out of it.
"""

import ctypes
import itertools
import math
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from ctypes import byref, c_size_t, c_void_p
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import tvm_ffi
from numpy.typing import NDArray

from mlcspec.artifact.library import OVERLAP
from mlcspec.errors import MlcspecError
from mlcspec.runtime import native
from mlcspec.runtime.device import ALLOCATE, CaptureError, Pass, Tensor
from mlcspec.runtime.gpu.base import Gpu, view

MOST_SHAPES = 128
_NON_BLOCKING, _RELAXED = 1, 2
_PROGRAMMATIC_EDGE = bytes([1, 0, 1, 0, 0, 0, 0, 0])  # a CUgraphEdgeData


@dataclass(frozen=True)
class Captured:
    executable: c_void_p
    inputs: list[Tensor]
    output: Tensor  # in the workspace, so good only until the next replay


class Graphs:
    def __init__(self, gpu: Gpu, library: Path) -> None:
        self._gpu = gpu
        self._seen: deque[Hashable] = deque(maxlen=MOST_SHAPES)
        self._captured: OrderedDict[Hashable, Captured] = OrderedDict()
        self._workspace = _Workspace(gpu)
        self._function = cache(gpu.load(library, self._workspace.allocate).__getitem__)

    def replay(
        self, run: Pass, paths: tuple[str, ...], inputs: Sequence[Tensor | NDArray[Any]]
    ) -> Tensor | None:
        key = (paths, *(tuple(x.shape) for x in inputs))
        if key not in self._captured:
            if key not in self._seen:  # capturing costs several passes, and some shapes come once
                self._seen.append(key)
                return None
            if len(self._captured) == MOST_SHAPES:
                self._captured.popitem(last=False)
            try:
                self._captured[key] = self._capture(run, inputs, OVERLAP in paths)
            except (MlcspecError, RuntimeError) as error:
                raise CaptureError(str(error)) from error
        self._captured.move_to_end(key)
        graph = self._captured[key]
        for given, own in zip(inputs, graph.inputs, strict=True):
            if isinstance(given, np.ndarray):
                self._gpu.fill(own, given)
            else:
                _copy(given, own)
        _driver("cuGraphLaunch", graph.executable, None)
        return _copy(graph.output, self._gpu.borrow(tuple(graph.output.shape), "float32"))

    def clear(self) -> None:
        self._seen.clear()
        self._captured.clear()

    def _capture(
        self, run: Pass, given: Sequence[Tensor | NDArray[Any]], overlap: bool
    ) -> Captured:
        inputs = self._workspace.begin_pass(given)
        stream, graph, executable = c_void_p(), c_void_p(), c_void_p()
        self._gpu.select()
        with ExitStack() as cleanup:
            _driver("cuStreamCreate", byref(stream), _NON_BLOCKING)
            cleanup.callback(_library().cuStreamDestroy_v2, stream)
            cleanup.callback(lambda: graph and _library().cuGraphDestroy(graph))
            _driver("cuStreamBeginCapture_v2", stream, _RELAXED)
            try:
                with tvm_ffi.use_raw_stream(self._gpu.handle, stream.value or 0):
                    output = run(self._function, *inputs)
            finally:
                _driver("cuStreamEndCapture", stream, byref(graph))
            if overlap:
                _overlap_kernels(graph)
            _driver("cuGraphInstantiateWithFlags", byref(executable), graph, ctypes.c_ulonglong(0))
        captured = Captured(executable, inputs, output)
        weakref.finalize(captured, _library().cuGraphExecDestroy, executable).atexit = False
        return captured


class _Workspace:
    """A pass asks for the same buffers in the same order, whatever its shape."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._turns = gpu, itertools.count()
        self._buffers: dict[Hashable, Any] = {}

    def begin_pass(self, inputs: Sequence[Tensor | NDArray[Any]]) -> list[Tensor]:
        """Places for inputs like these."""
        self._turns, places = itertools.count(), []
        for x in inputs:
            words = 1 << (math.prod(x.shape) - 1).bit_length()
            buffer = self._next(words, self._gpu.borrow, (words,), "int32")
            places.append(view(buffer, tuple(x.shape), str(x.dtype)))
        return places

    def allocate(self, machine: Any, shape: Any, *rest: Any) -> Any:
        return self._next(tuple(shape), native.function(ALLOCATE), machine, shape, *rest)

    def _next(self, size: Hashable, make: Callable[..., Any], *arguments: Any) -> Any:
        if (key := (next(self._turns), size)) not in self._buffers:
            self._buffers[key] = make(*arguments)
        return self._buffers[key]


def _overlap_kernels(graph: c_void_p) -> None:
    """Each may then start before the last has ended: see compiler/gpu/ptx.h."""
    count = c_size_t()
    _driver("cuGraphGetEdges_v2", graph, None, None, None, byref(count))
    before, after = ((c_void_p * count.value)() for _ in range(2))
    _driver("cuGraphGetEdges_v2", graph, before, after, None, byref(count))
    _driver("cuGraphRemoveDependencies_v2", graph, before, after, None, count)
    edges = _PROGRAMMATIC_EDGE * count.value
    _driver("cuGraphAddDependencies_v2", graph, before, after, edges, count)


def _copy(source: Tensor, target: Tensor) -> Tensor:
    native.function("runtime.TVMTensorCopyFromTo")(source, target)
    return target


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _driver(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        _library().cuGetErrorString(status, byref(text := ctypes.c_char_p()))
        raise MlcspecError(f"CUDA's {name} failed: {(text.value or b'').decode()}.")
