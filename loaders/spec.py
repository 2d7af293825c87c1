"""A model's architecture as data, and the tensors that it implies.

Loaders produce a spec and the compiler reads one. It is stored in every artifact, so a new field
raises the formats' versions, and needs a default that keeps the old meaning.
"""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import BeforeValidator, ConfigDict, WrapSerializer, with_config

from mlcspec.loaders.stored_layers import fold, unfold

Kind = Literal["llama", "eagle", "eagle3", "medusa"]


@dataclass(frozen=True)
class Rope:
    """Value i of a head turns with value i + head_dim / 2, by an angle that grows with position."""

    theta: float = 10000.0
    scaling: Literal["none", "linear", "llama3", "yarn", "longrope"] = "none"
    factor: float = 1.0  # linear, llama3 and yarn
    original_context: int = 0  # llama3, yarn, longrope and query_growth
    low_freq_factor: float = 1.0  # llama3
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0  # yarn
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float = 1.0  # multiplies cos and sin of the pairs that turn
    # longrope divides each frequency by its factor. The long ones serve at every position if the
    # engine's context_window_size exceeds original_context, so that no row depends on how long its
    # text gets.
    short_factors: tuple[float, ...] = ()
    long_factors: tuple[float, ...] = ()
    pairs: int | None = None  # only this many turn, as if they were the whole head; None: all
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

    def __post_init__(self) -> None:
        assert self.kv_heads > 0 and self.heads % self.kv_heads == 0 and self.head_dim % 2 == 0
        assert self.window >= 0
        if rope := self.rope:
            pairs = self.head_dim // 2 if rope.pairs is None else rope.pairs
            factors = pairs if rope.scaling == "longrope" else 0
            assert 0 < pairs <= self.head_dim // 2
            assert len(rope.short_factors) == len(rope.long_factors) == factors


@dataclass(frozen=True)
class Mlp:
    size: int
    activation: Literal["silu", "gelu_tanh"] = "silu"


@dataclass(frozen=True)
class Layer:
    """Two branches, each of which reads the normed residual and adds to it."""

    mixer: Attention
    feed: Mlp
    out_norms: bool = False  # norm what each branch adds


@dataclass(frozen=True)
class Decoder:
    """Model families differ only in these settings."""

    layers: tuple[Layer, ...]
    norm_eps: float
    branch_scale: float = 1.0  # multiplies what each branch adds

    def __post_init__(self) -> None:
        assert self.layers and self.branch_scale > 0


@dataclass(frozen=True)
class Eagle:
    target_hidden_size: int
    fc_bias: bool = False
    # These four are EAGLE-3's.
    feature_layers: tuple[int, ...] | None = None  # layer inputs; None: the usual ones
    norm_before_fc: bool = False
    norm_before_residual: bool = False
    feed_back_normed: bool = False
    # A head uses the tables that it ships, and borrows the others from its target.
    own_embedding: bool = False  # said only of a head as wide as its target: any other has one
    own_output: bool = False  # EAGLE's
    borrows_output: bool = False  # EAGLE-3's

    @property
    def feature_count(self) -> int:
        return len(self.feature_layers) if self.feature_layers else 3


def usual_feature_layers(count: int) -> tuple[int, int, int]:
    """What EAGLE-3 reads of a target with `count` layers, unless its config says otherwise."""
    return 2, count // 2, count - 3


@dataclass(frozen=True)
class Medusa:
    heads: int
    layers: int
    bias: bool = True
    output: Literal["per_head", "shared", "target"] = "per_head"


@dataclass(frozen=True)
class TensorSpec:
    """A matrix is [outputs, inputs]; a vector scales or shifts one activation; ids are tokens."""

    role: Literal["matrix", "vector", "ids"]
    shape: tuple[int, ...]
    blocks: int = 1  # the last axis joins this many equal activations, each padded on its own
    gated: bool = False  # the rows are a gate matrix, then an up matrix


