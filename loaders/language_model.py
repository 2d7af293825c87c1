"""Whole language models of any family. Of a multimodal checkpoint, only the text model is taken."""

from dataclasses import replace

from mlcspec.errors import MlcspecError
from mlcspec.loaders.checkpoint import Checkpoint, Tensors
from mlcspec.loaders.decoder import take_layer, take_norm
from mlcspec.loaders.families import FAMILIES, LANGUAGE_MODEL_TYPES, MULTIMODAL
from mlcspec.loaders.fields import Fields
from mlcspec.loaders.spec import ModelSpec

_PREFIXES = ("model.", "", "language_model.model.", "model.language_model.")
_TOWERS = r"(model\.)?(vision_tower|multi_modal_projector)\..*"


def read_spec(config: Fields) -> ModelSpec:
    """From the config alone, so that configuring a model never needs its weights."""
    name, text = _model_type(config), config
    if name in MULTIMODAL:
        text = config.section("text_config")
        name = text.text("model_type") or name
        name = MULTIMODAL.get(name, name)
    if name not in FAMILIES:
        raise MlcspecError(
            f"{config.origin} describes a {name} model, which is not supported. The types that "
            f"load are {', '.join(LANGUAGE_MODEL_TYPES)}, and EAGLE, EAGLE-3 and Medusa heads."
        )
    spec = FAMILIES[name](text).spec()
    if text is not config:
        spec = replace(spec, tied_embeddings=spec.tied_embeddings and _may_tie(config))
    config.check()
    return spec


def load(config: Fields, tensors: Tensors) -> Checkpoint:
    spec = read_spec(config)
    assert spec.decoder and spec.vocab_size
    prefix = tensors.prefix_of("norm.weight", *_PREFIXES)
    table = spec.vocab_size, spec.hidden_size
    embedding = f"{prefix}embed_tokens.weight"
    output = tensors.prefix_of("lm_head.weight", "", "language_model.") + "lm_head.weight"
    if spec.tied_embeddings and embedding not in tensors and output in tensors:
        embedding = output  # of two tied tensors, safetensors keeps either
    if _model_type(config) in MULTIMODAL:
        tensors.ignore(_TOWERS)
        if output not in tensors and _may_tie(config):
            output = embedding
    taken = {"embedding": tensors.take(embedding, *table)}
    for index in range(len(spec.layers)):
        taken |= take_layer(tensors, f"{prefix}layers.{index}.", spec, index)
    taken["final_norm"] = take_norm(tensors, f"{prefix}norm.weight", table[1], spec.decoder)
    if not spec.tied_embeddings:
        taken["output"] = tensors.take(output, *table)
    tensors.ignore(r"(language_model\.)?lm_head\.weight", r"medusa_heads?\..*")
    tensors.check()
    return Checkpoint(spec, tuple(config.notes), None, taken, taken["embedding"].parts[0])


def _model_type(config: Fields) -> str:
    architectures = config.values.get("architectures")
    architecture = str(architectures[0]) if architectures and type(architectures) is list else ""
    return config.text("model_type") or architecture.removesuffix("ForCausalLM").lower() or "llama"


def _may_tie(multimodal: Fields) -> bool:
    """This alone does not tie: Mistral Small leaves it true, and has an output matrix of its own.

    So unless the text model's config agrees, the spec has two matrices, which may then be equal.
    """
    return multimodal.flag("tie_word_embeddings", True)
