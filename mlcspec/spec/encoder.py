"""What makes a model an encoder: how a text enters its layers, and what is made of their states."""

from dataclasses import dataclass
from typing import Literal

from mlcspec.spec.layers import Listing, matrix, vector
from mlcspec.spec.vision import Patches

Task = Literal["generate", "embed", "rerank"]
# As sentence-transformers names them, in the order in which it joins them.
PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
DenseActivation = Literal["identity", "tanh", "sigmoid", "silu", "gelu", "gelu_tanh"]


@dataclass(frozen=True)
class Dense:
    """A layer of a head: a matrix, a bias and an activation."""

    size: int
    activation: DenseActivation = "identity"
    normed: bool = False  # it ends with a norm


@dataclass(frozen=True)
class Encoder:
    """It reads a whole text and gives one vector, which for a reranker is one score."""

    causal: bool = False  # otherwise a row sees both ways, and is in the middle of any window
    positions: int = 0  # learned embeddings, which are added to the tokens'
    pad_id: int | None = None  # RoBERTa's positions start after it, and it takes none itself
    segments: int = 0  # likewise learned, for the two texts of a pair
    embedding_norm: bool = False  # the first layer then has no norm before its attention
    pooling: tuple[PoolingMode, ...] = ("mean",)  # side by side
    pools_prompt: bool = True
    head: tuple[Dense, ...] = ()
    normalized: bool = False
    reranks: bool = False
    patches: Patches | None = None  # a vision tower reads these, and merges where others pool

    def __post_init__(self) -> None:
        assert self.pooling and min(self.positions, self.segments, self.pad_id or 0) >= 0
        assert not self.reranks or (self.head and self.head[-1].size == 1)

    def width(self, hidden: int) -> int:
        """Of a text's vector."""
        return self.head[-1].size if self.head else len(self.pooling) * hidden

    def head_inputs(self, hidden: int) -> int:
        if self.patches and self.patches.merging == "join":
            return self.patches.merge**2 * hidden
        return len(self.pooling) * hidden

    def head_tensors(self, hidden: int) -> Listing:
        listing: Listing = {}
        inputs = self.head_inputs(hidden)
        for index, dense in enumerate(self.head):
            at, size = f"head.{index}.", dense.size
            listing |= {at + "dense": matrix(size, inputs), at + "dense_bias": vector(size)}
            listing[at + "norm"], inputs = vector(size) if dense.normed else None, size
        return listing
