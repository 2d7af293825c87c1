"""The compile stage, run once for each library into the cache."""

import platform
import threading
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Literal

from mlcspec.artifact.library import KvDtype, Manifest
from mlcspec.artifact.quant_config import QuantConfig
from mlcspec.host.builds import build_once
from mlcspec.host.cpu import host_cpu_path
from mlcspec.host.files import cache_dir, short_digest, source_digest
from mlcspec.host.libraries import LIBRARY_SUFFIX
from mlcspec.host.nvidia import default_archs
from mlcspec.log import logger, report_progress
from mlcspec.spec.model import ModelSpec

KvChoice = Literal["auto", "int8", "float16"]

_compiling = threading.Lock()  # a server may load two models at once, and TVM has global state


def cached_library(
    name: str,
    spec: ModelSpec,
    quantization: QuantConfig | str,
    device_kind: str,
    arch: tuple[str, ...],
    *,
    observed: bool = False,
    kv_cache_dtype: KvChoice = "auto",
) -> Path:
    quant_config = QuantConfig.find(quantization)
    dtype = "float16" if observed else kv_dtype_for(kv_cache_dtype, spec, quant_config)
    key = short_digest((spec, quant_config, observed, dtype, build_key(device_kind, arch)))
    file_name = f"{quant_config.default.name}-{device_kind}-{compiler_key()}-{key}{LIBRARY_SUFFIX}"
    library = cache_dir() / "libraries" / file_name

    def build() -> None:
        from mlcspec.compiler.build import compile_model

        logger.info(f"Compiling {name} for {device_kind}, once, into {library}.")
        report_progress("compiling")
        with _compiling:
            compile_model(
                spec,
                quant_config,
                device_kind,
                library,
                arch=arch,
                observed=observed,
                kv_cache_dtype=dtype,
                with_cpu_library=needs_cpu_library(spec, device_kind),
            )

    return build_once(library, build, Manifest.read)


def kv_dtype_for(asked: KvChoice, spec: ModelSpec, quant_config: QuantConfig) -> KvDtype:
    """An int8 cache loses far less than quantized weights do. An encoder's texts are short."""
    if asked != "auto":
        return asked
    is_float = all(kind.float_type for kind in quant_config.quantizations)
    # A bias can be hundreds of times what tells keys apart, as in Qwen2, and would set their scale.
    # A tower's keys have one only if they turn.
    is_tower = bool(spec.encoder and spec.encoder.patches)
    is_biased = any(mixer.qkv_bias and (mixer.rope or not is_tower) for mixer in spec.attentions)
    return "float16" if is_float or is_biased or (spec.encoder and not is_tower) else "int8"


def needs_cpu_library(spec: ModelSpec, device_kind: str) -> bool:
    """For the self-check, on a machine that may have no compiler. A head is not checked."""
    return device_kind != "cpu" and not spec.is_head


@cache
def build_key(device_kind: str, arch: tuple[str, ...] = ()) -> str:
    """Changes whenever compiling the same model on this machine could give another library."""
    if device_kind == "cuda":
        arch = arch or tuple(f"sm_{number}" for number in default_archs())
    processors = "+".join(arch) or host_cpu_path()
    return f"{device_kind}-{platform.machine()}-{processors}-{compiler_key()}"


@cache
def compiler_key() -> str:
    """Of all the code that shapes a library."""
    names = "layout", "library", "quant_config", "recurrence", "sampling"
    formats = (f"artifact/{name}.py" for name in names)
    ours = source_digest("compiler", "spec", *formats, "host/cxx.py")
    return short_digest((ours, version("apache-tvm"), version("apache-tvm-ffi")))[:8]
