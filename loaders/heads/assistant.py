"""Gemma 4's assistants: a few Gemma layers that have no KV, and read their target's."""

from dataclasses import replace

from mlcspec.loaders.checkpoint import Checkpoint, Tensors, token_map
from mlcspec.loaders.families.decoder import take_layer
from mlcspec.loaders.families.gemma import Gemma4, Gemma4Unified
from mlcspec.loaders.fields import ConfigFields
from mlcspec.spec.layers import Attention
from mlcspec.spec.model import Eagle, ModelSpec


class _Layers(Gemma4):
    own_kv_layers = 0

    def sharing(self, reader: Attention) -> Attention:
        """It has no key of its own, and sees one more before it than its window says."""
        return replace(reader, window=reader.window and reader.window + 1)


def load(config: ConfigFields, tensors: Tensors) -> Checkpoint:
    spec = _read_spec(config)
    assert spec.eagle and spec.vocab_size
    hidden, width, vocab = spec.hidden_size, spec.eagle.target_hidden_size, spec.vocab_size
    tables = [name for name in ("lm_head.weight", "model.embed_tokens.weight") if name in tensors]
    taken = {
        "fc": tensors.take("pre_projection.weight", hidden, 2 * width),
        "final_norm": tensors.take("model.norm.weight", hidden),
        "feed_back": tensors.take("post_projection.weight", width, hidden),
        "output": tensors.take(next(iter(tables), "model.embed_tokens.weight"), vocab, hidden),
    }
    for index in range(len(spec.layers)):
        taken |= take_layer(tensors, f"model.layers.{index}.", spec, index, Gemma4)
    if clusters := spec.eagle.clusters:
        ordering = "masked_embedding.token_ordering"
        taken["clusters"] = tensors.take("masked_embedding.centroids.weight", clusters, hidden)
        if ordering in tensors:
            ids = tensors.take_ids(ordering)
            taken["token_map"] = token_map(ids, vocab, vocab, f"In {tensors.origin}, {ordering}")
            taken["output"] = replace(taken["output"], selection=ids)
        else:
            tensors.take(ordering, vocab)  # notes that it is missing
    tensors.ignore(r"model\.embed_tokens\.weight")  # it never embeds a token
    tensors.check()
    return Checkpoint(spec, tuple(config.notes), None, taken)


def _read_spec(config: ConfigFields) -> ModelSpec:
    text = config.section("text_config")
    text.refuse_variants({"enable_moe_block": False, "use_double_wide_mlp": False})
    is_unified = config.text("model_type") == "gemma4_unified_assistant"
    family = Gemma4Unified if is_unified else Gemma4
    sizes = family.sizes_left_out(text) | {"hidden_size_per_layer_input": 0}
    layers = _Layers(replace(text, values=family.defaults | text.values | sizes))
    width = config.size("backbone_hidden_size", 3840 if is_unified else 1536)
    vocab, eagle = layers.config.size("vocab_size"), Eagle(width, feed_back_normed=True)
    if config.flag("use_ordered_embeddings"):
        clusters = config.size("num_centroids", 2048)
        best = config.size("centroid_intermediate_top_k", 32)
        if vocab % clusters:
            config.reject("num_centroids", f"({clusters}) must divide the {vocab} tokens")
        eagle = replace(eagle, clusters=clusters, best_clusters=min(best, clusters))
    spec = ModelSpec(
        "assistant",
        layers.config.size("hidden_size"),
        vocab,
        decoder=layers.decoder(),
        eagle=eagle,
        embedding_scale=width**0.5,
        draft_vocab_size=vocab if eagle.clusters else None,
    )
    config.check()
    return spec
