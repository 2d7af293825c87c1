import kernel_libraries
import numpy as np
import pytest

from mlcspec.runtime.discovery import open_device


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """Compile `functions`, {name: (signature, body(ops, *variables))}, to be called on arrays.

    A signature has a (dtype, *shape) for each argument. A named extent may vary.
    """

    def build(kind, functions, arch=()):
        library = tmp_path_factory.mktemp("kernels") / "kernels.so"
        kernel_libraries.compile_functions(kind, functions, arch, library)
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
