"""From a source to a checkpoint: read the config, identify the tensors, run the right loader."""

from mlcspec.errors import MlcspecError
from mlcspec.loaders.arrays import LazyArray
from mlcspec.loaders.checkpoint import Checkpoint, Description, Tensors
from mlcspec.loaders.detect import (
    HEAD_TYPES,
    MODEL_TYPES,
    choose_kind,
    kinds_in,
    names_a_block_draft,
)
from mlcspec.loaders.encoders.loading import EncoderLoader, is_encoder
from mlcspec.loaders.families import language_model
from mlcspec.loaders.families.registry import FAMILIES
from mlcspec.loaders.fields import ConfigFields
from mlcspec.loaders.files import mlc
from mlcspec.loaders.files.source import Source
from mlcspec.loaders.files.weight_files import (
    MEDUSA_FILES,
    WeightFiles,
    find_weights,
    mask_embedding,
)
from mlcspec.loaders.lora.adapted import JOINER, Adapted, base_error, find_model, parts_of
from mlcspec.loaders.lora.adapter import LoraAdapter
from mlcspec.loaders.lora.merge import merged
from mlcspec.loaders.quantized.methods import UNSTATED, read_scheme
from mlcspec.loaders.quantized.scheme import Scheme, float_name
from mlcspec.loaders.towers.loading import TowerLoader
from mlcspec.spec.draft_methods import METHODS, WHOLE_MODEL, part
from mlcspec.spec.model import ModelSpec
from mlcspec.spec.vision import Vision

_HEAD_TYPES = (*HEAD_TYPES, "gemma4_assistant", "gemma4_unified_assistant")


def load(source: Source, model_type: str = "auto") -> Checkpoint:
    """Validates everything but the values, which stay mapped and unread."""
    model = find_model(source)
    if is_encoder(model):
        return EncoderLoader(model, _read_config(model, model_type), model_type).checkpoint()
    base, *adapters = parts_of(model)
    read = [*map(LoraAdapter.read, adapters)]  # first, since they are the smaller download
    try:
        config, kind, scheme, arrays = _read(base, model_type)
    except MlcspecError as error:
        if not adapters or model.place == base.place or model.name.startswith(base.name + JOINER):
            raise
        raise base_error(adapters[0], error) from None
    if adapters and kind != WHOLE_MODEL:
        what = METHODS[kind].description
        raise MlcspecError(f"{base.name} is {what}. An adapter needs a whole model as its base.")
    for adapter in read:
        arrays = merged(config, arrays, base.name, adapter)
    tensors = Tensors(arrays, model.name)
    tensors.ignore(*scheme.needless(arrays))
    checkpoint: Checkpoint = part(METHODS[kind].loader)(config, tensors)
    return checkpoint


def describe_vision(source: Source) -> Vision | None:
    """How a language model sees, if it has a tower."""
    tower = _find_tower(parts_of(source)[0])
    return tower.vision if tower else None


def describe_tower(source: Source) -> ModelSpec | None:
    tower = _find_tower(parts_of(source)[0])
    return tower.spec if tower else None


def load_tower(source: Source) -> Checkpoint | None:
    base, *adapters = parts_of(source)
    if not (tower := _find_tower(base)):
        return None
    if tower.mmproj:
        return tower.checkpoint(tower.mmproj.arrays(), base.name)
    config, _, _, arrays = _read(base, "auto")
    for adapter in adapters:
        arrays = merged(config, arrays, base.name, LoraAdapter.read(adapter, with_towers=True))
    return tower.checkpoint(arrays, source.name)


def _find_tower(base: Source) -> TowerLoader | None:
    return TowerLoader.find(base, _read_config(base, "auto"))


