"""Medusa heads in the original, TGI and vLLM layouts. Counts and sizes come from the tensors."""

import re
from dataclasses import dataclass, replace
from typing import Literal

from mlcspec.loaders.checkpoint import Checkpoint, Tensors, token_map
from mlcspec.loaders.fields import Fields
from mlcspec.loaders.spec import Medusa, ModelSpec

BLOCK_NAME = re.compile(
    r"(?P<prefix>medusa_heads?\.|)(?:\d+\.\d+\.linear|(?P<vllm>blocks)\.\d+\.layers\.\d+)\.weight"
)


@dataclass(frozen=True)
class _Layout:
    block: str  # of a head and a layer
    output: str  # of a head and the number of layers
    heads_key: str
    layers_key: str


_ORIGINAL = _Layout("{}.{}.linear", "{}.{}.weight", "medusa_num_heads", "medusa_num_layers")
_VLLM = _Layout("blocks.{}.layers.{}", "lm_heads.{}.weight", "num_heads", "num_hidden_layers")


def load(config: Fields, tensors: Tensors) -> Checkpoint:
    first = next(filter(None, map(BLOCK_NAME.fullmatch, tensors.arrays)))
    prefix, layout = first["prefix"], _VLLM if first["vllm"] else _ORIGINAL
    block, projection = prefix + layout.block, prefix + layout.output
    config.measured("hidden_size", tensors.matrix_shape(first[0])[0])
    hidden = config.size("hidden_size")
    heads = config.measured(layout.heads_key, tensors.count(block.format("{}", 0)))
    layers = config.measured(layout.layers_key, tensors.count(block.format(0, "{}")))
    has_backbone = "model.embed_tokens.weight" in tensors

    outputs = {f"heads.{k}.output": projection.format(k, layers) for k in range(heads)}
    shared = [name for name in (f"{prefix}lm_head.weight", *outputs.values()) if name in tensors]
    output: Literal["per_head", "shared", "target"] = "per_head"
    if not shared:
        output, outputs = "target", {}
    elif config.flag("original_lm_head") or shared == [f"{prefix}lm_head.weight"]:
        output, outputs = "shared", {"output": shared[0]}
        tensors.ignore(*map(re.escape, shared))
    if not heads or not layers:
        tensors.matrix_shape(f"{block.format(0, 0)}.weight")

    vocab = config.size("vocab_size") if config.has("vocab_size") else None
    rows = tensors.matrix_shape(next(iter(outputs.values())))[0] if outputs else 0
    taken = {name: tensors.take(published, rows, hidden) for name, published in outputs.items()}
    draft_vocab = None
    if outputs and f"{prefix}token_map" in tensors:
        ids = tensors.take_ids(f"{prefix}token_map")
        vocab = vocab or config.size("vocab_size")
        config.check()
        draft_vocab = min(rows, len(ids)) or rows
        mapping = token_map(
            ids,
            draft_vocab,
            min(vocab, rows) if rows > draft_vocab else vocab,
            f"In {tensors.origin}, token_map",
        )
        if rows > draft_vocab:  # the projections were saved whole
            taken = {name: replace(tensor, selection=ids) for name, tensor in taken.items()}
        taken["token_map"] = mapping
    elif outputs:
        if rows == config.values.get("truncated_vocab_size") and rows < (vocab or 0):
            config.reject("truncated_vocab_size", "needs a token_map tensor, and there is none")
        config.measured("vocab_size", rows)
        vocab = config.size("vocab_size")
    config.check()

    bias = f"{block.format(0, 0)}.bias" in tensors
    for head in range(heads):
        for layer in range(layers):
            name, published = f"heads.{head}.{layer}", block.format(head, layer)
            taken[name] = tensors.take(f"{published}.weight", hidden, hidden)
            if bias:
                taken[f"{name}_bias"] = tensors.take(f"{published}.bias", hidden)
    if has_backbone:
        tensors.ignore(r"model\..*", r"lm_head\.weight")
    tensors.check()

    medusa = Medusa(heads, layers, bias, output)
    spec = ModelSpec("medusa", hidden, vocab, medusa=medusa, draft_vocab_size=draft_vocab)
    # Heads saved with their backbone were trained with that one, whatever it was tuned from.
    base_model = tensors.origin if has_backbone else config.text("base_model_name_or_path")
    embedding = tensors.arrays.get("model.embed_tokens.weight")
    return Checkpoint(spec, tuple(config.notes), base_model, taken, embedding)
