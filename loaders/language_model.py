"""Whole language models: Llama, and the families that are settings of its decoder block."""

from dataclasses import replace

from mlcspec.errors import MlcspecError
from mlcspec.loaders.checkpoint import Checkpoint, Tensors
from mlcspec.loaders.decoder import FAMILIES, read_decoder, take_layer, take_norm
from mlcspec.loaders.fields import LARGEST_SIZE, Fields
from mlcspec.loaders.spec import ModelSpec


def read_spec(config: Fields) -> ModelSpec:
    """From the config alone, so that configuring a model never needs its weights."""
    name = _family_name(config)
    family = FAMILIES[name]
    config = replace(config, values=family.defaults | config.values)
    vocab, context = config.size("vocab_size"), _stated_context(config)
    tied = config.flag("tie_word_embeddings", family.gemma)
    capped = family.gemma and config.has("final_logit_softcapping")
    logit_cap = config.number("final_logit_softcapping") if capped else None
    decoder = read_decoder(config, family)
    for rope in {layer.mixer.rope for layer in decoder.layers}:
        if rope and rope.scaling == "yarn":  # Qwen's recipe leaves max_position_embeddings unscaled
            context = max(context, min(int(rope.factor * rope.original_context), LARGEST_SIZE))
    hidden = config.size("hidden_size")
    return ModelSpec(
        kind="llama",
        hidden_size=hidden,
        vocab_size=vocab,
        context_size=context,
        family=name,
        decoder=decoder,
        tied_embeddings=tied,
        embedding_scale=hidden**0.5 if family.gemma else 1.0,
        logit_cap=logit_cap,
    )


def load(config: Fields, tensors: Tensors) -> Checkpoint:
    spec = read_spec(config)
    assert spec.decoder and spec.vocab_size
    prefix = tensors.prefix_of("embed_tokens.weight", "model.", "")
    table = spec.vocab_size, spec.hidden_size
    embedding = f"{prefix}embed_tokens.weight"
    if spec.tied_embeddings and embedding not in tensors and "lm_head.weight" in tensors:
        embedding = "lm_head.weight"  # of two tied tensors, safetensors keeps either
    taken = {"embedding": tensors.take(embedding, *table)}
    for index in range(len(spec.layers)):
        taken |= take_layer(tensors, f"{prefix}layers.{index}.", spec, index)
    taken["final_norm"] = take_norm(tensors, f"{prefix}norm.weight", table[1], spec.decoder)
    if not spec.tied_embeddings:
        taken["output"] = tensors.take("lm_head.weight", *table)
    tensors.ignore(r"lm_head\.weight", r"medusa_heads?\..*")
    tensors.check()
    return Checkpoint(spec, tuple(config.notes), None, taken, taken["embedding"].parts[0])


def _family_name(config: Fields) -> str:
    architectures = config.values.get("architectures")
    architecture = str(architectures[0]) if architectures and type(architectures) is list else ""
    name = config.text("model_type") or architecture.removesuffix("ForCausalLM").lower() or "llama"
    if name not in FAMILIES:
        raise MlcspecError(
            f"{config.origin} describes a {name} model{f' ({architecture})' * bool(architecture)}, "
            f"which is not supported. The supported architectures are {', '.join(FAMILIES)}, and "
            "EAGLE, EAGLE-3 and Medusa heads for them."
        )
    return name


def _stated_context(config: Fields) -> int:
    """Early Llamas use the second name; long Vicunas give both, and mean the larger."""
    keys = [key for key in ("max_position_embeddings", "max_sequence_length") if config.has(key)]
    return max(config.size(key) for key in keys or ["max_position_embeddings"])
