"""A decoder layer's tensors, under their published names."""

from dataclasses import replace

from mlcspec.loaders.checkpoint import Tensor, Tensors
from mlcspec.loaders.llama import Llama
from mlcspec.loaders.spec import Attention, ModelSpec


def take_norm(tensors: Tensors, name: str, size: int, family: type[Llama]) -> Tensor:
    weight = tensors.take(name, size)
    return (
        Tensor((1 + weight.floats(),), name) if family.norms_from_one and weight.parts else weight
    )


def take_layer(
    tensors: Tensors, prefix: str, spec: ModelSpec, index: int, family: type[Llama]
) -> dict[str, Tensor]:
    """The tensors that `spec` lists for one layer, whose published names start with `prefix`."""
    attention, out_norms = spec.layers[index].mixer, spec.layers[index].out_norms
    queries, keys = (n * attention.head_dim for n in (attention.heads, attention.kv_heads))
    qkv = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
    gate_up = dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), spec.layers[index].feed.size)
    if f"{prefix}self_attn.qkv_proj.weight" in tensors:  # Phi and MLC-LLM join them already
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
            layer[name] = take_norm(tensors, f"{prefix}{norms[part]}.weight", rows, family)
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
