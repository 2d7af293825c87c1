"""Which device a request names, and which is best."""

import glob
import logging
import re

from mlcspec.errors import MlcspecError
from mlcspec.runtime.cpu import Cpu, phones_cpu
from mlcspec.runtime.device import Device
from mlcspec.runtime.gpu.base import Gpu, Hardware
from mlcspec.runtime.gpu.cuda import Cuda
from mlcspec.runtime.gpu.portable import OpenCl, Vulkan

GPUS: dict[str, type[Gpu]] = {"cuda": Cuda, "vulkan": Vulkan, "opencl": OpenCl}  # best first
NOT_THERE_YET = ("iphone", "macabi", "mali", "metal", "rocm", "webgpu")  # MLC-LLM's
# A driver reaches its GPU through one of these. With none, no driver needs to be loaded or asked.
DEVICE_FILES = ("/dev/nvidia[0-9]*", "/dev/dri/renderD*", "/dev/dxg", "/dev/mali*", "/dev/kgsl*")


def named_device(request: str) -> Device:
    if request in ("cpu", "cpu:0"):
        return Cpu()
    if request == "android":
        return phones_cpu()
    if request.partition(":")[0] in NOT_THERE_YET:
        raise MlcspecError(f"Running on {request} is not there yet. Use cpu, {', '.join(GPUS)}.")
    match = re.fullmatch(r"([a-z]+)(?::([0-9]{1,9}))?", request)
    if not match or match[1] not in GPUS:
        raise MlcspecError(
            f"Unknown device {request!r}. Use auto, cpu, or one of {', '.join(GPUS)} with an "
            "optional index, as in cuda:1. `mlcspec doctor` lists this machine's."
        )
    return GPUS[match[1]](int(match[2] or 0))


def best_device() -> Device:
    """A real GPU that works, or else the CPU, which is faster than a software driver."""
    if not any(map(glob.glob, DEVICE_FILES)):
        return Cpu()
    for gpu in GPUS.values():
        if device := _first_working(gpu):
            return device
    logging.getLogger("mlcspec").info("No GPU can be used; `mlcspec doctor` says why.")
    return Cpu()


def _first_working(gpu: type[Gpu]) -> Gpu | None:
    try:
        adapters = gpu.adapters()
    except MlcspecError:
        return None
    for index, adapter in enumerate(adapters):
        if adapter.hardware != Hardware.SOFTWARE:
            try:
                return gpu(index)
            except MlcspecError as error:
                logging.getLogger("mlcspec").warning(f"Passing over {gpu.kind}:{index}. {error}")
    return None
