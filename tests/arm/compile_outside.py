"""A pytest plugin for scripts/test_arm. Emulated, LLVM takes ten times as long as it does outside.

So the emulated tests hand each compilation to this machine's own Python, which runs this file.
"""

import os
import pickle
import subprocess
import sys

import mlcspec.compiler  # noqa: F401  (imports TVM without torch)
from mlcspec.compiler import build
from mlcspec.host.cpu import host_cpu_path


def outside(function, *arguments, **options):
    job = pickle.dumps((function, arguments, options))
    subprocess.run([os.environ["OUTER_PYTHON"], __file__], input=job, check=True)


def compile_model(*arguments, arch=(), **options):
    outside("compile_model", *arguments, arch=arch or [arm_name(host_cpu_path())], **options)


def export(module, backend, library):
    outside("export", module, arm_name(*backend.arch), library)


def arm_name(path):
    return "aarch64" if path == "portable" else path


def lower_and_export(module, arch, library):
    backend = build.BACKENDS["cpu"]([arch])
    build.export(build.lower(module, backend), backend, library)


if __name__ == "__main__":
    name, arguments, options = pickle.load(sys.stdin.buffer)
    function = {"compile_model": build.compile_model, "export": lower_and_export}[name]
    function(*arguments, **options)
else:  # now, since pytest imports conftest.py before it calls any hook
    build.compile_model, build.export = compile_model, export
    build.lower = lambda module, backend: module
