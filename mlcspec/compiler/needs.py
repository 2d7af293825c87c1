"""What a module asks of a device, read from the module itself so that no kernel has to say."""

import math
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from mlcspec.artifact.library import Kernel


def kernel_needs(module: Any) -> tuple[Kernel, ...]:
    """One for each launch of blocks, so none on the CPU.

    Those on tensor cores are left out. They fit every card that runs them, but not sm_75.
    """
    return tuple(
        Kernel(name.name_hint, _threads(launch), _shared_bytes(launch))
        for name, function in module.functions_items()
        if isinstance(function, tirx.PrimFunc)
        for launch in _launches(function.body)
        if not any(name.value.startswith("mma_") for name in _find(launch, tvm.ir.StringImm))
    )


def workspace(planned: Any) -> dict[str, int]:
    """The bytes that each function allocates. Planning has sized them for the most rows."""
    allocate = tvm.ir.Op.get("relax.memory.alloc_storage")
    return {
        name.name_hint: sum(
            int(call.args[0].values[0])
            for call in _find(function, relax.Call)
            if call.op.same_as(allocate)
        )
        for name, function in planned.functions_items()
        if isinstance(function, relax.Function)
    }


def _launches(body: Any) -> list[Any]:
    axes = _axes(body)
    inner = [axis for outer in axes for axis in _axes(outer.body)]
    return [axis for axis in axes if not any(map(axis.same_as, inner))]


def _axes(body: Any) -> list[Any]:
    return [scope for scope in _find(body, tirx.AttrStmt) if scope.attr_key == "thread_extent"]


def _threads(launch: Any) -> int:
    axes = (axis for axis in _axes(launch) if axis.node.thread_tag.startswith("threadIdx"))
    return math.prod(int(axis.value) for axis in axes)


def _shared_bytes(launch: Any) -> int:
    buffers = (allocation.buffer for allocation in _find(launch, tirx.AllocBuffer))
    return sum(
        math.prod(map(int, buffer.shape)) * tvm_ffi.dtype(str(buffer.dtype)).itemsize
        for buffer in buffers
        if buffer.scope().startswith("shared")  # CUDA's "shared.dyn" too
    )


def _find(root: Any, kind: type) -> list[Any]:
    found: list[Any] = []
    tvm_ffi.structural_walk(root, (kind, found.append))
    return found
