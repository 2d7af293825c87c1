"""The CPU paths, and which of them this machine's processor can run."""

from functools import cache
from pathlib import Path

_AVX2 = ("avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
CPU_FEATURES = {  # best first
    "avx512vnni": (*_AVX512, "avx512_vnni"),
    "avx512": _AVX512,
    "avx2": _AVX2,
    "portable": (),
}


@cache
def host_features() -> frozenset[str]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return frozenset(next((line for line in lines if line.startswith("flags")), "").split())


def host_cpu_path() -> str:
    return next(name for name, needs in CPU_FEATURES.items() if host_features() >= set(needs))
