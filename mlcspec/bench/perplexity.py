"""Perplexity of a text, and how far one model's predictions are from another's."""

import math
import operator
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np
from rich.console import Console
from rich.progress import track

from mlcspec.engine.engine import Engine
from mlcspec.engine.sampling.on_host import log_softmax
from mlcspec.engine.types import Logits
from mlcspec.errors import MlcspecError

SLICE, OVERLAP = 2**15, 2**10  # characters. Only a word longer than the overlap may be split


@dataclass
class Scores:
    """Sums over the tokens scored so far."""

    tokens: int = 0
    loss: float = 0.0
    reference_loss: float = 0.0
    divergence: float = 0.0
    agreements: int = 0

    def add(self, logits: Logits, expected: Logits, targets: Sequence[int]) -> None:
        """The last rows predict `targets`. A whole window in float64 could take gigabytes."""
        for row, target in enumerate(targets, len(logits) - len(targets)):
            q, p = log_softmax(logits[row]), log_softmax(expected[row])
            self.tokens += 1
            self.loss -= q[target]
            self.reference_loss -= p[target]
            self.divergence += (np.exp(p) * (p - q)).sum()
            self.agreements += int(q.argmax() == p.argmax())

    @property
    def perplexity(self) -> float:
        return math.exp(self.loss / self.tokens)

    @property
    def reference_perplexity(self) -> float:
        return math.exp(self.reference_loss / self.tokens)

    @property
    def kl_divergence(self) -> float:
        """KL(reference || model), in nats a token."""
        return self.divergence / self.tokens

    @property
    def top1_agreement(self) -> float:
        return self.agreements / self.tokens


def measure(text: str, window: int, model: Engine, reference: Engine | None = None) -> Scores:
    """Without a reference, the model is its own."""
    reference, tokens = reference or model, in_slices(text, model.tokenize)
    if reference is not model and (
        reference.core.vocab_size != model.core.vocab_size
        or in_slices(text, reference.tokenize) != tokens
    ):
        raise MlcspecError(
            "The reference has another vocabulary. Compare two quantizations of one model."
        )
    if len(tokens) < 2:
        raise MlcspecError("The text is too short to score. Give at least two tokens of it.")
    window = min(window, model.core.context_size, reference.core.context_size)
    bos, scores = model.tokenize(""), Scores()
    ends = range(window, len(tokens) - 1 + window // 2, window // 2) or [window]
    for end in track(ends, "Scoring", console=Console(stderr=True), transient=True):
        end = min(end, len(tokens) - 1)
        # Models predict badly without their BOS, so it opens every window.
        inputs = [*bos, *tokens[max(end - window, 0) + len(bos) : end]]
        logits = model.eval(inputs, logits_all=True)
        expected = logits if reference is model else reference.eval(inputs, logits_all=True)
        scores.add(logits, expected, tokens[1 + scores.tokens : end + 1])
    return scores


def in_slices(text: str, tokenize: Callable[[str], list[int]]) -> "array[int]":
    """The text's tokens. Given the whole, a tokenizer would take 200 times its memory.

    Each slice is read after the end of the last, and replaces the tokens there that it changes.
    """
    tokens = array("i", tokenize(""))
    for start in range(0, len(text), SLICE):
        before = text[max(start - OVERLAP, 0) : start]
        old, new = tokenize(before), tokenize(before + text[start : start + SLICE])
        same = sum(takewhile(bool, map(operator.eq, old, new)))
        del tokens[len(tokens) - (len(old) - same) :]
        tokens.extend(new[same:])
    return tokens
