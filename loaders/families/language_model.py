"""Whole language models of any family. Of a multimodal checkpoint, only the text model is taken."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from mlcspec.errors import MlcspecError
from mlcspec.loaders.checkpoint import Checkpoint, Tensor, Tensors
from mlcspec.loaders.families.decoder import take_layer, take_norm
from mlcspec.loaders.families.gemma import Gemma4
from mlcspec.loaders.families.llama import Llama
from mlcspec.loaders.families.registry import (
    FAMILIES,
    LANGUAGE_MODEL_TYPES,
    MULTIMODAL,
    TEXT_MODELS,
)
from mlcspec.loaders.fields import ConfigFields
from mlcspec.spec.layers import whole_tiles
from mlcspec.spec.model import MTP, TOKEN_ROWS, TOKEN_TABLE, ModelSpec

# Each version of transformers has nested a multimodal model's parts in its own way.
NESTING = r"((model|language_model|text_model)\.)*"
_TOWERS = NESTING + r"(vision_tower|multi_modal_projector|visual|vision_model|connector)\..*"
_GEMMA4_TOWERS = NESTING + r"(audio_tower|embed_audio|embed_vision|vision_embedder)\..*"
_MTP_NORMS = {
    "embedding_norm": "pre_fc_norm_embedding",
    "hidden_norm": "pre_fc_norm_hidden",
    "final_norm": "norm",
}
_TIED_BY_EITHER_LEVEL = ("qwen2_5_vl", "qwen3_vl")  # both default to false
_ROWS_AT_ONCE = 256


def text_model(config: ConfigFields) -> tuple[str, ConfigFields]:
    """Its type and its settings, which a multimodal config holds in a section."""
    name = _model_type(config)
    if name not in MULTIMODAL:
        return name, config
    if name == "qwen2_5_vl" and not config.has("text_config"):  # as it is published
        return MULTIMODAL[name], config
    text = config.section("text_config")
    name = text.text("model_type") or name
    if name == "mistral":  # transformers heeds this only in a Mistral that stands alone
        text.values.pop("layer_types", None)
    return MULTIMODAL.get(name, name), text


def read_spec(config: ConfigFields) -> ModelSpec:
    """From the config alone. Only the tensors can show that tables which it ties are not."""
    name, text = text_model(config)
    if name not in FAMILIES:
        raise MlcspecError(
            f"{config.origin} describes a {name} model, which is not supported. The types that "
            f"load are {', '.join(LANGUAGE_MODEL_TYPES)}, and the drafts in docs/models.md. "
            "docs/embeddings.md lists those that embed or rerank."
        )
    spec = FAMILIES[name](replace(text, values=text.values | sizes_left_out(config))).spec()
    if _model_type(config) in _TIED_BY_EITHER_LEVEL:
        spec = replace(spec, tied_embeddings=_may_tie(config))
    elif text is not config:
        spec = replace(spec, tied_embeddings=spec.tied_embeddings and _may_tie(config))
    config.check()
    return spec


def sizes_left_out(config: ConfigFields) -> dict[str, Any]:
    """With the family's defaults. A config that names no family has none."""
    name, text = text_model(config)
    is_named = config.has("model_type") or config.has("architectures")
    return FAMILIES[name].sizes_left_out(text) if is_named else {}


def load(config: ConfigFields, tensors: Tensors) -> Checkpoint:
    spec = read_spec(config)
    assert spec.vocab_size
    family = FAMILIES[spec.family]
    prefix = _nesting_of("norm.weight", tensors, usual="model.")
    table = spec.vocab_size, spec.hidden_size
    embedding = f"{prefix}embed_tokens.weight"
    output = _nesting_of("lm_head.weight", tensors, usual="") + "lm_head.weight"
    if spec.tied_embeddings and embedding not in tensors and output in tensors:
        embedding = output  # of two tied tensors, safetensors keeps either
    is_multimodal = _model_type(config) in MULTIMODAL
    if is_multimodal or spec.family in TEXT_MODELS:  # a text config may lie beside the whole file
        tensors.ignore(_TOWERS, *[_GEMMA4_TOWERS] * issubclass(family, Gemma4))
    if is_multimodal and output not in tensors and _may_tie(config):
        output = embedding
    taken = {"embedding": tensors.take(embedding, *table)}
    for index in range(len(spec.layers)):
        taken |= take_layer(tensors, f"{prefix}layers.{index}.", spec, index, family)
    taken["final_norm"] = take_norm(tensors, f"{prefix}norm.weight", table[1], family)
    if spec.token_width:
        taken |= _take_token_inputs(tensors, prefix, spec, family(text_model(config)[1]).config)
    if spec.mtp and not any(name.startswith(MTP) for name in tensors.arrays):
        spec = replace(spec, mtp=None)
        config.notes.append(
            f"{tensors.origin} lacks the MTP layer that its family is published with, as most "
            "fine-tunes do. It is served without that draft."
        )
    taken |= _take_mtp(tensors, spec, family)
    if not spec.tied_embeddings:
        taken["output"] = tensors.take(output, *table)
    twin = spec.tied_embeddings and output != embedding and output in tensors
    copy = tensors.take(output, *table) if twin else None
    tensors.ignore(r"medusa_heads?\..*")
    tensors.check(assumed=sizes_left_out(config))
    if copy and not _equal(copy, taken["embedding"], table[0]):
        spec, taken["output"] = replace(spec, tied_embeddings=False), copy
        config.notes.append(
            f"The config ties {output} to {embedding}, but they differ. Both are used, as in "
            "transformers."
        )
    return Checkpoint(spec, tuple(config.notes), None, taken, taken["embedding"].parts[0])


