"""A file gives the spec and the weights of the checkpoint that it was made from."""

import re

import numpy as np
import pytest

from checkpoints import load, noise, read, refusal, renamed
from gguf_families import CASES, original
from gguf_files import TARGET, quantized, target, write, write_target
from mlcspec.artifact.library import RotaryTable
from mlcspec.loaders.arrays import CodedMatrix
from mlcspec.runtime.rope import Rotations


def assert_same(ours, theirs, error=1e-6):
    assert ours.spec == theirs.spec
    for name, tensor in theirs.tensors.items():
        expected = tensor.floats()
        atol = error * np.abs(expected).max()
        np.testing.assert_allclose(ours.tensors[name].floats(), expected, 0, atol, err_msg=name)


@pytest.mark.parametrize("name", CASES)
def test_each_family(tmp_path, name):
    checkpoint, metadata, tensors = original(tmp_path, name)
    assert_same(load(write(tmp_path / "a.gguf", metadata, tensors)), checkpoint)
    coded = load(write(tmp_path / "b.gguf", metadata, quantized(tensors)))
    assert_same(coded, checkpoint, error=0.005)
    if name != "odd_llama":  # whose widths no block divides
        for matrix in ("layers.1.qkv", "embedding"):
            is_padded = name.startswith(("qwen3_5", "qwen3_next")) and matrix != "embedding"
            kept = [isinstance(part, CodedMatrix) for part in coded.tensors[matrix].parts]
            assert any(kept) if is_padded else all(kept)


def test_value_heads_keep_their_codes_when_they_are_columns(tmp_path):
    _, metadata, tensors = original(tmp_path, "qwen3_5_moe")
    loaded = load(write(tmp_path / "a.gguf", metadata, quantized(tensors)))
    (matrix,) = loaded.tensors["layers.0.attention_out"].parts
    assert matrix.input_order[::16].tolist() == [0, 32, 16, 48]


def fused(tensors, whole, *parts):
    tensors = dict(tensors)
    for name in [name for name in tensors if f".{parts[0]}." in name]:
        names = [name.replace(parts[0], part) for part in parts]
        if all(each in tensors for each in names):
            axis = int("exps" in name)
            tensors[name.replace(parts[0], whole)] = np.concatenate(
                [*map(tensors.pop, names)], axis
            )
    return tensors


@pytest.mark.parametrize("name", ["odd_llama", "qwen3_moe", "qwen3_5_moe", "gemma4"])
def test_fused_matrices(tmp_path, name):
    checkpoint, metadata, tensors = original(tmp_path, name)
    count = len(tensors)
    tensors = fused(tensors, "attn_qkv_gate", "attn_qkv", "attn_gate")
    tensors = fused(tensors, "ssm_beta_alpha", "ssm_beta", "ssm_alpha")
    tensors = fused(tensors, "attn_qkv", "attn_q", "attn_k", "attn_v")
    tensors = fused(tensors, "ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps")
    assert len(tensors) < count
    assert_same(load(write(tmp_path / "a.gguf", metadata, tensors)), checkpoint)


def test_llama_3s_scaling_comes_from_its_divisors(tmp_path):
    def angles(source):
        rope = load(source).spec.layers[0].mixer.rope
        return Rotations({RotaryTable(rope, 8): 0}).at(np.arange(256, dtype=np.int32))

    np.testing.assert_allclose(angles(write_target(tmp_path / "a.gguf")), angles(TARGET), atol=1e-5)


@pytest.mark.parametrize(("name", "layers"), [("gemma2", 46), ("gemma3", 62)])
def test_the_largest_gemmas_scale_their_queries_by_the_hidden_size(tmp_path, name, layers):
    _, metadata, tensors = original(tmp_path, name)
    first = {key: tensor for key, tensor in tensors.items() if key.startswith("blk.0.")}
    for index in range(layers):
        tensors |= {key.replace(".0.", f".{index}."): tensor for key, tensor in first.items()}
    metadata |= {f"{name}.block_count": layers, f"{name}.attention.sliding_window_pattern": None}
    spec = load(write(tmp_path / "a.gguf", metadata, tensors)).spec
    assert spec.attentions[0].score_scale == (32 / spec.attentions[0].heads) ** -0.5
    assert [each.window for each in spec.attentions[:6]].count(0) == {"gemma2": 3, "gemma3": 1}[
        name
    ]


def test_ollamas_gemma_3(tmp_path):
    checkpoint, metadata, tensors = original(tmp_path, "gemma3")
    left_out = ("rope.freq_base", "rope.scaling.type", "rope.scaling.factor")
    metadata |= {f"gemma3.{key}": None for key in (*left_out, "attention.layer_norm_rms_epsilon")}
    metadata |= {"gemma3.rope.global.freq_base": 1e6, "gemma3.context_length": 131072}
    tensors |= {"v.blk.0.attn_q.weight": noise(8, 8), "mm.mm_soft_emb_norm.weight": noise(8)}
    loaded = load(write(tmp_path / "a.gguf", metadata, tensors))
    assert loaded.spec.decoder == checkpoint.spec.decoder


