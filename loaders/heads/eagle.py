"""EAGLE heads of both generations. What the tensors can tell is taken from the tensors."""

from dataclasses import replace
from functools import partial

from mlcspec.errors import MlcspecError
from mlcspec.loaders.checkpoint import Checkpoint, Tensors
from mlcspec.loaders.families.decoder import take_layer, take_norm
from mlcspec.loaders.families.gemma import Gemma2
from mlcspec.loaders.families.llama import Llama
from mlcspec.loaders.families.mistral import Mistral
from mlcspec.loaders.families.qwen import Qwen2, Qwen3
from mlcspec.loaders.families.rope import without_mrope
from mlcspec.loaders.fields import ConfigFields
from mlcspec.loaders.heads.shared import (
    OUTPUT,
    Gemma4Layers,
    finish,
    layer_ids,
    logit_cap,
    take_token_map,
)
from mlcspec.spec.layers import Attention
from mlcspec.spec.model import Decoder, Eagle, ModelSpec

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


def load(config: ConfigFields, tensors: Tensors) -> Checkpoint:
    """EAGLE-1 and EAGLE-2, which have the same weights."""
    root = tensors.prefix_of("fc.weight", "", "model.")
    embedding = f"{root}embed_tokens.weight"
    hidden = config.measured("hidden_size", tensors.matrix_shape(f"{root}fc.weight")[0])
    if embedding in tensors:
        config.measured("vocab_size", tensors.matrix_shape(embedding)[0])
    vocab = config.size("vocab_size")
    fc_bias = bool(config.measured("bias", f"{root}fc.bias" in tensors, default=True))
    config.refuse_variants(
        {
            "skip_prenorm": True,
            "skip_output_norm": True,
            "add_para_norm": False,
            "layernorms": False,
        }
    )
    layers = tensors.count(f"{root}layers.{{}}.")
    decoder = _read_block(config, tensors, f"{root}layers.0.", layers)
    eagle = Eagle(hidden, fc_bias, own_embedding=embedding in tensors, own_output=OUTPUT in tensors)
    spec = ModelSpec("eagle", hidden, vocab, decoder=decoder, eagle=eagle)

    taken = {"fc": tensors.take(f"{root}fc.weight", hidden, 2 * hidden)}
    if fc_bias:
        taken["fc_bias"] = tensors.take(f"{root}fc.bias", hidden)
    family = _family(config, tensors, f"{root}layers.0.")
    for index in range(layers):
        taken |= take_layer(tensors, f"{root}layers.{index}.", spec, index, family)
    return finish(spec, config, tensors, taken, embedding)


def load_eagle3(config: ConfigFields, tensors: Tensors) -> Checkpoint:
    speculators = config.has("transformer_layer_config")
    block = config.section("transformer_layer_config") if speculators else config
    root = tensors.prefix_of("fc.weight", "", "model.")
    layer = tensors.prefix_of("hidden_norm.weight", f"{root}midlayer.", f"{root}layers.0.")
    embedding = f"{root}embed_tokens.weight"

    hidden, fc_inputs = tensors.matrix_shape(f"{root}fc.weight")
    block.measured("hidden_size", hidden)
    for name in ("t2d", embedding):
        if name in tensors and tensors.arrays[name].shape:
            block.measured("vocab_size", tensors.arrays[name].shape[0])
            break
    vocab = block.size("vocab_size")
    if OUTPUT in tensors:
        config.measured("draft_vocab_size", tensors.matrix_shape(OUTPUT)[0], default=vocab)
    outputs = config.size("draft_vocab_size", vocab)
    eagle = _read_eagle3(config, fc_inputs, hidden, tensors, root)
    as_wide = eagle.target_hidden_size == hidden
    eagle = replace(
        eagle,
        own_embedding=as_wide and embedding in tensors,
        borrows_output=OUTPUT not in tensors,
    )
    if tensors.count(f"{root}layers.{{}}.") > 1:
        block.reject("num_hidden_layers", "above 1 is not supported for EAGLE-3")
    family = _family(block, tensors, layer)
    cap = logit_cap(block) if family is Gemma4Layers else None
    decoder = _read_block(block, tensors, layer, layers=1)
    mapped = "d2t" in tensors or outputs != vocab
    if eagle.borrows_output:
        if not as_wide or outputs != vocab or ("d2t" in tensors and tensors.take_ids("d2t").any()):
            raise MlcspecError(
                f"The EAGLE-3 head in {tensors.origin} has no {OUTPUT}, and cannot use its "
                "target's, which has another width or vocabulary. Export it again with its own."
            )
        mapped = False
    spec = ModelSpec(
        "eagle3",
        hidden,
        vocab,
        decoder=decoder,
        eagle=eagle,
        logit_cap=cap,
        draft_vocab_size=outputs if mapped else None,
    )

    if not as_wide and embedding not in tensors:
        raise MlcspecError(
            f"The EAGLE-3 head in {tensors.origin} is {hidden} wide and its target "
            f"{eagle.target_hidden_size}, so it cannot share the target's embedding, but it "
            "has no embed_tokens.weight of its own. Export it again with its embedding."
        )
    taken = {}
    features = eagle.feature_count * eagle.target_hidden_size
    if eagle.norm_before_fc:
        taken["fc_norm"] = tensors.take(f"{root}input_norm.weight", features)
    taken["fc"] = tensors.take(f"{root}fc.weight", hidden, features)
    for name in (f"fc_norm.{index}" for index in range(eagle.feature_count)):
        if eagle.norm_each_feature:
            taken[name] = take_norm(
                tensors, f"{root}{name}.weight", eagle.target_hidden_size, family
            )
    taken["hidden_norm"] = take_norm(tensors, f"{layer}hidden_norm.weight", hidden, family)
    taken |= take_layer(tensors, layer, spec, 0, family)
    taken["final_norm"] = take_norm(tensors, f"{root}norm.weight", hidden, family)
    taken |= take_token_map(tensors, spec)
    return finish(spec, config, tensors, taken, embedding)


