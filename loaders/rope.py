"""Rotary position settings, in the spellings of transformers 4 and 5."""

import math

from mlcspec.loaders.fields import Fields
from mlcspec.loaders.spec import Rope


def read_rope(config: Fields) -> Rope:
    rope = config.section("rope_scaling" if config.has("rope_scaling") else "rope_parameters")
    places = (rope, config.section("rope_parameters"), config)
    theta = next((at.number("rope_theta") for at in places if at.has("rope_theta")), 10000.0)
    for place in (rope, config):
        if place.number("partial_rotary_factor", 1.0) != 1:
            place.reject("partial_rotary_factor", "other than 1 is not supported")

    key = "type" if rope.has("type") and not rope.has("rope_type") else "rope_type"
    if rope.has("factor") and not rope.has(key):
        rope.reject(key, "is missing")
    match rope.choice(key, ("default", "linear", "llama3", "yarn"), "default"):
        case "linear":
            return Rope(theta, "linear", rope.number("factor"))
        case "llama3":
            return _llama3(rope, theta)
        case "yarn":
            return _yarn(rope, theta, config)
    return Rope(theta)


def _llama3(rope: Fields, theta: float) -> Rope:
    low, high = rope.number("low_freq_factor", 1.0), rope.number("high_freq_factor", 4.0)
    if high <= low:
        rope.reject("high_freq_factor", f"must be above low_freq_factor, {low}")
    original = rope.size("original_max_position_embeddings", 8192)
    return Rope(theta, "llama3", rope.number("factor"), original, low, high)


def _yarn(rope: Fields, theta: float, config: Fields) -> Rope:
    factor = rope.number("factor")
    if rope.has("original_max_position_embeddings"):
        original = rope.size("original_max_position_embeddings")
    else:
        original = config.size("max_position_embeddings")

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
        truncate=rope.flag("truncate", True),
        attention_factor=rope.number("attention_factor", attention_factor),
    )
