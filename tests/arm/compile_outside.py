"""A pytest plugin for scripts/test_arm. Emulated, LLVM takes ten times as long as it does outside.

So the emulated tests hand each compilation to this machine's own Python, which runs this file and
answers each with a line.
"""

import os
import pickle
import subprocess
import sys
from functools import cache

import mlcspec.compiler  # noqa: F401  (imports TVM without torch)
from mlcspec.compiler import build
from mlcspec.host.cpu import host_cpu_path


@cache
def compiler():
    command = [os.environ["OUTER_PYTHON"], __file__]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def outside(function, *arguments, **options):
    pickle.dump((function, arguments, options), compiler().stdin)
    compiler().stdin.flush()
    assert compiler().stdout.readline() == b"compiled\n"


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
    functions = {"compile_model": build.compile_model, "export": lower_and_export}
    while sys.stdin.buffer.peek():
        name, arguments, options = pickle.load(sys.stdin.buffer)
        functions[name](*arguments, **options)
        print("compiled", flush=True)
else:  # now, since pytest imports conftest.py before it calls any hook
    build.compile_model, build.export = compile_model, export
    build.lower = lambda module, backend: module
