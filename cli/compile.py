"""`mlcspec compile`: the third stage."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from mlcspec.cli.stage_flags import Lora
from mlcspec.cli.terminal import suggest
from mlcspec.errors import MlcspecError
from mlcspec.host.libraries import LIBRARY_SUFFIX

_DEVICES = ("cpu", "cuda", "opencl", "vulkan", "android")


def compile(
    model: Annotated[str, typer.Argument(help="mlc-chat-config.json, its folder, or HF://id.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The library to write: NAME.so.")],
    device: Annotated[str, typer.Option(help=f"auto, {', '.join(_DEVICES)}.")] = "auto",
    arch: Annotated[
        list[str] | None,
        typer.Option(
            help="CUDA architectures (sm_80,sm_90), or one CPU path: avx512vnni, avx512, "
            "avxvnni, avx2, portable, aarch64-i8mm, aarch64-dotprod or aarch64. Default: this "
            "machine's, or aarch64-dotprod for android."
        ),
    ] = None,
    quantization: Annotated[str | None, typer.Option(help="Default: the config's.")] = None,
    kv_cache_dtype: Annotated[
        Literal["auto", "int8", "float16"],
        typer.Option(help="auto: int8 if the weights are quantized."),
    ] = "auto",
    lora: Lora = None,
    debug_dump: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write the Relax, TIR and kernel source.")
    ] = None,
    overrides: Annotated[str | None, typer.Option(hidden=True)] = None,
) -> None:
    """Compile a model into a library for one kind of device."""
    from mlcspec.engine.setup.overrides import check_compile_overrides
    from mlcspec.stages.prepare import compile_inputs, tower_library

    kind = device.partition(":")[0]
    if kind not in ("auto", *_DEVICES):
        raise MlcspecError(
            f"--device must be auto, {', '.join(_DEVICES)}, not {device!r}. "
            "Compiling for other devices is not there yet."
        )
    if output.suffix != LIBRARY_SUFFIX:
        raise MlcspecError(
            f"The output must be a file named NAME.so, not {output}. Libraries for Android "
            "apps, Apple systems, Windows and the web are not there yet."
        )
    archs = [name for names in arch or () for name in names.replace(",", " ").split()]
    if kind == "android":
        archs = _for_phones(archs)
    check_compile_overrides(overrides)
    spec, quant_config = compile_inputs(model, quantization, lora)

    from mlcspec.compiler.build import compile_model
    from mlcspec.engine.devices.choice import best_device
    from mlcspec.stages.compile import kv_dtype_for, needs_cpu_library

    kind = best_device().kind if kind == "auto" else kind
    backend = "cpu" if kind == "android" else kind
    compile_model(
        spec,
        quant_config,
        backend,
        output,
        arch=archs,
        debug_dump=debug_dump,
        kv_cache_dtype=kv_dtype_for(kv_cache_dtype, spec, quant_config),
        with_cpu_library=needs_cpu_library(spec, backend),
        tower_library=tower_library(model, lora, (spec, quant_config), backend, tuple(archs)),
    )
    folder = Path(model).parent if model.endswith(".json") else model
    lead = "Next, on the phone (see docs/android.md)" if kind == "android" else "Next"
    if not spec.is_head:
        adapter = ("--lora", lora) if lora else ()
        suggest("serve", folder, *adapter, "--model-lib", output, "--device", kind, lead=lead)
    else:
        draft = ("--additional-models", f"{folder},{output}")
        suggest("serve", "MODEL", *draft, "--device", kind, lead=f"{lead}, with this head's MODEL")


def _for_phones(archs: list[str]) -> list[str]:
    if not all(name.startswith("aarch64") for name in archs):
        raise MlcspecError(
            "For android, --arch is aarch64-i8mm, aarch64-dotprod or aarch64, "
            f"not {','.join(archs)}. `mlcspec doctor` on the phone names its best."
        )
    return archs or ["aarch64-dotprod"]
