"""EAGLE-3's options, against their authors' own results or else a NumPy statement of each."""

import json

import numpy as np
import pytest
from drafting import loop_of, tiny, with_tokenizer
from safetensors.numpy import load_file, save_file

from checkpoints import FAMILIES
from mlcspec import Engine
from mlcspec.runtime.rows import Rows
from mlcspec.stages.convert_weight import convert_weight
from mlcspec.stages.gen_config import gen_config
from support import VECTORS

H, TARGET, LAYERS = 40, 64, [5, 1, 3]


def test_a_narrow_head_with_its_own_embedding_and_every_option(tmp_path, plain):
    rng = np.random.default_rng(0)
    shapes = {
        "embed_tokens": (288, H),
        "fc": (H, 3 * TARGET),
        "lm_head": (288, H),
        "input_norm": (3 * TARGET,),
        "norm": (H,),
        **{f"layers.0.self_attn.{p}_proj": (H, 2 * H) for p in "qkv"},
        "layers.0.self_attn.o_proj": (H, H),
        **{f"layers.0.mlp.{p}_proj": (H, H) for p in ("gate", "up", "down")},
        **{
            f"layers.0.{n}": (H,)
            for n in ("hidden_norm", "input_layernorm", "post_attention_layernorm")
        },
    }
    tensors = {
        name: rng.standard_normal(s, np.float32) / np.float32(s[-1] ** 0.5)
        + np.float32(len(s) == 1)
        for name, s in shapes.items()
    }
    block = {"model_type": "llama", "hidden_size": H, "intermediate_size": H, "vocab_size": 288}
    block |= {"num_attention_heads": 2, "num_hidden_layers": 1, "rms_norm_eps": 1e-6}
    config = {"architectures": ["Eagle3Speculator"], "transformer_layer_config": block}
    config |= {"target_hidden_size": TARGET, "eagle_aux_hidden_state_layer_ids": LAYERS}
    config |= {"norm_before_fc": True, "norm_before_residual": True, "norm_output": True}
    (source := tmp_path / "source").mkdir()
    (source / "config.json").write_text(json.dumps(config))
    save_file({f"{n}.weight": t for n, t in tensors.items()}, source / "model.safetensors")
    for stage in (convert_weight, gen_config):
        stage(source, "q0f32", tmp_path / "head")

    def first_row(loop):
        target, drafter, rows = loop.target, loop.drafters[0], Rows()
        rows.add(7, rows.share([0]), 1)
        target.forward(rows)
        head, next_row = drafter.model, Rows()
        next_row.add(9, next_row.share([0]), 1)
        state = head.draft_forward(next_row, head.read_features([0]), [0])
        logits = head.project(state, [0], drafter.shortlist.columns([])).row(0)
        return (
            target.device.download(target.caches.features, 0),
            target.device.download(state, 0),
            logits,
        )

    with tiny(tmp_path / "head", spec_draft_length=3) as engine:
        features, state, logits = engine.core.worker.call(first_row)
        assert (
            engine.core.device.download(loop_of(engine).target.caches.tap_indices).tolist()
            == LAYERS
        )
        output = engine.generate("abc", max_tokens=20, seed=1)
    assert output.token_ids == plain.generate("abc", max_tokens=20, seed=1).token_ids

    def norm(x, name):
        return x / np.sqrt((x**2).mean() + 1e-6) * tensors[name]

    def layer(name, x):
        return tensors[f"layers.0.{name}_proj"] @ x

    h = norm(tensors["fc"] @ norm(features, "input_norm"), "layers.0.hidden_norm")
    joined = np.concatenate([norm(tensors["embed_tokens"][9], "layers.0.input_layernorm"), h])
    a = h + layer("self_attn.o", layer("self_attn.v", joined))  # one position attends to itself
    x = norm(a, "layers.0.post_attention_layernorm")
    gate = layer("mlp.gate", x)
    g = norm(a + layer("mlp.down", gate / (1 + np.exp(-gate)) * layer("mlp.up", x)), "norm")
    np.testing.assert_allclose(state[:H], g, atol=3e-3)
    np.testing.assert_allclose(logits, tensors["lm_head"] @ g, atol=3e-3)


@pytest.mark.families
def test_fc_norm_norm_output_and_a_window_agree_with_speculators(device, tmp_path):
    check_two_steps("speculators_eagle3", VECTORS / "target", device, tmp_path)


@pytest.mark.families
def test_deepspecs_heads_agree_with_it(tmp_path):
    check_two_steps("deepspec_eagle3", VECTORS / "target", "cpu", tmp_path / "qwen")
    gemma = with_tokenizer(FAMILIES / "gemma4", tmp_path)
    check_two_steps("deepspec_eagle3_gemma", gemma, "cpu", tmp_path / "gemma")


def check_two_steps(name, target, device, folder):
    source = VECTORS.parent / "drafts" / name
    tokens = load_file(VECTORS / "expected.safetensors")["tokens"].tolist()
    logits = load_file(source / "expected.safetensors")["logits"]
    first, second = np.split(logits.reshape(-1, logits.shape[-1]), [len(tokens) - 1])
    convert_weight(source, "q0f32", folder)
    gen_config(source, "q0f32", folder, base_model=str(target))
    # In training, a later step's window does not move on. So those rows stay within it.
    picks, within = range(len(tokens) - 1), range(8)

    def chain(tokens):
        rows = Rows()
        place = rows.share(range(len(tokens)))
        for position, token in enumerate(tokens):
            rows.add(token, place, position + 1)
        return rows

    def two_steps(loop):
        head, columns, rows = loop.drafters[0].model, loop.drafters[0].shortlist.columns([]), Rows()
        loop.target.forward(chain(tokens))
        states = head.draft_forward(chain(tokens[1:]), head.read_features(picks), picks)
        for row in within:
            rows.add(tokens[row + 2], rows.share(picks), row + 1, [len(tokens) + row])
        steps = (states, picks), (head.draft_forward(rows, states, within), within)
        logits = ((head.logits(states, rows, columns), rows) for states, rows in steps)
        return [[each.row(row) for row in rows] for each, rows in logits]

    options = {"additional_models": [folder], "overrides": {"spec_draft_length": 2}}
    with Engine(target, device, quantization="q0f32", **options) as engine:
        ours = engine.core.worker.call(two_steps)
    np.testing.assert_allclose(ours[0], first, atol=0.05, rtol=0)
    np.testing.assert_allclose(ours[1], second[within], atol=0.05, rtol=0)
