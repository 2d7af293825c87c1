"""A converted folder, opened: its config and weights, checked against each other."""

import shlex
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from mlcspec.artifact.config import ChatConfig
from mlcspec.artifact.weights import TOWER_NAME, WEIGHTS_NAME, Weights
from mlcspec.errors import MlcspecError
from mlcspec.host.files import Hold
from mlcspec.spec.model import ModelSpec
from mlcspec.stages.tower import TowerFiles


@dataclass(frozen=True)
class Converted:
    """A model's config and weights, which serve every device."""

    name: str
    folder: Path
    config: ChatConfig
    weights: Weights
    hold: Hold | None = field(default=None, kw_only=True)  # on a folder in the cache

    @property
    def tower(self) -> TowerFiles | None:
        vision, source = self.config.vision, self.config.source_name
        return TowerFiles(self.name, self.folder, source, vision) if vision else None

    @staticmethod
    def open(name: str, folder: Path, config: ChatConfig, hold: Hold | None = None) -> "Converted":
        convert = stage_command("convert_weight", config.source_name, config.quantization, folder)
        if not (folder / WEIGHTS_NAME).is_file():
            raise MlcspecError(f"{folder} has a config but no weights. Run: {convert}")
        weights = Weights.open(folder, config.source_name, config.quantization)
        config = with_stored_tables(config, weights)
        if config.vision and not (folder / TOWER_NAME).is_file():
            config = config.model_copy(update={"vision": None})
        if weights.quant_config != config.quant_config:
            fault = f"are {weights.quant_config}, but the config says {config.quant_config}"
        elif weights.spec != config.spec:
            fault = (
                f"are of another model than the config ({difference(weights.spec, config.spec)})"
            )
        else:
            return Converted(name, folder, config, weights, hold=hold)
        stored = weights.quant_config.default.name
        raise MlcspecError(
            f"The weights in {folder} {fault}. For a config that fits, run: "
            f"{stage_command('gen_config', weights.source_name, stored, folder)}\n"
            f"For weights that fit, run: {convert}"
        )


def with_stored_tables(config: ChatConfig, weights: Weights) -> ChatConfig:
    """Which tables there are is for the weights to say: gen_config may not have seen them."""
    stored, stated = weights.spec, config.spec
    if not stored.mtp:
        stated = replace(stated, mtp=None)
    untied = replace(stated, tied_embeddings=False)
    if stored != config.spec and (stored == untied or stored.borrowing() == stated.borrowing()):
        overrides = weights.quant_config.override_names  # which follow from the tables
        return config.model_copy(update={"spec": stored, "exceptions": overrides})
    return config


def difference(one: ModelSpec, other: ModelSpec) -> str:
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


def stage_command(name: str, source: str, quantization: str, output: str | Path) -> str:
    return command_line(name, source or "MODEL", "--quantization", quantization, "-o", output)


def command_line(*words: str | Path) -> str:
    return shlex.join(["mlcspec", *map(str, words)])