def _read(
    source: Source, model_type: str
) -> tuple[ConfigFields, str, Scheme, dict[str, LazyArray]]:
    """With the kind of checkpoint that it is."""
    config = _read_config(source, model_type)
    if _is_whole_model(source, config, model_type):
        language_model.read_spec(config)  # a bad config should not cost a download
    # After the model's type, or the advice would lead to weights that are refused as well.
    scheme = read_scheme(source)
    files = WeightFiles(source, prefer_medusa=model_type == "medusa")
    names = set(map(float_name, files.names()))
    if scheme is UNSTATED and not names.issubset(files.names()):
        raise MlcspecError(
            f"{source.name} holds packed codes, as of GPTQ or AWQ, but its config.json has no "
            "quantization_config that says how to read them. Download the config again."
        )
    found = kinds_in(names)
    kind = choose_kind(found, model_type, source.name)
    if kind == WHOLE_MODEL:
        language_model.read_spec(config)  # only the index of the shards may have shown the kind
    has_heads = "medusa" in found or not source.names().isdisjoint(MEDUSA_FILES)
    if kind == WHOLE_MODEL and has_heads and model_type == "auto":
        config.notes.append(
            f"{source.name} holds both a model and its Medusa heads, so it converts twice. This is "
            "the model (--model-type llama); for the heads, use --model-type medusa and another -o."
        )
    arrays = scheme.joined(files.arrays, source.name)
    return config, kind, scheme, arrays | mask_embedding(source)


def describe(source: Source, model_type: str = "auto") -> Description:
    """Fetches no weights of a whole model. A head is known only by its tensors."""
    if isinstance(source := find_model(source), Adapted):  # its tables may be other than the base's
        return load(source, model_type)
    config = _read_config(source, model_type)
    if is_encoder(source):
        return Description(EncoderLoader(source, config, model_type).spec)
    if _is_whole_model(source, config, model_type):
        spec = language_model.read_spec(config)
        read_scheme(source)
        in_doubt = spec.tied_embeddings or spec.mtp or language_model.sizes_left_out(config)
        if not (in_doubt and _has_weights_at_hand(source)):
            return Description(spec)
    return load(source, model_type)


def _read_config(source: Source, model_type: str) -> ConfigFields:
    if model_type not in MODEL_TYPES:
        raise MlcspecError(
            f"--model-type {model_type} is not supported. Choose from {', '.join(MODEL_TYPES)}."
        )
    if mlc.is_mlc_folder(source):
        return mlc.read_config(source)
    values = source.json("config.json")
    if values is None:
        if not source.names().isdisjoint((mlc.CONFIG_NAME, "weights.safetensors")):
            raise MlcspecError(
                f"{source.name} is the output of a conversion. Give the original model instead."
            )
        raise MlcspecError(f"{source.name} has no config.json. Give the folder that holds it.")
    config = ConfigFields(values, source.name + "/config.json" * (not source.gguf))
    _check_family(config, model_type)
    if source.gguf and config.text("model_type") not in _HEAD_TYPES:
        language_model.read_spec(config)  # its tensors are put in order by these sizes
    return config


def _is_whole_model(source: Source, config: ConfigFields, model_type: str) -> bool:
    """Whether that much is plain without downloading weights."""
    family, layers = config.text("model_type"), config.values.get("num_hidden_layers")
    if model_type in _HEAD_TYPES or family in _HEAD_TYPES or names_a_block_draft(config):
        return False
    if source.gguf or layers == 1:
        return bool(source.gguf)
    if family is None and (layers in (None, 2) or config.has("medusa_num_heads")):
        return False
    entry = find_weights(source)
    if entry is None or mlc.is_mlc_folder(source):
        return True
    if not source.at_hand(entry):
        return entry not in MEDUSA_FILES and not (family in FAMILIES and layers in (None, 2))
    try:
        return WHOLE_MODEL in kinds_in(WeightFiles(source).names())
    except MlcspecError:  # a clone without Git LFS still has a config and a tokenizer to give
        return True


def _has_weights_at_hand(source: Source) -> bool:
    try:
        files = WeightFiles(source)
        return files.are_at_hand() and bool(files.arrays)
    except MlcspecError:
        return False


def _check_family(config: ConfigFields, model_type: str) -> None:
    """The type llama stands for any whole model; another family's name has to be the config's."""
    family = config.text("model_type")
    if not family or model_type in ("auto", *HEAD_TYPES):
        return
    if model_type not in ("llama", family, language_model.text_model(config)[0]):
        raise MlcspecError(
            f"{config.origin} describes a {family} model, not {model_type}. Leave --model-type out."
        )
