"""What block drafts' configs mean. tests/engine/test_block_drafts.py has their arithmetic."""

import json

import pytest

from checkpoints import load, noise, read, refusal, renamed, save, without
from mlcspec import loaders
from mlcspec.loaders.files.source import Source
from mlcspec.spec.block_draft import Transition
from mlcspec.spec.layers import Convolution
from support import VECTORS

DRAFTS = VECTORS.parent / "drafts"
FULL, SLIDING = "full_attention", "sliding_attention"


@pytest.fixture
def changed(tmp_path):
    """A copy of a fixture. `own` changes its dflash_config, and None removes a key."""

    def write(name, own=None, tensors=None, **fields):
        config, stored = read(DRAFTS / name)
        if own:
            fields["dflash_config"] = config["dflash_config"] | own
        kept = {key: x for key, x in (stored | (tensors or {})).items() if x is not None}
        return save(tmp_path, config | fields, kept)

    return write


@pytest.mark.parametrize("model_type", ["auto", "dflash", "dspark"])
def test_the_tensors_say_which_parts_a_draft_has(model_type):
    first, second, third = (
        load(DRAFTS / n, model_type).spec for n in ("dflash", "dflash2", "dspark")
    )
    assert {first.kind, second.kind, third.kind} == {"dflash"}
    assert (first.block.transition, first.layers[0].convolution) == (None, None)
    assert second.block.transition == Transition(24, candidates=6)
    assert second.layers[0].convolution == Convolution(taps=3, group=16)
    assert (third.block.transition, third.block.confidence) == (Transition(24), "state and token")


def test_it_is_not_taken_for_a_small_model_or_an_eagle_head(tmp_path):
    assert "Use --model-type dflash" in refusal(load, DRAFTS / "dflash", "eagle")
    config, tensors = read(DRAFTS / "dflash2")
    unnamed = without(config, "architectures", "dflash_config") | config["dflash_config"]
    assert load(save(tmp_path / "unnamed", unnamed, tensors)).spec == load(DRAFTS / "dflash2").spec
    prefixed = {f"model.{name}": x for name, x in renamed(tensors, "book", "book.weight").items()}
    assert load(save(tmp_path / "prefixed", config, prefixed)).spec == load(DRAFTS / "dflash2").spec

    (tmp_path / "config.json").write_text(json.dumps(read(DRAFTS / "dflash")[0]))
    assert "has no weights" in refusal(loaders.describe, Source.find(tmp_path))


@pytest.mark.parametrize(
    ("fields", "own", "windowed", "causal"),
    [
        ({}, {}, [True, False], (False, True)),
        ({"is_causal": True}, {"causal": False}, [True, False], (True, True)),
        ({}, {"causal": False}, [True, False], (False, False)),
        (
            {"layer_types": None},
            {"use_swa": True, "swa_window_size": 9},
            [True] * 2,
            (False, False),
        ),
        ({"layer_types": [FULL] * 2}, {"use_swa": True}, [True, True], (False, False)),
    ],
)
def test_windows_and_causality(changed, fields, own, windowed, causal):
    spec = load(changed("dflash", own, **fields)).spec
    assert [mixer.window for mixer in spec.attentions] == [(9 + 6) * each for each in windowed]
    assert (spec.block.window, spec.block.causal, spec.block.causal_in_window) == (9, *causal)


def test_a_window_that_qwen_does_not_use_leaves_its_layers_causal(changed):
    block = load(changed("dflash", use_sliding_window=False)).spec.block
    assert block.window > 10**7 and block.causal_in_window


def test_heads_turn_whole_whatever_was_copied_from_the_target(changed):
    rope = {"rope_theta": 300.0, "partial_rotary_factor": 0.25, "mrope_section": [1, 1, 0]}
    for stated in (rope, {SLIDING: rope, FULL: {"rope_theta": 5.0}}):
        folder = changed("dflash", rope_parameters=stated, partial_rotary_factor=0.25)
        assert load(folder).spec == load(DRAFTS / "dflash").spec


def test_specforges_dspark_is_shifted_even_without_a_markov_head(changed):
    assert load(changed("dflash", {"projector_type": "dspark"})).spec.block.shifted


def test_speculators_defaults_are_its_own(changed):
    absent = {"sample_from_anchor": None, "sliding_window_non_causal": None}
    for method in ("dflash", "dflash2", "dspark"):
        block = load(changed(f"speculators_{method}", **absent)).spec.block
        assert (block.shifted, block.causal_in_window) == (method == "dspark", method != "dflash2")


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("dflash", {"own": {"mask_token_id": None}}, "mask_token_id is missing"),
        ("dflash", {"own": {"mask_token_id": 288}}, "below vocab_size (288)"),
        ("dflash", {"own": {"block_size": 1}}, "block_size must be a whole number from 2 up"),
        ("dflash", {"own": {"block_size": 10**6}}, "above the limit of 64"),
        ("dflash", {"own": {"target_layer_ids": [1, 2, 3]}}, "each 64 of fc's 128 inputs"),
        ("dflash", {"own": {"target_layer_ids": "1,5"}}, "list of layer numbers"),
        ("dflash", {"num_target_layers": None}, "num_target_layers is missing"),
        ("dflash", {"own": {"attention_value_scale": 0.6}}, "attention_value_scale"),
        ("dflash", {"is_neox_style": False}, "is_neox_style = false"),
        ("dflash", {"tensors": {"layers.1.self_attn.attention_sink_bias": noise(2)}}, "sink_bias"),
        ("dflash2", {"own": {"conv_group_size": 48}}, "must divide hidden_size"),
        ("dflash2", {"own": {"selector_top_k": 64}}, "above the limit of 32"),
        ("dflash2", {"tensors": {"layers.1.mlp_conv.base_kernel": None}}, "missing: layers.1.mlp"),
        ("dspark", {"markov_head_type": "rnn"}, '"rnn" is not supported'),
        ("dspark", {"tensors": {"confidence_head.proj.weight": noise(1, 70)}}, "not [1, 88]"),
        ("speculators_dspark", {"tensors": {"d2t": None}}, "has no d2t tensor"),
        ("speculators_dspark", {"tensors": {"lm_head.weight": None}}, "needs an lm_head.weight"),
        ("speculators_dflash", {"speculators_model_type": "xpress"}, '"xpress" is not supported'),
    ],
)
def test_what_cannot_run_as_it_was_trained_is_refused_by_name(changed, name, change, named):
    assert named in refusal(load, changed(name, **change))


@pytest.mark.train
def test_a_masks_own_embedding_is_read_as_torch_saves_it(changed):
    import torch

    path, row = (folder := changed("dflash")) / "mask_embedding.pt", torch.arange(64).bfloat16()
    for saved in (row, {"mask_token_id": 280, "embedding": row[None]}):
        torch.save(saved, path)
        assert load(folder).tensors["mask_embedding"].floats().tolist() == [*range(64)]
    for saved, fault in ((row[:8], "is [8], not [64]"), ({"row": row}, "named embedding")):
        torch.save(saved, path)
        assert fault in refusal(load, folder)
