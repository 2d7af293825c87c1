"""The arithmetic of sampling that every device shares. artifact/sampling.py says what it is for.

No row is sorted. A cut leaves the scores above some floor. Top-k's floor is found by bisection.
Top-p's is never found: the best token under the noise is tried, and if those above it hold too much
of the chance, its score becomes the floor, and the best of the rest is tried.
"""

from collections.abc import Callable

from tvm import tirx
from tvm.tirx.script import builder as T

from mlcspec.artifact.sampling import LEAST_TEMPERATURE
from mlcspec.compiler.formulas import Function
from mlcspec.compiler.tir import Buffer, Expr, bits_as, let, like

LOWEST = -1e30  # the score of a token that is ruled out
_REACH = 24  # times the temperature. No noise makes up for so much, and its weight is 4e-11
_NO_WEIGHT = -64  # as an exponent


def finite(logit: Expr) -> Expr:
    """NaN is ruled out."""
    return tirx.Select(
        logit > like(logit, LOWEST), tirx.Min(logit, like(logit, -LOWEST)), like(logit, LOWEST)
    )


def edited(logit: Expr, bias: Expr, factor: Expr, penalty: Expr) -> Expr:
    """The last three are the bits of floats."""
    bias, factor, penalty = (let(bits_as(word, "float32")) for word in (bias, factor, penalty))
    x = let(logit + bias)
    return let(tirx.Select(x > like(x, 0), x / factor, x * factor) - penalty)


def is_set(word: Expr, token: Expr) -> Expr:
    return ((word >> (token & 31)) & 1) > 0


def inverse(temperature: Expr) -> Expr:
    return let(like(temperature, 1) / tirx.Max(temperature, like(temperature, LEAST_TEMPERATURE)))


def weight(exp: Function, behind: Expr, temperature: Expr, inverted: Expr) -> Expr:
    """A token's chance over that of the best, given its score less the best's."""
    return exp(tirx.Max(behind, temperature * like(behind, _NO_WEIGHT)) * inverted)


def just_below(score: Expr) -> Expr:
    """A floor that this score is above."""
    score = let(score)
    return let(score - (tirx.Max(score, -score) * like(score, 1.2e-7) + like(score, 1e-30)))


def within_reach(peak: Expr, temperature: Expr) -> Expr:
    """Scores below this count for nothing. A cold draft still needs its further guesses."""
    return peak - like(peak, _REACH) * tirx.Max(temperature, like(peak, 1))


def bisect(bounds: Buffer, count: Callable[[Expr], Expr], wanted: Expr) -> Expr:
    """The floor with `wanted` scores above it, or more if they tie, between two `bounds`.

    `count` gives how many are above a floor. It may stop once they are too many.
    """
    low, high = (tirx.BufferLoad(bounds, [end]) for end in range(2))
    middle = low * like(low, 0.5) + high * like(low, 0.5)
    with T.While(tirx.all(low < middle, middle < high)):
        floor = let(middle)
        above = count(floor)
        T.buffer_store(bounds, tirx.Select(above >= wanted, floor, low), [0])
        T.buffer_store(bounds, tirx.Select(above <= wanted, floor, high), [1])
    return let(tirx.Max(low, like(low, LOWEST)))
