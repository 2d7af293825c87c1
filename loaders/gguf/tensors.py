"""A GGUF file's tensors under their published names, with the converter's changes undone.

One that is unknown, or that does not fit, is passed on as it is, for the family's loader to name.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlcspec.errors import MlcspecError
from mlcspec.loaders.arrays import LazyArray
from mlcspec.loaders.gguf.blocks import FloatMatrix, Matrix, as_matrix
from mlcspec.loaders.gguf.model import GgufModel

Named = Iterator[tuple[str, Matrix]]

_TOP = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "nextn.pre_projection": "pre_projection",
    "nextn.post_projection": "post_projection",
}
_LAYER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
}
_PHI = {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
_GPT_OSS = {
    "ffn_gate_inp": "mlp.router",
    "attn_sinks.weight": "self_attn.sinks",
    "attn_sinks": "self_attn.sinks",  # Ollama's, like the next
    "attn_out": "self_attn.o_proj",
}
_GEMMA = {
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "ffn_gate_inp.per_expert_scale": "router.per_expert_scale",  # Ollama's
}
_DELTA_NET = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_in": "linear_attn.in_proj_qkvz",  # Qwen3-Next's, like the next
    "ssm_ba": "linear_attn.in_proj_ba",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_dt": "linear_attn.dt_bias",  # Ollama's
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_MTP = {
    "nextn.eh_proj": "mtp.fc",
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm": "mtp.norm",
}
_UNUSED = re.compile(
    r"rope_(freqs|factors_long|factors_short)\.weight"  # the config has these
    r"|(v|a|mm|model\.vision_tower)\..*"  # Ollama's files hold the towers too
    r"|masked_embd_.*"  # an assistant's clusters, which llama.cpp does not use either
    r"|(mtp|blk\.\d+\.nextn)\.(embed_tokens|shared_head.head)\.weight"  # a draft borrows them
)
_IN_LAYER = re.compile(r"(blk|mtp\.layers)\.(\d{1,4})\.(.*)")
_EXPERTS = re.compile(r"ffn_(gate|up|down|gate_up)_exps\.(weight|bias)")
_MAIN_NORM = re.compile(r"(blk\.\d+\.(attn|ffn)|output)_norm\.weight")
_INTERLEAVED = ("llama", "mistral3", "smollm3", "granite")
_NORMS_FROM_ONE = ("gemma2", "gemma3", "qwen3next", "qwen35", "qwen35moe")


def published_tensors(model: GgufModel, config: dict[str, Any]) -> dict[str, LazyArray]:
    """`config` is the model's, and has been found sound."""
    restorer, arrays = _Restorer(model, config.get("text_config", config)), dict[str, LazyArray]()
    for name in model.tensors:
        for published, array in () if _UNUSED.fullmatch(name) else restorer.restore(name):
            arrays[name if published in arrays else published] = array
    if "mtp.fc.weight" in arrays and "model.norm.weight" in arrays:
        arrays.setdefault("mtp.norm.weight", arrays["model.norm.weight"])
    return arrays


