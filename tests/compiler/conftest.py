import numpy as np
import pytest

import mlcspec.compiler  # noqa: F401  (imports TVM without torch)
from mlcspec.compiler.build import BACKENDS, export, lower
from mlcspec.runtime.discovery import open_device


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """Compile `functions`, {name: (signature, body(ops, *variables))}, to be called on arrays.

    A signature has a (dtype, *shape) for each argument. A named extent may vary.
    """
    from tvm import relax

    from mlcspec.compiler.tir import i64, size

    def build(kind, functions, arch=()):
        backend = BACKENDS[kind](arch)
        builder = backend.ops.builder
        for name, (signature, body) in functions.items():
            sizes = {}
            variables = [
                relax.Var(
                    f"argument_{index}",
                    relax.TensorType(
                        [
                            sizes.setdefault(n, size(n)) if isinstance(n, str) else i64(n)
                            for n in shape
                        ],
                        dtype,
                    ),
                )
                for index, (dtype, *shape) in enumerate(signature)
            ]
            fast = [size("fast")] if kind != "cpu" else []
            backend.ops.fast = fast[0] if fast else None
            with builder.function(name, variables + fast, pure=False):
                builder.emit_func_output(body(backend.ops, *variables))
        library = tmp_path_factory.mktemp("kernels") / "kernels.so"
        export(lower(builder.get(), backend), backend, library)
        device = open_device(kind)
        machine = device.load(library)

        def call(name, *arrays, threads=None, fast=True):
            device.enter_thread(threads)
            last = [int(fast)] if kind != "cpu" else []
            given = (device.upload(x) if isinstance(x, np.ndarray) else x for x in arrays)
            return device.download(machine[name](*given, *last))

        call.device = device
        return call

    return build
