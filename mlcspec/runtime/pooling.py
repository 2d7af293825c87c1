"""From a text's states to one vector. The host does it a text at a time, so no batch shows."""

import numpy as np
from numpy.typing import NDArray

from mlcspec.spec.encoder import PoolingMode

Floats = NDArray[np.float32]


def pool(mode: PoolingMode, states: Floats, skipped: int) -> Floats:
    """Of [tokens, hidden], less the first few."""
    kept = states[skipped:]
    match mode:
        case "cls":
            pooled = kept[0]
        case "lasttoken":
            pooled = kept[-1]
        case "max":
            pooled = kept.max(0)
        case "mean":
            pooled = kept.sum(0) / len(kept)
        case "mean_sqrt_len_tokens":
            pooled = kept.sum(0) / len(kept) ** 0.5
        case "weightedmean":
            weights = np.arange(skipped + 1, len(states) + 1, dtype=np.float32)
            pooled = (kept * weights[:, None]).sum(0) / weights.sum()
    return np.asarray(pooled, np.float32)


def normalized(vectors: Floats) -> Floats:
    lengths = np.sqrt(np.square(vectors, dtype=np.float64).sum(1, keepdims=True))
    return np.asarray(vectors / np.maximum(lengths, 1e-12), np.float32)
