"""The CPU as a device."""

import ctypes
import math
import mmap
import os
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import psutil
import tvm_ffi
from numpy.typing import NDArray

from mlcspec.runtime import native
from mlcspec.runtime.device import Device, Tensor

ALIGNMENT = 64


class Cpu(Device):
    kind = "cpu"
    _pool_owner: ClassVar[ctypes.CDLL | None] = None  # the first library lends all its threads

    def __init__(self) -> None:
        self.name = f"CPU with {default_threads()} cores"
        self.handle = tvm_ffi.device("cpu")

    def upload(self, array: NDArray[Any]) -> Tensor:
        tensor = native.function("runtime.TVMTensorAllocWithScope")(
            tvm_ffi.Shape(array.shape), tvm_ffi.dtype(array.dtype.name), self.handle, None
        )
        ctypes.memmove(tensor.data_ptr(), array.tobytes(), array.nbytes)
        return tensor

    def place(self, weights: NDArray[Any]) -> Tensor:
        return tvm_ffi.from_dlpack(weights, require_alignment=ALIGNMENT)

    def allocate(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        # Small pages, taken when first written: slots that are never used cost no memory.
        count = math.prod(shape)
        pages = mmap.mmap(-1, max(4 * count, 1), flags=mmap.MAP_PRIVATE)
        pages.madvise(mmap.MADV_NOHUGEPAGE)
        return self.place(np.frombuffer(pages, dtype, count).reshape(shape))

    def download(self, tensor: Tensor, row: int | None = None) -> NDArray[Any]:
        view = np.from_dlpack(tensor)
        return np.array(view if row is None else view[row])

    def free_bytes(self) -> int:
        limit = Path("/sys/fs/cgroup/memory.max")  # a container's, which the machine's hides
        allowed = limit.read_text().strip() if limit.exists() else "max"
        available = int(psutil.virtual_memory().available)
        return min(available, int(allowed)) if allowed.isdigit() else available

    def enter_thread(self, threads: int | None) -> None:
        assert Cpu._pool_owner, "load a library first"
        Cpu._pool_owner.mlcspec_set_threads(threads or default_threads())

    def _attach(self, library: Path) -> None:
        loaded = ctypes.CDLL(str(library))
        Cpu._pool_owner = Cpu._pool_owner or loaded
        loaded.mlcspec_attach(Cpu._pool_owner.mlcspec_launch)


def default_threads() -> int:
    """Every core that this process may use. A core's second hardware thread adds nothing."""
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    paths = [Path(siblings.format(cpu)) for cpu in os.sched_getaffinity(0)]
    return len({path.read_text() if path.exists() else path for path in paths})
