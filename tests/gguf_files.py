"""Small GGUF files and Ollama stores, written with the gguf package.

`converted` changes a checkpoint as llama.cpp's converter does. scripts/checks/check_gguf runs the
real one.
"""

import hashlib
import json
import re
import struct
from functools import cache

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from checkpoints import load, read
from mlcspec.spec.layers import Attention, DeltaNet, Mlp
from support import VECTORS

TARGET = VECTORS / "target"
ARCHITECTURES = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
_RENAMED = {
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.in_proj_qkvz.weight": "ssm_in.weight",
    "self_attn.sinks": "attn_sinks.weight",
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
}
_NORMS_FROM_ONE = ("gemma2", "gemma3", "qwen35", "qwen3next")
_MTP = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
}


class _Writer(gguf.GGUFWriter):
    def _pack_val(self, val, vtype, add_vtype, sub_type=None):
        if isinstance(val, list) and not val:  # the tiny target's merges, which it would refuse
            return struct.pack("<IIQ", vtype, gguf.GGUFValueType.STRING, 0)
        return super()._pack_val(val, vtype, add_vtype, sub_type)


def write(path, metadata, tensors, **options):
    """A tensor is an array, or a type and its bytes. A key whose value is None is left out."""
    metadata = {key: value for key, value in metadata.items() if value is not None}
    writer = _Writer(path, metadata.pop("general.architecture"), **options)
    for key, value in metadata.items():
        kind = gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    for name, tensor in tensors.items():
        kind, data = tensor if isinstance(tensor, tuple) else (None, tensor)
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def quantized(tensors, kind=Type.Q8_0):
    def fits(name, tensor):
        return tensor.ndim > 1 and tensor.shape[-1] % 32 == 0 and not name.endswith(".bias")

    return {n: (kind, gguf.quantize(t, kind)) if fits(n, t) else t for n, t in tensors.items()}


def vocabulary(size=288):
    """Of the tiny target."""
    stored = json.loads((TARGET / "tokenizer.json").read_text())
    tokens = sorted(stored["model"]["vocab"], key=stored["model"]["vocab"].get)[:256]
    tokens += [token["content"] for token in stored["added_tokens"]]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens + [f"[PAD{n}]" for n in range(len(tokens), size)],
        "tokenizer.ggml.token_type": [1] * 256 + [3] * 3 + [5] * (size - len(tokens)),
        "tokenizer.ggml.merges": [],
        "tokenizer.ggml.bos_token_id": 256,
        "tokenizer.ggml.eos_token_id": 257,
        "tokenizer.chat_template": (TARGET / "chat_template.jinja").read_text(),
    }


@cache
def target():
    """The tiny target's metadata and tensors, which the caller must not change."""
    metadata, tensors = converted(TARGET, "llama")
    turns = 32 * 500000.0 ** -(np.arange(8) / 8) / (2 * np.pi)
    kept = ((turns - 1) / 3).clip(0, 1)
    return metadata, tensors | {"rope_freqs.weight": np.float32(1 / (kept + (1 - kept) / 8))}


def write_target(path, changes=None, **options):
    metadata, tensors = target()
    return write(path, metadata | (changes or {}), tensors, **options)


