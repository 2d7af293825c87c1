"""The compiled libraries. One is compiled again only if the code for GPUs has changed."""

import os
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.metadata import version
from pathlib import Path

from bundle.exactness import SUITES

from mlcspec import loaders
from mlcspec.artifact.quant_config import QuantConfig
from mlcspec.host.files import short_digest, source_digest
from mlcspec.loaders.files.source import Source
from mlcspec.stages.quantization.allocation import quant_config_for
from mlcspec.stages.quantization.seeded import Q4
from packing.archives import run

ROOT = Path(__file__).resolve().parents[3]
TIMED = "the timed model"  # the tests have references of their own, and need no CPU library


def timed(shape, devices):
    """Each is (name, spec, quantization, device). Only the first device drafts."""
    wanted = [(TIMED, shape.target, QuantConfig(Q4), device) for device in devices]
    others = {shape.head: "head"} | dict(zip(shape.with_blocks, ("qwen", "dflash"), strict=True))
    others.pop(shape.target, None)
    return wanted + [(name, spec, QuantConfig(Q4), devices[0]) for spec, name in others.items()]


def tested(folder, device):
    """For the checkpoints in a folder of the tests' data."""
    configs = [*(ROOT / "tests" / "data" / folder).glob("*/config.json")]
    if folder == "vectors":  # and the drafts for its target that are tested on every device
        names = "dflash2", "dspark", "speculators_eagle3", "trained"
        configs += (ROOT / "tests" / "data" / "drafts" / name / "config.json" for name in names)
    specs = {path.parent.name: loaders.describe(Source.find(path)).spec for path in sorted(configs)}
    wanted = [(name, spec, "q0f32") for name, spec in specs.items()]
    others = ("q4", "q4f16_1", "q8f16_1", "q0f16", "q0bf16") if "target" in specs else ()
    wanted += [("target", specs["target"], quantization) for quantization in others]
    return [(name, spec, quant_config_for(spec, kind), device) for name, spec, kind in wanted]


def add_models(wanted, arch, cache, folder):
    with ProcessPoolExecutor() as pool:
        for library in pool.map(partial(_compiled, arch, cache), *zip(*wanted, strict=True)):
            shutil.copy(library, folder)


def add_kernels(device, chosen, arch, cache, folder):
    """Those of the tests that `chosen` selects, as pytest's -k. See recorder.py."""
    paths = [ROOT / "scripts" / "benchmarks", ROOT / "tests", os.environ.get("PYTHONPATH")]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
        "MLCSPEC_TEST_DEVICES": device,
    }
    command = [sys.executable, "-m", "pytest", "-q", "-rN", "--tb=short", "-p", "packing.recorder"]
    command += [f"--kept={cache / _key(device, arch)}", f"--bundled={folder}"]
    command += [
        f"--arch={','.join(_arch(device, arch))}",
        "-m",
        "gpu",
        "-k",
        chosen,
        *SUITES["kernels"],
    ]
    run(*command, cwd=ROOT, env=environment)


def _compiled(arch, cache, name, spec, quant_config, device):
    library = cache / _key(device, arch) / f"{device}-{short_digest((spec, quant_config))}.so"
    if not library.exists():
        from mlcspec.compiler.build import compile_model

        print(f"Compiling {name} at {quant_config.default.name} for {device}\n", end="", flush=True)
        options = {"arch": _arch(device, arch), "with_cpu_library": name == TIMED}
        compile_model(spec, quant_config, device, library, **options)
    return library


def _arch(device, arch):
    return arch if device == "cuda" else []


def _key(device, arch):
    shared = (f"compiler/{path.name}" for path in sorted(ROOT.glob("mlcspec/compiler/*.py")))
    code = source_digest(*shared, "compiler/gpu", "spec", "artifact")
    nvcc = shutil.which("nvcc")  # the stand-in's makes other libraries
    return f"{device}-{short_digest((code, _arch(device, arch), version('apache-tvm'), nvcc))}"
