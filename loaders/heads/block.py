"""Block drafts: DFlash, DFlash 2 and DSpark, in their authors' layouts and in speculators'.

The tensors say which parts a draft has. Only its config says what its rows see and guess.
"""

from dataclasses import replace
from itertools import product

from mlcspec.loaders.checkpoint import Checkpoint, Tensors
from mlcspec.loaders.families.decoder import Taken, take_layer
from mlcspec.loaders.families.llama import Llama
from mlcspec.loaders.families.qwen import Qwen3
from mlcspec.loaders.fields import ConfigFields
from mlcspec.loaders.heads.shared import (
    OUTPUT,
    Gemma4Layers,
    finish,
    layer_ids,
    logit_cap,
    take_token_map,
)
from mlcspec.spec.block_draft import BlockDraft, Confidence, Transition
from mlcspec.spec.layers import Attention, Convolution, Layer, Rope
from mlcspec.spec.limits import LARGEST_SIZE
from mlcspec.spec.model import ModelSpec

_EMBEDDING, _MASK = "embed_tokens.weight", "mask_embedding"
_MARKOV, _SELECTOR = "markov_head.markov_w", "candidate_selector."
_CONFIDENCE = "confidence_head.proj."
_SLIDING = "sliding_attention"


class _QwenLayers(Qwen3):
    """`sliding_window` and `layer_types` have been settled by `_settle_windows`."""

    unread = (*Qwen3.unread, "is_causal", "use_sliding_window", "partial_rotary_factor")

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), window=self.window(index, usually=False))

    def rope(self, index: int) -> Rope | None:
        """Whole heads turn at one base, whatever was copied from the target's config."""
        stated = self.config.section("rope_parameters")
        own = (stated.section(_SLIDING) if stated.has(_SLIDING) else stated).values
        own.pop("partial_rotary_factor", None)
        config = replace(self.config, values=self.config.values | {"rope_parameters": own})
        return Llama(config).rope(index)


def load(config: ConfigFields, tensors: Tensors) -> Checkpoint:
    root = tensors.prefix_of("hidden_norm.weight", "", "model.")
    is_gemma = f"{root}layers.0.pre_feedforward_layernorm.weight" in tensors
    family = Gemma4Layers if is_gemma else _QwenLayers
    spec = _read_spec(config, tensors, root, family)
    assert spec.block
    hidden, features = spec.hidden_size, len(spec.block.feature_layers) * spec.hidden_size
    taken = {
        "fc": tensors.take(f"{root}fc.weight", hidden, features),
        "hidden_norm": tensors.take(f"{root}hidden_norm.weight", hidden),
        "final_norm": tensors.take(f"{root}norm.weight", hidden),
    }
    if spec.block.own_mask:
        taken[_MASK] = tensors.take(_MASK, hidden)
    for index in range(len(spec.layers)):
        taken |= take_layer(tensors, f"{root}layers.{index}.", spec, index, family)
    taken |= _take_convolutions(tensors, root, spec)
    taken |= _take_transition(tensors, root, spec) | _take_confidence(tensors, root, spec)
    taken |= take_token_map(tensors, spec)
    return finish(spec, config, tensors, taken, root + _EMBEDDING)


