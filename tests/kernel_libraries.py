"""Compiles the kernels that a test names. A GPU bundle replaces this with its own libraries."""

import mlcspec.compiler  # noqa: F401  (imports TVM without torch)
from mlcspec.compiler.build import BACKENDS, export, lower
from mlcspec.compiler.tir import i64, size


def compile_functions(kind, functions, arch, library):
    from tvm import relax

    backend = BACKENDS[kind](arch)
    builder = backend.ops.builder
    for name, (signature, body) in functions.items():
        sizes = {}
        variables = [
            relax.Var(
                f"argument_{index}",
                relax.TensorType(
                    [sizes.setdefault(n, size(n)) if isinstance(n, str) else i64(n) for n in shape],
                    dtype,
                ),
            )
            for index, (dtype, *shape) in enumerate(signature)
        ]
        fast = [size("fast")] if kind != "cpu" else []
        backend.ops.fast = fast[0] if fast else None
        with builder.function(name, variables + fast, pure=False):
            builder.emit_func_output(body(backend.ops, *variables))
    export(lower(builder.get(), backend), backend, library)
