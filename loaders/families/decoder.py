"""A decoder layer's tensors, under their published names."""

from collections.abc import Iterator
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from mlcspec.loaders.arrays import LazyArray
from mlcspec.loaders.checkpoint import Tensor, Tensors, stacked
from mlcspec.loaders.families.gpt_oss import take_stack
from mlcspec.loaders.families.llama import Llama
from mlcspec.spec.layers import Attention, DeltaNet, Experts, Layer, Mlp, whole_tiles
from mlcspec.spec.model import ModelSpec

Taken = dict[str, Tensor]

_NORMS = {
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "mlp_out_norm": "post_feedforward_layernorm_1",
    "experts_norm": "pre_feedforward_layernorm_2",
    "experts_out_norm": "post_feedforward_layernorm_2",
    "token_out_norm": "post_per_layer_input_norm",
}
_WITH_OUT_NORMS = {
    "attention_out_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "down_norm": "post_feedforward_layernorm",
}


def take_norm(tensors: Tensors, name: str, size: int, family: type[Llama]) -> Tensor:
    weight = tensors.take(name, size)
    return weight.changed(lambda stored: 1 + stored) if family.norms_from_one else weight


def take_layer(
    tensors: Tensors, prefix: str, spec: ModelSpec, index: int, family: type[Llama]
) -> Taken:
    """The tensors that `spec` lists for one layer, whose published names start with `prefix`.

    Those of its token's own embedding are published apart from the layers, and are left out.
    """
    at = f"layers.{index}."
    shapes = {n.removeprefix(at): t.shape for n, t in spec.tensors().items() if n.startswith(at)}
    taken = _LayerReader(tensors, prefix, shapes, family).layer(spec.layers[index])
    return {at + name: tensor for name, tensor in taken.items()}


