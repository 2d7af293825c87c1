"""The config.json that a GGUF file's keys, and llama.cpp's assumptions, amount to."""

import math
from typing import Any

import numpy as np

from mlcspec.errors import MlcspecError
from mlcspec.loaders.gguf.blocks import as_matrix
from mlcspec.loaders.gguf.model import ARCHITECTURES, GgufModel
from mlcspec.spec.limits import LIMITS

Config = dict[str, Any]

# Ollama's converter has had other names for these.
_OLLAMA_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
_OLLAMA_GEMMA3_KEYS = (
    "gemma3.mm.tokens_per_image",
    "gemma3.rope.global.freq_base",
    "gemma3.rope.local.freq_base",
    "tokenizer.ggml.add_padding_token",
    "tokenizer.ggml.add_unknown_token",
)
_EPSILON = "attention.layer_norm_rms_epsilon"
_LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}
_WITH_EXPERTS = ("qwen3moe", "qwen3next", "qwen35moe", "gemma4", "gpt-oss", "gptoss")


def read_config(model: GgufModel) -> Config:
    return _Translator(model).config()


class _Translator:
    def __init__(self, model: GgufModel) -> None:
        self._model, self._name = model, model.architecture
        self._keys = keys = model.fields(self._name)
        for old, new in _OLLAMA_KEYS.items():
            keys.values.setdefault(new, keys.values.get(old))
        if self._name == "gemma3":
            self._complete_gemma3()
        if model.is_gpt_oss:
            self._complete_gpt_oss()
        blocks = keys.size("block_count")
        if blocks > LIMITS["num_hidden_layers"]:
            keys.reject("block_count", f"is {blocks}, above the limit")
        drafting = keys.size("nextn_predict_layers", 0, least=0) if model.is_recurrent else 0
        self._layers = blocks - drafting
        if self._layers < 1:
            keys.reject("nextn_predict_layers", "leaves no other layers")
        self._hidden = keys.size("embedding_length")
        self._heads = self._largest("attention.head_count")
        self._head_dim = keys.size("attention.key_length", max(self._hidden // self._heads, 1))
        keys.check()

    def config(self) -> Config:
        keys, name = self._keys, self._name
        self._refuse_variants()
        config = {
            "model_type": ARCHITECTURES[name],
            "num_hidden_layers": self._layers,
            "hidden_size": self._hidden,
            "num_attention_heads": self._heads,
            "num_key_value_heads": self._largest("attention.head_count_kv", self._heads),
            "head_dim": self._head_dim,
            "vocab_size": self._model.tensors["token_embd.weight"].shape[0],
            "max_position_embeddings": keys.size("context_length"),
            "rms_norm_eps": keys.number(_EPSILON),
            "tie_word_embeddings": "output.weight" not in self._model.tensors,
            "attention_bias": "blk.0.attn_output.bias" in self._model.tensors,
            "hidden_act": keys.text("hidden_activation"),
            "hidden_activation": keys.text("hidden_activation"),
        }
        if self._blocks_with("ffn_down.weight"):
            config["intermediate_size"] = min(self._by_layer("feed_forward_length"))
        if name in _WITH_EXPERTS and self._blocks_with("ffn_gate_inp.weight"):
            config |= self._experts()
        if self._model.is_gpt_oss:
            config |= self._gpt_oss()
        elif name.startswith("gemma"):
            config |= self._gemma4() if name.startswith("gemma4") else self._gemma()
        else:
            config["rope_parameters"] = self._phi_rope() if name == "phi3" else self._rope()
            config |= self._qwen35() if self._model.is_recurrent else self._llama()
        if name == "gemma4-assistant":  # the converter leaves out its clusters of tokens
            width = keys.size("embedding_length_out")
            config = {"model_type": ARCHITECTURES[name], "text_config": config}
            config["backbone_hidden_size"] = width
        keys.check()
        return config

    def _refuse_variants(self) -> None:
        keys, origin = self._keys, self._model.origin
        if "token_embd.weight" not in self._model.tensors:
            raise MlcspecError(f"{origin} has no token_embd.weight. Give a whole model's file.")
        if keys.values.get("nextn_predict_layers") and 0 not in self._blocks_with(
            "attn_norm.weight"
        ):
            raise MlcspecError(
                f"{origin} holds an MTP layer alone, which is not supported. Use a file that has "
                "both the model and that layer, which then drafts by itself."
            )
        keys.refuse_variants({"attention.causal": True})
        if self._name == "granite":  # its switch for RoPE
            keys.refuse_variants({"rope.scaling.finetuned": True})
        if keys.values.get("pooling_type"):
            keys.reject("pooling_type", "marks a model for embeddings, which is not supported")
        if keys.values.get("expert_count") and self._name not in _WITH_EXPERTS:
            keys.reject("expert_count", f"is not supported: experts load only in {_WITH_EXPERTS}")

    def _llama(self) -> Config:
        keys = self._keys
        match self._name:
            case "granite":
                return {
                    "attention_multiplier": self._set("attention.scale") or self._head_dim**-0.5,
                    "embedding_multiplier": self._set("embedding_scale"),
                    "residual_multiplier": self._set("residual_scale"),
                    "logits_scaling": keys.number("logit_scale"),
                }
            case "smollm3":
                rotated = keys.choices("attention.rope_pattern", (0, 1), self._layers)
                return {"no_rope_layers": rotated or None}
            case "phi3":
                return {
                    "sliding_window": keys.size("attention.sliding_window", 0, least=0) or None,
                    "original_max_position_embeddings": self._original_context(),
                }
            case "llama" if divisors := self._vector("rope_freqs"):
                return {"rope_freqs": divisors}
        return {}

    def _experts(self) -> Config:
        routed, keys = self._blocks_with("ffn_gate_inp.weight"), self._keys
        chosen = keys.size("expert_used_count")
        return {
            "enable_moe_block": True,
            "num_experts": keys.size("expert_count"),
            "num_experts_per_tok": chosen,
            "top_k_experts": chosen,
            "moe_intermediate_size": self._largest("expert_feed_forward_length"),
            "shared_expert_intermediate_size": self._set("expert_shared_feed_forward_length"),
            "norm_topk_prob": True,
            "mlp_only_layers": [index for index in range(self._layers) if index not in routed],
        }

    def _qwen35(self) -> Config:
        keys, tensors, recurrent = self._keys, self._model.tensors, self._blocks_with("ssm_a")
        value_heads = keys.size("ssm.time_step_rank")
        has_mtp = self._layers in self._blocks_with("nextn.eh_proj.weight")
        return {
            "layer_types": [
                "linear_attention" if index in recurrent else "full_attention"
                for index in range(self._layers)
            ],
            "linear_num_key_heads": keys.size("ssm.group_count"),
            "linear_num_value_heads": value_heads,
            "linear_key_head_dim": keys.size("ssm.state_size"),
            "linear_value_head_dim": keys.size("ssm.inner_size") // value_heads,
            "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
            "mtp_num_hidden_layers": int(has_mtp or "mtp.fc.weight" in tensors),
        }

    def _gpt_oss(self) -> Config:
        return {
            "intermediate_size": self._largest("expert_feed_forward_length"),
            "attention_bias": True,
            "sliding_window": self._keys.size("attention.sliding_window"),
            "layer_types": self._window_pattern(2),
            "rope_parameters": self._rope(150000),
        }

    def _complete_gpt_oss(self) -> None:
        """Ollama's files leave out some of this, and all early ones the last."""
        values = self._keys.values
        values.setdefault("expert_feed_forward_length", values.get("feed_forward_length"))
        values.setdefault("rope.scaling.type", "yarn")
        values.setdefault("rope.scaling.yarn_truncate", False)

    def _gemma(self) -> Config:
        """The file has no scale for queries. The 27B models' is not that of their heads' size."""
        keys, is_second = self._keys, self._name == "gemma2"
        is_27b = self._layers == _LAYERS_OF_27B[self._name]
        window = keys.size("attention.sliding_window", 4096 * is_second, least=0)
        config = {
            "query_pre_attn_scalar": self._hidden // self._heads if is_27b else self._head_dim,
            "sliding_window": window or None,
            "layer_types": self._window_pattern(2 if is_second else 6 if window else 1),
        }
        if is_second:
            return config | {
                "attn_logit_softcapping": keys.number("attn_logit_softcapping", 50),
                "final_logit_softcapping": keys.number("final_logit_softcapping", 30),
                "rope_parameters": self._rope(),
            }
        return config | {
            "final_logit_softcapping": self._set("final_logit_softcapping"),
            "rope_parameters": self._ropes(self._rope(1e6)),
        }

    def _complete_gemma3(self) -> None:
        """Ollama's files leave out what its own code knew."""
        model, values = self._model, self._keys.values
        is_ollamas = _EPSILON not in values or any(name.startswith("v.") for name in model.tensors)
        if is_ollamas or any(key in model.metadata for key in _OLLAMA_GEMMA3_KEYS):
            values.setdefault(_EPSILON, 1e-6)
            if self._keys.size("context_length") >= 131072:  # all but the smallest
                values.setdefault("rope.scaling.factor", 8.0)

    def _gemma4(self) -> Config:
        keys, types = self._keys, self._window_pattern(6)
        shared = keys.size("attention.shared_kv_layers", 0, least=0)
        local_dim = keys.size("attention.key_length_swa")
        kv_heads = self._by_layer("attention.head_count_kv")
        full = {index for index, kind in enumerate(types) if kind == "full_attention"}
        divisors = self._vector("rope_freqs")
        turning = divisors.count(1)
        if not turning or min(divisors[turning:], default=math.inf) < 1e20:
            raise MlcspecError(
                f"In {self._model.origin}, rope_freqs.weight is missing, or does more than hold "
                "the slowest pairs still. Use another file of the model."
            )
        if keys.size("rope.dimension_count_swa", local_dim) != local_dim:
            keys.reject("rope.dimension_count_swa", "below the heads' size is not supported")
        rope = {"rope_type": "proportional", "rope_theta": keys.number("rope.freq_base", 1e6)}
        rope["partial_rotary_factor"] = _share(2 * turning, self._head_dim)
        keys_only = self._blocks_with("attn_k.weight") - self._blocks_with("attn_v.weight")
        return {
            "layer_types": types,
            "sliding_window": keys.size("attention.sliding_window"),
            "rope_parameters": self._ropes(rope),
            "per_layer_config": {
                str(index): {
                    "head_dim": self._head_dim if index in full else local_dim,
                    "num_key_value_heads": kv_heads[index],
                }
                for index in range(self._layers)
            },
            "num_kv_shared_layers": shared,
            "use_double_wide_mlp": len(set(self._by_layer("feed_forward_length"))) > 1,
            "attention_k_eq_v": bool(full & keys_only),
            "final_logit_softcapping": self._set("final_logit_softcapping"),
            "hidden_size_per_layer_input": self._set("embedding_length_per_layer_input") or 0,
            "vocab_size_per_layer_input": self._model.tensors.get(
                "per_layer_token_embd.weight", self._model.tensors["token_embd.weight"]
            ).shape[0],
        }

    def _window_pattern(self, usual_period: int) -> list[str]:
        keys, key = self._keys, "attention.sliding_window_pattern"
        if isinstance(keys.values.get(key), list):
            local = keys.choices(key, (0, 1), self._layers)[: self._layers]
        else:
            period = keys.size(key, usual_period)
            local = [(index + 1) % period for index in range(self._layers)]
        return ["sliding_attention" if is_local else "full_attention" for is_local in local]

    def _ropes(self, full: Config) -> Config:
        local = {"rope_theta": self._keys.number("rope.freq_base_swa", 1e4)}
        return {"full_attention": full, "sliding_attention": local}

    def _plain_rope(self, theta: float = 1e4) -> Config:
        turning = self._keys.size("rope.dimension_count", self._head_dim)
        return {
            "rope_type": "default",
            "rope_theta": self._keys.number("rope.freq_base", theta),
            "partial_rotary_factor": _share(turning, self._head_dim),
        }

    def _rope(self, theta: float = 1e4) -> Config:
        keys, rope = self._keys, self._plain_rope(theta)
        if growth := self._set("attention.temperature_scale"):
            rope["llama_4_scaling_beta"] = growth
        rope["original_max_position_embeddings"] = self._original_context()
        factor = self._set("rope.scaling.factor") or self._set("rope.scale_linear")
        if keys.text("rope.scaling.type") in (None, "default"):
            keys.values["rope.scaling.type"] = "linear"
        kind = keys.choice("rope.scaling.type", ("none", "linear", "yarn"), "none")
        if kind == "none" or not factor:
            return rope
        rope |= {"rope_type": kind, "factor": factor}
        if kind == "linear":
            return rope
        if keys.number("rope.scaling.yarn_ext_factor", 1) != 1:
            keys.reject("rope.scaling.yarn_ext_factor", "other than 1 is not supported")
        stretch = 0.1 * math.log(max(factor, 1))
        magnitude = (1 + stretch) / (
            1 + stretch * (self._set("rope.scaling.yarn_log_multiplier") or 0)
        )
        magnitude = self._set("rope.scaling.yarn_attn_factor") or magnitude
        return rope | {
            "attention_factor": magnitude * keys.number("rope.scaling.attn_factor", 1),
            "beta_fast": self._set("rope.scaling.yarn_beta_fast"),
            "beta_slow": self._set("rope.scaling.yarn_beta_slow"),
            "truncate": keys.flag("rope.scaling.yarn_truncate", True),
        }

    def _phi_rope(self) -> Config:
        if not (long := self._vector("rope_factors_long")):
            return self._plain_rope()
        return self._plain_rope() | {
            "rope_type": "longrope",
            "long_factor": long,
            "short_factor": self._vector("rope_factors_short"),
            "attention_factor": self._keys.number("rope.scaling.attn_factor", 1),
        }

    def _original_context(self) -> int:
        keys = self._keys
        return keys.size("rope.scaling.original_context_length", keys.size("context_length"))

    def _set(self, key: str) -> float | None:
        """llama.cpp takes 0 for a number that is not set."""
        return self._keys.number(key) if self._keys.values.get(key) else None

    def _by_layer(self, key: str, default: int | None = None) -> list[int]:
        keys = self._keys
        if not isinstance(values := keys.values.get(key), list):
            return [keys.size(key, default)] * self._layers
        if len(values) < self._layers or {*map(type, values)} != {int} or max(values) < 1:
            keys.reject(key, "must give a size for each layer")
            return [1] * self._layers
        return values[: self._layers]

    def _largest(self, key: str, default: int | None = None) -> int:
        """A layer that has no use for a size may give 0."""
        return max(self._by_layer(key, default), default=1)

    def _blocks_with(self, name: str) -> set[int]:
        blocks = range(self._layers + 1)
        return {index for index in blocks if f"blk.{index}.{name}" in self._model.tensors}

    def _vector(self, name: str) -> list[float]:
        """Of a head's pairs. Empty if there is none."""
        name += ".weight"
        if (tensor := self._model.tensors.get(name)) is None:
            return []
        if len(tensor.shape) != 1 or tensor.shape[0] > LIMITS["head_dim"]:
            raise MlcspecError(f"In {self._model.origin}, {name} is {list(tensor.shape)}.")
        values = as_matrix(tensor, name, self._model.origin).astype(np.float32)
        return [float(str(value)) for value in values.ravel()]


def _share(turning: int, head_dim: int) -> float:
    """A little over, since the loader rounds its product down."""
    return 1.0 if turning == head_dim else (turning + 0.5) / head_dim
