"""Where tensors live and libraries run."""

import tempfile
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, TypeAlias

import tvm_ffi
from numpy.typing import NDArray

from mlcspec.artifact.library import Manifest
from mlcspec.errors import MlcspecError
from mlcspec.runtime import native

Tensor: TypeAlias = Any  # tvm_ffi.Tensor, of int32 or float32
POOLED_ALLOCATOR = 2


class Device(ABC):
    kind: str
    name: str
    driver = ""
    handle: Any  # tvm_ffi.Device
    max_buffer_bytes: int | None = None
    compile_for: tuple[str, ...] = ()  # its --arch, where a machine's devices of a kind may differ

    @property
    def label(self) -> str:
        """What `--device` calls it."""
        return f"{self.kind}:{self.handle.index}" if self.handle.index else self.kind

    @abstractmethod
    def upload(self, array: NDArray[Any]) -> Tensor: ...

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

    def workspace_bytes(self, manifest: Manifest) -> int:
        """What calling the library takes, and TVM's pool then keeps."""
        # Medusa's project_0, project_1, ... run in turn, on the same buffers.
        by_role = {name.rstrip("0123456789"): size for name, size in manifest.workspace.items()}
        return sum(by_role.values())

    def abandon_if_lost(self, holder: object) -> None:  # noqa: B027  (most can always free)
        """For the `__del__` of what holds this device's tensors, which may be past freeing."""

    def load(self, library: Path) -> Any:
        """A Relax VM for the library, whose items are its functions."""
        native.load_runtime()
        # The loader remembers paths, and would return the old code of a file since rebuilt.
        with tempfile.TemporaryDirectory() as folder:
            alias = Path(folder) / "library.so"
            alias.symlink_to(library.resolve())
            try:
                module = tvm_ffi.load_module(str(alias))
            except RuntimeError as error:
                raise MlcspecError(f"Cannot load {library}: {error}. Compile it again.") from error
            self._attach(alias)
        machine = module["vm_load_executable"]()
        handles = dict.fromkeys([(self.handle.dlpack_device_type(), self.handle.index), (1, 0)])
        machine["vm_initialization"](*(n for pair in handles for n in (*pair, POOLED_ALLOCATOR)))
        return machine

    def _attach(self, library: Path) -> None:  # noqa: B027  (most devices have nothing to do)
        """Prepare a library that has just been loaded."""


def open_device(request: str) -> Device:
    """A kind of device with an optional index, such as `cuda:1`. engine/choice.py has `auto`."""
    from mlcspec.runtime import discovery  # the devices import this module

    return discovery.named_device(request)
