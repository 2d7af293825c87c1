"""A model's architecture as data, and the tensors that it implies.

Loaders produce a spec and the compiler reads one. It is stored in every artifact, so a new field
raises the formats' versions, and needs a default that keeps the old meaning.
"""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import BeforeValidator, ConfigDict, WrapSerializer, with_config

from mlcspec.spec.block_draft import BlockDraft
from mlcspec.spec.draft_methods import METHODS, WHOLE_MODEL, DraftMethod, part
from mlcspec.spec.encoder import Encoder, Task
from mlcspec.spec.layers import Attention, Layer, Listing, TensorSpec, whole_tiles
from mlcspec.spec.stored_layers import fold, unfold

MTP = "mtp."  # before the names of a model's own draft's tensors
# The layers' own embeddings, side by side. A token's fill 32 rows, which is one output tile.
TOKEN_TABLE, TOKEN_ROWS = "token_table", 32


@dataclass(frozen=True)
class Decoder:
    """Model families differ only in these settings."""

    layers: tuple[Layer, ...]
    norm_eps: float
    branch_scale: float = 1.0  # multiplies what each branch adds
    rolling: bool = False  # layers with a window number their KV apart, and can keep less of it
    layer_norm: bool = False  # the residual's norms are LayerNorms, each with a bias

    def __post_init__(self) -> None:
        assert self.branch_scale > 0 and len({layer.token_size for layer in self.layers}) <= 1


@dataclass(frozen=True)
class Eagle:
    """A head that joins a token's embedding to the state before it, like MTP and assistants."""

    target_hidden_size: int
    fc_bias: bool = False
    # These five are EAGLE-3's.
    feature_layers: tuple[int, ...] | None = None  # layer inputs; None: the usual ones
    norm_before_fc: bool = False
    norm_before_residual: bool = False
    feed_back_normed: bool = False
    norm_each_feature: bool = False  # before fc too, but each on its own
    # A head uses the tables that it ships, and borrows the others from its target.
    own_embedding: bool = False  # said only of a head as wide as its target: any other has one
    own_output: bool = False  # EAGLE's
    borrows_output: bool = False  # EAGLE-3's
    # An assistant's outputs may lie in equal clusters, of which it scores only the best few.
    clusters: int = 0
    best_clusters: int = 0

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


@with_config(ConfigDict(extra="forbid"))  # at any depth, when it is read from a file
@dataclass(frozen=True)
class ModelSpec:
    kind: str  # a key of METHODS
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
    mtp: Layer | None = None  # the layer of a draft that comes with the model
    encoder: Encoder | None = None
    block: BlockDraft | None = None

    def __post_init__(self) -> None:
        assert self.kind in METHODS
        assert (self.decoder is None) == (self.medusa is not None) == (self.method.kv == "none")
        assert sum(map(bool, (self.eagle, self.medusa, self.block))) == self.is_head
        assert self.layers or self.medusa or (self.encoder and self.encoder.patches)
        assert self.block or not self.has_convolutions
        assert not (self.is_head and (self.mtp or self.is_recurrent))
        assert not (self.eagle and self.decoder and self.decoder.branch_scale != 1)
        if self.encoder:  # its layers use one cache in turn
            caches = {(m.kv_heads, m.head_dim, m.projected) for m in self.attentions}
            assert len(caches) <= 1 and not (self.is_head or self.mtp or self.is_recurrent)

    @property
    def task(self) -> Task:
        return ("rerank" if self.encoder.reranks else "embed") if self.encoder else "generate"

    @property
    def method(self) -> DraftMethod:
        """How it drafts for another model."""
        return METHODS[self.kind]

    @property
    def is_head(self) -> bool:
        return self.kind != WHOLE_MODEL

    def tapped_layers(self, target: "ModelSpec") -> tuple[int, ...]:
        """The target's layers whose inputs it reads. One past the last: the final norm's output."""
        count = len(target.layers)
        if self.block:
            return self.block.feature_layers
        if self.eagle and self.method.taps == "layers":
            return self.eagle.feature_layers or usual_feature_layers(count)
        return (count,) if self.method.taps == "final" else ()

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self.decoder.layers if self.decoder else ()

    @property
    def attentions(self) -> list[Attention]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, Attention)]

    @property
    def is_recurrent(self) -> bool:
        return len(self.attentions) < len(self.layers)

    @property
    def has_window_pool(self) -> bool:
        rolling = self.decoder and self.decoder.rolling
        return bool(rolling) and any(mixer.window for mixer in self.attentions)

    @property
    def has_two_views(self) -> bool:
        """Its layers with a window take rows and a table of their own."""
        kinds = {bool(mixer.window) for mixer in self.attentions}
        return len(kinds) == 2 if self.block else self.has_window_pool

    @property
    def has_convolutions(self) -> bool:
        return any(layer.convolution for layer in self.layers)

    @property
    def short_rope_context(self) -> int | None:
        """The longest text that takes longrope's short factors, if it has any."""
        ropes = (mixer.rope for mixer in self.attentions)
        return next((r.original_context for r in ropes if r and r.scaling == "longrope"), None)

    @property
    def token_width(self) -> int:
        """Of a token's embeddings for all the layers together, each padded."""
        return sum(whole_tiles(layer.token_size) for layer in self.layers)

    def own_draft(self) -> "ModelSpec":
        assert self.mtp and self.decoder
        decoder = replace(self.decoder, layers=(self.mtp,))
        eagle = Eagle(self.hidden_size, feed_back_normed=True)
        return ModelSpec("mtp", self.hidden_size, self.vocab_size, decoder=decoder, eagle=eagle)

    @property
    def norms_to_score(self) -> bool:
        """Its states are fed back as they are, and pass its final norm only to be scored."""
        return self.method.taps == "layers" and bool(self.eagle and not self.eagle.feed_back_normed)

    def borrowing(self) -> "ModelSpec":
        """As format 1 had it: a head with its target's tables wherever they would do."""
        eagle = self.eagle and replace(self.eagle, own_embedding=False, own_output=False)
        return replace(self, eagle=eagle)

    def tensors(self) -> dict[str, TensorSpec]:
        """Every tensor by its canonical name, in the order in which a forward pass reads them."""
        listing: Listing = part(self.method.tensors)(self)
        tensors = {name: tensor for name, tensor in listing.items() if tensor}
        if self.draft_vocab_size:
            tensors["token_map"] = TensorSpec("ids", (self.draft_vocab_size,))
        return tensors

    def matrices(self) -> dict[str, TensorSpec]:
        return {name: tensor for name, tensor in self.tensors().items() if tensor.role == "matrix"}
