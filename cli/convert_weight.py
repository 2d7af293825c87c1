"""`mlcspec convert_weight`: the first stage."""

import os
from pathlib import Path
from typing import Annotated

import typer

from mlcspec.cli.stage_flags import Checkpoint, LoraOrMlcFlag, ModelType, OutputFolder, Quantization
from mlcspec.cli.terminal import suggest
from mlcspec.errors import MlcspecError


def convert_weight(
    model: Checkpoint,
    output: OutputFolder,
    quantization: Quantization = None,
    calibration: Annotated[
        str | None,
        typer.Option(
            metavar="FILE|none",
            help="Text like that which the model will meet. Default: built in for q4, q5 and q6.",
        ),
    ] = None,
    lora: LoraOrMlcFlag = None,
    model_type: ModelType = "auto",
    tower_only: Annotated[
        bool, typer.Option("--tower-only", help="Add the vision tower to a converted folder.")
    ] = False,
    source: Annotated[str, typer.Option(hidden=True)] = "auto",
) -> None:
    """Check a checkpoint and quantize its weights."""
    from mlcspec.loaders.lora.adapted import find_model
    from mlcspec.stages import convert_weight as convert
    from mlcspec.stages.calibration.texts import Calibration
    from mlcspec.stages.prepare import source_quantization

    if source != "auto" and _folder(source) != _folder(model):
        raise MlcspecError(
            f"--source {source} cannot be used: weights are read from the folder of config.json. "
            "Put the two in one folder, and give that."
        )
    calibrating, checkpoint = Calibration.parse(calibration), find_model(model, lora)
    if tower_only:
        return convert.add_tower(checkpoint, output)
    quantization = quantization or source_quantization(checkpoint, None)
    convert.convert_weight(checkpoint, quantization, output, model_type, calibrating)
    stated = [] if model_type == "auto" else ["--model-type", model_type]
    stated += ["--lora", lora] if lora else []
    suggest("gen_config", model, "--quantization", quantization, "-o", output, *stated)


def _folder(name: str) -> Path:
    path = Path(os.path.expanduser(name))
    return (path.parent if path.is_file() else path).resolve()