def _read_spec(config: ConfigFields, tensors: Tensors, root: str, family: type[Llama]) -> ModelSpec:
    speculators = config.has("transformer_layer_config")
    layers = config.section("transformer_layer_config") if speculators else config
    own = replace(config, values=config.values | config.section("dflash_config").values)
    own.refuse_variants({"is_neox_style": True, "use_aux_hidden_state": True})
    if own.number("attention_value_scale", 1.0) != 1:
        own.reject("attention_value_scale", "other than 1 is not supported")
    hidden, fc_inputs = tensors.matrix_shape(f"{root}fc.weight")
    layers.measured("hidden_size", hidden)
    count = layers.measured("num_hidden_layers", tensors.count(f"{root}layers.{{}}."))
    vocab = layers.size("vocab_size")
    outputs = tensors.matrix_shape(OUTPUT)[0] if OUTPUT in tensors else vocab
    if speculators and own.size("draft_vocab_size", outputs) != outputs:
        own.reject("draft_vocab_size", f"needs an {OUTPUT} with that many rows")

    block = _read_speculators(own) if speculators else _read_authors(own, tensors, root, count)
    if not config.problems and fc_inputs != len(block.feature_layers) * hidden:
        key = "aux_hidden_state_layer_ids" if speculators else "target_layer_ids"
        own.reject(key, f"must name a layer for each {hidden} of fc's {fc_inputs} inputs")
    if not config.problems and block.mask_token >= vocab:
        own.reject("mask_token_id", f"({block.mask_token}) must be below vocab_size ({vocab})")
    transition = _read_transition(own, tensors, root, outputs == vocab)
    block = replace(
        block,
        window=_settle_windows(own, layers, count, block.size, speculators),
        own_embedding=root + _EMBEDDING in tensors,
        own_mask=_MASK in tensors,
        own_output=OUTPUT in tensors,
        transition=transition,
        confidence=_read_confidence(tensors, root, hidden, transition),
    )

    decoder = family(layers).decoder()
    found = tuple(_as_found(each, own, tensors, root, hidden) for each in decoder.layers)
    scale = hidden**0.5 if family is Gemma4Layers else 1.0
    spec = ModelSpec(
        "dflash",
        hidden,
        vocab,
        decoder=replace(decoder, layers=found),
        block=block,
        embedding_scale=scale * own.number("input_embedding_scale", 1.0),
        logit_scale=own.number("output_multiplier", 1.0),
        logit_cap=logit_cap(own),
        draft_vocab_size=outputs if outputs != vocab else None,
    )
    config.check()
    return spec


