"""Keyed Gumbel noise: a function of the seed, the choice, the output position and the token id."""

import hashlib
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Two draws differ by less than this, so a token further than it behind the best cannot win.
NOISE_RANGE = 19.5
_KEY = struct.Struct("<II")


def noise_key(seed: int, choice: int, position: int) -> tuple[int, int]:
    return _KEY.unpack(
        hashlib.blake2b(b"%d %d %d" % (seed, choice, position), digest_size=8).digest()
    )


def gumbel(token_ids: NDArray[np.integer[Any]], key: tuple[int, int]) -> NDArray[np.float64]:
    """compiler/formulas.py has its twin for devices."""
    bits = _mix(_mix(token_ids.astype(np.uint32) ^ np.uint32(key[0])) + np.uint32(key[1]))
    return np.asarray(-np.log(-np.log(((bits >> 9) + 0.5) / 2**23)))


def _mix(bits: NDArray[np.uint32]) -> NDArray[np.uint32]:
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> shift)) * np.uint32(multiplier)
    return bits ^ (bits >> np.uint32(16))