def _read_eagle3(
    config: ConfigFields, fc_inputs: int, hidden: int, tensors: Tensors, root: str
) -> Eagle:
    options = config.section("eagle_config")
    options.refuse_variants({"use_aux_hidden_state": True})
    config.refuse_variants({"parallel_drafting": False})
    speculators = config.has("transformer_layer_config")
    norms_each = config.flag("fc_norm") or f"{root}fc_norm.0.weight" in tensors
    # One key, two meanings. In speculators and since fc_norm: feed back the normed state. In
    # SpecForge's earlier heads: norm it at all.
    if not (may_feed_back := speculators or norms_each):
        config.refuse_variants({"norm_output": True})

    feature_layers = None
    if options.has(_LAYER_IDS):  # SpecForge counts layer outputs
        feature_layers = tuple(index + 1 for index in layer_ids(options, _LAYER_IDS))
    elif config.has(_LAYER_IDS):
        feature_layers = layer_ids(config, _LAYER_IDS)
        if not speculators:
            config.notes.append(
                f"Reading {_LAYER_IDS} as layer inputs. If they count layer outputs, as "
                "SpecForge's do, move the key under eagle_config."
            )
    elif config.has("target_layer_ids"):  # DeepSpec counts layer outputs too
        feature_layers = tuple(index + 1 for index in layer_ids(config, "target_layer_ids"))
    count = len(feature_layers) if feature_layers else 3
    if fc_inputs % count:
        config.reject(
            _LAYER_IDS, f"gives {count} layers, which do not divide fc's {fc_inputs} inputs"
        )
    return Eagle(
        target_hidden_size=config.measured("target_hidden_size", fc_inputs // count, hidden),
        feature_layers=feature_layers,
        norm_before_fc=config.flag("norm_before_fc") or f"{root}input_norm.weight" in tensors,
        norm_each_feature=norms_each,
        norm_before_residual=config.flag("norm_before_residual"),
        feed_back_normed=may_feed_back and config.flag("norm_output"),
    )


class _Llama(Llama):
    """Unlike a whole Llama, a head is trained with the window that its layer_types give it."""

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), window=self.window(index, usually=False))


def _family(config: ConfigFields, tensors: Tensors, layer: str) -> type[Llama]:
    if f"{layer}pre_feedforward_layernorm.weight" in tensors:
        return Gemma4Layers if f"{layer}layer_scalar" in tensors else Gemma2
    # A head's model_type is often just its target's: the Mixtral head is a dense Llama layer.
    with_windows = {family.model_type: family for family in (Mistral, Qwen2, Qwen3)}
    return with_windows.get(config.text("model_type") or "", _Llama)


def _read_block(config: ConfigFields, tensors: Tensors, layer: str, layers: int) -> Decoder:
    """The head's own settings: its RoPE and epsilon often differ from its target's."""
    attention, family = f"{layer}self_attn.", _family(config, tensors, layer)
    if f"{attention}qkv_proj.weight" not in tensors:  # MLC-LLM's joined tensors tell less
        config.measured("intermediate_size", tensors.matrix_shape(f"{layer}mlp.up_proj.weight")[0])
        if family is not Gemma4Layers:  # whose full layers have keys of their own for these
            _measure_heads(config, tensors, attention)
    config.measured("num_hidden_layers", layers)

    stated = family(without_mrope(config)).decoder()
    config.check()
    as_found = partial(
        replace,
        qkv_bias=any(f"{attention}{name}_proj.bias" in tensors for name in ("q", "k", "v", "qkv")),
        out_bias=f"{attention}o_proj.bias" in tensors,
        qk_norm=f"{attention}q_norm.weight" in tensors,
    )
    found = (replace(each, mixer=as_found(each.mixer)) for each in stated.layers)
    return replace(stated, layers=tuple(found))


def _measure_heads(config: ConfigFields, tensors: Tensors, attention: str) -> None:
    """Given the number of heads, which no tensor shows, the other two sizes follow."""
    queries, keys = (tensors.matrix_shape(f"{attention}{x}_proj.weight")[0] for x in "qk")
    probe = replace(config, problems=[])  # the family reports what is wrong with these
    hidden, heads = probe.size("hidden_size"), probe.size("num_attention_heads")
    if probe.problems:
        return
    if queries % heads or keys % (queries // heads):
        config.reject(
            "num_attention_heads", f"({heads}) does not fit {queries} query and {keys} key outputs"
        )
        return
    head_dim = config.measured("head_dim", queries // heads, default=hidden // heads)
    config.measured("num_key_value_heads", keys // head_dim, default=heads)
