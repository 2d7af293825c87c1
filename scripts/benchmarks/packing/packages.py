"""The packages that mlcspec and its tests import, and the loaders of Vulkan and OpenCL."""

import shutil
import sys
from importlib.metadata import distribution, version
from pathlib import Path
from tempfile import TemporaryDirectory

from mlcspec.host.libraries import package_folder
from packing.archives import run

VENDORED = (
    *("apache-tvm-ffi", "cuda-bindings", "jinja2", "llguidance", "ml_dtypes", "platformdirs"),
    *("psutil", "pydantic", "rich", "threadpoolctl", "hypothesis", "pytest"),
)
WITHOUT_THEIR_NEEDS = ("gguf", "wgpu")
UNNEEDED = ("numpy*", "bin", "tvm_ffi/3rdparty", "tvm_ffi/include", "tvm_ffi/src", "tvm_ffi/share")
# NVIDIA's Vulkan driver opens libEGL where there is no display.
LOADERS = (
    *("ocl-icd-libopencl1", "libvulkan1"),
    *("libegl1", "libglvnd0", "libopengl0", "libgl1", "libglx0", "libgles2"),
)
# The kernels' tests import the compiler's modules for their dataclasses, and compile nothing.
TVM_WITHOUT_COMPILER = '''"""Only the runtime is here. The Python modules do nothing."""

import sys
from unittest.mock import MagicMock

for _name in {modules}:
    sys.modules[_name] = MagicMock()


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return MagicMock()
'''
TVM_MODULES = ("script", "script.ir_builder", "tirx", "tirx.script")


def versions():
    return {name: version(name) for name in (*VENDORED, *WITHOUT_THEIR_NEEDS, "apache-tvm")}


def fill(folder, python, pins):
    packages = folder / "packages"
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--only-binary=:all:"]
    pip += [f"--target={packages}", f"--python-version={python}", "--no-warn-conflicts"]
    pip += [f"--platform=manylinux_2_{minor}_x86_64" for minor in (17, 24, 27, 28, 31)]
    pip += ["--platform=manylinux2014_x86_64"]
    run(*pip, "pytest-xdist", *(f"{name}=={pins[name]}" for name in VENDORED))
    shutil.rmtree(packages / "bin")
    run(*pip, "--no-deps", *(f"{name}=={pins[name]}" for name in WITHOUT_THEIR_NEEDS))
    for path in [path for pattern in UNNEEDED for path in packages.glob(pattern)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    run("strip", "--strip-unneeded", *packages.glob("ml_dtypes/*.so"))
    _add_tvm_runtime(packages, pins["apache-tvm"])
    _add_loaders(folder / "loaders")


def _add_tvm_runtime(packages, release):
    (packages / "tvm" / "lib").mkdir(parents=True)
    modules = [f"tvm.{name}" for name in TVM_MODULES]
    (packages / "tvm" / "__init__.py").write_text(TVM_WITHOUT_COMPILER.format(modules=modules))
    for name in ("lib/libtvm_runtime.so", "lib/libtvm_runtime_cuda.so", "LICENSE", "NOTICE"):
        shutil.copy(package_folder("tvm") / name, packages / "tvm" / name)
    (record := packages / f"apache_tvm-{release}.dist-info").mkdir()
    (record / "METADATA").write_text(distribution("apache-tvm").read_text("METADATA"))


def _add_loaders(folder):
    folder.mkdir()
    with TemporaryDirectory() as work:
        run("apt-get", "-qq", "-oAPT::Sandbox::User=root", "download", *LOADERS, cwd=work)
        for package in Path(work).glob("*.deb"):
            run("dpkg", "-x", package, work)
        for link in filter(Path.is_symlink, Path(work).glob("usr/lib/*/lib*.so.*")):
            shutil.copy(link, folder)
