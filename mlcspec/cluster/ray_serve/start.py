"""From the command line's flags to running replicas."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec

from mlcspec.artifact.library import Manifest
from mlcspec.cluster.messages import ModelInfo, ReplicaSettings
from mlcspec.cluster.ray_serve import connection
from mlcspec.cluster.router import Replicas
from mlcspec.errors import USERS_ERRORS, MlcspecError
from mlcspec.host.nvidia import cards
from mlcspec.log import report_progress
from mlcspec.runtime.discovery import GPUS
from mlcspec.stages.prepare import convert, library_path


@contextmanager
def open_replicas(
    name: str, settings: ReplicaSettings, replicas: int | None, ray_address: str | None
) -> Iterator[tuple[Replicas, ModelInfo]]:
    """`name` tells this server from others on the same Ray."""
    if not (find_spec("ray") and find_spec("fastapi")):  # Ray alone lacks what Serve needs
        raise MlcspecError(
            "Replicas need Ray Serve, from the cluster extra. "
            "In the clone: pip install '.[cluster]'"
        )
    options = settings.entries[0].options
    devices = sorted({entry.options.device for entry in settings.entries} - {"auto"}) or ["auto"]
    if len(devices) > 1:
        raise MlcspecError(
            f"A replica runs all of its models on one device, not on {' and '.join(devices)}. "
            "Give them the same one."
        )
    device, library = devices[0], library_path(options.model_lib)
    if device not in (kinds := ("auto", "cpu", *GPUS)):
        raise MlcspecError(
            f"Each replica is given its own device, so --device is one of {', '.join(kinds)}, not "
            f"{device}. To choose among NVIDIA's cards, set CUDA_VISIBLE_DEVICES."
        )
    if device == "auto" and library and library.is_file():
        device = Manifest.read(library).device
    if not ray_address:  # here it has every core and a progress bar, and a mistake shows at once
        if device == "cuda":
            cards()
        others_may_serve = USERS_ERRORS if len(settings.entries) > 1 else ()
        with suppress(*others_may_serve):
            how = options.quantization, options.conv_template, options.calibration, options.lora
            convert(options.model, library, *how)

    report_progress("starting replicas")
    with connection.joined(ray_address) if ray_address else connection.private():
        from mlcspec.cluster.ray_serve.deployment import deployed

        with deployed(name, settings, device, replicas, is_private=not ray_address) as running:
            yield running
