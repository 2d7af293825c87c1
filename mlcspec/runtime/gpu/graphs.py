"""CUDA graphs: all of a program's launches are captured once, then replayed by one call.

A graph is captured for each shape of program that comes twice. It keeps the addresses that it saw,
so programs share a workspace that never returns to TVM's pool.
"""

import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Hashable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from typing import Any

import tvm_ffi
from cuda.bindings import driver

from mlcspec.artifact.library import GRAPHS, OVERLAP
from mlcspec.errors import MlcspecError
from mlcspec.host.nvidia import checked
from mlcspec.log import logger
from mlcspec.runtime import native
from mlcspec.runtime.device import ALLOCATE, MOST_REPLAYED_ROWS, Tensor
from mlcspec.runtime.gpu.base import Gpu, is_shared
from mlcspec.runtime.gpu.inputs import Input, Layout, Layouts, remember
from mlcspec.runtime.program import Callee, Functions, Program

_RELAXED = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
_DEFAULT_STREAM = driver.CUstream(0)


@dataclass(frozen=True)
class _Graph:
    executable: Any  # a CUgraphExec
    layout: Layout
    results: list[tuple[Any, ...]]  # how to make a tensor of each that is kept
    constants: list[Any]  # held, so that nothing else takes their addresses


class CudaLauncher:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._layouts, self._workspace = gpu, Layouts(gpu), _Workspace()
        self._seen: OrderedDict[Hashable, None] = OrderedDict()
        self._graphs: OrderedDict[Hashable, _Graph] = OrderedDict()
        self._machines: dict[Callee, Functions] = {}

    def __call__(self, program: Program) -> None:
        self._gpu.select()
        inputs = program.arrays()
        if graph := self._graph_for(program, inputs):
            graph.layout.upload(inputs)
            checked(driver.cuGraphLaunch, graph.executable, _DEFAULT_STREAM)
            for result, recipe in zip(program.kept(), graph.results, strict=True):
                result.tensor = native.function("vm.builtin.alloc_tensor")(*recipe)
        else:
            (layout := self._layouts.of(inputs)).upload(inputs)
            program.run(layout.tensors, self._functions)

    def _graph_for(self, program: Program, inputs: list[Input]) -> _Graph | None:
        libraries = program.callees
        if program.reads_earlier or max(program.passes, default=0) > MOST_REPLAYED_ROWS:
            return None
        if not all(GRAPHS in library.fast_paths for library in libraries):
            return None
        overlap = all(OVERLAP in library.fast_paths for library in libraries)
        forms: list[Hashable] = [*map(id, program.values)]
        for index, x in zip(program.inputs, inputs, strict=True):
            forms[index] = x.shape
        key = overlap, tuple(program.calls), tuple(forms), *[kept.index for kept in program.kept()]
        if graph := self._graphs.get(key):
            self._graphs.move_to_end(key)
            return graph
        if key not in self._seen:  # capturing costs several passes, and some shapes come once
            return remember(self._seen, key, None)
        try:
            return remember(self._graphs, key, self._capture(program, inputs, overlap))
        except (MlcspecError, RuntimeError) as error:
            failed = OVERLAP if overlap else GRAPHS
            for library in libraries:
                library.fast_paths = tuple(path for path in library.fast_paths if path != failed)
            logger.warning(f"{self._gpu.name} will run without {failed}. {error}")
            return None

    def _capture(self, program: Program, inputs: list[Input], overlap: bool) -> _Graph:
        layout = self._layouts.of(inputs)
        with ExitStack() as cleanup:
            stream = checked(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
            cleanup.callback(driver.cuStreamDestroy, stream)
            checked(driver.cuStreamBeginCapture, stream, _RELAXED)
            try:
                with tvm_ffi.use_raw_stream(self._gpu.handle, int(stream)):
                    program.run(layout.tensors, self._functions)
            finally:
                captured = checked(driver.cuStreamEndCapture, stream)
                cleanup.callback(driver.cuGraphDestroy, captured)
            if overlap:
                _overlap_kernels(captured)
            executable = checked(driver.cuGraphInstantiate, captured, 0)
        results = [self._workspace.recipe(result.tensor) for result in program.kept()]
        constants = [x for index, x in enumerate(program.values) if index not in program.inputs]
        graph = _Graph(executable, layout, results, constants)
        weakref.finalize(graph, driver.cuGraphExecDestroy, executable).atexit = False
        return graph

    def _functions(self, library: Callee) -> Functions:
        if library not in self._machines:
            machine = self._gpu.load(library.path, self._workspace.allocate)
            self._machines[library] = cache(machine.__getitem__)
        return self._machines[library]


class _Workspace:
    """A pool of storage. Launches run in order, so what no tensor refers to can be used again."""

    def __init__(self) -> None:
        self._by_size: defaultdict[tuple[int, ...], list[Any]] = defaultdict(list)
        self._by_address: dict[int, Any] = {}

    def allocate(self, machine: Any, shape: Any, *rest: Any) -> Any:
        for storage in (alike := self._by_size[tuple(shape)]):
            if not is_shared(storage):
                return storage
        alike.append(storage := native.function(ALLOCATE)(machine, shape, *rest))
        recipe = storage, 0, tvm_ffi.Shape(()), tvm_ffi.dtype("uint8")
        self._by_address[native.function("vm.builtin.alloc_tensor")(*recipe).data_ptr()] = storage
        return storage

    def recipe(self, tensor: Tensor) -> tuple[Any, ...]:
        """For another tensor in its place. Unlike the tensor, it leaves that storage free."""
        return self._by_address[tensor.data_ptr()], 0, tvm_ffi.Shape(tensor.shape), tensor.dtype


def _overlap_kernels(graph: Any) -> None:
    """Each may then start before the last has ended: see compiler/gpu/ptx.h."""
    *_, count = checked(driver.cuGraphGetEdges, graph)
    before, after, *_ = checked(driver.cuGraphGetEdges, graph, count)
    checked(driver.cuGraphRemoveDependencies, graph, before, after, None, count)
    edge = driver.CUgraphEdgeData()
    edge.from_port = driver.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
    edge.type = driver.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
    checked(driver.cuGraphAddDependencies, graph, before, after, [edge] * count, count)
