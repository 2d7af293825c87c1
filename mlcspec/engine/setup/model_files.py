"""The files that an engine's options name. What is missing of them is built into the cache."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from mlcspec.artifact.library import Manifest
from mlcspec.engine.setup.options import EngineOptions
from mlcspec.engine.setup.pairing import resolve_mode
from mlcspec.log import logger
from mlcspec.runtime.device import Device
from mlcspec.runtime.discovery import open_device
from mlcspec.stages.compile import KvChoice
from mlcspec.stages.converted import Converted
from mlcspec.stages.prepare import Artifact, convert, library_path, with_library


@dataclass(frozen=True)
class ModelFiles:
    target: Converted
    draft: Converted | None
    speculative_mode: str
    library: Path | None  # these two as the user gave them
    draft_library: Path | None
    kv_cache_dtype: KvChoice

    @classmethod
    def convert(cls, options: EngineOptions) -> Self:
        asked = options.speculative_mode
        draft_name, draft_lib = (*options.additional_models, (None, None))[0]
        if draft_name and asked in ("disable", "lookup"):
            logger.warning(
                f"{draft_name} will not be used, because --speculative-mode is {asked}. "
                "Leave that flag out to draft with it."
            )
            draft_name = draft_lib = None
        library, draft_library = library_path(options.model_lib), library_path(draft_lib)
        if options.device != "auto":
            open_device(options.device)  # a mistake in it should not wait for a conversion

        template, calibration = options.conv_template, options.calibration
        target = convert(
            options.model, library, options.quantization, template, calibration, options.lora
        )
        if vision := target.config.vision:
            limited = {"vision": vision.limited(options.image_max_tokens)}
            target = replace(target, config=target.config.model_copy(update=limited))
        skip = "none" if calibration == "none" else None  # a file is for the target alone
        draft = convert(draft_name, draft_library, calibration=skip) if draft_name else None
        mode = resolve_mode(target, draft, asked)
        return cls(target, draft, mode, library, draft_library, options.kv_cache_dtype)

    @property
    def device_kind(self) -> str | None:
        """What a given library was compiled for."""
        given = self.library or self.draft_library
        return Manifest.read(given).device if given else None

    def compiled(self, device: Device) -> tuple[Artifact, Artifact | None]:
        """The target and its draft, with their libraries."""
        built_for, dtype = (device.kind, device.compile_for), self.kv_cache_dtype
        if self.target.config.spec.encoder:  # the flag is for a server's other models
            dtype = "auto"
        shares_kv = self.draft and self.draft.config.spec.method.kv == "target"
        if shares_kv and dtype == "auto" and self.draft_library and not self.library:
            dtype = Manifest.read(self.draft_library).kv_cache_dtype
        target = with_library(self.target, self.library, *built_for, dtype)
        if not self.draft:
            return target, target.own_draft() if self.speculative_mode == "mtp" else None
        if shares_kv:
            dtype = target.manifest.kv_cache_dtype
        elif self.draft_library:  # a draft's own cache changes no answer, so any will do
            dtype = "auto"
        return target, with_library(self.draft, self.draft_library, *built_for, dtype)
