"""A decoder layer's settings as data, and the tensors that they imply. See model.py."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Tag

Activation = Literal["silu", "gelu", "gelu_tanh", "clamped_swiglu"]
# gpt-oss's is g * sigmoid(alpha * g) * (u + 1), with g at most the limit and u within it.
SWIGLU_ALPHA, SWIGLU_LIMIT = 1.702, 7.0


@dataclass(frozen=True)
class TensorSpec:
    """A matrix is [outputs, inputs]; a vector scales or shifts one activation; ids are tokens."""

    role: Literal["matrix", "vector", "ids"]
    shape: tuple[int, ...]
    blocks: int = 1  # the last axis joins this many equal activations, each padded on its own
    gated: bool = (
        False  # the rows are a gate matrix, then an up matrix. A vector's blocks alternate
    )
    stack: int = 1  # the rows are this many equal matrices, each padded on its own


Listing = dict[str, TensorSpec | None]  # None: the model lacks it


def whole_tiles(size: int) -> int:
    return -(-size // 32) * 32


def matrix(outputs: int, inputs: int, blocks: int = 1) -> TensorSpec:
    return TensorSpec("matrix", (outputs, inputs), blocks)


def vector(size: int, blocks: int = 1) -> TensorSpec:
    return TensorSpec("vector", (size,), blocks)


@dataclass(frozen=True)
class Rope:
    """Value i of a head turns with value i + head_dim / 2, by an angle that grows with position."""

    theta: float = 10000.0
    scaling: Literal["none", "linear", "llama3", "yarn", "longrope", "proportional"] = "none"
    factor: float = 1.0  # linear, llama3, yarn and proportional
    original_context: int = 0  # llama3, yarn, longrope and query_growth
    low_freq_factor: float = 1.0  # llama3
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0  # yarn
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float = 1.0  # multiplies cos and sin of the pairs that turn
    # longrope divides each frequency by its factor: the short ones until a text outgrows
    # original_context, and from then on the long ones, at all of its positions.
    short_factors: tuple[float, ...] = ()
    long_factors: tuple[float, ...] = ()
    # Only this many turn; None: all. Unless proportional, they turn as if they were the whole head.
    pairs: int | None = None
    query_growth: float = 0.0  # q is multiplied by 1 + this * ln(1 + position // original_context)

    def __post_init__(self) -> None:
        assert self.original_context > 0 or not self.query_growth


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None = Rope()  # None: q and k carry no position
    window: int = 0  # positions that a row sees; 0: all
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    score_scale: float | None = None  # None: head_dim ** -0.5
    score_cap: float | None = None  # c * tanh(score / c)
    gated: bool = False  # qkv ends with a gate for each query, whose sigmoid scales its result
    value_norm: bool = False  # with no weight
    # "qk": its values are the key projection's. "q": it reads the KV of the last layer that has
    # some and, like itself, has a window or has none.
    projected: Literal["qkv", "qk", "q"] = "qkv"
    sinks: bool = False  # each head has a learned logit, which joins its softmax and has no value

    def __post_init__(self) -> None:
        assert self.kv_heads > 0 and self.heads % self.kv_heads == 0 and self.head_dim % 2 == 0
        assert self.window >= 0 and (self.qk_norm or not self.value_norm)
        if rope := self.rope:
            pairs = self.head_dim // 2 if rope.pairs is None else rope.pairs
            factors = pairs if rope.scaling == "longrope" else 0
            assert 0 < pairs <= self.head_dim // 2
            assert len(rope.short_factors) == len(rope.long_factors) == factors

    @property
    def has_keys(self) -> bool:
        return self.projected != "q"

    def tensors(self, hidden: int) -> Listing:
        heads = (1 + self.gated) * self.heads + (len(self.projected) - 1) * self.kv_heads
        head = vector(self.head_dim) if self.qk_norm else None
        return {
            "qkv": matrix(heads * self.head_dim, hidden),
            "qkv_bias": vector(heads * self.head_dim) if self.qkv_bias else None,
            "q_norm": head,
            "k_norm": head if self.has_keys else None,
            "sinks": vector(self.heads) if self.sinks else None,
            "attention_out": matrix(hidden, self.heads * self.head_dim),
            "attention_out_bias": vector(hidden) if self.out_bias else None,
        }


@dataclass(frozen=True)
class DeltaNet:
    """Gated DeltaNet. It keeps no KV, but a state that each token in turn changes."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int = 4  # tokens that its convolution spans

    def __post_init__(self) -> None:
        assert self.key_heads > 0 and self.value_heads % self.key_heads == 0 and self.taps > 1

    @property
    def stored(self) -> "DeltaNet":
        """With each head padded by zeros, which stay zeros."""
        key_dim, value_dim = whole_tiles(self.key_dim), whole_tiles(self.value_dim)
        return replace(self, key_dim=key_dim, value_dim=value_dim)

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """Of q, k and v together."""
        return 2 * self.key_heads * self.key_dim + self.value_width

    def tensors(self, hidden: int) -> Listing:
        stored = self.stored
        return {
            "qkv": matrix(stored.channels + stored.value_width, hidden),  # and the output's gate
            "state_gates": matrix(2 * self.value_heads, hidden),
            "convolution": vector(self.taps * stored.channels),
            "decay": vector(self.value_heads),
            "decay_bias": vector(self.value_heads),
            "state_norm": vector(self.value_dim),
            "attention_out": matrix(hidden, self.value_width, self.value_heads),
        }


