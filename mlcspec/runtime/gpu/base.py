"""What every GPU has in common: tensors in its memory, and copies to and from them."""

import ctypes
import math
import threading
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, ClassVar

import numpy as np
import psutil
import tvm_ffi
from numpy.typing import NDArray

from mlcspec.artifact.library import Manifest
from mlcspec.errors import MlcspecError
from mlcspec.runtime import native
from mlcspec.runtime.device import Device, Tensor, view
from mlcspec.runtime.gpu.inputs import Layouts
from mlcspec.runtime.program import Program

_AVAILABLE_MEMORY = 15  # in TVM's DeviceAttrKind
_INDEXABLE_BYTES = 4 << 30  # kernels index with int32
_SMALLEST_LOAN = 1024  # words

tvm_ffi.register_error("DeviceError", MlcspecError)


class Hardware(IntEnum):
    DISCRETE = 0
    INTEGRATED = 1
    SOFTWARE = 2


@dataclass(frozen=True)
class Adapter:
    name: str
    driver: str
    hardware: Hardware
    max_threads: int  # in a block
    max_shared_bytes: int
    max_buffer_bytes: int = _INDEXABLE_BYTES
    alignment: int = 64  # of a part of a buffer


class Gpu(Device):
    tvm_kind: ClassVar[str]
    is_asynchronous = True

    @classmethod
    @abstractmethod
    def adapters(cls) -> list[Adapter]:
        """This kind's devices by index: at least one, or an error that says what to install."""

    def __init__(self, index: int) -> None:
        adapters = self.adapters()
        if index >= len(adapters):
            listed = ", ".join(f"{self.kind}:{i} ({a.name})" for i, a in enumerate(adapters))
            raise MlcspecError(f"There is no {self.kind}:{index}. This machine has {listed}.")
        self.adapter = adapter = adapters[index]
        self.name, self.driver, self.hardware = adapter.name, adapter.driver, adapter.hardware
        self.max_buffer_bytes = min(adapter.max_buffer_bytes, _INDEXABLE_BYTES)
        self.alignment = adapter.alignment
        self.handle = tvm_ffi.device(self.tvm_kind, index)
        self._loans: dict[int, list[Tensor]] = defaultdict(list)
        self._lending = threading.Lock()
        self._check_usable()

    def _check_usable(self) -> None:
        try:
            self.download(self.upload(np.zeros(1, np.int32)))
        except (MlcspecError, RuntimeError) as error:
            raise MlcspecError(
                f"{self.name} does not work: {error.__cause__ or error} "
                "Check its driver, and that no other program has filled it."
            ) from error

    def check_library(self, manifest: Manifest) -> None:
        threads, shared = self.adapter.max_threads, self.adapter.max_shared_bytes
        for kernel in manifest.kernels:
            if kernel.threads > threads or kernel.shared_bytes > shared:
                raise MlcspecError(
                    f"{self.name} gives a block up to {threads} threads and {shared} bytes of "
                    f"shared memory, but this model's kernel {kernel.name} needs {kernel.threads} "
                    f"and {kernel.shared_bytes}. Use another --device."
                )

    def upload(self, array: NDArray[Any]) -> Tensor:
        tensor = self.borrow(array.shape, array.dtype.name)
        self.fill(tensor, array)
        return tensor

    def borrow(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        """A buffer that its last borrower has dropped. The queue keeps their work in order."""
        words = max(_SMALLEST_LOAN, 1 << (math.prod(shape) - 1).bit_length())
        with self._lending:
            buffers = self._loans[words]
            buffer = next((buffer for buffer in buffers if not is_shared(buffer)), None)
            if buffer is None:
                buffers.append(buffer := self.allocate((words,), "int32"))
            return view(buffer, shape, dtype)

    def fill(self, tensor: Tensor, array: NDArray[Any]) -> None:
        """Queue a copy, without waiting for the device. The array is free to change at once."""
        if array.size:
            source = tvm_ffi.from_dlpack(np.require(array, requirements=["C", "W"]))
            native.function("runtime.TVMTensorCopyFromTo")(source, tensor)

    def write(self, buffer: Tensor, data: bytearray) -> None:
        """Like `fill`, for the start of a buffer. The data must not change any more."""
        words = np.frombuffer(data, np.int32)
        self.fill(view(buffer, words.shape, "int32"), words)

    def part(self, buffer: Tensor, shape: tuple[int, ...], dtype: str, offset: int) -> Tensor:
        """Like a view, but kernels take it. The offset is a multiple of `alignment`."""
        make = native.function(f"mlcspec.part.{self.tvm_kind}")
        return make(buffer, tvm_ffi.Shape(shape), tvm_ffi.dtype(dtype), offset)

    def launcher(self) -> Callable[[Program], None]:
        layouts = Layouts(self)

        def launch(program: Program) -> None:
            (layout := layouts.of(inputs := program.arrays())).upload(inputs)
            program.run(layout.tensors)

        return launch

    def place(self, weights: NDArray[Any]) -> Tensor:
        tensor = self.allocate(weights.shape, weights.dtype.name)
        source = np.ascontiguousarray(weights)
        copy = native.function("runtime.TVMTensorCopyFromBytes")  # waits for the device
        copy(tensor, ctypes.c_void_p(source.ctypes.data), source.nbytes)
        return tensor

    def allocate(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        size = 4 * math.prod(shape)
        try:
            if size > (self.max_buffer_bytes or size):
                raise MlcspecError(f"Its buffers hold at most {self.max_buffer_bytes} bytes.")
            new = native.function("runtime.TVMTensorAllocWithScope")
            return new(tvm_ffi.Shape(shape), tvm_ffi.dtype(dtype), self.handle, None)
        except (MlcspecError, RuntimeError) as error:
            raise MlcspecError(
                f"{self.name} has no room for {size} more bytes. Use a smaller model or "
                f"quantization, or lower max_total_seq_length in --overrides. {error}"
            ) from error

    def download(self, tensor: Tensor, row: int | None = None) -> NDArray[Any]:
        shape, dtype = tuple(tensor.shape), str(tensor.dtype)
        array = np.empty(shape if row is None else shape[1:], dtype)
        if row is not None:
            tensor = view(tensor, array.shape, dtype, range(shape[0])[row] * array.nbytes)
        copy = native.function("runtime.TVMTensorCopyToBytes")
        copy(tensor, ctypes.c_void_p(array.ctypes.data), array.nbytes)
        return array

    def free_bytes(self) -> int:
        free = int(self._attribute(_AVAILABLE_MEMORY))
        shares_memory = self.hardware != Hardware.DISCRETE
        return min(free, int(psutil.virtual_memory().available)) if shares_memory else free

    def enter_thread(self, threads: int | None) -> None:
        """Each kernel selects its own device."""

    def select(self) -> None:
        """For the calls that go to a thread's current device, whichever was asked for."""
        native.function("__tvm_set_device")(self.handle.dlpack_device_type(), self.handle.index)

    def _attribute(self, kind: int) -> Any:
        self.select()
        ask = native.function("runtime.GetDeviceAttr")
        return ask(self.handle.dlpack_device_type(), self.handle.index, kind)


def is_shared(held: Any) -> bool:
    """Whether a view, say, refers to it too. In tvm_ffi's C ABI, objects start with the count."""
    return ctypes.c_uint32.from_address(held.__chandle__()).value > 1