class _LayerReader:
    def __init__(
        self, tensors: Tensors, prefix: str, shapes: dict[str, tuple[int, ...]], family: type[Llama]
    ) -> None:
        self._tensors, self._prefix, self._shapes, self._family = tensors, prefix, shapes, family
        self._hidden = shapes["mlp_norm"][0]

    def layer(self, layer: Layer) -> Taken:
        mixer, feed, hidden = layer.mixer, layer.feed, self._hidden
        taken = self._attention(mixer) if isinstance(mixer, Attention) else self._delta_net(mixer)
        if isinstance(feed, Mlp):
            taken |= self._mlp(feed)
        else:
            taken |= self._gpt_oss_experts(feed) if feed.biased else self._qwen_experts(feed)
        taken |= self._norms(_NORMS | (_WITH_OUT_NORMS if layer.out_norms else {}))
        if layer.experts:
            taken |= self._gemma_experts(layer.experts)
        if size := layer.token_size:
            taken["token_gate"] = self._take("per_layer_input_gate.weight", size, hidden)
            taken["token_out"] = self._take("per_layer_projection.weight", hidden, size)
        if layer.scaled:
            taken["scale"] = self._take("layer_scalar", 1).changed(lambda one: one.repeat(hidden))
        return taken

    def _attention(self, attention: Attention) -> Taken:
        queries, keys = (n * attention.head_dim for n in (attention.heads, attention.kv_heads))
        rows = {"q": queries * (1 + attention.gated), "k": keys, "v": keys}
        qkv = {f"self_attn.{name}_proj": rows[name] for name in attention.projected}
        if self._has("self_attn.qkv_proj.weight"):  # Phi and MLC-LLM join them already
            qkv = {"self_attn.qkv_proj": sum(qkv.values())}
        taken = self._linear("qkv", qkv)
        if attention.gated:
            taken = {name: _gates_last(tensor, attention) for name, tensor in taken.items()}
        turned = attention.heads + attention.kv_heads * attention.has_keys
        taken = {name: _pair_up(tensor, attention, turned) for name, tensor in taken.items()}
        norms = self._norms({name: f"self_attn.{name}" for name in ("q_norm", "k_norm")})
        taken |= {name: _pair_up(norm, attention, 1) for name, norm in norms.items()}
        if attention.sinks:
            taken["sinks"] = self._take("self_attn.sinks", attention.heads)
        if not attention.has_keys:  # some checkpoints keep them all the same
            self._tensors.ignore(rf"{self._prefix}self_attn\.[kv]_(proj|norm)\.\w+")
        return taken | self._linear("attention_out", {"self_attn.o_proj": self._hidden})

    def _delta_net(self, net: DeltaNet) -> Taken:
        at, heads = "linear_attn.", net.value_heads
        qkvz, gates = self._delta_net_inputs(net)
        dims = [net.key_dim] * 2 * net.key_heads + [net.value_dim] * heads
        taps = self._tensors.take_as(
            f"{self._prefix}{at}conv1d.weight", (net.channels, 1, net.taps), net.taps
        )
        # Never from one. The kernels' mean is over a padded head: see also compiler/blocks.py.
        norm = self._take(f"{at}norm.weight", net.value_dim)
        share = net.value_dim / net.stored.value_dim
        return {
            "qkv": _pad_heads(qkvz, dims + [net.value_dim] * heads),
            "state_gates": gates,
            "convolution": _pad_heads(taps, dims).changed(lambda by_channel: by_channel.T.ravel()),
            "decay": self._take(f"{at}A_log", heads).changed(lambda logs: -np.exp(logs)),
            "decay_bias": self._take(f"{at}dt_bias", heads),
            "state_norm": norm.changed(lambda weight: weight * share**0.5),
            **self._linear("attention_out", {f"{at}out_proj": self._hidden}),
        }

    def _delta_net_inputs(self, net: DeltaNet) -> tuple[Tensor, Tensor]:
        """All of q, k, v and z in turn, and all of a and b. Qwen3-Next groups them by key head."""
        each = net.value_heads // net.key_heads

        def matrix(name: str, rows: int) -> Tensor:
            return self._take(f"linear_attn.in_proj_{name}.weight", rows, self._hidden)

        def ungrouped(name: str, *sizes: int) -> list[Tensor]:
            grouped, step = matrix(name, net.key_heads * sum(sizes)), sum(sizes)
            starts = range(0, net.key_heads * step, step)
            pieces = pairwise([0, *accumulate(sizes)])
            return [grouped.spans((at + low, at + high) for at in starts) for low, high in pieces]

        if self._has("linear_attn.in_proj_qkvz.weight"):
            qkvz = ungrouped("qkvz", *[net.key_dim] * 2, *[each * net.value_dim] * 2)
        else:
            qkvz = [matrix("qkv", net.channels), matrix("z", net.value_width)]
        if self._has("linear_attn.in_proj_ba.weight"):
            return stacked(qkvz), stacked(ungrouped("ba", each, each)[::-1])
        return stacked(qkvz), stacked([matrix(name, net.value_heads) for name in "ab"])

    def _mlp(self, mlp: Mlp) -> Taken:
        gate_up = dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), mlp.size)
        if self._has("self_attn.qkv_proj.weight"):
            gate_up = {"mlp.gate_up_proj": 2 * mlp.size}
        down = {"mlp.down_proj": self._hidden}
        return self._linear("gate_up", gate_up) | self._linear("down", down)

    def _qwen_experts(self, experts: Experts) -> Taken:
        router, stack = {"mlp.gate": experts.count}, [*self._stack("mlp.experts.", experts)]
        if experts.shared:
            router["mlp.shared_expert_gate"] = 1
            stack.append(_cut_up(*self._expert("mlp.shared_expert.", experts.shared_size), experts))
        return self._linear("router", router) | _joined(stack)

    def _gpt_oss_experts(self, experts: Experts) -> Taken:
        """A GGUF file gives them one by one."""
        taken, at = self._linear("router", {"mlp.router": experts.count}), "mlp.experts."
        for name, outputs in (("gate_up", experts.size), ("down", self._hidden)):
            halves, inputs = name.split("_"), self._shapes[f"experts_{name}"][1]
            if self._has(f"{at}0.down_proj.weight"):
                each = (f"{at}{i}.{half}_proj" for i in range(experts.count) for half in halves)
                taken |= self._linear(f"experts_{name}", dict.fromkeys(each, outputs))
            else:
                shape = experts.count, len(halves) * outputs, inputs, len(halves)
                stack = take_stack(self._tensors, f"{self._prefix}{at}{name}_proj", *shape)
                taken[f"experts_{name}"], taken[f"experts_{name}_bias"] = stack
        return taken

    def _gemma_experts(self, experts: Experts) -> Taken:
        norm = self._take("router.scale", self._hidden)
        return {
            "router_norm": norm.changed(lambda scale: scale * self._hidden**-0.5),
            **self._linear("router", {"router.proj": experts.count}),
            "experts_scales": self._take("router.per_expert_scale", experts.count),
            **_joined([*self._stack("experts.", experts)]),
        }

    def _stack(self, at: str, experts: Experts) -> Iterator[tuple[Tensor, Tensor]]:
        """They are published one by one, or in two tensors of three axes."""
        count, size, hidden = experts.count, experts.size, self._hidden
        if not self._has(f"{at}gate_up_proj"):
            yield from (self._expert(f"{at}{index}.", size) for index in range(count))
            return
        take, at = self._tensors.take_as, self._prefix + at
        yield (
            take(f"{at}gate_up_proj", (count, 2 * size, hidden), hidden),
            take(f"{at}down_proj", (count, hidden, size), size),
        )

    def _expert(self, at: str, size: int) -> tuple[Tensor, Tensor]:
        halves = [self._take(f"{at}{n}_proj.weight", size, self._hidden) for n in ("gate", "up")]
        return stacked(halves), self._take(f"{at}down_proj.weight", self._hidden, size)

    def _linear(self, name: str, rows: dict[str, int]) -> Taken:
        """A matrix from its published pieces, and any bias."""
        inputs = self._shapes[name][1]
        taken = {name: stacked([self._take(f"{at}.weight", n, inputs) for at, n in rows.items()])}
        if f"{name}_bias" in self._shapes:
            taken[f"{name}_bias"] = stacked([self._take(f"{at}.bias", n) for at, n in rows.items()])
        return taken

    def _norms(self, published: dict[str, str]) -> Taken:
        return {
            name: take_norm(self._tensors, f"{self._prefix}{at}.weight", shape[0], self._family)
            for name, at in published.items()
            if (shape := self._shapes.get(name))
        }

    def _take(self, name: str, *shape: int) -> Tensor:
        return self._tensors.take(self._prefix + name, *shape)

    def _has(self, name: str) -> bool:
        return self._prefix + name in self._tensors


