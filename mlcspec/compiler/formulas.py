"""Pointwise maths that every device shares, on scalars or vectors, given its own exp and log."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from mlcspec.compiler.tir import Expr, bits_as, cast, let, like
from mlcspec.spec.layers import SWIGLU_ALPHA, SWIGLU_LIMIT

Function = Callable[[Expr], Expr]
HALF_MAX = 65504.0
LOG2_E = math.log2(math.e)  # attention keeps its scores in base 2, since exp2 is the cheaper
UNIT_EPS = 1e-6  # under the root, when a DeltaNet brings q and k to unit length


def sigmoid(exp: Function, x: Expr) -> Expr:
    return like(x, 1) / (like(x, 1) + exp(-x))


def softplus(exp: Function, log: Function, x: Expr) -> Expr:
    return tirx.Max(x, like(x, 0)) + log(like(x, 1) + exp(tirx.Min(x, -x)))


def silu(exp: Function, x: Expr) -> Expr:
    return x / (like(x, 1) + exp(-x))


def gelu_tanh(exp: Function, x: Expr) -> Expr:
    # x/2 * (1 + tanh(z)) is x * sigmoid(2z).
    twice_z = x * (like(x, 1) + like(x, 0.044715) * x * x) * like(x, math.sqrt(8 / math.pi))
    return x / (like(x, 1) + exp(-twice_z))


def gelu(exp: Function, x: Expr) -> Expr:
    """With erf, to 1.5e-7 (Abramowitz and Stegun, 7.1.26)."""
    size = let(tirx.Max(x, -x))
    t = let(like(x, 1) / (like(x, 1) + size * like(x, 0.3275911 / math.sqrt(2))))
    tail = like(x, 0)  # the chance of a normal value beyond `size`, but for the exponential
    for coefficient in (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592):
        tail = (tail + like(x, coefficient / 2)) * t
    return tirx.Max(x, like(x, 0)) - size * tail * exp(x * x * like(x, -0.5))


def tanh(exp: Function, x: Expr) -> Expr:
    return SoftCap(1.0)(exp, x)


ACTIVATIONS = {"silu": silu, "gelu": gelu, "gelu_tanh": gelu_tanh}
DENSE_ACTIVATIONS = ACTIVATIONS | {"tanh": tanh, "sigmoid": sigmoid}


def add(exp: Function, a: Expr, b: Expr) -> Expr:
    return a + b


def multiply(exp: Function, a: Expr, b: Expr) -> Expr:
    return a * b


def clamp(exp: Function, x: Expr, low: Expr, high: Expr) -> Expr:
    return tirx.Min(tirx.Max(x, low), high)


def select(exp: Function, flag: Expr, a: Expr, b: Expr) -> Expr:
    """a where the flag is 1, and b where it is 0."""
    return flag * a + (like(flag, 1) - flag) * b


def add_silu(exp: Function, a: Expr, b: Expr) -> Expr:
    return a + silu(exp, b)


def scaled(x: Expr, factor: float) -> Expr:
    return x if factor == 1 else x * like(x, factor)


@dataclass(frozen=True)
class Scale:
    factor: float

    def __call__(self, exp: Function, x: Expr) -> Expr:
        return scaled(x, self.factor)


@dataclass(frozen=True)
class Gated:
    activation: str

    def __call__(self, exp: Function, gate: Expr, x: Expr) -> Expr:
        if self.activation == "clamped_swiglu":
            limit = like(x, SWIGLU_LIMIT)
            gate, x = let(tirx.Min(gate, limit)), tirx.Max(tirx.Min(x, limit), -limit)
            return gate / (like(x, 1) + exp(gate * like(x, -SWIGLU_ALPHA))) * (x + like(x, 1))
        return ACTIVATIONS[self.activation](exp, gate) * x


@dataclass(frozen=True)
class SoftCap:
    """limit * tanh(x / limit)"""

    limit: float

    def __call__(self, exp: Function, x: Expr) -> Expr:
        grown = let(exp(x * like(x, 2 / self.limit)))
        return (grown - like(x, 1)) / (grown + like(x, 1)) * like(x, self.limit)


def gumbel(log: Function, token_id: Expr, first_key: Expr, second_key: Expr) -> Expr:
    """The sampler's noise, from three uint32 values. Its twin is in engine/sampling/noise.py."""
    bits = _mix(_mix(token_id ^ first_key) + second_key)
    # 23 bits and a half are exact in float32, and strictly between 0 and 1 once scaled.
    steps = let(cast(bits_as(bits >> like(bits, 9), "int32"), "float32"))
    step = bits_as(like(bits, (127 - 23) << 23), "float32")  # as bits: GPU sources print 7 digits
    return -log(-log((steps + like(steps, 0.5)) * step))


def _mix(bits: Expr) -> Expr:
    """MurmurHash3's finalizer."""
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = let(bits)
        bits = (bits ^ (bits >> like(bits, shift))) * like(bits, multiplier)
    bits = let(bits)
    return let(bits ^ (bits >> like(bits, 16)))
