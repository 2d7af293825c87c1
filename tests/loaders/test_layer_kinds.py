"""Experts, Qwen3.5 and Gemma 4, in each layout in which they are published, and their drafts."""

import numpy as np
import pytest

from checkpoints import FAMILIES, load, noise, read, refusal, renamed, save, without
from mlcspec.loaders.families.language_model import read_spec
from mlcspec.loaders.fields import ConfigFields
from mlcspec.spec.layers import Attention, DeltaNet, Experts, Mlp

TEXT = "model.language_model."


def assert_same(checkpoint, name):
    original = load(FAMILIES / name)
    assert checkpoint.spec == original.spec
    for key, tensor in original.tensors.items():
        assert np.array_equal(checkpoint.tensors[key].floats(), tensor.floats()), key


def spec_of(**config):
    return read_spec(ConfigFields(config, "config.json"))


def in_the_other_layout(tensors):
    other = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for at in {name.partition(".experts.")[0] + ".experts." for name in tensors.keys() - other}:
        if at + "down_proj" in tensors:
            for n, gate_up in enumerate(tensors[at + "gate_up_proj"]):
                matrices = (*np.split(gate_up, 2), tensors[at + "down_proj"][n])
                names = (f"{at}{n}.{part}_proj.weight" for part in ("gate", "up", "down"))
                other |= zip(names, matrices, strict=True)
            continue
        count = sum(name.startswith(at) for name in tensors) // 3
        gate, up, other[at + "down_proj"] = (
            np.stack([tensors[f"{at}{n}.{part}_proj.weight"] for n in range(count)])
            for part in ("gate", "up", "down")
        )
        other[at + "gate_up_proj"] = np.concatenate([gate, up], axis=1)
    return other


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_5_moe", "gemma4_moe"])
def test_experts_are_the_same_one_by_one_or_fused(tmp_path, name):
    config, tensors = read(FAMILIES / name)
    other = in_the_other_layout(tensors)
    assert other.keys() != tensors.keys()
    assert_same(load(save(tmp_path, config, other, shards=2)), name)
    assert all(tensor.parts[0].base is not None for tensor in experts_of(load(tmp_path)))  # mapped


def experts_of(checkpoint):
    return [tensor for name, tensor in checkpoint.tensors.items() if name.endswith("experts_down")]


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4"])
def test_a_text_model_may_stand_alone(tmp_path, name):
    config, tensors = read(FAMILIES / name)
    text = renamed({n: t for n, t in tensors.items() if "visual" not in n}, TEXT, "model.")
    assert_same(load(save(tmp_path, config["text_config"], text)), name)


def test_gemma_4_skips_its_towers_and_the_keys_of_layers_that_share(tmp_path):
    config, tensors = read(FAMILIES / "gemma4")
    unused = ["model.audio_tower.a", "model.embed_vision.b", "model.embed_audio.c"]
    unused += [f"{TEXT}layers.4.self_attn.{n}.weight" for n in ("k_proj", "v_proj", "k_norm")]
    assert_same(load(save(tmp_path, config, tensors | dict.fromkeys(unused, noise(2)))), "gemma4")


def test_gemma_4_gives_its_full_layers_heads_by_type_or_by_layer(tmp_path):
    config, tensors = read(FAMILIES / "gemma4_moe")
    by_layer = {"per_layer_config": {"01": {"head_dim": 32, "num_key_value_heads": 1}}}
    text = without(config["text_config"], "global_head_dim", "global_key_value_heads") | by_layer
    assert_same(load(save(tmp_path, config | {"text_config": text}, tensors)), "gemma4_moe")


def test_the_families_defaults_place_their_layers():
    layers = spec_of(model_type="qwen3_5_text").layers
    assert [type(layer.mixer) for layer in layers[:5]] == [*[DeltaNet] * 3, Attention, DeltaNet]
    assert layers[3].mixer.rope.pairs == 32
    sparse = spec_of(model_type="qwen3_moe", decoder_sparse_step=2, num_local_experts=16).layers
    assert [layer.feed for layer in sparse[:2]] == [
        Mlp(6144),
        Experts(16, 8, 768, normalized=False),
    ]
    mixers = spec_of(model_type="gemma4_text", num_hidden_layers=8).attentions
    assert [mixer.head_dim for mixer in mixers] == [256] * 5 + [512, 256, 512]