class _Restorer:
    def __init__(self, model: GgufModel, config: dict[str, Any]) -> None:
        self._model, self._config, self._name = model, config, model.architecture
        self._is_gemma = self._name.startswith("gemma")
        self._is_hybrid = model.is_recurrent
        self._names = _LAYER | (_GEMMA if self._is_gemma else _PHI if self._name == "phi3" else {})
        self._names |= _DELTA_NET if self._is_hybrid else _GPT_OSS if model.is_gpt_oss else {}
        self._tiled = self._is_hybrid and model.fields(self._name).flag(
            "ssm.v_head_reordered", self._name != "qwen3next"
        )

    def restore(self, name: str) -> Iterator[tuple[str, LazyArray]]:
        stored = self._model.tensors[name]
        matrix = as_matrix(stored, name, self._model.origin)
        is_vector = len(stored.shape) == 1 or name.endswith("_exps.bias")
        if is_vector := is_vector and isinstance(matrix, FloatMatrix):
            matrix = replace(matrix, data=matrix.data.reshape(math.prod(stored.shape), -1))
        for published, piece in self._pieces(name, matrix):
            if is_vector:
                yield published, self._vector(name, published, piece)
            elif isinstance(piece, FloatMatrix) and piece.rows is None and piece.order is None:
                is_taps = published.endswith("conv1d.weight")
                yield published, piece.data.view(piece.dtype)[:, None if is_taps else ...]
            else:
                yield published, piece

    def _vector(self, name: str, published: str, column: Matrix) -> NDArray[np.float32]:
        if column.shape[0] > 2**20:
            raise MlcspecError(f"In {self._model.origin}, {name} is too long for a vector.")
        with np.errstate(all="ignore"):  # conversion names a tensor that is not finite
            values = column.astype(np.float32)[:, 0]
            if _MAIN_NORM.fullmatch(name) and not values.any():  # the file has no checksums
                raise MlcspecError(
                    f"{self._model.origin} is damaged: {name} is all zeros, as in a file that was "
                    "given its full size before it was downloaded. Download it again."
                )
            if published.endswith("A_log"):
                return np.asarray(np.log(-values))
            if published.endswith("shared_expert_gate.weight"):
                return values[None]
            # Ollama's own names for an MTP layer go with norms as they were published.
            is_shifted = self._name in _NORMS_FROM_ONE and not name.startswith("mtp.")
            is_norm = "norm" in name and "ssm_norm" not in name
            return values - 1 if is_shifted and is_norm else values

    def _pieces(self, name: str, matrix: Matrix) -> Named:
        if not (match := _IN_LAYER.fullmatch(name)):
            yield _renamed(name, _TOP) or name, matrix
            return
        index, rest, layers = int(match[2]), match[3], self._config["num_hidden_layers"]
        prefix = f"model.layers.{index}."
        if match[1] != "blk":
            prefix = f"mtp.layers.{index}."
        elif self._is_hybrid and index >= layers:
            prefix = f"mtp.layers.{index - layers}."
        if self._is_hybrid and (published := _renamed(rest, _MTP)):
            yield from [(published, matrix)] * (index == layers)  # one layer is used
        elif experts := _EXPERTS.fullmatch(rest):
            yield from self._experts(prefix, experts[1].split("_"), experts[2], matrix)
        else:
            for part, piece in self._unfused(name.removesuffix(rest), rest, matrix):
                published = _renamed(part, self._names) or part
                yield prefix + published, self._reordered(published, piece)

    def _experts(self, prefix: str, kinds: list[str], suffix: str, stack: Matrix) -> Named:
        count, halves = self._config.get("num_experts", 1), len(kinds)
        prefix, rows = prefix + ("" if self._is_gemma else "mlp."), stack.shape[0]
        for expert in range(count):
            own = stack[expert * rows // count : (expert + 1) * rows // count]
            size = own.shape[0]
            for half, kind in enumerate(kinds):
                piece = own[half * size // halves : (half + 1) * size // halves]
                if self._model.is_gpt_oss:  # whose gate and up rows alternate where they are fused
                    piece = own[half::halves]
                yield f"{prefix}experts.{expert}.{kind}_proj.{suffix}", piece

    def _unfused(self, block: str, name: str, matrix: Matrix) -> Named:
        stem, dot, suffix = name.partition(".")
        rows, find = matrix.shape[0], self._model.tensors.get
        output = find(f"{block}attn_output.weight") or find(f"{block}attn_out.weight")
        if stem == "attn_qkv" and output and self._name != "phi3":
            queries = output.shape[-1] * (1 + self._is_hybrid)  # with their gates
            ends = {"attn_q": queries, "attn_k": (queries + rows) // 2, "attn_v": rows}
        elif stem == "attn_qkv_gate" and self._is_hybrid:
            values = self._config["linear_num_value_heads"] * self._config["linear_value_head_dim"]
            ends = {"attn_qkv": rows - values, "attn_gate": rows}
        elif stem == "ssm_beta_alpha":
            ends = {"ssm_beta": rows // 2, "ssm_alpha": rows}
        else:
            ends = {stem: rows}
        for (part, end), start in zip(ends.items(), [0, *ends.values()], strict=False):
            yield part + dot + suffix, matrix[start:end]

    def _reordered(self, name: str, matrix: Matrix) -> Matrix:
        config, (rows, columns) = self._config, matrix.shape
        module, _, part = name.removesuffix(".weight").removesuffix(".bias").partition(".")
        if self._name in _INTERLEAVED and part in ("q_proj", "k_proj"):
            # The two values that turn together are neighbours in the file.
            dim = config["head_dim"]
            heads = config["num_attention_heads" if part == "q_proj" else "num_key_value_heads"]
            fits = rows == heads * dim
            return matrix[np.arange(rows).reshape(-1, dim // 2, 2).mT.ravel()] if fits else matrix
        if not self._tiled or module != "linear_attn" or part == "norm":
            return matrix
        # The file has each key head's first value head, then each one's second, and so on.
        keys, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
        has_values = part in ("in_proj_qkv", "in_proj_z", "conv1d", "out_proj")
        dim = config["linear_value_head_dim"] if has_values else 1
        first = 2 * keys * config["linear_key_head_dim"] * (part in ("in_proj_qkv", "conv1d"))
        if keys in (1, heads) or first + heads * dim != (columns if part == "out_proj" else rows):
            return matrix
        places = np.arange(heads * dim).reshape(-1, keys, dim).swapaxes(0, 1).ravel()
        if part == "out_proj":  # a block of codes may span two heads, so its inputs move instead
            return replace(matrix, order=np.argsort(places).astype(np.int32))
        return matrix[np.concatenate([np.arange(first), first + places])]


def _renamed(name: str, names: dict[str, str]) -> str | None:
    stem, _, suffix = name.rpartition(".")
    if suffix in ("weight", "bias") and name not in names and stem in names:
        return f"{names[stem]}.{suffix}"
    return names.get(name)