@dataclass(frozen=True)
class Mlp:
    size: int
    activation: Activation = "silu"
    gated: bool = True  # otherwise it is down(activation(up)), and both have biases

    def tensors(self, hidden: int) -> Listing:
        if not self.gated:
            up: Listing = {"up": matrix(self.size, hidden), "up_bias": vector(self.size)}
            return up | {"down": matrix(hidden, self.size), "down_bias": vector(hidden)}
        gate_up = TensorSpec("matrix", (2 * self.size, hidden), gated=True)
        return {"gate_up": gate_up, "down": matrix(hidden, self.size)}


@dataclass(frozen=True)
class Experts:
    """MLPs of one size, of which a router chooses a few for each row."""

    count: int
    chosen: int
    size: int
    activation: Activation = "silu"
    normalized: bool = True  # the weights of the chosen add up to 1
    shared_size: int = 0  # of one more, which serves every row, weighted by its score's sigmoid
    scaled: bool = False  # each has a factor of its own
    biased: bool = False  # so are the router and both matrices of each

    def __post_init__(self) -> None:
        assert 0 < self.chosen <= self.count and self.size > 0 <= self.shared_size
        assert not (self.biased and self.shared_size)

    @property
    def shared(self) -> int:
        """An MLP is a sum over its width, so the shared one is stored as so many of `size`."""
        return -(-self.shared_size // self.size)

    def tensors(self, hidden: int) -> Listing:
        stack = self.count + self.shared
        gate_up, down = matrix(stack * 2 * self.size, hidden), matrix(stack * hidden, self.size)
        biases: Listing = {
            "router_bias": vector(self.count),
            "experts_gate_up_bias": replace(vector(gate_up.shape[0], 2 * stack), gated=True),
            "experts_down_bias": vector(down.shape[0], stack),
        }
        return {
            "router": matrix(self.count + bool(self.shared), hidden),
            **(biases if self.biased else {}),
            "experts_scales": vector(self.count) if self.scaled else None,
            "experts_gate_up": replace(gate_up, gated=True, stack=stack),
            "experts_down": replace(down, stack=stack),
        }


@dataclass(frozen=True)
class Convolution:
    """DFlash 2's, over a block's rows: one on what a branch reads, and one on what it adds.

    A weight is a stored base, plus a term that is projected from what the branch reads.
    """

    taps: int  # the row itself, and those before it
    group: int  # channels that share a projected term

    def __post_init__(self) -> None:
        assert self.taps > 0 and self.group > 0

    def tensors(self, branch: str, hidden: int) -> Listing:
        count = 2 * self.taps
        return {
            f"{branch}_conv": matrix(count * hidden // self.group, hidden),
            f"{branch}_conv_base": vector(count * hidden, count),
        }


def _either(usual: str, other: str, field: str) -> Discriminator:
    """Stored settings name no class, so the other one is known by a field that only it has."""

    def tag(settings: Any) -> str:
        has_it = field in settings if isinstance(settings, dict) else hasattr(settings, field)
        return other if has_it else usual

    return Discriminator(tag)


Mixer = Annotated[
    Annotated[Attention, Tag("attention")] | Annotated[DeltaNet, Tag("delta_net")],
    _either("attention", "delta_net", "key_heads"),
]
Feed = Annotated[
    Annotated[Mlp, Tag("mlp")] | Annotated[Experts, Tag("experts")],
    _either("mlp", "experts", "chosen"),
]


@dataclass(frozen=True)
class Layer:
    """Two branches, each of which reads the normed residual and adds to it."""

    mixer: Mixer
    feed: Feed
    out_norms: bool = False  # norm what each branch adds
    experts: Experts | None = None  # beside the feed. Each has its own norms, before their sum's
    token_size: int = 0  # a third branch reads an embedding of this size, which is the layer's own
    scaled: bool = False  # it ends by multiplying the residual by a stored factor
    norms_last: bool = False  # each branch reads the residual as it is, and their sum is normed
    convolution: Convolution | None = None  # around each branch

    def __post_init__(self) -> None:
        assert self.out_norms or not (self.experts or self.token_size or self.scaled)
        assert isinstance(self.feed, Mlp) or not self.experts
        assert self.norms_last + self.out_norms + bool(self.convolution) <= 1

    def tensors(self, hidden: int) -> dict[str, TensorSpec]:
        norm, size = vector(hidden), self.token_size
        before = None if self.norms_last else norm
        after = norm if self.out_norms or self.norms_last else None
        listing: Listing = {
            "attention_norm": before,
            **(self.convolution.tensors("attention", hidden) if self.convolution else {}),
            **self.mixer.tensors(hidden),
            "attention_out_norm": after,
            "mlp_norm": before,
            **(self.convolution.tensors("mlp", hidden) if self.convolution else {}),
            **self.feed.tensors(hidden),
        }
        if self.experts:
            listing |= dict.fromkeys(("mlp_out_norm", "router_norm", "experts_norm"), norm)
            listing |= self.experts.tensors(hidden) | {"experts_out_norm": norm}
        listing["down_norm"] = after
        if size:
            listing |= {
                "token_in": matrix(size, hidden),
                "token_in_norm": vector(size),
                "token_gate": matrix(size, hidden),
                "token_out": matrix(hidden, size),
                "token_out_norm": norm,
            }
        listing["scale"] = norm if self.scaled else None
        return {name: tensor for name, tensor in listing.items() if tensor}
