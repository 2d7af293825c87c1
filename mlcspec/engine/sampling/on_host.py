"""A draw from logits that have come to the host: for a logits processor, or an older library."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from mlcspec.artifact.library import NO_TOKEN
from mlcspec.engine.sampling.noise import NOISE_RANGE, gumbel
from mlcspec.engine.types import Logits, TokenLogprob
from mlcspec.runtime.draws import Draw


def draw_token(scores: Logits, draw: Draw, has_token: NDArray[np.bool_]) -> int:
    """The first token of artifact/sampling.py, after no guesses. It overwrites the scores."""
    if draw.edits is not None:
        tokens, (bias, factor, penalty) = draw.edits[:, 0], draw.edits.view(np.float32).T[1:]
        biased = scores[tokens] + bias
        scores[tokens] = np.where(biased > 0, biased / factor, biased * factor) - penalty
    if draw.mask is not None:
        bits = np.unpackbits(draw.mask.view(np.uint8), count=len(scores), bitorder="little")
        has_token = bits.view(np.bool_)
    scores[~has_token] = -np.inf
    if not math.isfinite(scores[token := int(scores.argmax())]):
        return NO_TOKEN
    if not draw.temperature:
        return token
    scaled = (scores.astype(np.float64) - scores[token]) / draw.temperature
    ids = np.flatnonzero(scaled >= _least_kept(scaled, draw))
    return int(ids[(scaled[ids] + gumbel(ids, draw.key)).argmax()])


def _least_kept(scaled: NDArray[np.float64], draw: Draw) -> float:
    """Of the scores, whose best is 0."""
    least = max(-draw.span / draw.temperature, -NOISE_RANGE)
    if 0 < draw.top_k < len(scaled):
        scaled = scaled[scaled >= np.partition(scaled, -draw.top_k)[-draw.top_k]]
        least = max(least, scaled.min())
    if draw.top_p < 1:
        total = (weights := np.exp(scaled)).sum()
        # Together, tokens this light weigh less than the tail that top-p drops: skip their sort.
        heavy = np.sort(scaled[weights >= (1 - draw.top_p) * total / len(scaled)])[::-1]
        last = np.exp(heavy[:-1]).cumsum().searchsorted(draw.top_p * total)
        least = max(least, heavy[last])
    return least


def log_softmax(logits: Logits) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))


def token_logprob(
    logits: Logits, token: int, alternatives: int, token_ids: Sequence[int] | NDArray[np.int64]
) -> TokenLogprob:
    """`token_ids` are those that have a token, and so may be named as alternatives."""
    logprobs, count = log_softmax(logits), min(alternatives, len(token_ids))
    top = [int(token_ids[i]) for i in _best(logprobs[token_ids], count)] if count else []
    return TokenLogprob(token, float(logprobs[token]), [(i, float(logprobs[i])) for i in top])


def _best(scores: NDArray[np.floating], count: int) -> NDArray[np.intp]:
    """The ids of the highest scores, best first; ties take the lowest id."""
    contenders = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
    return contenders[np.argsort(-scores[contenders], kind="stable")[:count]]
