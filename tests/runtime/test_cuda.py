"""CUDA libraries, compiled with no card."""

import re
import struct

import pytest

from hardware import required
from mlcspec.artifact.library import Manifest
from mlcspec.artifact.quant_config import QuantConfig
from mlcspec.compiler.build import compile_model, lower
from mlcspec.compiler.gpu import cuda, machine_code
from mlcspec.compiler.graph import Graph
from mlcspec.errors import MlcspecError
from mlcspec.host import nvidia
from mlcspec.runtime import native
from mlcspec.runtime.gpu.cuda import Cuda, code_for
from mlcspec.spec.layers import Attention, Layer, Mlp
from mlcspec.spec.model import Decoder, ModelSpec
from mlcspec.stages.prepare import compile_inputs
from mlcspec.stages.quantization.allocation import quant_config_for
from support import VECTORS

FATBIN_MARK, PTX, MACHINE_CODE = struct.pack("<IHH", 0xBA55ED50, 1, 16), 1, 2


def contents(library):
    """The (kind, architecture) of each entry in the library's fatbin."""
    data = library.read_bytes()
    assert b"__global__" not in data
    at, entries = data.index(FATBIN_MARK) + 16, set()
    end = at + struct.unpack_from("<Q", data, at - 8)[0]
    while at < end:
        kind, header, size, arch = struct.unpack_from("<H2xIQ12xI", data, at)
        assert size > 1000
        entries.add((kind, arch))
        at += header + size
    return entries


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "quantization"),
    [("target", "q4f16_1"), ("eagle", "q0f16"), ("eagle3", "q8f16_1"), ("medusa", "q0bf16")],
)
def test_each_kind_of_model_holds_machine_code(tmp_path, name, quantization):
    required(machine_code.find_compiler)
    inputs, library = compile_inputs(VECTORS / name, quantization), tmp_path / "model.so"
    compile_model(*inputs, "cuda", library, arch=["sm_90"], debug_dump=tmp_path)
    assert contents(library) == {(MACHINE_CODE, 90), (PTX, 90)}
    assert Manifest.read(library).arch == ("sm_90",)
    source = (tmp_path / "kernels.cu").read_text()
    kernels = source[source.index('extern "C"') :]
    assert "mma.sync.aligned.m16n8k32" in source and "copy_async(" in kernels
    assert [call in kernels for call in ("__dp4a(", "mma_s8(")] == ["q0" not in quantization] * 2
    assert ("mma_tf32(" in kernels) == ("q0" in quantization)
    assert ("mma_f16(" in kernels) == (name != "medusa")  # which has no attention


@pytest.mark.gpu
@pytest.mark.parametrize("compiler", [machine_code.nvrtc, machine_code.nvcc])
def test_either_compiler_builds_several_architectures(tmp_path, monkeypatch, compiler):
    required(compiler)
    monkeypatch.setattr(cuda, "find_compiler", compiler)
    inputs = (*compile_inputs(VECTORS / "medusa", "q0f32"), "cuda", tmp_path / "model.so")
    compile_model(*inputs, arch=["90", "8.0", "sm_80"])
    assert contents(tmp_path / "model.so") == {(MACHINE_CODE, 80), (MACHINE_CODE, 90), (PTX, 90)}
    with pytest.raises(MlcspecError, match="could not compile for sm_12"):
        compile_model(*inputs, arch=["sm_12"])
    with pytest.raises(MlcspecError, match="such as sm_80,sm_90, not avx2"):
        compile_model(*inputs, arch=["avx2"])


@pytest.mark.gpu
@pytest.mark.parametrize(("quantization", "cache"), [("q4", "int8"), ("native", "float16")])
def test_no_registers_spill_at_llama_3_8bs_shapes(quantization, cache):
    compile_source = required(machine_code.find_compiler)
    spec = ModelSpec(
        "llama",
        4096,
        128256,
        8192,
        decoder=Decoder((Layer(Attention(32, 8, 128), Mlp(14336)),) * 2, 1e-5),
    )
    backend = cuda.cuda_backend(())
    backend.ops.kv_cache_dtype, config = cache, quant_config_for(spec, quantization)
    if quantization == "native":  # as Q4_K_M
        finer = dict.fromkeys(("output", "layers.1.down"), "q6_k")
        config = QuantConfig.find("native", dict.fromkeys(spec.matrices(), "q4_k") | finer)
    source = cuda.kernel_source(lower(Graph(spec, config, backend.ops).module(), backend))
    report = compile_source(source, [80, 90]).report
    stacks = re.findall(r"for (\w+)\n.*?(\d+) bytes stack frame, (\d+) bytes spill", report)
    assert len(stacks) == 2 * len(set(re.findall(r"__global__ .*? (\w+)\(\w+\*", source))) > 0
    assert [kernel for kernel, *sizes in stacks if sizes != ["0", "0"]] == []


def test_a_runtime_that_does_not_load_is_an_error_that_auto_can_pass_over(monkeypatch, tmp_path):
    monkeypatch.setattr(
        nvidia, "cards", lambda: [nvidia.CudaProperties("H100", "for CUDA 13.0", 90)]
    )
    native.load_runtime()
    monkeypatch.setattr(nvidia, "open_library", lambda name: None)
    monkeypatch.setattr("mlcspec.host.libraries.package_folder", lambda name: tmp_path)
    with pytest.raises(MlcspecError, match=r"libtvm_runtime_cuda.*--device vulkan"):
        Cuda.adapters()


def test_which_cards_run_a_library():
    cards = [75, 80, 86, 89, 90, 120]
    assert [code_for(["sm_80", "sm_90"], card) for card in cards] == [0, 80, 80, 80, 90, 90]
    assert [code_for(["sm_86", "sm_120"], card) for card in cards] == [0, 0, 86, 86, 0, 120]
    assert [code_for(["sm_75"], card) for card in cards] == [75] * 6