def _nesting_of(name: str, tensors: Tensors, usual: str) -> str:
    matches = map(re.compile(f"({NESTING}){re.escape(name)}").fullmatch, tensors.arrays)
    return tensors.prefix_of(name, usual, *(match[1] for match in matches if match))


def _take_token_inputs(
    tensors: Tensors, prefix: str, spec: ModelSpec, config: ConfigFields
) -> dict[str, Tensor]:
    """Each layer takes the sum of two embeddings over the root of 2: one of its own, one made."""
    size, rows = spec.layers[0].token_size, config.size("vocab_size_per_layer_input")
    width, columns = size * len(spec.layers), spec.token_width // TOKEN_ROWS
    table, margin = f"{prefix}embed_tokens_per_layer.weight", whole_tiles(size) - size
    own = tensors.take_as(table, (rows, width), size if margin else columns)
    if margin:
        own = own.changed(lambda each: np.pad(each, ((0, 0), (0, margin))).reshape(-1, columns))
    taken = {TOKEN_TABLE: own.spans([(0, TOKEN_ROWS * (spec.vocab_size or 0))])}
    makers = tensors.take(f"{prefix}per_layer_model_projection.weight", width, spec.hidden_size)
    norm = tensors.take(f"{prefix}per_layer_projection_norm.weight", size)
    for index in range(len(spec.layers)):
        taken[f"layers.{index}.token_in"] = makers.spans([(index * size, (index + 1) * size)])
        taken[f"layers.{index}.token_in_norm"] = norm.changed(lambda weight: weight * 0.5**0.5)
    return taken


def _take_mtp(tensors: Tensors, spec: ModelSpec, family: type[Llama]) -> dict[str, Tensor]:
    tensors.ignore(r"mtp\.layers\.[1-9].*" if spec.mtp else r"mtp\..*")  # one layer is used
    if not spec.mtp:
        return {}
    hidden = spec.hidden_size
    taken = take_layer(tensors, "mtp.layers.0.", spec.own_draft(), 0, family)
    taken["fc"] = tensors.take("mtp.fc.weight", hidden, 2 * hidden)
    for name, published in _MTP_NORMS.items():
        taken[name] = take_norm(tensors, f"mtp.{published}.weight", hidden, family)
    return {MTP + name: tensor for name, tensor in taken.items()}


def _equal(one: Tensor, other: Tensor, rows: int) -> bool:
    spans = ((start, start + _ROWS_AT_ONCE) for start in range(0, rows, _ROWS_AT_ONCE))
    return all(np.array_equal(one.floats(*at), other.floats(*at), equal_nan=True) for at in spans)


def _model_type(config: ConfigFields) -> str:
    architectures = config.values.get("architectures")
    architecture = str(architectures[0]) if architectures and type(architectures) is list else ""
    return config.text("model_type") or architecture.removesuffix("ForCausalLM").lower() or "llama"


def _may_tie(multimodal: ConfigFields) -> bool:
    """This alone does not tie: Mistral Small leaves it true, and has an output matrix of its own.

    So unless the text model's config agrees, the spec has two matrices, which may then be equal.
    """
    if _model_type(multimodal) in _TIED_BY_EITHER_LEVEL:
        places = (multimodal, multimodal.section("text_config"))
        return any(place.flag("tie_word_embeddings") for place in places)
    return multimodal.flag("tie_word_embeddings", True)
