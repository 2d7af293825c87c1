"""From a model's name to its config, weights and library, running missing stages into the cache."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from mlcspec import loaders, templates
from mlcspec.artifact.config import CONFIG_NAME, ChatConfig, holds_our_config
from mlcspec.artifact.layout import NATIVE, find_quantization
from mlcspec.artifact.library import Manifest
from mlcspec.artifact.quant_config import DEFAULT_QUANTIZATION, ENCODER_QUANTIZATIONS, QuantConfig
from mlcspec.artifact.weights import TOWER_NAME, WEIGHTS_NAME, Weights, holds_our_weights
from mlcspec.errors import MlcspecError
from mlcspec.loaders.encoders.loading import is_encoder
from mlcspec.loaders.files.address import HubError
from mlcspec.loaders.files.source import Source
from mlcspec.loaders.lora.adapted import JOINER, find_model, find_without_hub, parts_of
from mlcspec.log import logger
from mlcspec.spec.model import ModelSpec
from mlcspec.stages.cache.conversions import (
    EDITION,
    Recipe,
    cached_conversion,
    edition_of,
    last_conversion,
    last_import,
    with_alternatives,
)
from mlcspec.stages.calibration.texts import AUTO, Calibration
from mlcspec.stages.compile import KvChoice, cached_library
from mlcspec.stages.converted import (
    Converted,
    command_line,
    difference,
    stage_command,
    with_stored_tables,
)
from mlcspec.stages.quantization.allocation import quant_config_for
from mlcspec.stages.quantization.native import described_for
from mlcspec.stages.tower import tower_quant_config, vision_of
from mlcspec.stages.upgrades import warn_of_wrong_splitting


@dataclass(frozen=True)
class Artifact(Converted):
    """What the three stages made of one model, checked against each other."""

    library: Path
    manifest: Manifest

    def own_draft(self) -> "Artifact":
        """The same files, as the draft that they also hold."""
        spec = self.config.spec.own_draft()
        return replace(self, config=self.config.model_copy(update={"spec": spec}))


def prepare(
    model: str | Path,
    model_lib: str | Path | None,
    device_kind: str,
    quantization: str | None = None,
    conv_template: str | None = None,
    *,
    arch: tuple[str, ...] = (),
) -> Artifact:
    library = library_path(model_lib)
    converted = convert(model, library, quantization, conv_template)
    return with_library(converted, library, device_kind, arch)


def library_path(model_lib: str | os.PathLike[str] | None) -> Path | None:
    return Path(os.path.expanduser(model_lib)) if model_lib else None


def convert(
    model: str | Path,
    library: Path | None,
    quantization: str | None = None,
    conv_template: str | None = None,
    calibration: str | os.PathLike[str] | None = None,
    lora: str | Path | None = None,
) -> Converted:
    """`model` is a converted folder, a checkpoint, or a folder that MLC-LLM converted."""
    # A mistake in these should not wait for a conversion.
    if conv_template:
        templates.named(conv_template)
    calibrating = Calibration.parse(calibration)
    default = Manifest.read(library).quantization if library else None
    try:
        source = _find(model, lora)
    except HubError as error:
        source = find_model(model, lora, find_without_hub)
        recipe = Recipe(
            find_quantization(quantization or default or DEFAULT_QUANTIZATION), calibrating
        )
        last = last_conversion(source, recipe)
        if not (last or quantization or library or calibrating.text):
            last = last_conversion(source, Recipe(NATIVE, calibrating)) or last_import(source)
            last = last or _last_encoder(source)
        if not last:
            raise with_alternatives(error, source, recipe) from None
        if edition_of(last.folder) != EDITION:
            warn_of_wrong_splitting(last, is_users=False)
        return last
    is_converted = _is_converted(source)
    if is_converted:
        converted = _open_converted(source, quantization, calibrating)
    else:
        kind = find_quantization(source_quantization(source, quantization, default))
        converted = cached_conversion(source, Recipe(kind, calibrating))
    if is_converted or edition_of(converted.folder) != EDITION:
        warn_of_wrong_splitting(converted, is_users=is_converted and not source.revision)
    return converted


def _last_encoder(source: Source) -> Converted | None:
    for task, name in ENCODER_QUANTIZATIONS.items():
        last = last_conversion(source, Recipe(find_quantization(name), AUTO))
        if last and last.config.spec.task == task:
            return last
    return None


def _open_converted(
    source: Source, quantization: str | None, calibrating: Calibration
) -> Converted:
    if calibrating.text:
        raise MlcspecError(
            f"{source.name} is already converted. Leave --calibration out, or give the original."
        )
    config, folder = _open_config(source)
    _check_quantization(source, config.quantization, quantization, config.source_name)
    source.file(WEIGHTS_NAME)  # on the hub, this fetches it to the config's side
    if config.vision:
        source.file(TOWER_NAME)
    if missing := [name for name in config.tokenizer_files if not source.file(name)]:
        command = stage_command("gen_config", config.source_name, config.quantization, folder)
        raise MlcspecError(f"{source.name} has lost its {missing[0]}. Run: {command}")
    return Converted.open(source.name, folder, config)


def with_library(
    model: Converted,
    library: Path | None,
    device_kind: str,
    arch: tuple[str, ...],
    kv_cache_dtype: KvChoice = "auto",
) -> Artifact:
    name, config = model.name, model.config
    library = library or cached_library(
        name, config.spec, config.quant_config, device_kind, arch, kv_cache_dtype=kv_cache_dtype
    )
    manifest = Manifest.read(library)
    if fault := _library_mismatch(manifest, config, device_kind, kv_cache_dtype):
        cache = () if kv_cache_dtype == "auto" else ("--kv-cache-dtype", kv_cache_dtype)
        command = command_line("compile", name, "--device", device_kind, *cache, "-o", library)
        raise MlcspecError(
            f"{library} was compiled for {fault}. "
            f"Leave the library out to have one built, or run: {command}"
        )
    manifest.check_host()
    return Artifact(name, model.folder, config, model.weights, library, manifest, hold=model.hold)


def compile_inputs(
    model: str | Path, quantization: str | None = None, lora: str | None = None
) -> tuple[ModelSpec, QuantConfig]:
    """What `compile` builds for."""
    source = _find(model, lora)
    if _is_converted(source):
        config, folder = _open_config(source)
        with suppress(MlcspecError):  # they may be converted later
            config = with_stored_tables(config, Weights.open(folder))
        chosen = find_quantization(quantization or config.quantization).name
        if chosen == config.quantization:
            return config.spec, config.quant_config
        logger.warning(
            f"{source.name} is {config.quantization}, so a {chosen} library will need weights "
            f"converted with --quantization {chosen}."
        )
        return config.spec, quant_config_for(config.spec, chosen)
    described, quant_config = described_for(source, source_quantization(source, quantization))
    return described.spec, quant_config


def tower_library(
    model: str | Path,
    lora: str | None,
    inputs: tuple[ModelSpec, QuantConfig],
    device_kind: str,
    arch: tuple[str, ...],
) -> bytes:
    """What `compile` puts inside a library, so that images need no compiler. Empty: no tower."""
    source, (spec, quant_config), tower = _find(model, lora), inputs, None
    if _is_converted(source):
        config, folder = _open_config(source)
        if config.vision and source.file(TOWER_NAME):
            tower = Weights.open_tower(folder, config.source_name).spec
    elif vision_of(source, spec):
        tower = loaders.describe_tower(source)
    if not tower:
        return b""
    built_for = tower_quant_config(tower, quant_config.default), device_kind, arch
    return cached_library(f"the tower of {source.name}", tower, *built_for).read_bytes()


def _find(model: str | Path, lora: str | Path | None) -> Source:
    """A converted folder takes no adapter, but one that it was made with may be named again."""
    base, *adapters = parts_of(source := find_model(model, lora))
    if not (adapters and _is_converted(base)):
        return source
    original = _open_config(base)[0].source_name
    if not (JOINER + original).endswith("".join(JOINER + adapter.name for adapter in adapters)):
        raise MlcspecError(
            f"{base.name} is already converted, so {adapters[-1].name} cannot be merged into it. "
            f"Give --lora with the original: {command_line('serve', original)} --lora ADAPTER"
        )
    return base


def _is_converted(source: Source) -> bool:
    return holds_our_config(source) or bool(source.folder and holds_our_weights(source.folder))


def _open_config(source: Source) -> tuple[ChatConfig, Path]:
    if path := source.file(CONFIG_NAME):
        return ChatConfig.open(path), path.parent
    weights = Weights.open(Path(source.name))
    command = stage_command(
        "gen_config", weights.source_name, weights.quant_config.default.name, source.name
    )
    raise MlcspecError(f"{source.name} has weights but no {CONFIG_NAME}. Run: {command}")


def source_quantization(source: Source, wanted: str | None, default: str | None = None) -> str:
    """What is quantized already stays as it is, but for the matrices that an adapter changes.

    `default` is a library's.
    """
    base, *adapters = parts_of(source)
    given = loaders.mlc_quantization(base)
    if given and not adapters:
        _check_quantization(source, given, wanted, "ORIGINAL_MODEL")
        return find_quantization(given).name
    if named := wanted or default:
        return find_quantization(named).name
    is_quantized = given or base.gguf_parts or loaders.has_integer_codes(base)
    if is_quantized:
        return NATIVE.name
    if is_encoder(base):
        return ENCODER_QUANTIZATIONS[loaders.describe(base).spec.task]
    return DEFAULT_QUANTIZATION


def _check_quantization(source: Source, actual: str, wanted: str | None, original: str) -> None:
    if wanted and find_quantization(wanted) != find_quantization(actual):
        command = command_line("serve", original, "--quantization", wanted)
        raise MlcspecError(
            f"{source.name} is already converted to {actual}, not {wanted}. "
            f"Leave --quantization out, or start from the original: {command}"
        )


def _library_mismatch(
    manifest: Manifest, config: ChatConfig, device_kind: str, kv_cache_dtype: KvChoice
) -> str | None:
    if manifest.spec not in (config.spec, config.spec.borrowing()):
        return f"another model ({difference(manifest.spec, config.spec)})"
    if manifest.quant_config != config.quant_config:
        return f"{manifest.quant_config} weights, not {config.quant_config}"
    if manifest.device != device_kind:
        return f"--device {manifest.device}, not {device_kind}"
    if kv_cache_dtype not in ("auto", manifest.kv_cache_dtype):
        return f"a KV cache of {manifest.kv_cache_dtype}, not {kv_cache_dtype}"
    return None
