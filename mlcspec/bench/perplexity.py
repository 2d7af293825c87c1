"""Perplexity of a text, and how far one model's predictions are from another's."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import track

from mlcspec.engine.engine import Engine
from mlcspec.engine.types import Logits
from mlcspec.errors import MlcspecError


@dataclass(frozen=True)
class Scores:
    tokens: int
    perplexity: float
    reference_perplexity: float
    kl_divergence: float  # KL(reference || model), in nats a token
    top1_agreement: float


def measure(text: str, window: int, model: Engine, reference: Engine | None = None) -> Scores:
    """Without a reference, the model is its own."""
    reference = reference or model
    tokens = model.tokenize(text)
    if reference.tokenize(text) != tokens or reference.core.vocab_size != model.core.vocab_size:
        raise MlcspecError(
            "The reference has another vocabulary. Compare two quantizations of one model."
        )
    if len(tokens) < 2:
        raise MlcspecError("The text is too short to score. Give at least two tokens of it.")
    window = min(window, model.core.context_size, reference.core.context_size)
    windows = list(_windows(tokens, window, bos=model.tokenize("")))

    sums = np.zeros(4)
    console = Console(stderr=True)
    for inputs, targets in track(windows, "Scoring", console=console, transient=True):
        logits = model.eval(inputs, logits_all=True)
        expected = logits if reference is model else reference.eval(inputs, logits_all=True)
        # Row by row: a whole window in float64 takes gigabytes with a large vocabulary.
        for row, target in enumerate(targets, len(inputs) - len(targets)):
            q, p = _log_softmax(logits[row]), _log_softmax(expected[row])
            sums += -q[target], -p[target], (np.exp(p) * (p - q)).sum(), q.argmax() == p.argmax()
    count = len(tokens) - 1
    loss, reference_loss, divergence, agreement = (sums / count).tolist()
    return Scores(count, math.exp(loss), math.exp(reference_loss), divergence, agreement)


def _windows(tokens: list[int], size: int, bos: list[int]) -> Iterator[tuple[list[int], list[int]]]:
    """Inputs, and the tokens that their last rows predict. All but the first are scored once."""
    scored = 1
    for end in range(size, len(tokens) - 1 + size // 2, size // 2) or [size]:
        end = min(end, len(tokens) - 1)
        # Models predict badly without their BOS, so it opens every window.
        yield bos + tokens[max(end - size, 0) + len(bos) : end], tokens[scored : end + 1]
        scored = end + 1


def _log_softmax(logits: Logits) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64)
    shifted -= shifted.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted
