"""From a model's name to its config, weights and library, running missing stages into the cache."""

import hashlib
import logging
import os
import platform
import re
import shlex
import shutil
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

from mlcspec import loaders, templates
from mlcspec.artifact.config import CONFIG_NAME, ChatConfig, holds_our_config
from mlcspec.artifact.config import FORMAT_VERSION as CONFIG_VERSION
from mlcspec.artifact.layout import find_quantization
from mlcspec.artifact.library import FORMAT_VERSION as LIBRARY_VERSION
from mlcspec.artifact.library import Manifest
from mlcspec.artifact.precision import Precision
from mlcspec.artifact.weights import FORMAT_VERSION as WEIGHTS_VERSION
from mlcspec.artifact.weights import WEIGHTS_NAME, Weights, holds_our_weights
from mlcspec.errors import MlcspecError
from mlcspec.host.cpu import host_cpu_path
from mlcspec.host.files import cache_dir, locked, source_digest
from mlcspec.host.nvidia import default_archs
from mlcspec.loaders.source import Source
from mlcspec.loaders.spec import ModelSpec
from mlcspec.stages.convert import convert_weight
from mlcspec.stages.gen_config import gen_config

logger = logging.getLogger("mlcspec")

DEFAULT_QUANTIZATION = "q4f16_1"


@dataclass(frozen=True)
class Converted:
    """A model's config and weights, which serve every device."""

    name: str
    folder: Path
    config: ChatConfig
    weights: Weights


@dataclass(frozen=True)
class Artifact(Converted):
    """What the three stages made of one model, checked against each other."""

    library: Path
    manifest: Manifest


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
) -> Converted:
    """`model` is a converted folder, a checkpoint, or a folder that MLC-LLM converted."""
    # A mistake in these two should not wait for a conversion.
    if conv_template:
        templates.named(conv_template)
    default = Manifest.read(library).quantization if library else DEFAULT_QUANTIZATION
    source = Source.find(model)
    if _is_converted(source):
        config, folder = _open_config(source)
        _check_quantization(source, config.quantization, quantization, config.source_name)
        source.file(WEIGHTS_NAME)  # on the hub, this fetches it to the config's side
        if missing := [name for name in config.tokenizer_files if not source.file(name)]:
            command = _stage("gen_config", config.source_name, config.quantization, folder)
            raise MlcspecError(f"{source.name} has lost its {missing[0]}. Run: {command}")
    else:
        folder = _cached_conversion(source, _source_quantization(source, quantization, default))
        config = ChatConfig.open(folder)
    return Converted(source.name, folder, config, _open_weights(folder, config))


def with_library(
    model: Converted, library: Path | None, device_kind: str, arch: tuple[str, ...]
) -> Artifact:
    name, config = model.name, model.config
    library = library or cached_library(name, config.spec, config.precision, device_kind, arch)
    manifest = Manifest.read(library)
    if fault := _library_mismatch(manifest, config, device_kind):
        command = _command("compile", name, "--device", device_kind, "-o", library)
        raise MlcspecError(
            f"{library} was compiled for {fault}. "
            f"Leave the library out to have one built, or run: {command}"
        )
    manifest.check_host()
    return Artifact(name, model.folder, config, model.weights, library, manifest)


def compile_inputs(
    model: str | Path, quantization: str | None = None
) -> tuple[ModelSpec, Precision]:
    """What `compile` builds for."""
    source = Source.find(model)
    if _is_converted(source):
        config, _ = _open_config(source)
        chosen = find_quantization(quantization or config.quantization).name
        if chosen == config.quantization:
            return config.spec, config.precision
        logger.warning(
            f"{source.name} is {config.quantization}, so a {chosen} library will need weights "
            f"converted with --quantization {chosen}."
        )
        return config.spec, Precision.find(chosen)
    spec = loaders.describe(source).spec
    return spec, Precision.find(_source_quantization(source, quantization, DEFAULT_QUANTIZATION))


def _is_converted(source: Source) -> bool:
    return holds_our_config(source) or bool(source.folder and holds_our_weights(source.folder))


def _open_config(source: Source) -> tuple[ChatConfig, Path]:
    if path := source.file(CONFIG_NAME):
        return ChatConfig.open(path), path.parent
    weights = Weights.open(Path(source.name))
    command = _stage("gen_config", weights.source_name, weights.precision.usual.name, source.name)
    raise MlcspecError(f"{source.name} has weights but no {CONFIG_NAME}. Run: {command}")


def _open_weights(folder: Path, config: ChatConfig) -> Weights:
    if not (folder / WEIGHTS_NAME).is_file():
        command = _stage("convert_weight", config.source_name, config.quantization, folder)
        raise MlcspecError(f"{folder} has a config but no weights. Run: {command}")
    weights = Weights.open(folder, config.source_name, config.quantization)
    if weights.precision != config.precision:
        fault = f"are {weights.precision}, but the config says {config.precision}"
    elif weights.spec != config.spec:
        fault = f"are of another model than the config ({_difference(weights.spec, config.spec)})"
    else:
        return weights
    command = _stage("gen_config", weights.source_name, weights.precision.usual.name, folder)
    raise MlcspecError(f"The weights in {folder} {fault}. For a config that fits, run: {command}")


