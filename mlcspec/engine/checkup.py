"""`doctor --check`: the self-check on demand. Later starts go by what it finds."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from mlcspec.artifact.library import Manifest
from mlcspec.engine.devices import self_check
from mlcspec.engine.devices.choice import best_device
from mlcspec.engine.setup.pairing import resolve_mode
from mlcspec.errors import MlcspecError
from mlcspec.runtime import discovery
from mlcspec.runtime.device import Device
from mlcspec.runtime.discovery import open_device
from mlcspec.runtime.gpu.base import Hardware
from mlcspec.runtime.library import Library
from mlcspec.spec.layers import Attention, Layer, Mlp
from mlcspec.spec.model import Decoder, ModelSpec
from mlcspec.stages.compile import cached_library
from mlcspec.stages.converted import Converted
from mlcspec.stages.prepare import convert, library_path, with_library
from mlcspec.stages.quantization.seeded import Q4, random_weights

_LAYER = Layer(Attention(4, 1, 128), Mlp(512))
SEEDED = ModelSpec("llama", 256, 2048, 4096, decoder=Decoder((_LAYER,) * 2, 1e-5))


def check_devices(
    model: str | None, model_lib: Path | None, request: str | None
) -> Iterator[tuple[str, bool, str]]:
    """Each device's name, whether it passed, and what was found."""
    library = library_path(model_lib)
    kind = Manifest.read(library).device if library else None
    devices = [best_device(request, kind)] if request else _each_that_opens(kind)
    if converted := convert(model, library) if model else None:
        resolve_mode(converted, None, "disable")  # refuses a head
    for device in devices:
        try:
            yield device.label, *_check(device, converted, library)
        except (MlcspecError, RuntimeError) as error:
            yield device.label, False, str(error)


def _each_that_opens(kind: str | None) -> list[Device]:
    devices = []
    for name in ("cpu", *(name for hardware in Hardware for name in discovery.gpus(hardware))):
        if kind in (None, name.partition(":")[0]):
            with suppress(MlcspecError):  # plain `doctor` says why
                devices.append(open_device(name))
    return devices or [best_device("auto", kind)]  # which raises the reason


def _check(device: Device, converted: Converted | None, library: Path | None) -> tuple[bool, str]:
    built_for = device.kind, device.compile_for
    if converted:
        library = with_library(converted, library, *built_for).library
    else:
        library = cached_library("a model to check", SEEDED, Q4.name, *built_for)
    tensors = converted.weights.tensors if converted else random_weights(SEEDED)
    loaded = Library(device, library, tensors)
    device.enter_thread(None)
    result = self_check.check(loaded, tensors, again=True)
    if faults := result.faults():
        return False, f"{device.name}: {faults}"
    found = "a row has the same bits alone and in batches"
    if loaded.fast_paths:
        found += f" (with {', '.join(loaded.fast_paths)})"
    if result.met_the_cpu:
        found += ", and is near the CPU's"
    elif device.kind != "cpu":
        found += ". To compare it with the CPU too, compile the library again"
    return True, f"{device.name}: {found}"
