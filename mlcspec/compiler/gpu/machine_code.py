"""CUDA source -> a fatbin, by nvcc or by NVRTC. Neither needs a card."""

import ctypes
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlcspec.errors import MlcspecError
from mlcspec.host.nvidia import INSTALL_EXTRA, open_nvrtc

# Only the kernels' own fma calls are fused, so that every tile of rows rounds alike. The silenced
# warnings are of unused variables, and of constants that TVM prints in double precision.
_OPTIONS = ("--fmad=false", "--diag-suppress=177,1046", "--ptxas-options=-v")


@dataclass(frozen=True)
class Binary:
    fatbin: bytes  # machine code for each architecture, and PTX of the last for newer cards
    report: str  # ptxas's, of each kernel's registers and spills


Compiler = Callable[[str, Sequence[int]], Binary]


def nvcc() -> Compiler:
    if not (program := shutil.which("nvcc")):
        raise MlcspecError(
            "nvcc is not on PATH. Install the CUDA 13 toolkit, or add its bin folder."
        )

    def compile_source(source: str, archs: Sequence[int]) -> Binary:
        listed = subprocess.run([program, "--list-gpu-arch"], capture_output=True).stdout
        archs = _nearest(archs, [int(number) for number in re.findall(rb"compute_(\d+)", listed)])
        codes = [*((arch, f"sm_{arch}") for arch in archs), (archs[-1], f"compute_{archs[-1]}")]
        targets = [f"-gencode=arch=compute_{arch},code={code}" for arch, code in codes]
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernels.cu").write_text(source, "utf-8")
            command = [program, "--fatbin", "--threads=0", *_OPTIONS, *targets, "kernels.cu"]
            run = subprocess.run(
                command, cwd=folder, capture_output=True, text=True, errors="replace"
            )
            if run.returncode:
                raise _failure("nvcc", archs, run.stderr)
            return Binary(Path(folder, "kernels.fatbin").read_bytes(), run.stderr)

    return compile_source


def nvrtc() -> Compiler:
    rtc, packer = open_nvrtc()

    def fetch(measure: Any, copy: Any, handle: ctypes.c_void_p) -> bytes:
        size = ctypes.c_size_t()
        measure(handle, ctypes.byref(size))
        copy(handle, data := ctypes.create_string_buffer(size.value))
        return data.raw

    def compile_for(source: str, arch: int) -> list[bytes]:
        program = ctypes.c_void_p()
        options = [option.encode() for option in (*_OPTIONS, f"-arch=sm_{arch}")]
        rtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernels.cu", 0, None, None)
        array = (ctypes.c_char_p * len(options))(*options)
        failed = rtc.nvrtcCompileProgram(program, len(options), array)
        names = ("nvrtcGetProgramLog", "nvrtcGetCUBIN", "nvrtcGetPTX")
        log, cubin, ptx = (fetch(rtc[f"{name}Size"], rtc[name], program) for name in names)
        rtc.nvrtcDestroyProgram(ctypes.byref(program))
        if failed:
            raise _failure("NVRTC", [arch], log.rstrip(b"\0").decode(errors="replace"))
        return [log.rstrip(b"\0"), cubin, ptx]

    def compile_source(source: str, archs: Sequence[int]) -> Binary:
        rtc.nvrtcGetNumSupportedArchs(ctypes.byref(count := ctypes.c_int()))
        rtc.nvrtcGetSupportedArchs(known := (ctypes.c_int * count.value)())
        archs = _nearest(archs, list(known))
        results = [compile_for(source, arch) for arch in archs]
        bundle = ctypes.c_void_p()
        failed = packer.nvFatbinCreate(ctypes.byref(bundle), None, ctypes.c_size_t(0))
        for arch, (_, cubin, _) in zip(archs, results, strict=True):
            size = ctypes.c_size_t(len(cubin))
            failed |= packer.nvFatbinAddCubin(bundle, cubin, size, b"%d" % arch, b"kernels")
        ptx, last = results[-1][2], b"%d" % archs[-1]
        failed |= packer.nvFatbinAddPTX(
            bundle, ptx, ctypes.c_size_t(len(ptx)), last, b"kernels", b""
        )
        fatbin = fetch(packer.nvFatbinSize, packer.nvFatbinGet, bundle)
        packer.nvFatbinDestroy(ctypes.byref(bundle))
        if failed:
            raise _failure("nvFatbin", archs, "it refused NVRTC's code. Give both one version.")
        return Binary(fatbin, b"".join(log for log, _, _ in results).decode(errors="replace"))

    return compile_source


def find_compiler() -> Compiler:
    """NVRTC is first because it is of CUDA 13, whereas the nvcc on PATH may be of any age."""
    for find in (nvrtc, nvcc):
        with suppress(MlcspecError):
            return find()
    raise MlcspecError(f"Compiling for CUDA needs NVRTC or nvcc. {INSTALL_EXTRA}")


def _nearest(archs: Sequence[int], known: Sequence[int]) -> list[int]:
    """A card that is newer than the compiler gets an earlier one's code, and runs its PTX."""
    # The runtime counts on the instructions of sm_80 and of sm_90 wherever those were asked for.
    alike = ([k for k in known if min(arch // 10, 9) * 10 <= k <= arch] for arch in archs)
    return sorted({max(ks, default=arch) for arch, ks in zip(archs, alike, strict=True)})


def _failure(compiler: str, archs: Sequence[int], log: str) -> MlcspecError:
    names = ", ".join(f"sm_{arch}" for arch in archs)
    return MlcspecError(f"{compiler} could not compile for {names}: {log.strip()}")
