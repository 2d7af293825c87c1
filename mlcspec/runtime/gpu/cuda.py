"""NVIDIA cards, through TVM's own CUDA runtime."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import psutil
import tvm_ffi
from numpy.typing import NDArray

from mlcspec.artifact.library import OVERLAP, TENSOR_CORES, Manifest
from mlcspec.errors import MlcspecError
from mlcspec.host import nvidia
from mlcspec.host.libraries import open_packaged
from mlcspec.runtime import native
from mlcspec.runtime.device import Tensor, view
from mlcspec.runtime.gpu.base import Adapter, Gpu, Hardware
from mlcspec.runtime.program import Program

_OBJECT_HEADER = 24  # bytes before a tensor's address, in tvm_ffi's C ABI

tvm_ffi.register_error("CUDAError", MlcspecError)


class Cuda(Gpu):
    kind = tvm_kind = "cuda"

    @classmethod
    def adapters(cls) -> list[Adapter]:
        cards = nvidia.cards()
        nvidia.open_library("cudart")
        native.load_runtime()
        try:
            open_packaged("tvm", "lib/libtvm_runtime_cuda", ctypes.RTLD_LOCAL)
        except OSError as error:
            raise MlcspecError(
                f"TVM's CUDA runtime does not load: {error}. Use --device vulkan or opencl."
            ) from None
        return [*map(_adapter, cards)]

    def __init__(self, index: int) -> None:
        self._sources: list[Any] = []  # of the copies that may not have run yet
        super().__init__(index)

    def __del__(self) -> None:
        if hasattr(self, "_wait"):  # or else it never opened
            self.abandon_if_lost(self)

    def _check_usable(self) -> None:
        self.arch = nvidia.cards()[self.handle.index].arch
        self.compile_for = (f"sm_{self.arch}",)
        if self.arch < nvidia.OLDEST_ARCH:
            raise MlcspecError(
                f"{self.name} is too old for CUDA 13. Use --device vulkan or opencl."
            )
        self._wait = native.function("runtime.Device_StreamSync")  # imports may be gone at exit
        super()._check_usable()

    def check_library(self, manifest: Manifest) -> None:
        if not code_for(manifest.arch, self.arch):
            raise MlcspecError(
                f"The library is for {', '.join(manifest.arch)}, and {self.name} is not. "
                f"Compile it with --arch sm_{self.arch}, or leave it out to have one built."
            )
        super().check_library(manifest)

    def fast_paths(self, manifest: Manifest) -> tuple[str, ...]:
        code, oldest = code_for(manifest.arch, self.arch), {TENSOR_CORES: 80, OVERLAP: 90}
        return tuple(path for path in manifest.fast_paths if code >= oldest.get(path, 0))

    def launcher(self) -> Callable[[Program], None]:
        from mlcspec.runtime.gpu.graphs import CudaLauncher  # other devices need no cuda-bindings

        return CudaLauncher(self)

    def fill(self, tensor: Tensor, array: NDArray[Any]) -> None:
        # A card that can reach the host's memory reads it only when the copy's turn comes.
        self._sources.append(source := np.array(array, order="C"))
        super().fill(tensor, source)

    def write(self, buffer: Tensor, data: bytearray) -> None:
        self._sources.append(data)
        nvidia.checked(_driver().cuMemcpyHtoDAsync, buffer.data_ptr(), data, len(data), 0)

    def part(self, buffer: Tensor, shape: tuple[int, ...], dtype: str, offset: int) -> Tensor:
        # Kernels refuse a view with an offset, so its address is moved instead.
        part = view(buffer, shape, dtype)
        ctypes.c_uint64.from_address(part.__chandle__() + _OBJECT_HEADER).value += offset
        assert part.data_ptr() == buffer.data_ptr() + offset
        return part

    def download(self, tensor: Tensor, row: int | None = None) -> NDArray[Any]:
        queued = len(self._sources)
        array = super().download(tensor, row)
        del self._sources[:queued]
        return array

    def free_bytes(self) -> int:
        if self.hardware == Hardware.INTEGRATED:  # the driver would count the page cache as taken
            return int(psutil.virtual_memory().available)
        return super().free_bytes()

    def abandon_if_lost(self, holder: object) -> None:
        # After a kernel's fault every call fails. TVM's destructors would then end the process.
        try:
            self._wait(self.handle, 0)
        except (MlcspecError, RuntimeError):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(holder))  # outlives even exit


@cache
def _driver() -> Any:
    return import_module("cuda.bindings.driver")


def _adapter(card: nvidia.CudaProperties) -> Adapter:
    hardware = Hardware.INTEGRATED if card.integrated else Hardware.DISCRETE
    return Adapter(card.name, card.driver, hardware, card.max_threads, card.max_shared_bytes)


def code_for(built: Sequence[str], card: int) -> int:
    """The architecture whose code the card runs, or 0.

    Machine code runs on later cards of its generation, and the last one's PTX on any later.
    """
    archs = [int(name.removeprefix("sm_")) for name in built]
    usable = (a for a in archs if a <= card and (a // 10 == card // 10 or a == max(archs)))
    return max(usable, default=0)
