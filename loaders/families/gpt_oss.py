"""OpenAI's gpt-oss, as its differences from Llama, and the layouts of its experts."""

from dataclasses import replace

import numpy as np

from mlcspec.errors import MlcspecError
from mlcspec.loaders.arrays import CodedMatrix, LazyArray
from mlcspec.loaders.checkpoint import Tensor, Tensors
from mlcspec.loaders.families.llama import Llama, usual_sizes
from mlcspec.spec.layers import SWIGLU_ALPHA, SWIGLU_LIMIT, Attention, Experts
from mlcspec.spec.model import Decoder


class GptOss(Llama):
    model_type = "gpt_oss"
    sizes = usual_sizes(
        layers=36, hidden=2880, mlp=2880, heads=64, vocab=201088, context=131072, eps=1e-5
    ) | {"num_key_value_heads": 8, "head_dim": 64}
    defaults = {
        "sliding_window": 128,
        "attention_bias": True,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "rope_theta": 150000.0,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32.0,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
    }
    unread = ("mlp_bias", "hidden_act")

    def decoder(self) -> Decoder:
        for key, value in (("swiglu_alpha", SWIGLU_ALPHA), ("swiglu_limit", SWIGLU_LIMIT)):
            if self.config.number(key, value) != value:
                self.config.reject(key, f"other than {value:g} is not supported")
        return replace(super().decoder(), rolling=True)

    def attention(self, index: int) -> Attention:
        window = self.window(index, usually=index % 2 == 0)
        return replace(super().attention(index), window=window, sinks=True)

    def feed(self, index: int) -> Experts:
        count = "num_experts" if self.config.has("num_experts") else "num_local_experts"
        experts = self.experts(count, "num_experts_per_tok", "intermediate_size")
        return replace(experts, activation="clamped_swiglu", biased=True)


def take_stack(
    tensors: Tensors, name: str, count: int, outputs: int, inputs: int, halves: int
) -> tuple[Tensor, Tensor]:
    """The experts' matrices, and their biases. With two halves, gate and up rows alternate."""
    array = tensors.arrays.get(name)
    matrices: list[LazyArray]
    if isinstance(array, CodedMatrix):
        taken = tensors.take(name, count * outputs, inputs)
        matrices = [
            part for i in range(count) for part in taken.rows(i * outputs, (i + 1) * outputs)
        ]
    elif isinstance(array, np.ndarray | None):  # floats are published with their inputs first
        is_there = tensors.take(name, count, inputs, outputs).parts
        matrices = [each.T for each in array] if is_there and array is not None else []
    else:
        raise MlcspecError(
            f"In {tensors.origin}, {name} is neither in floats nor in MXFP4. Use the original "
            "gpt-oss, with no adapter that changes its experts."
        )
    weights = tuple(matrix[half::halves] for matrix in matrices for half in range(halves))
    biases = tensors.take(f"{name}_bias", count, outputs)
    return Tensor(weights, name), biases.changed(lambda b: b.reshape(count, -1, halves).mT.ravel())
