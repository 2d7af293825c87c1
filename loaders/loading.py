"""From a source to a checkpoint: read the config, identify the tensors, run the right loader."""

from mlcspec.errors import MlcspecError
from mlcspec.loaders import eagle, llama, medusa, mlc
from mlcspec.loaders.checkpoint import Checkpoint, Description, Tensors
from mlcspec.loaders.detect import MODEL_TYPES, choose_kind, kinds_in
from mlcspec.loaders.fields import Fields
from mlcspec.loaders.source import SUPPORTED_WEIGHTS, Source
from mlcspec.loaders.weight_files import WeightFiles, find_weights, refuse_gguf

_LOADERS = {
    "llama": llama.load,
    "eagle": eagle.load,
    "eagle3": eagle.load_eagle3,
    "medusa": medusa.load,
}


def load(source: Source, model_type: str = "auto") -> Checkpoint:
    """Validates everything but the values, which stay mapped and unread."""
    config = _read_config(source, model_type)
    if _is_whole_model_without_weights(source, config, model_type):
        llama.read_spec(config)  # a bad config should not cost a download
    files = WeightFiles(source, prefer_medusa=model_type == "medusa")
    names = files.names()
    if any(name.endswith(".qweight") for name in names):
        raise MlcspecError(
            f"{source.name} is quantized with GPTQ or AWQ, which are not supported. "
            f"{SUPPORTED_WEIGHTS}"
        )
    found = kinds_in(names)
    kind = choose_kind(found, model_type, source.name)
    if len(found) > 1 and model_type == "auto":
        config.notes.append(
            f"{source.name} holds both a model and its Medusa heads, so it converts twice. This is "
            "the model (--model-type llama); for the heads, use --model-type medusa and another -o."
        )
    return _LOADERS[kind](config, Tensors(files.arrays, source.name))


def describe(source: Source, model_type: str = "auto") -> Description:
    """Fetches no weights of a whole model. A head is known only by its tensors."""
    config = _read_config(source, model_type)
    if _is_whole_model_without_weights(source, config, model_type):
        return Description(llama.read_spec(config))
    return load(source, model_type)


def _read_config(source: Source, model_type: str) -> Fields:
    if model_type not in MODEL_TYPES:
        raise MlcspecError(
            f"--model-type {model_type} is not supported. Choose from {', '.join(MODEL_TYPES)}."
        )
    if mlc.is_mlc_folder(source):
        return mlc.read_config(source)
    values = source.json("config.json")
    if values is None:
        refuse_gguf(source)
        if not source.names().isdisjoint((mlc.CONFIG_NAME, "weights.safetensors")):
            raise MlcspecError(
                f"{source.name} is the output of a conversion. Give the original model instead."
            )
        raise MlcspecError(f"{source.name} has no config.json. Give the folder that holds it.")
    config = Fields(values, f"{source.name}/config.json")
    if values.get("quantization_config"):
        method = config.section("quantization_config").text("quant_method") or "another tool"
        name = method.upper() if method in ("gptq", "awq", "fp8") else method
        raise MlcspecError(
            f"{source.name} is quantized with {name}, which is not supported. {SUPPORTED_WEIGHTS}"
        )
    return config


def _is_whole_model_without_weights(source: Source, config: Fields, model_type: str) -> bool:
    head_types = ("eagle", "eagle3", "medusa")
    if model_type in head_types or config.text("model_type") in (None, *head_types):
        return False
    entry = find_weights(source)
    if config.values.get("num_hidden_layers") == 1 or (entry or "").startswith("medusa"):
        return False
    return (
        entry is None
        or not source.at_hand(entry)
        or (source.revision is not None and entry.endswith(".json"))
    )
