"""An engine's options. `Engine`'s keywords and the commands' flags are both made from this."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from mlcspec.engine.setup.overrides import Overrides, Validated
from mlcspec.errors import MlcspecError
from mlcspec.spec.draft_methods import ALIASES, METHODS
from mlcspec.vision.access import MediaAccess, host_and_port

Location = str | os.PathLike[str]
SPECULATIVE_MODES = (
    "auto",
    "disable",
    "lookup",
    *sorted({m.mode for m in METHODS.values()} | {*ALIASES}),
)
MEDIA_OPTIONS = (
    *("allowed_media_domains", "allowed_local_media_path"),
    *("limit_mm_per_prompt", "image_max_tokens"),
)

_Path = Annotated[str, BeforeValidator(lambda p: os.fspath(p) if isinstance(p, os.PathLike) else p)]


def _option(default: Any, description: str, metavar: str | None = None) -> Any:
    return Field(default, description=description, title=metavar)


class EngineOptions(Validated):
    model: _Path = Field(
        description="A converted folder; or a checkpoint, GGUF file, hub id (org/repo, or "
        "org/repo:Q4_K_M) or ollama:name:tag, built into the cache."
    )
    model_lib: _Path | None = _option(None, "The compiled library. Default: cached.", "FILE")
    additional_models: tuple[tuple[str, str | None], ...] = _option(
        (), "The draft: a small model, a head, or an assistant.", "PATH[,LIB]"
    )
    speculative_mode: str = _option("auto", f"One of {', '.join(SPECULATIVE_MODES)}.")
    device: str = _option("auto", "auto, cpu, cuda, opencl, vulkan or android.", "KIND[:INDEX]")
    mode: Literal["local", "interactive", "server"] = _option(
        "local", "Requests run at once: interactive (1), local (8) or server (many)."
    )
    quantization: str | None = _option(
        None,
        "For a model that is not converted yet. Default: its library's, or q4; for GGUF, AWQ "
        "and GPTQ, native; for embedding models, q8; for rerankers, q0f16.",
    )
    calibration: _Path | None = _option(
        None, "Likewise: text to calibrate on. Default: built in.", "FILE|none"
    )
    lora: _Path | None = _option(None, "Likewise: a PEFT LoRA adapter to merge in.", "DIR|ID")
    conv_template: str | None = _option(None, "A conversation template, in place of the model's.")
    kv_cache_dtype: Literal["auto", "int8", "float16"] = _option(
        "auto", "int8 or float16. auto: its library's, or int8 if the weights are quantized."
    )
    prefix_cache_mode: Literal["radix", "disable"] = _option("radix", "radix or disable.")
    prefix_cache_dir: _Path | None = _option(None, "Keep long prefixes here, on disk.", "DIR")
    prefix_cache_gb: Annotated[float, Field(gt=0, lt=1e9)] = _option(
        10.0, "The most that folder may hold.", "GB"
    )
    allowed_media_domains: tuple[str, ...] = _option(
        (), "Hosts that a request's images may be fetched from. Default: none.", "HOST..."
    )
    allowed_local_media_path: _Path | None = _option(
        None, "The folder whose images a request may name. Default: none.", "DIR"
    )
    limit_mm_per_prompt: int = _option(
        MediaAccess.most_images, "The most images in a conversation.", "N"
    )
    image_max_tokens: Annotated[int, Field(ge=1)] | None = _option(
        None, "Shrink an image to about N tokens. Default: the model's; for Qwen, 2,048.", "N"
    )
    overrides: Annotated[Overrides, BeforeValidator(Overrides.parse)] = _option(
        Overrides(), f"{', '.join(Overrides.model_fields)}.", "KEY=VALUE;..."
    )

    @property
    def media(self) -> MediaAccess:
        folder = Path(self.allowed_local_media_path) if self.allowed_local_media_path else None
        return MediaAccess(self.allowed_media_domains, folder, self.limit_mm_per_prompt)

    @field_validator("allowed_media_domains", mode="before")
    @classmethod
    def _only_hosts(cls, given: Any) -> list[str]:
        listed = " ".join(map(str, given)) if isinstance(given, list | tuple | set) else given
        entries = str(listed or "").replace(",", " ").split()
        for entry in entries:
            host_and_port(entry)
        return entries

    @field_validator("allowed_local_media_path")
    @classmethod
    def _a_folder(cls, given: str | None) -> str | None:
        """Empty is none, as in vLLM, and not the working folder."""
        if given and not os.path.isdir(given := os.path.abspath(os.path.expanduser(given))):
            raise MlcspecError(f"--allowed-local-media-path is {given}, which is not a folder.")
        return given or None

    @field_validator("limit_mm_per_prompt", mode="before")
    @classmethod
    def _count_of_images(cls, given: Any) -> Any:
        """vLLM has one for each medium."""
        try:
            limit = json.loads(given.removeprefix("image=")) if isinstance(given, str) else given
        except ValueError:
            limit = given
        limit = limit.get("image") if isinstance(limit, Mapping) else limit
        if limit is not None and not (type(limit) is int and limit >= 0):
            raise MlcspecError(
                f"""--limit-mm-per-prompt is a count, as 4 or '{{"image": 4}}', not {given!r}."""
            )
        return MediaAccess.most_images if limit is None else limit

    @field_validator("additional_models", mode="before")
    @classmethod
    def _one_draft(cls, entries: Any) -> list[tuple[str, str | None]]:
        entries = [entries] if isinstance(entries, str | os.PathLike) else entries or ()
        if len(drafts := [*map(parse_additional_model, entries)]) > 1:
            raise MlcspecError(f"A model takes one draft, not {len(drafts)}. Keep one of them.")
        return drafts

    @field_validator("speculative_mode")
    @classmethod
    def _known_mode(cls, name: str) -> str:
        if name not in SPECULATIVE_MODES:
            modes = ", ".join(SPECULATIVE_MODES)
            raise MlcspecError(f"{name!r} is not a speculative mode. Use one of {modes}.")
        return METHODS[ALIASES[name]].mode if name in ALIASES else name

    @model_validator(mode="after")
    def _disk_needs_the_prefix_cache(self) -> Self:
        if self.prefix_cache_dir and self.prefix_cache_mode == "disable":
            raise MlcspecError(
                "--prefix-cache-dir needs the prefix cache, which --prefix-cache-mode disable "
                "turns off. Leave one of them out."
            )
        return self


def parse_additional_model(entry: Location | Sequence[Location | None]) -> tuple[str, str | None]:
    """(model, library) from "PATH", "PATH,LIB" or a pair."""
    if isinstance(entry, str):
        parts: Sequence[Location | None] = _split_model(entry)
    else:
        parts = [entry] if isinstance(entry, os.PathLike) else entry
    if len(parts) not in (1, 2) or not parts[0]:
        raise MlcspecError(f"An additional model is PATH or PATH,LIB, not {entry!r}.")
    library = parts[1] if len(parts) == 2 else None
    return os.fspath(parts[0]), os.fspath(library) if library else None


def _split_model(text: str) -> list[str]:
    """Split at the first comma, unless it belongs to the name of a folder that exists."""
    cuts = [*(index for index, character in enumerate(text) if character == ","), len(text)]
    existing = (cut for cut in reversed(cuts) if os.path.isdir(os.path.expanduser(text[:cut])))
    cut = next(existing, cuts[0])
    return [text[:cut].strip(), text[cut + 1 :].strip()]