def converted(folder, architecture, keys=None):
    """`keys` are the architecture's own, without its prefix."""
    spec = load(folder).spec
    mixers = [layer.mixer for layer in spec.layers]
    attention = [mixer for mixer in mixers if isinstance(mixer, Attention)][-1]
    net = next((mixer for mixer in mixers if isinstance(mixer, DeltaNet)), None)
    sizes = [layer.feed.size for layer in spec.layers if isinstance(layer.feed, Mlp)]
    common = {
        "block_count": len(mixers) + bool(spec.mtp),
        "nextn_predict_layers": 1 if spec.mtp else None,
        "context_length": spec.context_size,
        "embedding_length": spec.hidden_size,
        "feed_forward_length": sizes if len(set(sizes)) > 1 else max(sizes, default=None),
        "attention.head_count": attention.heads,
        "attention.head_count_kv": attention.kv_heads,
        "attention.key_length": attention.head_dim,
        "attention.layer_norm_rms_epsilon": spec.decoder.norm_eps,
        "rope.freq_base": attention.rope.theta if attention.rope else None,
    }
    if net:
        common |= {
            "ssm.conv_kernel": net.taps,
            "ssm.state_size": net.key_dim,
            "ssm.group_count": net.key_heads,
            "ssm.time_step_rank": net.value_heads,
            "ssm.inner_size": net.value_width,
        }
    metadata = {f"{architecture}.{key}": value for key, value in (common | (keys or {})).items()}
    metadata |= {"general.architecture": architecture} | vocabulary(spec.vocab_size)
    published = {
        re.sub(r"^(model\.|language_model\.)+", "model.", name): tensor.astype(np.float32)
        for name, tensor in read(folder)[1].items()
        if not re.search("vis|multi_modal", name)
    }
    names = gguf.get_tensor_name_map(ARCHITECTURES[architecture], len(mixers) + 1)
    dense = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, len(mixers))  # among experts
    tensors, stacks = {}, {}
    for name, tensor in published.items():
        if architecture in ("llama", "mistral3", "granite", "smollm3") and re.search(
            "[qk]_proj", name
        ):
            halves = tensor.reshape(-1, 2, attention.head_dim // 2, *tensor.shape[1:])
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        if "linear_attn" in name:
            tensor = _delta_net(name, tensor, net, is_tiled=architecture != "qwen3next")
        elif "norm" in name and architecture.startswith(_NORMS_FROM_ONE):
            tensor = tensor + 1
        name = name.replace("mtp.layers.0.", f"model.layers.{len(mixers)}.")
        layer = re.fullmatch(r"model\.layers\.(\d+)\.(?:mlp\.(?=experts))?(.*)", name)
        if name.startswith("mtp."):
            tensors[f"blk.{len(mixers)}.nextn.{_MTP[name.split('.')[1]]}.weight"] = tensor
        elif layer and architecture == "gpt-oss" and layer[2].startswith("experts."):
            tensors |= _gpt_oss_experts(layer[1], layer[2].removeprefix("experts."), tensor)
        elif layer and (expert := re.fullmatch(r"experts\.(\d+)\.(\w+)_proj.weight", layer[2])):
            stack = stacks.setdefault(f"blk.{layer[1]}.ffn_{expert[2]}_exps.weight", {})
            stack[int(expert[1])] = tensor
        elif layer and layer[2] in _RENAMED:
            tensors[f"blk.{layer[1]}.{_RENAMED[layer[2]]}"] = tensor
        else:
            asked = name.replace("model.lm_head", "lm_head"), (".weight", ".bias")
            name = names.get_name(*asked) or dense.get_name(*asked)
            tensors[name] = tensor[0] if "inp_shexp" in name else tensor
    for name, stack in stacks.items():
        tensors[name] = np.stack([stack[index] for index in range(len(stack))])
    return metadata, tensors


def _gpt_oss_experts(block, name, tensor):
    matrix, is_bias = name.removesuffix("_bias").removesuffix("_proj"), name.endswith("_bias")
    halves, rows = matrix.split("_"), tensor if is_bias else tensor.mT
    for index, half in enumerate(halves):
        suffix = "bias" if is_bias else "weight"
        yield f"blk.{block}.ffn_{half}_exps.{suffix}", rows[:, index :: len(halves)]


def _delta_net(name, tensor, net, is_tiled):
    def tiled(rows):
        each = net.value_heads // net.key_heads if is_tiled else 1
        return rows.reshape(net.key_heads, each, -1).swapaxes(0, 1).reshape(rows.shape)

    if "qkvz" in name:  # as in early files. The converter now splits it
        return tensor
    if "out_proj" in name:
        return tiled(tensor.T).T
    if "qkv" in name or "conv1d" in name:
        first, tensor = net.channels - net.value_width, tensor.squeeze()
        return np.concatenate([tensor[:first], tiled(tensor[first:])])
    return tensor if "norm" in name else tiled(-np.exp(tensor) if "A_log" in name else tensor)


def add_to_ollama(store, name, file, renderer="", **layers):
    """`layers` are texts or JSON, by the end of their media type. Returns the manifest."""

    def blob(kind, data):
        data = data if isinstance(data, bytes | str) else json.dumps(data)
        data = data if isinstance(data, bytes) else data.encode()
        digest = hashlib.sha256(data).hexdigest()
        (store / "blobs").mkdir(parents=True, exist_ok=True)
        (store / "blobs" / f"sha256-{digest}").write_bytes(data)
        return {"mediaType": f"application/vnd.{kind}", "digest": f"sha256:{digest}"}

    layers |= {"model": file.read_bytes()} if file else {}
    manifest = {
        "schemaVersion": 2,
        "config": blob("docker.container.image.v1+json", {"renderer": renderer}),
        "layers": [blob(f"ollama.image.{kind}", data) for kind, data in layers.items()],
    }
    path = store / "manifests" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(manifest))
    return path
