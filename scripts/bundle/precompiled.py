"""Takes the place of mlcspec/compiler/build.py in a bundle, which has libraries and no compiler."""

import shutil
from pathlib import Path

from mlcspec.artifact.library import Manifest
from mlcspec.errors import MlcspecError

LIBRARIES = Path(__file__).parents[3] / "libraries"


def compile_model(spec, quantization, device, output, arch):
    for library in LIBRARIES.glob("*.so"):
        manifest = Manifest.read(library)
        if (manifest.spec, manifest.quantization, manifest.device) == (spec, quantization, device):
            shutil.copy(library, output)
            return
    raise MlcspecError(f"The bundle has no {quantization} library for {device} of {spec}.")
