"""conda-forge's CUDA build of llama.cpp, cut down to what the timed model needs.

For some cards, the H100 among them, that build has only PTX, and the driver would spend minutes
compiling it. So ptxas does that here. Every other architecture's code is dropped.
"""

import os
import re
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from packing.archives import run

PACKAGES = ("llama.cpp=7700=cuda130*", "cuda-nvcc-tools=13.0", "libgcc", "libgomp", "libstdcxx")
BATCHED_BENCH = "bin/llama-batched-bench"
LIBRARIES = ("lib/libggml*.so.0", "lib/libllama.so.0", "lib/libgomp.so.1", "lib/libstdc++.so.6")
# A Llama in Q4_K_M, with heads of 128 and flash attention, launches none of these kernels.
UNUSED = re.compile(
    rb"mul_mat_(vec_)?f|flash_attn_tile|_ZN3cub"
    rb"|flash_attn_ext_(f16|vec)ILi(?!128E)"
    rb"|flash_attn_ext_f16I(Li\d+E){4}Lb1"  # with a soft cap
    rb"|(mul_mat|flash_attn)\w*ggml_type(?!1E|12E|14E)"  # neither F16, Q4_K nor Q6_K
)
_FATBIN = struct.Struct("<IHHQ")  # mark, version, size of this header, size of its images
_IMAGE = struct.Struct("<HHIQI")  # kind, version, size of this header, padded size, size
_FATBIN_MARK, _PTX = 0xBA55ED50, 1


def fill(folder, arch):
    with TemporaryDirectory() as work:
        prefix = Path(work, "conda")
        create = ["micromamba", "create", "-qy", "--no-deps", "--override-channels"]
        no_card = os.environ | {"CONDA_OVERRIDE_CUDA": "13.0"}
        run(*create, "-c", "conda-forge", "-p", prefix, *PACKAGES, env=no_card)
        for pattern in (BATCHED_BENCH, "bin/llama-bench", "lib/libgcc_s.so.1", *LIBRARIES):
            for source in prefix.glob(pattern):
                copy = folder / "llama.cpp" / source.relative_to(prefix)
                copy.parent.mkdir(parents=True, exist_ok=True)
                run("strip", "--strip-unneeded", source, "-o", copy)
        libraries = folder / "llama.cpp" / "lib"
        _stub_curl(folder / "llama.cpp" / BATCHED_BENCH, libraries / "libcurl.so.4")
        _retarget(libraries / "libggml-cuda.so.0", partial(_assemble, prefix / "bin", arch))


def _stub_curl(program, library):
    """The program links to libcurl, with which it could download a model."""
    needed = subprocess.check_output(["nm", "-Duj", program], text=True).split()
    stubs = "".join(f"void {n}() {{ __builtin_trap(); }}" for n in needed if n.startswith("curl_"))
    run("cc", "-shared", "-fPIC", "-xc", "-", "-o", library, input=stubs.encode())


def _retarget(library, assemble):
    """Replace each fatbin where it lies. Zeros fill the rest of its place."""
    sections = subprocess.check_output(["readelf", "-SW", library], text=True)
    found = re.search(r"\.nv_fatbin +\w+ +\w+ +(\w+) +(\w+)", sections)
    data, places = bytearray(library.read_bytes()), []
    start = int(found[1], 16)
    end = start + int(found[2], 16)
    while start < end:
        mark, _, header, size = _FATBIN.unpack_from(data, start)
        assert mark == _FATBIN_MARK
        places.append(slice(start, start := start + header + size))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        fatbins = pool.map(lambda place: assemble(_ptx_of(data[place])), places)
        for place, fatbin in zip(places, fatbins, strict=True):
            assert len(fatbin) <= place.stop - place.start
            data[place] = fatbin.ljust(place.stop - place.start, b"\0")
    library.write_bytes(data)


def _ptx_of(fatbin):
    kind, _, header, _, size = _IMAGE.unpack_from(fatbin, _FATBIN.size)
    assert kind == _PTX
    packed = fatbin[_FATBIN.size + header :][:size]
    return subprocess.check_output(["zstd", "-d"], input=packed).rstrip(b"\0")


def _assemble(tools, arch, ptx):
    with TemporaryDirectory() as work:
        Path(work, "in.ptx").write_bytes(without_unused(ptx))
        run(tools / "ptxas", "-w", f"-arch={arch}", "in.ptx", "-o", "out.cubin", cwd=work)
        image = f"--image3=kind=elf,sm={arch.removeprefix('sm_')},file=out.cubin"
        run(tools / "fatbinary", "--64", "--compress-all", "--create=out.fatbin", image, cwd=work)
        return Path(work, "out.fatbin").read_bytes()


def without_unused(ptx):
    """Those kernels keep their names, which the library registers, and trap if they are run."""
    pieces, done = [], 0
    for entry in re.finditer(rb"\.entry (\w+)", ptx):
        if UNUSED.search(entry[1]):
            start, depth = ptx.index(b"{", entry.end()), 0
            for brace in re.compile(rb"[{}]").finditer(ptx, start):
                if not (depth := depth + (1 if brace[0] == b"{" else -1)):
                    break
            pieces += [ptx[done:start], b"{ trap; }"]
            done = brace.end()
    return b"".join([*pieces, ptx[done:]])
