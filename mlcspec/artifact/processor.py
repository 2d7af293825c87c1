"""The CPU paths, and which of them this machine's processor can run."""

import ctypes
import platform
from functools import cache
from pathlib import Path

_AVX2 = ("avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
CPU_FEATURES = {  # best first, in Linux's names
    "avx512vnni": (*_AVX512, "avx512_vnni"),
    "avx512": _AVX512,
    "avx2": _AVX2,
    "aarch64-i8mm": ("asimddp", "i8mm"),
    "aarch64-dotprod": ("asimddp",),
    "portable": (),
}
_AT_HWCAP, _AT_HWCAP2 = 16, 26
_ARM_BITS = {"asimddp": (_AT_HWCAP, 20), "i8mm": (_AT_HWCAP2, 13)}


@cache
def host_features() -> frozenset[str]:
    if platform.machine() == "aarch64":  # under an emulator, /proc/cpuinfo may be the real CPU's
        getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL("")))
        return frozenset(name for name, (at, bit) in _ARM_BITS.items() if getauxval(at) >> bit & 1)
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return frozenset(next((line for line in lines if line.startswith("flags")), "").split())


def host_cpu_path() -> str:
    return next(name for name, needs in CPU_FEATURES.items() if host_features() >= set(needs))
