"""MLC-LLM's commands for a draft head, on OpenCL; and what a library needs to be served."""

import shlex
import shutil
import subprocess
import sys

import pytest

from hardware import usable
from mlcspec.stages.prepare import prepare
from serving import serve
from support import VECTORS

QUESTION = {"model": "any", "prompt": "Hello", "max_tokens": 16, "seed": 5}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "modes"), [("eagle", ["local"]), ("medusa", ["interactive", "server"])]
)
def test_mlc_llms_commands_on_opencl(mlcspec, tmp_path, kind, modes):
    target = prepare(VECTORS / "target", None, usable("opencl"), "q4f16_1")
    shutil.copytree(VECTORS / kind, tmp_path / "dist/HEAD")
    shutil.copytree(target.folder, tmp_path / "dist/target")
    for command in [
        "convert_weight ./dist/HEAD --quantization q4f16_1 -o dist/HEAD-q4f16"
        f' --model-type "{kind}"',
        f"gen_config ./dist/HEAD --quantization q4f16_1 -o dist/HEAD-q4f16 --model-type {kind}"
        " --conv-template llama-2",
        "compile ./dist/HEAD-q4f16/mlc-chat-config.json --device opencl -o dist/libs/HEAD-q4f16.so",
    ]:
        mlcspec(*shlex.split(command))
    shutil.copy(target.library, tmp_path / "dist/libs/target.so")
    fixed = ("local", ";spec_draft_length=2")  # the budget may rightly leave a random head unused
    for mode, shape in [*((mode, "") for mode in modes), fixed]:
        command = (
            f"dist/target --model-lib dist/libs/target.so --mode {mode} --additional-models"
            f" dist/HEAD-q4f16,dist/libs/HEAD-q4f16.so --speculative-mode {kind}"
            f" --device opencl --overrides max_num_sequence=6{shape}"
        )
        with serve(*shlex.split(command), cwd=tmp_path) as server:
            drafted = server.client.completions.create(**QUESTION)
            plain = server.client.completions.create(**QUESTION, extra_body={"speculative": False})
        assert drafted.choices == plain.choices
    assert drafted.usage.extra["drafted_tokens"] > 0


@pytest.mark.parametrize(("kind", "source"), [("opencl", "kernels.cl"), ("vulkan", "kernels.wgsl")])
def test_compiling_needs_no_driver_and_dumps_its_stages(tmp_path, kind, source):
    from mlcspec.compiler.build import compile_model
    from mlcspec.errors import MlcspecError
    from mlcspec.stages.prepare import compile_inputs

    inputs = (*compile_inputs(VECTORS / "medusa"), kind, tmp_path / "head.so")
    compile_model(*inputs, debug_dump=tmp_path)
    for name in ("relax.py", "tir.py", source):
        assert "matmul" in (tmp_path / name).read_text()
    with pytest.raises(MlcspecError, match="Leave --arch out"):
        compile_model(*inputs, arch=["sm_90"])


def test_serving_loads_tvms_runtime_alone(gpu):
    target = prepare(VECTORS / "target", None, gpu, "q4")
    program = f"""
import sys, mlcspec
mlcspec.Engine("{target.folder}", "{gpu}", model_lib="{target.library}").generate("a", max_tokens=2)
assert not {{"tvm", "torch", "mlcspec.compiler"}} & set(sys.modules)
assert "libtvm_compiler" not in open("/proc/self/maps").read()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
