"""Where tensors live and libraries run."""

import ctypes
import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import tvm_ffi
from numpy.typing import NDArray

from mlcspec.artifact.library import Manifest
from mlcspec.errors import MlcspecError
from mlcspec.host.libraries import LIBRARY_SUFFIX
from mlcspec.runtime import native
from mlcspec.runtime.program import Program

Tensor: TypeAlias = Any  # tvm_ffi.Tensor, of int32 or float32
POOLED_ALLOCATOR = 2
MOST_REPLAYED_ROWS = 64  # with more, the launches hide behind the work
ALLOCATE = "vm.builtin.alloc_storage"
_starting_machine = threading.Lock()


class Device(ABC):
    kind: str
    name: str
    driver = ""
    handle: Any  # tvm_ffi.Device
    max_buffer_bytes: int | None = None
    is_asynchronous = False  # calls return before they have run, and a download waits for them
    compile_for: tuple[str, ...] = ()  # its --arch, where a machine's devices of a kind may differ

    @property
    def label(self) -> str:
        """What `--device` calls it."""
        return f"{self.kind}:{self.handle.index}" if self.handle.index else self.kind

    @abstractmethod
    def upload(self, array: NDArray[Any]) -> Tensor: ...

    def indices(self, values: Sequence[int] | NDArray[np.integer[Any]]) -> Tensor:
        return self.upload(np.asarray(values, np.int32))

    @abstractmethod
    def place(self, weights: NDArray[Any]) -> Tensor:
        """Like `upload`, for a mapped array that never changes."""

    def place_all(self, weights: list[NDArray[Any]]) -> list[Tensor]:
        return [self.place(array) for array in weights]

    @abstractmethod
    def allocate(self, shape: tuple[int, ...], dtype: str) -> Tensor: ...

    @abstractmethod
    def download(self, tensor: Tensor, row: int | None = None) -> NDArray[Any]:
        """A copy of the tensor, or of one of its rows."""

    def copy_row(self, tensor: Tensor, source: int, target: int) -> None:
        """By way of the host, since not every device copies within itself."""
        row = self.download(tensor, source)
        place = view(tensor, row.shape, str(tensor.dtype), target * row.nbytes)
        copy = native.function("runtime.TVMTensorCopyFromBytes")
        copy(place, ctypes.c_void_p(row.ctypes.data), row.nbytes)

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def enter_thread(self, threads: int | None) -> None:
        """Call on the thread that will run the models."""

    def check_library(self, manifest: Manifest) -> None:  # noqa: B027  (most run any of their kind)
        """Raise if the library was compiled for other hardware of this kind."""

    def fast_paths(self, manifest: Manifest) -> tuple[str, ...]:
        """The ways, besides the plain one, in which this device can run the library."""
        return manifest.fast_paths

    def launcher(self) -> Callable[[Program], None]:
        """What launches one queue's programs."""
        return lambda program: program.run([self.upload(np.asarray(x)) for x in program.arrays()])

    def workspace_bytes(self, manifest: Manifest) -> int:
        """What calling the library takes, and TVM's pool then keeps."""
        # Medusa's project_0, project_1, ... run in turn, on the same buffers.
        by_role = {name.rstrip("0123456789"): size for name, size in manifest.workspace.items()}
        return sum(by_role.values())

    def abandon_if_lost(self, holder: object) -> None:  # noqa: B027  (most can always free)
        """For the `__del__` of what holds this device's tensors, which may be past freeing."""

    def load(self, library: Path, allocate: Callable[..., Any] | None = None) -> Any:
        """A Relax VM for the library, whose items are its functions.

        `allocate` takes the place of its built-in function ALLOCATE.
        """
        native.load_runtime()
        # The loader remembers paths, and would return the old code of a file since rebuilt.
        with tempfile.TemporaryDirectory() as folder:
            alias = Path(folder) / f"library{LIBRARY_SUFFIX}"
            alias.symlink_to(library.absolute())
            try:
                module = tvm_ffi.load_module(str(alias))
            except RuntimeError as error:
                raise MlcspecError(f"Cannot load {library}: {error}. Compile it again.") from error
            self._attach(alias)
        machine = module["vm_load_executable"]()
        handles = dict.fromkeys([(self.handle.dlpack_device_type(), self.handle.index), (1, 0)])
        devices = [n for pair in handles for n in (*pair, POOLED_ALLOCATOR)]
        with _starting_machine:  # a VM looks its built-in functions up once, as it starts
            usual = native.function(ALLOCATE)
            tvm_ffi.register_global_func(ALLOCATE, allocate or usual, override=True)
            try:
                machine["vm_initialization"](*devices)
            finally:
                tvm_ffi.register_global_func(ALLOCATE, usual, override=True)
        return machine

    def _attach(self, library: Path) -> None:  # noqa: B027  (most devices have nothing to do)
        """Prepare a library that has just been loaded."""


def view(tensor: Tensor, shape: tuple[int, ...], dtype: str, offset: int = 0) -> Tensor:
    create = native.function("runtime.TVMTensorCreateView")
    return create(tensor, tvm_ffi.Shape(shape), tvm_ffi.dtype(dtype), offset)
