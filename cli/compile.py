"""`mlcspec compile`: the third stage."""

from pathlib import Path
from typing import Annotated

import typer

from mlcspec.cli.terminal import suggest
from mlcspec.errors import MlcspecError

_DEVICES = ("cpu", "cuda", "opencl", "vulkan")


def compile(
    model: Annotated[str, typer.Argument(help="mlc-chat-config.json, its folder, or HF://id.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The library to write: NAME.so.")],
    device: Annotated[str, typer.Option(help=f"auto, {', '.join(_DEVICES)}.")] = "auto",
    arch: Annotated[
        list[str] | None,
        typer.Option(
            help="CUDA architectures (sm_80,sm_90), or one CPU path: avx512vnni, avx512, avx2, "
            "portable or aarch64. Default: this machine's."
        ),
    ] = None,
    quantization: Annotated[str | None, typer.Option(help="Default: the config's.")] = None,
    debug_dump: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write the Relax, TIR and kernel source.")
    ] = None,
    overrides: Annotated[str | None, typer.Option(hidden=True)] = None,
) -> None:
    """Compile a model into a library for one kind of device."""
    from mlcspec.engine.assets import compile_inputs
    from mlcspec.engine.options import check_compile_overrides

    kind = device.partition(":")[0]
    if kind not in ("auto", *_DEVICES):
        raise MlcspecError(
            f"--device must be auto, {', '.join(_DEVICES)}, not {device!r}. "
            "Compiling for other devices is not there yet."
        )
    if output.suffix != ".so":
        raise MlcspecError(
            f"The output must be a file named NAME.so, not {output}. Libraries for Android, "
            "Apple systems, Windows and the web are not there yet."
        )
    check_compile_overrides(overrides)
    spec, quantization = compile_inputs(model, quantization)

    from mlcspec.compiler.build import compile_model
    from mlcspec.engine.choice import best_device

    kind = best_device().kind if kind == "auto" else kind
    compile_model(
        spec,
        quantization,
        kind,
        output,
        arch=[name for names in arch or () for name in names.replace(",", " ").split()],
        debug_dump=debug_dump,
    )
    folder = Path(model).parent if model.endswith(".json") else model
    if spec.kind == "llama":
        suggest("serve", folder, "--model-lib", output, "--device", kind)
    else:
        draft = ("--additional-models", f"{folder},{output}")
        suggest("serve", "MODEL", *draft, "--device", kind, lead="Next, with this head's MODEL")
