"""NVIDIA cards, through TVM's own CUDA runtime."""

import ctypes
from collections.abc import Sequence

import tvm_ffi

from mlcspec.artifact import nvidia
from mlcspec.artifact.extension import package_folder
from mlcspec.artifact.library import Manifest
from mlcspec.errors import MlcspecError
from mlcspec.runtime import native
from mlcspec.runtime.gpu.base import Adapter, Gpu, Hardware

OLDEST_ARCH = 75  # that CUDA 13 supports

tvm_ffi.register_error("CUDAError", MlcspecError)


class Cuda(Gpu):
    kind = tvm_kind = "cuda"

    @classmethod
    def adapters(cls) -> list[Adapter]:
        cards = nvidia.cards()
        nvidia.open_library("libcudart.so.13")
        native.load_runtime()
        try:
            ctypes.CDLL(str(package_folder("tvm") / "lib" / "libtvm_runtime_cuda.so"))
        except OSError as error:
            raise MlcspecError(
                f"TVM's CUDA runtime does not load: {error}. Use --device vulkan or opencl."
            ) from None
        return [Adapter(card.name, card.driver, Hardware.DISCRETE) for card in cards]

    def _check_usable(self) -> None:
        self.arch = nvidia.cards()[self.handle.index].arch
        if self.arch < OLDEST_ARCH:
            raise MlcspecError(
                f"{self.name} is too old for CUDA 13. Use --device vulkan or opencl."
            )
        super()._check_usable()

    def check_library(self, manifest: Manifest) -> None:
        if not runs_on(manifest.arch, self.arch):
            raise MlcspecError(
                f"The library is for {', '.join(manifest.arch)}, and {self.name} is not. "
                f"Compile it with --arch sm_{self.arch}, or leave it out to have one built."
            )


def runs_on(built: Sequence[str], card: int) -> bool:
    """Machine code runs on later cards of its generation, and the last one's PTX on any later."""
    archs = [int(name.removeprefix("sm_")) for name in built]
    return card >= max(archs) or any(arch <= card and arch // 10 == card // 10 for arch in archs)
