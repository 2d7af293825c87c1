import numpy as np
import pytest

from checkpoints import load, noise, read, refusal, renamed, save, without
from mlcspec.spec.layers import Attention, Layer, Mlp, Rope
from mlcspec.spec.model import Decoder, Eagle
from support import VECTORS

CONFIG, TENSORS = read(VECTORS / "eagle")
CONFIG3, TENSORS3 = read(VECTORS / "eagle3")
LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
BLOCK = Decoder((Layer(Attention(4, 2, 16, Rope(theta=10000.0)), Mlp(128)),), 1e-6)


@pytest.fixture
def head(tmp_path):
    return lambda config, tensors: load(save(tmp_path, config, tensors))


def speculators(**fields):
    verifier = {"verifier": {"name_or_path": "maker/base"}}
    config = {"transformer_layer_config": CONFIG3, "speculators_config": verifier}
    return config | {"draft_vocab_size": 96} | fields, renamed(TENSORS3, "midlayer", "layers.0")


@pytest.mark.parametrize("name", ["eagle", "eagle3"])
def test_a_head_has_its_own_epsilon_and_rope(name):
    checkpoint = load(VECTORS / name)
    assert (checkpoint.spec.kind, checkpoint.spec.decoder, checkpoint.notes) == (name, BLOCK, ())
    assert checkpoint.spec.eagle == Eagle(64, name == "eagle", own_embedding=name == "eagle")


def test_what_the_tensors_can_tell_comes_from_them_with_a_note(head):
    config = without(CONFIG, "hidden_size", "num_key_value_heads", "vocab_size")
    checkpoint = head(config | {"num_hidden_layers": 32, "intermediate_size": 7}, TENSORS)
    assert checkpoint.spec == load(VECTORS / "eagle").spec
    assert len(checkpoint.notes) == 5
    assert (
        "Using num_hidden_layers = 1, as the tensors show; the config says 32." in checkpoint.notes
    )


def test_what_they_cannot_tell_is_required(head):
    message = refusal(head, without(CONFIG, "num_attention_heads", "rms_norm_eps"), TENSORS)
    assert "num_attention_heads is missing; rms_norm_eps is missing" in message
    assert "does not fit 64 query" in refusal(head, CONFIG | {"num_attention_heads": 1}, TENSORS)