@with_config(ConfigDict(extra="forbid"))  # at any depth, when it is read from a file
@dataclass(frozen=True)
class ModelSpec:
    """`kind` is the role: "llama" is any whole language model, whatever its `family`."""

    kind: Kind
    hidden_size: int
    vocab_size: int | None  # None only for Medusa heads that use the target's output matrix
    context_size: int | None = None  # None for heads, which follow their target
    family: str = "llama"
    decoder: Annotated[Decoder, BeforeValidator(unfold), WrapSerializer(fold)] | None = None
    eagle: Eagle | None = None
    medusa: Medusa | None = None
    tied_embeddings: bool = False
    embedding_scale: float = 1.0
    logit_scale: float = 1.0  # multiplies the logits, before any cap
    logit_cap: float | None = None
    draft_vocab_size: int | None = None  # a head's output rows, if `token_map` names them

    def __post_init__(self) -> None:
        assert (self.decoder is None) == (self.medusa is not None) == (self.kind == "medusa")
        assert (self.eagle is not None) == (self.kind in ("eagle", "eagle3"))
        assert not (self.eagle and self.decoder and self.decoder.branch_scale != 1)

    @property
    def is_head(self) -> bool:
        return self.kind != "llama"

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self.decoder.layers if self.decoder else ()

    @property
    def norms_to_score(self) -> bool:
        """Its states are fed back as they are, and pass its final norm only to be scored."""
        return self.kind == "eagle3" and not (self.eagle and self.eagle.feed_back_normed)

    def borrowing(self) -> "ModelSpec":
        """As format 1 had it: a head with its target's tables wherever they would do."""
        eagle = self.eagle and replace(self.eagle, own_embedding=False, own_output=False)
        return replace(self, eagle=eagle)

    def tensors(self) -> dict[str, TensorSpec]:
        """Every tensor by its canonical name, in the order in which a forward pass reads them."""
        hidden, vocab = self.hidden_size, self.vocab_size or 0
        embedding = TensorSpec("matrix", (vocab, hidden))
        output = TensorSpec("matrix", (self.draft_vocab_size or vocab, hidden))
        vector = TensorSpec("vector", (hidden,))
        tensors: dict[str, TensorSpec] = {}
        if self.eagle and (self.eagle.own_embedding or self.eagle.target_hidden_size != hidden):
            tensors["embedding"] = embedding
        if self.medusa:
            for head in range(self.medusa.heads):
                for layer in range(self.medusa.layers):
                    tensors[f"heads.{head}.{layer}"] = TensorSpec("matrix", (hidden, hidden))
                    if self.medusa.bias:
                        tensors[f"heads.{head}.{layer}_bias"] = vector
                if self.medusa.output == "per_head":
                    tensors[f"heads.{head}.output"] = output
            if self.medusa.output == "shared":
                tensors["output"] = output
        elif self.eagle and self.kind == "eagle":
            tensors["fc"] = TensorSpec("matrix", (hidden, 2 * hidden), blocks=2)
            if self.eagle.fc_bias:
                tensors["fc_bias"] = vector
            tensors |= self._layer_tensors()
            del tensors["layers.0.attention_norm"]
            if self.eagle.own_output:
                tensors["output"] = output
        elif self.eagle:
            count, width = self.eagle.feature_count, self.eagle.target_hidden_size
            if self.eagle.norm_before_fc:
                tensors["fc_norm"] = TensorSpec("vector", (count * width,), blocks=count)
            tensors["fc"] = TensorSpec("matrix", (hidden, count * width), blocks=count)
            tensors["hidden_norm"] = vector
            tensors |= self._layer_tensors()
            rows = tensors["layers.0.qkv"].shape[0]
            tensors["layers.0.qkv"] = TensorSpec("matrix", (rows, 2 * hidden), blocks=2)
            tensors["final_norm"] = vector
            if not self.eagle.borrows_output:
                tensors["output"] = output
        else:
            tensors = {"embedding": embedding, **self._layer_tensors(), "final_norm": vector}
            if not self.tied_embeddings:
                tensors["output"] = output
        if self.draft_vocab_size:
            tensors["token_map"] = TensorSpec("ids", (self.draft_vocab_size,))
        return tensors

    def matrices(self) -> dict[str, TensorSpec]:
        return {name: tensor for name, tensor in self.tensors().items() if tensor.role == "matrix"}

    def _layer_tensors(self) -> dict[str, TensorSpec]:
        return {
            f"layers.{index}.{name}": tensor
            for index, layer in enumerate(self.layers)
            for name, tensor in _tensors_of(layer, self.hidden_size).items()
            if tensor
        }


def _tensors_of(layer: Layer, hidden: int) -> dict[str, TensorSpec | None]:
    attention, mlp = layer.mixer, layer.feed
    qkv_rows = (attention.heads + 2 * attention.kv_heads) * attention.head_dim
    vector, head_vector = (TensorSpec("vector", (n,)) for n in (hidden, attention.head_dim))
    return {
        "attention_norm": vector,
        "qkv": TensorSpec("matrix", (qkv_rows, hidden)),
        "qkv_bias": TensorSpec("vector", (qkv_rows,)) if attention.qkv_bias else None,
        "q_norm": head_vector if attention.qk_norm else None,
        "k_norm": head_vector if attention.qk_norm else None,
        "attention_out": TensorSpec("matrix", (hidden, attention.heads * attention.head_dim)),
        "attention_out_bias": vector if attention.out_bias else None,
        "attention_out_norm": vector if layer.out_norms else None,
        "mlp_norm": vector,
        "gate_up": TensorSpec("matrix", (2 * mlp.size, hidden), gated=True),
        "down": TensorSpec("matrix", (hidden, mlp.size)),
        "down_norm": vector if layer.out_norms else None,
    }
