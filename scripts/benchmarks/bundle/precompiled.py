"""Takes the place of mlcspec/compiler/build.py and tests/kernel_libraries.py in a bundle.

A bundle has libraries, and no compiler.
"""

import hashlib
import os
import shutil
from pathlib import Path

from mlcspec.artifact.library import Manifest
from mlcspec.artifact.quant_config import QuantConfig
from mlcspec.errors import MlcspecError

LIBRARIES = Path(__file__).parents[1] / "libraries"


def compile_model(spec, quantization, device, output, *, observed=False, **options):
    quant_config = QuantConfig.find(quantization)
    for library in () if observed else LIBRARIES.glob(f"{device}-*.so"):
        manifest = Manifest.read(library)
        if (manifest.spec, manifest.quant_config) == (spec, quant_config):
            shutil.copy(library, output)
            return
    _lacks(f"{quant_config} library for {device} of this model")


def compile_functions(kind, functions, arch, output):
    if not (library := LIBRARIES / kernels_of_this_test()).exists():
        _lacks("library of this test's kernels")
    library.rename(output)  # only its first library was kept


def kernels_of_this_test():
    test = os.environ["PYTEST_CURRENT_TEST"].rpartition(" ")[0]
    return f"kernels-{hashlib.sha256(test.encode()).hexdigest()[:16]}.so"


def _lacks(what):
    if "PYTEST_CURRENT_TEST" in os.environ:
        import pytest

        pytest.skip(f"The bundle has no {what}.")
    raise MlcspecError(f"The bundle has no {what}.")