def _joined(experts: list[tuple[Tensor, Tensor]]) -> Taken:
    gate_up, down = map(stacked, zip(*experts, strict=True))
    return {"experts_gate_up": gate_up, "experts_down": down}


def _cut_up(gate_up: Tensor, down: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
    """The shared expert, as a stack of the others' size."""
    count, size = experts.shared, experts.size
    margin = ((0, 0), (0, count * size - experts.shared_size), (0, 0))

    def pieces(matrices: NDArray[np.float32]) -> NDArray[np.float32]:
        """[matrices, shared_size, hidden] -> [count, matrices, size, hidden]"""
        return np.pad(matrices, margin).reshape(len(matrices), count, size, -1).swapaxes(0, 1)

    if experts.shared_size == size or len(gate_up.parts) < 2:  # `check` will name what is missing
        return gate_up, down
    return (
        gate_up.changed(
            lambda both: pieces(np.stack(np.split(both, 2))).reshape(2 * count * size, -1)
        ),
        down.changed(lambda whole: pieces(whole.T[None]).mT.reshape(-1, size)),
    )


def _pad_heads(tensor: Tensor, dims: list[int]) -> Tensor:
    """Its rows are heads of these sizes."""
    if not tensor.parts or all(dim == whole_tiles(dim) for dim in dims):
        return tensor
    parts: list[LazyArray] = []
    for dim, end in zip(dims, accumulate(dims), strict=True):
        zeros = np.zeros((whole_tiles(dim) - dim, tensor.parts[0].shape[1]), np.float32)
        parts += [*tensor.rows(end - dim, end), zeros]
    return Tensor(tuple(part for part in parts if part.shape[0]), tensor.label)


def _gates_last(qkv: Tensor, attention: Attention) -> Tensor:
    """As published, each head's gate follows its query."""
    dim, end = attention.head_dim, 2 * attention.heads * attention.head_dim
    queries, gates = ([(at, at + dim) for at in range(first, end, 2 * dim)] for first in (0, dim))
    return qkv.spans([*queries, (end, 2**62), *gates])


def _pair_up(tensor: Tensor, attention: Attention, heads: int) -> Tensor:
    """Reorder the first `heads` heads so that the values that turn together are half a head apart.

    A partly rotated head is published with those values first. No score changes, since q and k
    are reordered alike.
    """
    rope, dim, half = attention.rope, attention.head_dim, attention.head_dim // 2
    if not rope or (pairs := rope.pairs or half) == half or rope.scaling == "proportional":
        return tensor
    runs = (0, pairs), (2 * pairs, half + pairs), (pairs, 2 * pairs), (half + pairs, dim)
    spans = [
        (head * dim + start, head * dim + stop) for head in range(heads) for start, stop in runs
    ]
    return tensor.spans([*spans, (heads * dim, 2**62)])
