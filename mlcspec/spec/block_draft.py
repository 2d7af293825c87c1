"""The settings of a draft that guesses a block of tokens in one pass: DFlash, DFlash 2 or DSpark.

A block's rows are the last committed token, called the anchor, and then mask tokens. They see one
another and the context, whose keys and values are projected from the target's states.
"""

from dataclasses import dataclass
from typing import Literal

Confidence = Literal["none", "state", "state and token"]


@dataclass(frozen=True)
class Transition:
    """A bias of low rank on a row's logits, which depends on the token guessed before it.

    With `candidates` it is DFlash 2's selector, which also depends on the row's state and chooses
    among so many of the row's best tokens. Without, it is DSpark's Markov head.
    """

    rank: int
    candidates: int = 0


@dataclass(frozen=True)
class BlockDraft:
    size: int  # the most rows of a block
    mask_token: int
    feature_layers: tuple[int, ...]  # the target's layers whose inputs it reads
    shifted: bool = False  # a row guesses the token after it, and not its own

    # In layers without a window, and in those with one, a row sees no later row.
    causal: bool = False
    causal_in_window: bool = True
    # A row sees the keys that are fewer than so many positions away. Or else, counting from the
    # anchor, so many of the context. A layer's own `window` is the most keys that this comes to.
    window: int = 0
    window_from_anchor: bool = False

    own_embedding: bool = False  # or else it borrows its target's
    own_mask: bool = False  # a vector of its own replaces the mask token's embedding
    own_output: bool = False
    scaled_like_target: bool = False  # its embeddings also take its target's embedding_scale
    transition: Transition | None = None
    confidence: Confidence = "none"  # what a head reads to estimate that a guess will be accepted

    def __post_init__(self) -> None:
        assert self.size > 1 and self.mask_token >= 0 and self.window >= 0
        assert self.transition or self.confidence != "state and token"

    @property
    def first_guess(self) -> int:
        """The row that guesses the token after the anchor."""
        return int(not self.shifted)

    @property
    def guesses(self) -> int:
        return self.size - self.first_guess

    @property
    def has_steps(self) -> bool:
        """After its pass, it reads the tokens that it has guessed."""
        return bool(self.transition) or self.confidence != "none"
