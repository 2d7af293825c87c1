"""The compile stage: a spec and a quantization become one self-describing library."""

import platform
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tvm
from tvm import relax

from mlcspec.artifact.library import KvDtype, Manifest
from mlcspec.artifact.quant_config import QuantConfig
from mlcspec.compiler.backend import Backend, link, object_code
from mlcspec.compiler.cpu.backend import cpu_backend
from mlcspec.compiler.encoder import EncoderGraph
from mlcspec.compiler.gpu.backend import opencl_backend, vulkan_backend
from mlcspec.compiler.gpu.cuda import cuda_backend, kernel_source
from mlcspec.compiler.memory import plan_memory
from mlcspec.compiler.needs import kernel_needs, workspace
from mlcspec.compiler.observed import ObservedLayer
from mlcspec.host.files import replacing
from mlcspec.spec.draft_methods import part
from mlcspec.spec.model import ModelSpec

BACKENDS = {
    "cpu": cpu_backend,
    "cuda": cuda_backend,
    "opencl": opencl_backend,
    "vulkan": vulkan_backend,
}
_WORKING_BYTES = 16 << 20


def compile_model(
    spec: ModelSpec,
    quantization: QuantConfig | str,
    device: str,
    output: Path,
    *,
    arch: Sequence[str] = (),
    debug_dump: Path | None = None,
    observed: bool = False,
    kv_cache_dtype: KvDtype = "float16",
    with_cpu_library: bool = False,
    tower_library: bytes = b"",
) -> None:
    """`with_cpu_library` puts a portable one inside, with which the self-check compares a GPU."""
    quant_config, backend = QuantConfig.find(quantization), BACKENDS[device](arch)
    quant_config.check(spec)
    backend.ops.kv_cache_dtype = kv_cache_dtype
    graph_type = EncoderGraph if spec.encoder else part(spec.method.graph)
    graph = (ObservedLayer if observed else graph_type)(spec, quant_config, backend.ops)
    module = graph.module()
    executable = lower(module, backend)
    if debug_dump:
        _dump(module, executable, debug_dump)
    manifest = Manifest(
        spec,
        quant_config.default.name,
        device,
        backend.machine,
        backend.cpu_features,
        backend.arch,
        graph.max_rows,
        graph.parts,
        graph.fast_paths + backend.launch_paths,
        kernel_needs(module),
        workspace(plan_memory()(module)),
        quant_config.override_names,
        kv_cache_dtype,
    )
    with replacing(output) as library:
        # LLVM ends the process when it cannot write, so meet a full disk first.
        library.write_bytes(bytes(_WORKING_BYTES))
        library.unlink()
        export(executable, backend, library)
        cpu_library = library.with_suffix(".cpu.so")
        if with_cpu_library:
            options: dict[str, Any] = {"arch": ["portable"], "kv_cache_dtype": kv_cache_dtype}
            compile_model(spec, quant_config, "cpu", cpu_library, **options)
        reference = cpu_library.read_bytes() if with_cpu_library else b""
        manifest.append_to(library, reference, tower_library)


def lower(module: Any, backend: Backend) -> Any:
    """The graph already names its kernels, so only memory is left to plan."""
    passes = relax.transform
    pipeline = tvm.transform.Sequential(
        [
            plan_memory(),
            passes.LowerAllocTensor(),
            passes.LowerRuntimeBuiltin(),
            passes.ComputePrimValue(),
            passes.VMShapeLower(),
            passes.AttachGlobalSymbol(),
        ]
    )
    return relax.build(
        module, backend.target, relax_pipeline=pipeline, tir_pipeline=backend.tir_pipeline
    )


def export(executable: Any, backend: Backend, library: Path) -> None:
    backend.finish(executable)
    compiler = (
        "c++" if backend.machine == platform.machine() else f"{backend.machine}-linux-gnu-g++"
    )
    with TemporaryDirectory(dir=library.parent) as work:
        objects = [f"{work}/{source.stem}.o" for source in backend.native_sources]
        for source, file in zip(backend.native_sources, objects, strict=True):
            Path(file).write_bytes(object_code(source, compiler))
        executable.export_library(
            library, fcompile=partial(link, compiler=compiler), addons=objects, workspace_dir=work
        )


def _dump(module: Any, executable: Any, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, kind in (("relax", relax.Function), ("tir", tvm.tirx.PrimFunc)):
        functions = {key: body for key, body in module.functions_items() if isinstance(body, kind)}
        (folder / f"{name}.py").write_text(tvm.IRModule(functions).script())
    (host,) = executable.mod.imports
    for kernels in host.imports or [host]:
        suffix = {"llvm": "ll", "cuda": "cu", "opencl": "cl", "webgpu": "wgsl"}[kernels.kind]
        source = kernel_source(executable) if suffix == "cu" else kernels.inspect_source()
        (folder / f"kernels.{suffix}").write_text(source, "utf-8")
