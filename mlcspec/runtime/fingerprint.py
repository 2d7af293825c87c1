"""The one test of "same bits", for replicas, prefixes on disk and remembered device checks."""

import hashlib
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from mlcspec.artifact.library import GRAPHS, OVERLAP
from mlcspec.host.files import source_digest
from mlcspec.runtime.device import Device


def kernel_set(fast_paths: tuple[str, ...]) -> tuple[str, ...]:
    """Those that choose kernels, and so may change bits. The others only launch them."""
    return tuple(path for path in fast_paths if path not in (GRAPHS, OVERLAP))


def fingerprint(
    device: Device,
    library: Path,
    fast_paths: tuple[str, ...],
    weights: Mapping[str, NDArray[Any]],
    *conditions: object,
) -> str:
    """Of all that decides a row's bits, and of the caller's further `conditions`.

    A draft does not, nor threads, nor memory. A GPU's driver does, since it compiles too. So does
    this package, which launches the kernels and works out the rotary angles.
    """
    sums = [zlib.crc32(tensor.data) for _, tensor in sorted(weights.items())]
    hardware = None if device.kind == "cpu" else (device.name, device.driver)
    rest = ascii((sums, hardware, kernel_set(fast_paths), source_digest("runtime"), conditions))
    return hashlib.sha256(library.read_bytes() + rest.encode()).hexdigest()[:32]