def test_ollamas_mistral_3(tmp_path):
    checkpoint, metadata, tensors = original(tmp_path, "ministral3")
    for ours, theirs in (
        ("rope.scaling.yarn_log_multiplier", "rope.scaling.mscale_all_dim"),
        ("attention.temperature_scale", "rope.scaling_beta"),
    ):
        metadata[f"mistral3.{theirs}"] = metadata.pop(f"mistral3.{ours}")
    assert_same(load(write(tmp_path / "a.gguf", metadata, tensors)), checkpoint)


def test_ollamas_qwen_3_5_has_its_mtp_layer_as_published(tmp_path):
    checkpoint, metadata, tensors = original(tmp_path, "qwen3_5")
    metadata |= {"qwen35.block_count": 3, "qwen35.nextn_predict_layers": None}
    metadata |= {"qwen35.attention.head_count_kv": [0, 0, 1]}
    theirs = {name: tensor for name, tensor in read(tmp_path)[1].items() if name[:4] == "mtp."}
    theirs = {name: tensor for name, tensor in theirs.items() if ".layers." not in name}
    for name, tensor in tensors.items():
        if name.startswith("blk.3.") and "nextn" not in name:
            theirs[name.replace("blk.3.", "mtp.layers.0.")] = tensor - ("norm" in name)
        elif "nextn" not in name:
            theirs[name.replace("ssm_dt.bias", "ssm_dt")] = tensor
    assert_same(load(write(tmp_path / "a.gguf", metadata, theirs)), checkpoint)


def test_ollamas_gpt_oss(tmp_path):
    checkpoint, metadata, tensors = original(tmp_path, "gpt_oss")
    left_out = ("expert_feed_forward_length", "rope.scaling.type")
    metadata |= {f"gpt-oss.{key}": None for key in left_out} | {"gpt-oss.feed_forward_length": 64}
    metadata = {key.replace("gpt-oss", "gptoss"): value for key, value in metadata.items()}
    metadata |= {"general.architecture": "gptoss"}
    tensors = fused(tensors, "attn_qkv", "attn_q", "attn_k", "attn_v")
    for gate in [name for name in tensors if "gate_exps" in name]:
        both = np.stack([tensors.pop(gate), tensors.pop(gate.replace("gate", "up"))], axis=2)
        tensors[gate.replace("gate", "gate_up")] = both.reshape(5, -1, *both.shape[3:])
    names = {"attn_output": "attn_out", "sinks.weight": "sinks", "post_attention": "ffn"}
    for ours, theirs in names.items():
        tensors = renamed(tensors, ours, theirs)
    assert_same(load(write(tmp_path / "a.gguf", metadata, tensors)), checkpoint)


def test_an_mtp_layer_may_be_absent_but_not_alone(tmp_path):
    _, metadata, tensors = original(tmp_path, "qwen3_5")
    alone = {name: tensor for name, tensor in tensors.items() if not re.match(r"blk\.[012]", name)}
    assert "an MTP layer alone" in refusal(load, write(tmp_path / "a.gguf", metadata, alone))
    metadata |= {"qwen35.block_count": 3, "qwen35.nextn_predict_layers": None}
    rest = {name: tensor for name, tensor in tensors.items() if not name.startswith("blk.3.")}
    assert load(write(tmp_path / "b.gguf", metadata, rest)).spec.mtp is None


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"general.architecture": "dbrx"}, "architecture dbrx, which is not supported"),
        ({"general.architecture": "clip"}, "projector (mmproj)"),
        ({"general.type": "adapter"}, "is a LoRA adapter"),
        ({"general.type": "imatrix"}, "an importance matrix"),
        ({"prism.hadamard.version": 1}, "rotated weights (prism.hadamard)"),
        ({"llama.expert_count": 8}, "llama.expert_count is not supported"),
        ({"llama.attention.causal": False}, "llama.attention.causal = false"),
        ({"llama.pooling_type": 3}, "a model for embeddings"),
        ({"llama.rope.scaling.type": "longrope"}, 'llama.rope.scaling.type "longrope" is not'),
        ({"llama.rope.dimension_count": 8}, "partial_rotary_factor other than 1"),
        ({"llama.embedding_length": None}, "llama.embedding_length is missing"),
        ({"llama.block_count": 2**20}, "above the limit"),
        ({"llama.block_count": 9}, "missing: model.layers.8."),
        ({"llama.attention.head_count": "4"}, "llama.attention.head_count must be a whole number"),
    ],
)
def test_what_cannot_be_honoured_is_named(tmp_path, changes, named):
    assert named in refusal(load, write_target(tmp_path / "a.gguf", changes))


def test_a_tensor_that_would_go_unused_is_named(tmp_path):
    metadata, tensors = target()
    file = write(tmp_path / "a.gguf", metadata, tensors | {"blk.1.attn_q.scale": noise(1)})
    assert "architecture: model.layers.1.attn_q.scale" in refusal(load, file)