def _source_quantization(source: Source, wanted: str | None, default: str) -> str:
    if given := loaders.mlc_quantization(source):
        _check_quantization(source, given, wanted, "ORIGINAL_MODEL")
    return find_quantization(given or wanted or default).name


def _check_quantization(source: Source, actual: str, wanted: str | None, original: str) -> None:
    if wanted and find_quantization(wanted) != find_quantization(actual):
        command = _command("serve", original, "--quantization", wanted)
        raise MlcspecError(
            f"{source.name} is already converted to {actual}, not {wanted}. "
            f"Leave --quantization out, or start from the original: {command}"
        )


def _library_mismatch(manifest: Manifest, config: ChatConfig, device_kind: str) -> str | None:
    if manifest.spec != config.spec:
        return f"another model ({_difference(manifest.spec, config.spec)})"
    if manifest.precision != config.precision:
        return f"{manifest.precision} weights, not {config.precision}"
    if manifest.device != device_kind:
        return f"--device {manifest.device}, not {device_kind}"
    return None


def _cached_conversion(source: Source, quantization: str) -> Path:
    """A source has one entry for each quantization, which holds only its latest version."""
    place = source.name if source.revision else Path(source.name).resolve()
    entry = cache_dir() / "models" / _entry_name(place, quantization)
    fingerprint = source.fingerprint()
    # An earlier release's conversion still serves, and its source's weights may be gone.
    readable = [
        entry / f"{fingerprint}-{weights}.{config}"
        for weights in range(WEIGHTS_VERSION, 0, -1)
        for config in range(CONFIG_VERSION, 0, -1)
    ]
    if whole := next(filter(_is_whole, readable), None):
        return whole
    folder = readable[0]
    with locked(entry):
        if not _is_whole(folder):
            logger.info(f"Converting {source.name} to {quantization}, once, into {entry}.")
            shutil.rmtree(folder, ignore_errors=True)
            gen_config(source, quantization, folder, standalone=False)
            convert_weight(source, quantization, folder)
            for older in set(entry.iterdir()) - {folder}:
                shutil.rmtree(older, ignore_errors=True)
    return folder


def _is_whole(folder: Path) -> bool:
    """Each file appears in one step, so it is enough that none is absent."""
    if not (folder / CONFIG_NAME).is_file():
        return False
    names = (WEIGHTS_NAME, *ChatConfig.open(folder).tokenizer_files)
    return all((folder / name).is_file() for name in names)


def cached_library(
    name: str,
    spec: ModelSpec,
    quantization: Precision | str,
    device_kind: str,
    arch: tuple[str, ...],
) -> Path:
    precision = Precision.find(quantization)
    key = _digest((spec, precision, build_key(device_kind, arch)))
    library = cache_dir() / "libraries" / f"{precision.usual.name}-{device_kind}-{key}.so"
    if not library.is_file():
        with locked(library):
            if not library.is_file():
                from mlcspec.compiler.build import compile_model

                logger.info(f"Compiling {name} for {device_kind}, once, into {library}.")
                compile_model(spec, precision, device_kind, library, arch=arch)
    return library


def _entry_name(place: str | Path, quantization: str) -> str:
    readable = re.sub(r"[^A-Za-z0-9.]+", "-", Path(place).name)[:60]
    return f"{readable}-{quantization}-{_digest(place)}"


def _digest(key: object) -> str:
    return hashlib.sha256(ascii(key).encode()).hexdigest()[:16]


def _difference(one: ModelSpec, other: ModelSpec) -> str:
    """The first setting in which two specs differ."""
    name = ""
    ours: Any = asdict(one)
    theirs: Any = asdict(other)
    while isinstance(ours, dict) and isinstance(theirs, dict):
        name = next(key for key in ours if ours[key] != theirs[key])
        ours, theirs = ours[name], theirs[name]
        if name == "layers" and isinstance(ours, tuple):
            pairs = [pair for pair in zip(ours, theirs, strict=False) if pair[0] != pair[1]]
            ours, theirs = pairs[0] if len(ours) == len(theirs) else (len(ours), len(theirs))
    return f"{name} is {ours}, not {theirs}"


def _stage(name: str, source: str, quantization: str, output: str | Path) -> str:
    return _command(name, source or "MODEL", "--quantization", quantization, "-o", output)


def _command(*words: str | Path) -> str:
    return shlex.join(["mlcspec", *map(str, words)])


@cache
def build_key(device_kind: str, arch: tuple[str, ...] = ()) -> str:
    """Changes whenever compiling the same model on this machine could give another library."""
    digest = source_digest("compiler")
    if device_kind == "cuda":
        arch = arch or tuple(f"sm_{number}" for number in default_archs())
    processors = "+".join(arch) or host_cpu_path()
    return f"{device_kind}-{platform.machine()}-{processors}-{LIBRARY_VERSION}-{digest[:12]}"
