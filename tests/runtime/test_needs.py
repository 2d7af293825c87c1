"""What a library records of its needs, and what is done with that."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from hardware import usable
from mlcspec.artifact.library import Manifest
from mlcspec.artifact.quant_config import QuantConfig
from mlcspec.artifact.sampling import MAX_SCORED
from mlcspec.compiler import needs
from mlcspec.compiler.build import compile_model
from mlcspec.compiler.gpu.dialect import CudaC
from mlcspec.compiler.gpu.ops import GpuOps
from mlcspec.compiler.graph import Graph
from mlcspec.engine.setup.limits import RESERVE_BYTES, Footprint
from mlcspec.errors import MlcspecError
from mlcspec.runtime.discovery import open_device
from mlcspec.runtime.library import Library
from mlcspec.spec.layers import Attention, Layer, Mlp
from mlcspec.spec.model import Decoder, ModelSpec
from mlcspec.stages.prepare import compile_inputs, prepare
from support import VECTORS


def test_the_recorded_needs_are_those_of_the_printed_kernels(tmp_path):
    inputs = compile_inputs(VECTORS / "eagle3")
    compile_model(*inputs, "vulkan", tmp_path / "head.so", debug_dump=tmp_path)
    printed = []
    for source in (tmp_path / "kernels.wgsl").read_text().split("@group(0) @binding(0)")[1:]:
        arrays = re.findall(r"var<workgroup> \w+ : array<(?:vec(\d)<)?[fiu]32>?, (\d+)>", source)
        words = [int(lanes or 1) * int(count) for lanes, count in arrays]
        threads = re.search(r"@workgroup_size\((\d+), 1, 1\)", source)[1]
        printed.append((int(threads), 4 * sum(words)))
    recorded = [(k.threads, k.shared_bytes) for k in Manifest.read(tmp_path / "head.so").kernels]
    assert sorted(recorded) == sorted(printed) and any(shared for _, shared in printed)


@pytest.mark.parametrize("need", ["threads", "shared_bytes"])
def test_a_device_that_gives_a_block_too_little_refuses_the_library(gpu, need):
    device, target = open_device(gpu), prepare(VECTORS / "target", None, gpu)
    largest = max(target.manifest.kernels, key=lambda kernel: getattr(kernel, need))
    device.adapter = replace(device.adapter, **{f"max_{need}": getattr(largest, need)})
    device.check_library(target.manifest)
    device.adapter = replace(device.adapter, **{f"max_{need}": getattr(largest, need) - 1})
    with pytest.raises(MlcspecError, match=f"kernel {largest.name} needs .* another --device"):
        Library(device, target.library, target.weights.tensors)


@pytest.mark.gpu
def test_each_cuda_kernel_fits_the_least_shared_memory_of_the_cards_that_run_it():
    layers = tuple(Layer(Attention(2, 1, size), Mlp(64)) for size in (96, 128, 256, 512))
    spec = ModelSpec("llama", 64, 64, 256, decoder=Decoder(layers, 1e-5))
    module = Graph(spec, QuantConfig.find("q0f16"), GpuOps(CudaC())).module()
    assert max(kernel.shared_bytes for kernel in needs.kernel_needs(module)) <= 64 << 10  # sm_75
    kernels = (function for name, function in module.functions_items() if "attend" in str(name))
    launches = [launch for kernel in kernels for launch in needs._launches(kernel.body)]
    assert 64 << 10 < max(map(needs._shared_bytes, launches)) <= 99 << 10  # sm_86, 89 and 120


def test_the_pool_leaves_room_for_a_large_vocabularys_logits_and_their_scores(tmp_path):
    spec = ModelSpec(
        "llama", 64, 512_000, 256, decoder=Decoder((Layer(Attention(2, 1, 32), Mlp(64)),), 1e-5)
    )
    compile_model(spec, "q0f16", "cpu", tmp_path / "model.so")
    manifest = Manifest.read(tmp_path / "model.so")
    target = replace(prepare(VECTORS / "target", None, "cpu"), manifest=manifest)
    logits = 2 * 4 * spec.vocab_size * MAX_SCORED
    workspace = Footprint.of(open_device("cpu"), [target], 0).workspace - RESERVE_BYTES
    assert logits < workspace < 1.1 * logits


@pytest.mark.gpu
def test_opencls_limits_are_read_from_its_driver(mlcspec, tmp_path):
    if "PoCL" not in open_device(usable("opencl")).driver:
        pytest.skip("only PoCL's limit can be set")
    target = prepare(VECTORS / "target", None, "opencl")
    unrecorded = Path(shutil.copy(target.library, tmp_path))  # left to the kernel's own limit
    replace(target.manifest, kernels=()).append_to(unrecorded)
    for library, finding in [(target.library, "a block up"), (unrecorded, r"a block of \w+ up")]:
        chat = ("chat", target.folder, "--model-lib", library, "--prompt", "Hi")
        said = mlcspec(*chat, status=1, POCL_MAX_WORK_GROUP_SIZE="32")
        assert re.search(f"gives {finding} to 32 threads.*another --device", said)
