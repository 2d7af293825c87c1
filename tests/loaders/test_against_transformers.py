"""A config means what transformers takes it to mean, whatever it leaves out or spells otherwise.

Compiling hundreds of specs would take too long, so NumPy runs them here. That the kernels run a
spec as transformers runs its config is shown by tests/engine/test_families.py.
"""

import json
import random

import numpy as np
import pytest

import checkpoints
from checkpoints import load
from mlcspec.artifact.library import rotary_tables, tables_of
from mlcspec.errors import MlcspecError
from mlcspec.loaders.families.language_model import read_spec
from mlcspec.loaders.families.registry import FAMILIES
from mlcspec.loaders.fields import ConfigFields
from mlcspec.runtime.rope import Rotations

pytestmark = pytest.mark.real_model

SEEDS, TOKENS, LAYERS = 20, np.arange(5, 45), 4
BEYOND_NUMPY = ("qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text", "gemma4_text", "qwen3_next")
BEYOND_NUMPY += ("gpt_oss", "gemma4_unified_text", "qwen2_5_vl_text", "qwen3_vl_text")
ABSENT = object()
ORIGINAL = "original_max_position_embeddings"
SIZES = {"hidden_size": 64, "intermediate_size": 16, "num_hidden_layers": LAYERS}
SIZES |= {"vocab_size": 48, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
OPTIONS = {
    "num_attention_heads": [8],
    "num_key_value_heads": [2, 2, None],
    "head_dim": [8, 8, 4],
    "max_position_embeddings": [64],
    ORIGINAL: [16],
    "rms_norm_eps": [0.01],
    "tie_word_embeddings": [True, False],
    "attention_bias": [True, False],
    "hidden_act": ["swish", "gelu_fast", "gelu_new"],
    "hidden_activation": ["silu", "gelu_python_tanh"],
    "sliding_window": [6, 6, None],
    "use_sliding_window": [True, True, False],
    "max_window_layers": [0, 2],
    "sliding_window_pattern": [2],
    "layer_types": [ABSENT, ["full_attention", *["sliding_attention"] * 2, "full_attention"]],
    "no_rope_layers": [[0, 1, 1, 0]],
    "no_rope_layer_interval": [2],
    "rope_theta": [100, 50.0],
    "rope_local_base_freq": [30],
    "query_pre_attn_scalar": [100],
    "attn_logit_softcapping": [2.0, None],
    "final_logit_softcapping": [3.0, None],
    "embedding_multiplier": [3],
    "residual_multiplier": [0.5],
    "attention_multiplier": [0.25],
    "logits_scaling": [2],
}
SCALINGS = {
    "default": ({}, {}),
    "linear": ({"factor": 4.0}, {}),
    "llama3": ({"factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 3.0}, {ORIGINAL: [24]}),
    "yarn": (
        {"factor": 4.0},
        {ORIGINAL: [24], "factor": [None], "beta_fast": [4.0], "attention_factor": [1.5, None]}
        | {"mscale": [2.0], "mscale_all_dim": [0.5], "truncate": [False, None]},
    ),
}


def some_of(options, rng):
    chosen = {key: rng.choice([ABSENT, *values]) for key, values in options.items()}
    return {key: value for key, value in chosen.items() if value is not ABSENT}


def seeded_config(family, rng):
    config = {"model_type": family} | SIZES | some_of(OPTIONS, rng)
    for section in rng.sample(["rope_scaling", "rope_parameters"], rng.choice([0, 1, 1, 1, 2])):
        kind = rng.choice(list(SCALINGS))
        needed, optional = SCALINGS[kind]
        rope = needed | some_of(optional | {"rope_theta": [200.0]}, rng)
        spelling = rng.choice(["type", "rope_type"])
        if family == "phi3":
            share = rng.choice([0.5, 1.0])
            config["num_attention_heads"], pairs = 8, int(4 * share)
            factors = {"short_factor": [1.5] * pairs, "long_factor": [3.0] * pairs}
            rope = factors | some_of({ORIGINAL: [24], "factor": [3.0]}, rng)
            kind = rng.choice(["default", "longrope", "su", "yarn"])
            rng.choice([config, rope])["partial_rotary_factor"] = share
            config.pop("head_dim", None)
        elif family == "ministral3":
            rope |= {"llama_4_scaling_beta": 0.5, ORIGINAL: 24}
        elif family == "gemma3_text":  # docs/models.md lists these two differences
            spelling = "rope_type"
            rope.pop("truncate", None)
        rope[spelling] = kind
        by_layer = family == "gemma3_text" and section == "rope_parameters"
        config[section] = {"full_attention": rope} if by_layer else rope
    return config


def transformers_logits(config, folder, rng):
    """Also saves seeded weights. None if transformers cannot run this config."""
    import torch
    from safetensors.torch import save_file
    from transformers import AutoConfig, AutoModelForCausalLM

    (folder / "config.json").write_text(json.dumps(config))
    torch.manual_seed(rng.randrange(2**31))
    try:
        shapes = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
        tensors = {
            name: torch.randn(t.shape) / t.shape[-1] ** 0.5 + (t.ndim == 1 and "bias" not in name)
            for name, t in shapes.state_dict().items()
        }
        if shapes.config.tie_word_embeddings and rng.random() < 0.6:
            tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
            tensors.pop(rng.choice(["lm_head.weight", "model.embed_tokens.weight", ""]), None)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
        with torch.no_grad():
            return model(torch.tensor(TOKENS[None]), use_cache=False).logits[0].numpy()
    except Exception:
        return None


def our_logits(checkpoint):
    spec, weights = checkpoint.spec, {name: t.floats() for name, t in checkpoint.tensors.items()}
    tables, positions = rotary_tables(spec), np.arange(len(TOKENS))
    is_long = len(TOKENS) > (spec.short_rope_context or len(TOKENS))
    waves = np.split(Rotations(tables).at(positions, is_long), 2, axis=1)

    def norm(x, name):
        if name not in weights:
            return x
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + spec.decoder.norm_eps) * weights[name]

    def linear(x, name):
        return x @ weights[name].T + weights.get(f"{name}_bias", 0)

    def turned(x, table):
        cos, sin = (wave[:, None, tables[table] :][..., : table.pairs] for wave in waves)
        first, second = np.split(x, 2, axis=-1)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)

    def capped(x, cap):
        return cap * np.tanh(x / cap) if cap else x

    x = weights["embedding"][TOKENS].astype(np.float64) * spec.embedding_scale
    for index, layer in enumerate(spec.layers):
        at, mixer = f"layers.{index}.", layer.mixer
        qkv = linear(norm(x, at + "attention_norm"), at + "qkv").reshape(len(x), -1, mixer.head_dim)
        q, k, v = np.split(qkv, [mixer.heads, mixer.heads + mixer.kv_heads], axis=1)
        q, k = map(turned, (norm(q, at + "q_norm"), norm(k, at + "k_norm")), tables_of(mixer))
        k, v = (each.repeat(mixer.heads // mixer.kv_heads, axis=1) for each in (k, v))
        scores = q.transpose(1, 0, 2) @ k.transpose(1, 2, 0)
        scores = capped(scores * (mixer.score_scale or mixer.head_dim**-0.5), mixer.score_cap)
        ago = positions[:, None] - positions
        scores = np.where((ago >= 0) & (ago < (mixer.window or len(x))), scores, -np.inf)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = (shares / shares.sum(-1, keepdims=True) @ v.transpose(1, 0, 2)).transpose(1, 0, 2)
        y = linear(mixed.reshape(len(x), -1), at + "attention_out")
        x = x + spec.decoder.branch_scale * norm(y, at + "attention_out_norm")
        gate, up = np.split(linear(norm(x, at + "mlp_norm"), at + "gate_up"), 2, axis=1)
        gelu = layer.feed.activation == "gelu_tanh"
        half = np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3) if gelu else gate / 2
        y = linear(gate * (1 + np.tanh(half)) / 2 * up, at + "down")
        x = x + spec.decoder.branch_scale * norm(y, at + "down_norm")
    logits = linear(norm(x, "final_norm"), "embedding" if spec.tied_embeddings else "output")
    return capped(logits * spec.logit_scale, spec.logit_cap)


@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in BEYOND_NUMPY])
def test_seeded_configs_give_transformers_logits(family, tmp_path):
    compared = 0
    for seed in range(4 * SEEDS):
        rng = random.Random(f"{family} {seed}")
        config = seeded_config(family, rng)
        (folder := tmp_path / str(seed)).mkdir()
        if (expected := transformers_logits(config, folder, rng)) is not None:
            try:
                logits = our_logits(load(folder))
            except MlcspecError as error:
                pytest.fail(f"{config} was refused: {error}")
            np.testing.assert_allclose(logits, expected, atol=2e-3, err_msg=str(config))
            if (compared := compared + 1) == SEEDS:
                return
    pytest.fail(f"transformers ran only {compared} of the configs")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_config_of_one_key_has_transformers_defaults(family):
    from transformers import AutoConfig

    whole, bare = AutoConfig.for_model(family).to_dict(), {"model_type": family}
    assert read_spec(ConfigFields(whole, "")) == read_spec(ConfigFields(bare, ""))


@pytest.mark.parametrize(
    "name",
    [
        *("qwen3_moe", "qwen3_5", "qwen3_5_moe", "qwen3_next", "qwen2_5_vl", "qwen3_vl"),
        *("gemma4", "gemma4_moe", "gemma4_unified", "gpt_oss"),
    ],
)
def test_a_config_means_the_same_once_transformers_has_saved_it(name):
    from transformers import AutoConfig

    saved = json.loads(AutoConfig.from_pretrained(checkpoints.FAMILIES / name).to_json_string())
    assert read_spec(ConfigFields(saved, "")) == load(checkpoints.FAMILIES / name).spec
