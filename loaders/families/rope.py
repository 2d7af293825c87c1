"""Rotary position settings, in the spellings of transformers 4 and 5."""

import math
from dataclasses import replace

from mlcspec.loaders.fields import ConfigFields
from mlcspec.spec.layers import Rope
from mlcspec.spec.limits import LARGEST_SIZE

ORIGINAL_CONTEXT = "original_max_position_embeddings"
_SHARE = "partial_rotary_factor"


def rope_key(config: ConfigFields) -> str:
    """The section that counts: that of transformers 4, unless it is empty."""
    return "rope_parameters" if config.values.get("rope_scaling") in (None, {}) else "rope_scaling"


def without_mrope(config: ConfigFields) -> ConfigFields:
    """For text, the three axes among which mrope deals its frequencies are all one."""
    stated = config.section(key := rope_key(config)).values
    if "mrope" not in stated.values():
        return config
    plain = {name: "default" if value == "mrope" else value for name, value in stated.items()}
    return replace(config, values=config.values | {key: plain})


def read_rope(config: ConfigFields) -> Rope:
    return read_scaling(*_section_and_theta(config), config)


def read_scaling(rope: ConfigFields, theta: float, config: ConfigFields) -> Rope:
    """`rope` is a section of `config`."""
    for place in (rope, config):
        if place.number(_SHARE, 1.0) != 1:
            place.reject(_SHARE, "other than 1 is not supported")

    match _rope_type(rope, "linear", "llama3", "yarn"):
        case "linear":
            return Rope(theta, "linear", rope.number("factor"))
        case "llama3":
            return _llama3(rope, theta, config)
        case "yarn":
            return _yarn(rope, theta, config)
    return Rope(theta)


def with_divisors(rope: Rope, config: ConfigFields, head_dim: int) -> Rope:
    """In a GGUF file, all that is left of Llama 3's scaling is a divisor for each frequency."""
    if rope.scaling not in ("none", "linear"):
        config.reject("rope_freqs", f"with {rope.scaling} scaling is not supported")
    factors = tuple(rope.factor * each for each in config.numbers("rope_freqs", head_dim // 2))
    # longrope has such divisors, and no text outgrows its short ones.
    return Rope(
        rope.theta, "longrope", 1.0, LARGEST_SIZE, short_factors=factors, long_factors=factors
    )


def read_partial_rope(config: ConfigFields, head_dim: int) -> Rope:
    """It may turn only a part of each head."""
    rope, theta = _section_and_theta(config)
    pairs = _turning_pairs(rope, config, head_dim)
    rope, config = (replace(at, values=at.values | {_SHARE: 1}) for at in (rope, config))
    return replace(read_scaling(rope, theta, config), pairs=pairs if 2 * pairs < head_dim else None)


def read_proportional_rope(rope: ConfigFields, theta: float, head_dim: int) -> Rope:
    """Only the fastest pairs turn."""
    pairs = int(rope.number(_SHARE, 1.0) * head_dim // 2)
    if not 0 < pairs <= head_dim // 2:
        rope.reject(_SHARE, f"must select some of {head_dim} values")
        pairs = head_dim // 2
    return Rope(theta, "proportional", rope.number("factor", 1.0), pairs=pairs)


def read_phi_rope(config: ConfigFields, head_dim: int) -> Rope:
    """It may turn only a part of each head, and its one scaling has had three names."""
    rope, theta = _section_and_theta(config)
    pairs = _turning_pairs(rope, config, head_dim)
    turning = pairs if 2 * pairs < head_dim else None
    if _rope_type(rope, "longrope", "su", "yarn") == "default":
        return Rope(theta, pairs=turning)

    original = config.size(ORIGINAL_CONTEXT, least=2)
    stretch = rope.number("factor", config.size("max_position_embeddings") / original)
    magnitude = math.sqrt(1 + math.log(max(stretch, 1), max(original, 2)))
    return Rope(
        theta,
        "longrope",
        original_context=original,
        attention_factor=rope.number("attention_factor", magnitude),
        short_factors=rope.numbers("short_factor", pairs),
        long_factors=rope.numbers("long_factor", pairs),
        pairs=turning,
    )


def _turning_pairs(rope: ConfigFields, config: ConfigFields, head_dim: int) -> int:
    share = rope.number(_SHARE, config.number(_SHARE, 1.0))
    pairs, odd = divmod(int(head_dim * share), 2)
    if odd or not pairs or share > 1:
        config.reject(_SHARE, f"must select an even number of {head_dim} values")
        return head_dim // 2
    return pairs


def _section_and_theta(config: ConfigFields) -> tuple[ConfigFields, float]:
    rope = config.section(rope_key(config))
    for kind in ("full_attention", "sliding_attention"):
        if rope.has(kind):
            rope.reject(kind, "is not supported: in this family all layers have the same RoPE")
    theta = rope.number("rope_theta", config.number("rope_theta", 10000.0))
    superseded = config.section("rope_parameters").values.get("rope_theta")
    note = (
        f"Using rope_theta = {theta:g}, as transformers does: rope_scaling replaces all of "
        f"rope_parameters. To keep {superseded}, move the scaling into rope_parameters."
    )
    if superseded not in (None, theta) and note not in config.notes:
        config.notes.append(note)
    return rope, theta


def _original_context(rope: ConfigFields, config: ConfigFields) -> int:
    place = next((at for at in (config, rope) if at.has(ORIGINAL_CONTEXT)), None)
    return place.size(ORIGINAL_CONTEXT) if place else config.size("max_position_embeddings")


def _rope_type(rope: ConfigFields, *scalings: str) -> str:
    key = "type" if rope.has("type") and not rope.has("rope_type") else "rope_type"
    if rope.has("factor") and not rope.has(key):
        rope.reject(key, "is missing")
    return rope.choice(key, ("default", *scalings), "default")


def _llama3(rope: ConfigFields, theta: float, config: ConfigFields) -> Rope:
    low, high = rope.number("low_freq_factor", 1.0), rope.number("high_freq_factor", 4.0)
    if high <= low:
        rope.reject("high_freq_factor", f"must be above low_freq_factor, {low}")
    original = _original_context(rope, config)
    return Rope(theta, "llama3", rope.number("factor"), original, low, high)


def _yarn(rope: ConfigFields, theta: float, config: ConfigFields) -> Rope:
    if theta == 1:  # yarn divides by its logarithm
        config.reject("rope_theta", "of 1 cannot be scaled with yarn")
    original = _original_context(rope, config)
    if rope.values.get("factor", 0) is None:  # unlike its absence, which transformers refuses
        factor = config.size("max_position_embeddings") / original
    else:
        factor = rope.number("factor")

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    attention_factor = magnitude(1)
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        attention_factor = magnitude(rope.number("mscale"))
        attention_factor /= magnitude(rope.number("mscale_all_dim"))
    return Rope(
        theta,
        "yarn",
        factor,
        original,
        beta_fast=rope.number("beta_fast", 32.0),
        beta_slow=rope.number("beta_slow", 1.0),
        truncate=rope.flag("truncate", "truncate" not in rope.values),
        attention_factor=rope.number("attention_factor", attention_factor),
    )