def _read_authors(config: ConfigFields, tensors: Tensors, root: str, layers: int) -> BlockDraft:
    """As z-lab, DeepSpec and SpecForge save it. DSpark is shifted even without a Markov head."""
    if config.has("target_layer_ids"):
        outputs = layer_ids(config, "target_layer_ids", least=-1)
    elif (count := config.size("num_target_layers", least=4)) and layers == 1:
        outputs = (count // 2,)
    else:
        outputs = tuple(round(1 + i * (count - 4) / (layers - 1)) for i in range(layers))
    is_dspark = (
        f"{root}{_MARKOV}1.weight" in tensors
        or config.has("markov_rank")
        or config.text("projector_type") == "dspark"  # SpecForge's, whose Markov head is optional
    )
    causal = next((config.flag(key) for key in ("is_causal", "causal") if config.has(key)), None)
    slides = _SLIDING in str(config.values.get("layer_types"))  # and not by use_swa alone
    return BlockDraft(
        size=max(config.size("block_size", 16, least=2), 2),
        mask_token=config.size("mask_token_id", least=0),
        feature_layers=tuple(index + 1 for index in outputs),
        shifted=config.flag("sample_from_anchor", is_dspark),
        causal=bool(causal),
        causal_in_window=slides if causal is None else causal,
        scaled_like_target=not is_dspark or root + _EMBEDDING not in tensors,
    )


def _read_speculators(config: ConfigFields) -> BlockDraft:
    kind = config.choice("speculators_model_type", ("dflash", "dflash2", "dspark"), "dflash")
    return BlockDraft(
        size=max(config.size("block_size", 8, least=2), 2),
        mask_token=config.size("mask_token_id", least=0),
        feature_layers=layer_ids(config, "aux_hidden_state_layer_ids"),
        shifted=config.flag("sample_from_anchor", kind == "dspark"),
        causal_in_window=not config.flag("sliding_window_non_causal", kind == "dflash2"),
        window_from_anchor=True,
    )


def _settle_windows(
    own: ConfigFields, layers: ConfigFields, count: int, size: int, speculators: bool
) -> int:
    """Returns the window, and leaves in `layers` the most keys that a row then sees."""
    types = layers.choices("layer_types", ("full_attention", _SLIDING), count)
    by_swa = own.flag("use_swa")
    if _SLIDING not in types:
        types = [_SLIDING if by_swa else "full_attention"] * count
    layers.values["layer_types"] = types
    # A Qwen config drops its window unless it says to use it.
    is_qwen = (layers.text("model_type") or "qwen3").startswith("qwen")
    counts = by_swa or layers.flag("use_sliding_window", not is_qwen)
    window = 0
    if own.has("swa_window_size"):
        window = own.size("swa_window_size")
    elif counts and layers.has("sliding_window"):
        window = layers.size("sliding_window")
    if _SLIDING not in types or (speculators and not window):
        layers.values["layer_types"] = ["full_attention"] * count
        return 0
    window = min(window or LARGEST_SIZE, LARGEST_SIZE - size)  # without one, they stay causal
    layers.values["sliding_window"] = window + size
    return window


def _as_found(
    layer: Layer, config: ConfigFields, tensors: Tensors, root: str, hidden: int
) -> Layer:
    """With the parts that the first layer's tensors show."""
    at, convolution = f"{root}layers.0.", None
    if f"{at}attention_conv.base_kernel" in tensors:
        taps, group = config.size("conv_kernel_size", 2), config.size("conv_group_size", 16)
        if hidden % group:
            config.reject("conv_group_size", f"({group}) must divide hidden_size ({hidden})")
        if layer.out_norms:
            config.reject("conv_kernel_size", "is not supported in Gemma's layers")
        else:
            convolution = Convolution(taps, group)
    assert isinstance(layer.mixer, Attention)
    mixer = replace(
        layer.mixer,
        qkv_bias=f"{at}self_attn.q_proj.bias" in tensors,
        out_bias=f"{at}self_attn.o_proj.bias" in tensors,
    )
    return replace(layer, mixer=mixer, convolution=convolution)


def _read_transition(
    config: ConfigFields, tensors: Tensors, root: str, scores_all: bool
) -> Transition | None:
    if (markov := f"{root}{_MARKOV}1.weight") in tensors:
        config.choice("markov_head_type", ("vanilla",), "vanilla")
        return Transition(tensors.matrix_shape(markov)[1])
    if (projection := f"{root}{_SELECTOR}hidden_projection.weight") not in tensors:
        return None
    if not scores_all:
        config.reject("draft_vocab_size", "below vocab_size is not supported with a selector")
    return Transition(tensors.matrix_shape(projection)[0], config.size("selector_top_k", 16))


def _read_confidence(
    tensors: Tensors, root: str, hidden: int, transition: Transition | None
) -> Confidence:
    if (name := f"{root}{_CONFIDENCE}weight") not in tensors:
        return "none"
    return "state and token" if transition and tensors.matrix_shape(name)[1] > hidden else "state"


def _take_convolutions(tensors: Tensors, root: str, spec: ModelSpec) -> Taken:
    taken: Taken = {}
    listing, hidden = spec.tensors(), spec.hidden_size
    for (index, layer), branch in product(enumerate(spec.layers), ("attention", "mlp")):
        if layer.convolution:
            at, shape = f"layers.{index}.{branch}_conv", (2, layer.convolution.taps, hidden)
            base = tensors.take(f"{root}{at}.base_kernel", *shape)
            taken[f"{at}_base"] = base.changed(lambda weights: weights.ravel())
            taken[at] = tensors.take(f"{root}{at}.kernel_projection.weight", *listing[at].shape)
    return taken


def _take_transition(tensors: Tensors, root: str, spec: ModelSpec) -> Taken:
    assert spec.block
    if not (transition := spec.block.transition):
        return {}
    published = {"predecessor_embedding": f"{_MARKOV}1", "successors": f"{_MARKOV}2"}
    if transition.candidates:
        published = {
            "predecessor_embedding": f"{_SELECTOR}predecessor_codebook",
            "successors": f"{_SELECTOR}successor_codebook",
            "selector": f"{_SELECTOR}hidden_projection",
        }
    listing = spec.tensors()
    return {
        name: tensors.take(root + at + ".weight" * (root + at not in tensors), *listing[name].shape)
        for name, at in published.items()
    }


def _take_confidence(tensors: Tensors, root: str, spec: ModelSpec) -> Taken:
    """One published row reads the state, and then any predecessor's embedding."""
    if "confidence" not in (listing := spec.tensors()):
        return {}
    hidden, after = spec.hidden_size, listing.get("predecessor_confidence")
    whole = tensors.take(f"{root}{_CONFIDENCE}weight", 1, hidden + (after.shape[1] if after else 0))
    taken = {
        "confidence": whole.changed(lambda row: row[:, :hidden]),
        "confidence_bias": tensors.take(f"{root}{_CONFIDENCE}bias", 1),
    }
    if after:
        taken["predecessor_confidence"] = whole.changed(lambda row: row[:, hidden:])
    return taken
