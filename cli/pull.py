"""`mlcspec pull`: every stage but the last."""

from typing import TYPE_CHECKING

from mlcspec.cli.server_options import ServerOptions
from mlcspec.cli.service_flags import Service
from mlcspec.engine.setup.options import MEDIA_OPTIONS, EngineOptions
from mlcspec.errors import USERS_ERRORS, MlcspecError, sentence
from mlcspec.log import logger

if TYPE_CHECKING:
    from mlcspec.runtime.device import Device

MOOT_FLAGS = (
    *(name for name in ServerOptions.model_fields if not name.startswith(("log_", "embedding_"))),
    *("served_model_name", "mode", "overrides"),
    *("prefix_cache_mode", "prefix_cache_dir", "prefix_cache_gb"),
    *MEDIA_OPTIONS,
)


def pull(service: Service) -> None:
    """Download, convert and compile models into the cache, so that `serve` starts at once."""
    failed = []
    for options in (each.options for each in service.models):
        try:
            _build(options)
        except USERS_ERRORS as error:
            if len(service.models) == 1:
                raise
            logger.error(f"{options.model}: {sentence(error)}")
            failed.append(options.model)
    if failed:
        raise MlcspecError(f"These could not be built: {', '.join(failed)}.")


def _build(options: EngineOptions) -> None:
    from mlcspec.engine.devices.choice import first_working
    from mlcspec.engine.setup.model_files import ModelFiles

    files = ModelFiles.convert(options)

    def compile_for(device: "Device", is_last: bool) -> None:
        target, _ = files.compiled(device)
        if tower := target.tower:
            tower.library(tower.open(), target.library, device.kind, device.compile_for)
        quantization = target.config.quantization
        logger.info(
            f"{target.name} is ready: {quantization} for {device.label}, in {target.folder}."
        )

    first_working(options.device, compile_for, files.device_kind)
