"""NVIDIA's driver, runtime and compiler, for a machine with no card. See README.md."""

import ctypes
import hashlib
import os
import shlex
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest

from mlcspec.errors import MlcspecError
from mlcspec.host.files import locked

HERE = Path(__file__).parent
DRIVER = ("access.cc", "cards.cc", "grid.cc", "modules.cc", "streams.cc")
WHEEL = Path("nvidia", "cu13")  # mlcspec looks here, under each entry of sys.path
LATE_COPIES = "CUDA_STAND_IN_LATE_COPIES"  # if set, uploads read their source as late as they may
IDLE = "CUDA_STAND_IN_IDLE"  # if set, kernels do nothing

_plugged = pytest.MonkeyPatch()


class Card(NamedTuple):
    arch: int = 90
    memory: int = 4 << 30
    integrated: bool = False


class Counters(ctypes.Structure):
    _launches = ("kernel_launches", "graph_launches", "programmatic_launches")
    _work = ("mma_calls", "cache_bytes_read", "uploads", "downloads", "waits")
    _fields_ = [(name, ctypes.c_long) for name in (*_launches, *_work)]


def environment(*cards):
    """The variables that give another process these cards, or else one sm_90."""
    folder = str(built())
    paths = {name: os.environ.get(name) for name in ("LD_LIBRARY_PATH", "PATH", "PYTHONPATH")}
    variables = {name: f"{folder}:{rest}" if rest else folder for name, rest in paths.items()}
    listed = " ".join(":".join(str(int(value)) for value in card) for card in cards)
    chosen = listed or os.environ.get("CUDA_STAND_IN_CARDS") or "{}:{}:{:d}".format(*Card())
    return variables | {"CUDA_STAND_IN_CARDS": chosen}


def plug_in():
    """Gives the stand-in to this process, and until `unplug` to those that it starts."""
    unplug()
    for name, value in environment().items():
        _plugged.setenv(name, value)
    sys.path.insert(0, str(built()))
    _driver()


def unplug():
    """From here on, NVRTC is the real one again. The driver stays loaded."""
    _plugged.undo()
    if is_loaded() and str(built()) in sys.path:
        sys.path.remove(str(built()))


def is_loaded():
    return _driver.cache_info().currsize > 0


def counters():
    """What this process has run so far."""
    return Counters.from_buffer_copy(Counters.in_dll(_driver(), "stand_in_counters"))


@cache
def _driver():
    driver = ctypes.CDLL(str(built() / "libcuda.so.1"))
    driver.cuInit(0)  # reads the cards
    return driver


@cache
def built():
    """The folder of the libraries, and of the kernels that they compile."""
    sources = sorted(path for path in HERE.iterdir() if path.suffix in (".cc", ".h", ".py"))
    # Its macros tell the compiler's version and the CPU's features.
    macros = subprocess.check_output(["g++", "-march=native", "-dM", "-E", "-xc++", os.devnull])
    inputs = [sys.executable, HERE, sorted(macros.splitlines()), *map(Path.read_text, sources)]
    key = hashlib.sha256(ascii(inputs).encode())
    folder = HERE.parents[1] / "build" / "cuda_stand_in" / key.hexdigest()[:16]
    with locked(folder):
        if not (folder / "kernels").is_dir():
            _build(folder)
            (folder / "kernels").mkdir()
    return folder


def _build(folder):
    includes = (Path(entry, WHEEL, "include") for entry in sys.path)
    if not (include := next((path for path in includes if (path / "cuda.h").is_file()), None)):
        raise MlcspecError("The CUDA stand-in needs cuda.h. Run `scripts/setup cuda`.")
    (wheel := folder / WHEEL / "lib").mkdir(parents=True, exist_ok=True)

    def link(library, *arguments):
        flags = ["-std=c++17", "-shared", "-fPIC", "-Wl,-Bsymbolic-functions", f"-I{include}"]
        subprocess.run(["g++", *flags, *arguments, "-o", library], cwd=HERE, check=True)

    translate = shlex.join([sys.executable, "-IS", str(HERE / "translate.py")])
    paths = [f'-DFOLDER="{folder}"', f'-DTRANSLATE="{translate}"']
    # As one unit, so that the headers are read once and the checks are inlined.
    whole = [*(f"-include{name}" for name in DRIVER[1:]), DRIVER[0]]
    fast = ["-O2", "-fno-semantic-interposition", "-fcf-protection=none"]
    link(driver := folder / "libcuda.so.1", *fast, *paths, *whole, "-Wl,-soname,libcuda.so.1")
    versioned = "-Wl,-soname,libcudart.so.13,--default-symver"
    link(wheel / "libcudart.so.13", "runtime.cc", driver, versioned)
    (alias := folder / "libcudart.so.13").unlink(missing_ok=True)
    alias.symlink_to(wheel / alias.name)  # `import tvm` opens the runtime by its name alone
    # This does not load, and hides the real NVRTC. So mlcspec turns to nvcc.
    (wheel / "libnvrtc-builtins.so.13").touch()
    nvcc = shlex.join([sys.executable, "-IS", str(HERE / "nvcc.py")])
    (folder / "nvcc").write_text(f'#!/bin/sh\nexec {nvcc} "$@"\n')
    (folder / "nvcc").chmod(0o755)
