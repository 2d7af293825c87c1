"""The decoder block: its settings in each family's config, and its tensors' published names."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from mlcspec.loaders.checkpoint import Tensor, Tensors
from mlcspec.loaders.fields import Fields
from mlcspec.loaders.rope import read_rope
from mlcspec.loaders.spec import Attention, Decoder, Layer, Mlp, ModelSpec


@dataclass(frozen=True)
class Family:
    """What a model_type implies without the config saying so."""

    qkv_bias: bool = False
    qk_norm: bool = False
    gemma: bool = False  # norms by 1 + weight, also after attention and MLP; scaled embeddings
    windowed_layers: Literal["none", "all", "even", "upper"] = "none"
    defaults: dict[str, Any] = field(default_factory=dict)  # for absent keys; null switches off


_WINDOW = {"sliding_window": 4096}
FAMILIES = {
    "llama": Family(),
    "mistral": Family(windowed_layers="all", defaults=_WINDOW),
    "qwen2": Family(qkv_bias=True, windowed_layers="upper", defaults=_WINDOW),
    "qwen3": Family(qk_norm=True, windowed_layers="upper", defaults=_WINDOW),
    "gemma2": Family(
        gemma=True,
        windowed_layers="even",
        defaults={**_WINDOW, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    ),
}


def read_decoder(config: Fields, family: Family) -> Decoder:
    """Raises for all that is wrong with the config so far, so read it last."""
    config = replace(config, values=family.defaults | config.values)
    layers, intermediate = config.size("num_hidden_layers"), config.size("intermediate_size")
    heads, kv_heads, head_dim = _read_heads(config)
    eps, rope = config.number("rms_norm_eps"), read_rope(config)
    windows, biased = _read_windows(config, family, layers), config.flag("attention_bias")
    config.refuse_variants({"mlp_bias": False, "use_bidirectional_attention": False})
    activations = ("silu", "swish", "gelu_pytorch_tanh", "gelu_new")
    score_scale = score_cap = None
    if family.gemma:
        activation = config.choice("hidden_activation", activations, "gelu_pytorch_tanh")
        score_scale = config.number("query_pre_attn_scalar", 256) ** -0.5
        if config.has("attn_logit_softcapping"):
            score_cap = config.number("attn_logit_softcapping")
    else:
        activation = config.choice("hidden_act", activations, "silu")
    config.check()
    attention = Attention(
        heads,
        kv_heads,
        head_dim,
        rope,
        qkv_bias=family.qkv_bias or biased,
        out_bias=biased and not family.qkv_bias,
        qk_norm=family.qk_norm,
        score_scale=score_scale,
        score_cap=score_cap,
    )
    mlp = Mlp(intermediate, "gelu_tanh" if activation.startswith("gelu") else "silu")
    mixers = (replace(attention, window=window) for window in windows or [0] * layers)
    return Decoder(tuple(Layer(mixer, mlp, family.gemma) for mixer in mixers), eps)


def _read_heads(config: Fields) -> tuple[int, int, int]:
    known_problems = len(config.problems)
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    if len(config.problems) > known_problems:  # stand-ins would only add false complaints
        return heads, kv_heads, config.size("head_dim", 2)
    if heads % kv_heads:
        config.reject("num_key_value_heads", f"({kv_heads}) must divide the {heads} heads")
    if hidden % heads and not config.has("head_dim"):
        config.reject("num_attention_heads", f"({heads}) must divide hidden_size ({hidden})")
        return heads, kv_heads, 2
    known_problems = len(config.problems)
    head_dim = config.size("head_dim", hidden // heads)
    if head_dim % 2 and len(config.problems) == known_problems:
        config.reject("head_dim", f"must be even, not {head_dim}")
    return heads, kv_heads, head_dim


def _read_windows(config: Fields, family: Family, layers: int) -> tuple[int, ...]:
    rule = family.windowed_layers
    if rule == "none" or not config.has("sliding_window"):
        return ()
    if rule == "upper" and not config.flag("use_sliding_window"):
        return ()
    window = config.size("sliding_window")
    first = config.size("max_window_layers", 28, least=0) if rule == "upper" else 0
    windowed = [index >= first and not (rule == "even" and index % 2) for index in range(layers)]
    if config.has("layer_types"):
        types, known = config.values["layer_types"], ("full_attention", "sliding_attention")
        if isinstance(types, list) and len(types) >= layers and all(t in known for t in types):
            windowed = [kind == "sliding_attention" for kind in types[:layers]]
        else:
            config.reject("layer_types", f"must give {' or '.join(known)} for each layer")
    return tuple(window * each for each in windowed) if any(windowed) else ()


def take_norm(tensors: Tensors, name: str, size: int, block: Decoder) -> Tensor:
    weight = tensors.take(name, size)
    from_one = block.layers[0].out_norms  # as in Gemma 2
    return Tensor((1 + weight.floats(),), name) if from_one and weight.parts else weight


def take_layer(tensors: Tensors, prefix: str, spec: ModelSpec, index: int) -> dict[str, Tensor]:
    """The tensors that `spec` lists for one layer, whose published names start with `prefix`."""
    block = spec.decoder
    assert block
    attention, out_norms = block.layers[index].mixer, block.layers[index].out_norms
    queries, keys = (n * attention.head_dim for n in (attention.heads, attention.kv_heads))
    qkv = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
    gate_up = dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), block.layers[index].feed.size)
    if f"{prefix}self_attn.qkv_proj.weight" in tensors:  # MLC-LLM has joined them already
        qkv = {"self_attn.qkv_proj": sum(qkv.values())}
        gate_up = {"mlp.gate_up_proj": sum(gate_up.values())}
    joined = {"qkv": qkv, "gate_up": gate_up}
    single = {"attention_out": "self_attn.o_proj", "down": "mlp.down_proj"}
    norms = {
        "attention_norm": "input_layernorm",
        "q_norm": "self_attn.q_norm",
        "k_norm": "self_attn.k_norm",
        "attention_out_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm" if out_norms else "post_attention_layernorm",
        "down_norm": "post_feedforward_layernorm",
    }

    layer = {}
    for name, tensor in spec.tensors().items():
        if not name.startswith(f"layers.{index}."):
            continue
        part = name.rpartition(".")[2]
        rows, *columns = tensor.shape
        if part in norms:
            layer[name] = take_norm(tensors, f"{prefix}{norms[part]}.weight", rows, block)
            continue
        linear, suffix = part.removesuffix("_bias"), "weight" if columns else "bias"
        pieces = joined.get(linear) or {single[linear]: rows}
        taken = [tensors.take(f"{prefix}{at}.{suffix}", n, *columns) for at, n in pieces.items()]
        parts = tuple(array for piece in taken for array in piece.parts)
        layer[name] = Tensor(parts, " or ".join(piece.label for piece in taken))

    heads = attention.heads + attention.kv_heads
    for part, turned in (("qkv", heads), ("qkv_bias", heads), ("q_norm", 1), ("k_norm", 1)):
        if (name := f"layers.{index}.{part}") in layer:
            layer[name] = _pair_up(layer[name], attention, turned)
    return layer


def _pair_up(tensor: Tensor, attention: Attention, heads: int) -> Tensor:
    """Reorder the first `heads` heads so that the values that turn together are half a head apart.

    A partly rotated head is published with those values first. No score changes, since q and k
    are reordered alike.
    """
    dim, half = attention.head_dim, attention.head_dim // 2
    pairs = attention.rope.pairs if attention.rope else None
    if pairs is None or pairs == half:
        return tensor
    runs = (0, pairs), (2 * pairs, half + pairs), (pairs, 2 * pairs), (half + pairs, dim)
    spans = [
        (head * dim + start, head * dim + stop) for head in range(heads) for start, stop in runs
    ]
    spans.append((heads * dim, sum(part.shape[0] for part in tensor.parts)))
    return replace(tensor, parts=tuple(part for span in spans for part in tensor.rows(*span)))