@pytest.mark.parametrize(
    ("family", "change", "fault"),
    [
        ("qwen3_moe", {"num_experts": 4}, "num_experts_per_tok (8) is more than the 4 experts"),
        ("qwen3_moe", {"mlp_only_layers": 3}, "mlp_only_layers must be a list"),
        ("qwen3_moe", {"num_experts": 0}, "num_experts must be a whole number from 1 up, not 0."),
        ("qwen3_5_text", {"hidden_act": "gelu_new"}, '"gelu_new" is not supported'),
        ("qwen3_5_text", {"linear_num_key_heads": 5}, "(5) must divide the 32 value heads"),
        ("qwen3_5_text", {"linear_conv_kernel_dim": 1}, "from 2 up, not 1"),
        ("qwen3_5_text", {"layer_types": ["sliding_attention"] * 32}, "or linear_attention for"),
        ("qwen3_5_text", {"num_hidden_layers": 3}, "with no full_attention layer"),
        ("qwen3_5_moe_text", {"shared_expert_intermediate_size": 20000}, "above the limit of 32"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, '"all" is not supported'),
        ("gemma4_text", {"num_kv_shared_layers": 26}, "leaves a layer with no KV of its kind"),
        ("gemma4_text", {"num_kv_shared_layers": 99}, "leaves a layer with no KV of its kind"),
        ("gemma4_text", {"enable_moe_block": True}, "num_experts is missing"),
        ("gemma4_text", {"vocab_size": 300000}, "vocab_size_per_layer_input below"),
        ("gemma4_text", {"per_layer_config": {"3": {"skip": 1}}}, "config.3.skip is not supported"),
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_named(family, change, fault):
    assert fault in refusal(lambda: spec_of(model_type=family, **change))


def test_an_mtp_layer_is_whole_or_absent(tmp_path):
    config, tensors = read(FAMILIES / "qwen3_5")
    lost = {name: tensor for name, tensor in tensors.items() if not name.startswith("mtp.")}
    checkpoint = load(save(tmp_path, config, lost))
    assert checkpoint.spec.mtp is None and "lacks the MTP layer" in checkpoint.notes[0]
    half = save(tmp_path, config, without(tensors, "mtp.fc.weight"))
    assert "missing: mtp.fc.weight" in refusal(load, half)


def test_an_assistant_is_known_by_its_tensors(tmp_path):
    config, tensors = read(FAMILIES / "gemma4_assistant")
    assert load(save(tmp_path, without(config, "model_type"), tensors)).spec.kind == "assistant"
    assert "is a Gemma 4 assistant, not an EAGLE head" in refusal(load, tmp_path, "eagle")
    save(tmp_path, config, without(tensors, "token_ordering"))
    assert "missing: masked_embedding.token_ordering" in refusal(load, tmp_path)

    whole = without(tensors, "token_ordering", "centroids.weight")
    spec = load(save(tmp_path, config | {"use_ordered_embeddings": False}, whole)).spec
    assert not spec.eagle.clusters and "token_map" not in spec.tensors()


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe", "gemma4"])
@pytest.mark.parametrize("stands_alone", [False, True])
@pytest.mark.parametrize("text", ["model.", TEXT, f"{TEXT}language_model.language_model."])
def test_a_tower_is_left_out_however_it_is_nested(tmp_path, name, stands_alone, text):
    config, tensors = read(FAMILIES / name)
    towers = [f"{at}visual.blocks.0.weight" for at in ("", "model.", TEXT)]
    tensors = renamed(tensors, TEXT, text) | dict.fromkeys(towers, noise(2))
    config = config.get("text_config", config) if stands_alone else config
    assert_same(load(save(tmp_path, config, tensors)), name)


def test_qwen_3_8s_keys_for_its_gates_are_heeded():
    gates = {"model_type": "qwen3_5_text", "attn_output_gate": True, "output_gate_type": "swish"}
    assert spec_of(**gates) == spec_of(model_type="qwen3_5_text")
    for key, value in {"attn_output_gate": False, "output_gate_type": "sigmoid"}.items():
        assert key in refusal(lambda config: spec_of(**config), gates | {key: value})


@pytest.mark.parametrize("tied_at", ["top", "text_config"])
def test_qwen_2_5_vl_may_nest_its_text_model(tmp_path, tied_at):
    flat, tensors = read(FAMILIES / "qwen2_5_vl")
    text = flat | {"model_type": "qwen2_5_vl_text", "tie_word_embeddings": tied_at != "top"}
    config = {"model_type": "qwen2_5_vl", "tie_word_embeddings": tied_at == "top"}
    tensors = {name.replace("model.", TEXT, 1): tensor for name, tensor in tensors.items()}
    assert_same(load(save(tmp_path, config | {"text_config": text}, tensors)), "qwen2_5_vl")


def test_the_12b_assistant_has_its_own_defaults(tmp_path):
    config, tensors = read(FAMILIES / "gemma4_unified_assistant")
    del config["text_config"]["sliding_window"]
    assert load(save(tmp_path, config, tensors)).spec.attentions[0].window == 1024 + 1


@pytest.mark.parametrize(
    ("settings", "dropped", "named"),
    [
        ({"swiglu_limit": 10}, None, "swiglu_limit other than 7 is not supported"),
        ({"quantization_config": None}, None, "has no quantization_config"),
        ({"num_local_experts": 4}, None, "gate_up_proj is [640, 32], not [512, 32]"),
        ({}, "1.mlp.experts.down_proj_scales", "down_proj lacks its weight_scales"),
        ({}, "0.self_attn.sinks", "missing: model.layers.0.self_attn.sinks"),
    ],
)
def test_what_is_wrong_with_a_gpt_oss_is_named(tmp_path, settings, dropped, named):
    config, tensors = read(FAMILIES / "gpt_oss")
    tensors.pop(f"model.layers.{dropped}", None)
    assert named in refusal(load, save(tmp_path, config | settings, tensors))