def test_a_head_for_qwen2_5_vl_turns_text_as_any_other_does(head):
    mrope = {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
    assert head(CONFIG3 | mrope, TENSORS3).spec.decoder == BLOCK


def test_deepspec_names_the_target_and_the_outputs_of_its_layers(head):
    own = {"target_layer_ids": [0, 3, 6], "target_model_name_or_path": "maker/base"}
    checkpoint = head(CONFIG3 | own, TENSORS3)
    assert checkpoint.spec.eagle.feature_layers == (1, 4, 7)
    assert checkpoint.base_model == "maker/base"


def test_published_eagle_variants(head):
    llama3 = head(CONFIG | {"bias": False, "rope_theta": 5e5}, without(TENSORS, "fc.bias"))
    assert not llama3.spec.eagle.fc_bias and llama3.spec.layers[0].mixer.rope == Rope(5e5)
    assert llama3.notes == ()
    vicuna = without(CONFIG, "max_position_embeddings") | {"max_sequence_length": 2048}
    for config in (vicuna, CONFIG | {"model_type": "mixtral"}, CONFIG | {"model_type": "gemma2"}):
        assert head(config, TENSORS).spec.decoder == BLOCK


def test_a_qwen2_head_has_biases(head):
    biases = {
        f"layers.0.self_attn.{name}_proj.bias": noise(size, seed=ord(name))
        for name, size in (("q", 64), ("k", 32), ("v", 32))
    }
    config = CONFIG | {"model_type": "qwen2", "qkv_bias": True, "sliding_window": 8}
    checkpoint = head(config, TENSORS | biases)
    joined = np.concatenate(list(biases.values()))
    assert np.array_equal(checkpoint.tensors["layers.0.qkv_bias"].floats(), joined)
    assert checkpoint.spec.layers[0].mixer.window == 0


def test_a_second_layer_has_an_input_norm(head):
    second = renamed(TENSORS, "layers.0", "layers.1")
    second["layers.1.input_layernorm.weight"] = noise(64)
    tensors = head(CONFIG | {"num_hidden_layers": 2}, TENSORS | second).tensors
    assert "layers.1.attention_norm" in tensors and "layers.0.attention_norm" not in tensors


@pytest.mark.parametrize("extra", ["norm.weight", "layers.0.input_layernorm.weight"])
def test_an_eagle_with_norms_that_would_go_unused_is_refused(head, extra):
    assert extra in refusal(head, CONFIG, TENSORS | {extra: noise(64)})


def test_d2t_holds_offsets():
    checkpoint = load(VECTORS / "eagle3")
    assert np.array_equal(checkpoint.tensors["token_map"].parts[0], np.flatnonzero(TENSORS3["t2d"]))
    assert (checkpoint.spec.vocab_size, checkpoint.spec.draft_vocab_size) == (288, 96)


def test_the_token_map_may_be_absent_only_for_a_whole_vocabulary(head):
    unmapped = without(TENSORS3, "d2t", "t2d")
    assert "scores 96 of 288 tokens" in refusal(head, CONFIG3, unmapped)
    whole = head(CONFIG3, unmapped | {"lm_head.weight": noise(288, 64)})
    assert whole.spec.draft_vocab_size is None
    assert "below 288" in refusal(head, CONFIG3, TENSORS3 | {"d2t": TENSORS3["d2t"] + 288})


def test_specforge_counts_layer_outputs(head):
    config = CONFIG3 | {"eagle_config": {LAYER_IDS: [1, 3, 4]}, "norm_output": True}
    assert head(config, TENSORS3).spec.eagle == Eagle(64, feature_layers=(2, 4, 5))


def test_speculators_counts_layer_inputs_and_has_its_own_flags(head):
    assert head(*speculators(**{LAYER_IDS: None})).spec == load(VECTORS / "eagle3").spec
    flags = {"norm_before_residual": True, "norm_before_fc": True, "norm_output": True}
    config, tensors = speculators(**flags, **{LAYER_IDS: [1, 3, 4]})
    checkpoint = head(config, tensors | {"input_norm.weight": noise(192)})
    assert checkpoint.spec.eagle == Eagle(64, False, (1, 3, 4), True, True, True)
    assert checkpoint.base_model == "maker/base"
    assert "missing: input_norm.weight" in refusal(head, config, tensors)


@pytest.mark.parametrize("stated", [{}, {"norm_output": False}, {"norm_output": True}])
def test_with_fc_norm_specforge_means_by_norm_output_what_speculators_does(head, stated):
    norms = {f"fc_norm.{index}.weight": noise(64, seed=index) for index in range(3)}
    checkpoint = head(CONFIG3 | {"fc_norm": True} | stated, TENSORS3 | norms)
    feeds_back = stated.get("norm_output", False)
    assert checkpoint.spec.eagle == Eagle(64, norm_each_feature=True, feed_back_normed=feeds_back)
    assert np.array_equal(checkpoint.tensors["fc_norm.2"].floats(), noise(64, seed=2))


@pytest.mark.parametrize(("kind", "window"), [("sliding_attention", 2048), ("full_attention", 0)])
def test_a_llama_head_has_the_window_of_its_layer_type(head, kind, window):
    block = CONFIG3 | {"layer_types": [kind], "sliding_window": 2048}
    assert head(*speculators(transformer_layer_config=block)).spec.attentions[0].window == window


def test_a_qwen3_layer_has_head_norms(head):
    config, tensors = speculators(transformer_layer_config=CONFIG3 | {"model_type": "qwen3"})
    norms = {f"layers.0.self_attn.{x}_norm.weight": noise(16, seed=ord(x)) for x in "qk"}
    checkpoint = head(config, tensors | norms)
    assert np.array_equal(checkpoint.tensors["layers.0.k_norm"].floats(), noise(16, seed=ord("k")))


def test_a_head_narrower_than_its_target_needs_its_own_embedding(head):
    config, tensors = CONFIG3 | {"target_hidden_size": 96}, TENSORS3 | {"fc.weight": noise(64, 288)}
    assert "is 64 wide and its target 96" in refusal(head, config, tensors)
    embedding = {"embed_tokens.weight": noise(288, 64)}
    assert "embedding" in head(config, tensors | embedding).tensors


def test_an_eagle3_borrows_only_an_output_matrix_that_fits(head):
    whole, tensors = CONFIG3 | {"draft_vocab_size": 288}, without(TENSORS3, "lm_head.weight", "d2t")
    assert head(whole, tensors | {"d2t": np.zeros(288, np.int64)}).spec.eagle.borrows_output
    for config, changed in [
        (CONFIG3, {}),
        (whole, {"d2t": np.arange(287, -289, -2)}),
        (whole, {"fc.weight": noise(64, 288), "embed_tokens.weight": noise(288, 64)}),
    ]:
        assert "has no lm_head.weight, and cannot use" in refusal(head, config, tensors | changed)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"fc_norm": True}, "missing: fc_norm.0.weight"),
        ({"parallel_drafting": True}, "parallel_drafting = true"),
        ({"norm_output": False}, "norm_output = false"),
        ({"mlp_bias": True}, "mlp_bias = true"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, "eagle_config.use_aux_hidden_state"),
        ({"eagle_config": {LAYER_IDS: [1, -3, 4]}}, "list of layer numbers"),
        ({LAYER_IDS: [1, 2, 3, 4, 5]}, "gives 5 layers"),
    ],
)
def test_an_eagle3_variant_is_refused_by_name(head, change, named):
    assert named in refusal(head, CONFIG3 | change, TENSORS3)
