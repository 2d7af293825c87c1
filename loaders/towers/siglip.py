"""SigLIP, which is the tower of Idefics3 (SmolVLM) and of Gemma 3."""

import math
from abc import abstractmethod
from typing import Literal

import numpy as np

from mlcspec.loaders.encoders.family import Reader
from mlcspec.loaders.families.decoder import Taken
from mlcspec.loaders.towers.family import TowerFamily, as_patch_matrix, floats, made, take_layers
from mlcspec.spec.model import Decoder, ModelSpec
from mlcspec.spec.vision import Patches, Vision

_SIZES = {"intermediate_size": 3072, "num_hidden_layers": 12, "image_size": 224}
_LAYER = {
    "attention_norm": ("layer_norm1",),
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "attention_out": ("self_attn.out_proj",),
    "mlp_norm": ("layer_norm2",),
    "up": ("mlp.fc1",),
    "down": ("mlp.fc2",),
}


class _Siglip(TowerFamily):
    merging: Literal["join", "average"]

    @property
    @abstractmethod
    def merge(self) -> int: ...

    @property
    def side(self) -> int:
        side = self.config.size("image_size")
        if side % (self.patch * self.merge):
            self.config.reject("image_size", f"is no multiple of {self.patch * self.merge}")
        return side

    def spec(self) -> ModelSpec:
        config, grid = self.config, self.side // self.patch
        layer = self.biased_layer(config.size("num_attention_heads"), rope=None)
        layers = (layer,) * config.size("num_hidden_layers")
        decoder = Decoder(layers, config.number("layer_norm_eps", 1e-6), layer_norm=True)
        return self.tower(decoder, Patches(self.patch, self.merge, self.merging, grid))

    def take(self, reader: Reader, spec: ModelSpec) -> Taken:
        hidden, patch, count = self.hidden, self.patch, (self.side // self.patch) ** 2
        kernels = floats(reader, "embeddings.patch_embedding.weight", hidden, 3, patch, patch)
        positions = floats(reader, "embeddings.position_embedding.weight", count, hidden)
        taken = made(
            patches=as_patch_matrix(kernels),
            patches_bias=floats(reader, "embeddings.patch_embedding.bias", hidden),
            patch_positions=positions.ravel(),
        )
        taken |= take_layers(reader, spec, "encoder.layers", _LAYER)
        # The keys' bias adds the same to all of a query's scores, and would coarsen int8 keys.
        but_keys = np.repeat(np.array([1, 0, 1], np.float32), hidden)
        for name in (f"layers.{index}.qkv_bias" for index in range(len(spec.layers))):
            if len(taken[name].parts) == len(_LAYER["qkv"]):  # or one is missing
                taken[name] = taken[name].changed(lambda bias: bias * but_keys)
        reader.tensors.ignore(r"head\..*")  # SigLIP's own pooling
        return taken | reader.take("final_norm", "post_layernorm")


class Idefics3(_Siglip):
    defaults = _SIZES | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
    processing = {"resample": 1}
    modules = r"vision_model\.|connector\."
    merging = "join"

    @property
    def merge(self) -> int:
        return self.whole.size("scale_factor", 2)

    def vision(self) -> Vision:
        processor, side, edge = self.processor, self.side, "<fake_token_around_image>"
        if processor.section("max_image_size").size("longest_edge", side) != side:
            processor.reject("max_image_size", f"other than the tower's {side} is not supported")
        splits = processor.flag("do_image_splitting", True)
        pixels, token = self.pixels(), "<image>"
        longest = processor.section("size").size("longest_edge", 4 * side)
        self.whole.check()
        return Vision(
            cell=self.patch * self.merge,
            resizing="tiles" if splits else "square",
            side=side,
            longest_side=longest,
            written=token,
            placeholder=token,
            row_token=token,
            before=edge + "<global-img>",
            after=edge,
            **pixels,
        )

    def take(self, reader: Reader, spec: ModelSpec) -> Taken:
        head = reader.take("head.0.dense", "modality_projection.proj", biased=False)
        return super().take(reader, spec) | head


class Gemma3(_Siglip):
    defaults = _SIZES | {"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16}
    processing = {"resample": 2}
    modules = r"vision_tower\.(vision_model\.)?|multi_modal_projector\."
    merging = "average"

    @property
    def merge(self) -> int:
        across = math.isqrt(self.whole.size("mm_tokens_per_image", 256))
        return max(self.config.size("image_size") // self.patch // across, 1)

    def vision(self) -> Vision:
        side, pixels, start = self.side, self.pixels(), "<start_of_image>"
        self.whole.check()
        return Vision(
            cell=self.patch * self.merge,
            resizing="square",
            side=side,
            written=start,
            placeholder=start,
            row_token=self.processor.text("image_token") or "<image_soft_token>",
            before="\n\n" + start,
            after="<end_of_image>\n\n",
            both_ways="all",
            **pixels,
        )

    def take(self, reader: Reader, spec: ModelSpec) -> Taken:
        """The weight of the projector's norm goes into its matrix."""
        hidden, width = self.hidden, self.text.hidden_size
        gains = 1 + floats(reader, "mm_soft_emb_norm.weight", hidden)
        matrix = floats(reader, "mm_input_projection_weight", hidden, width).T * gains
        head = made(**{"head.0.dense": matrix, "head.0.dense_bias": np.zeros(width)})
        merged = made(merged_shift=np.zeros(hidden), merged_scale=np.ones(hidden))
        return super().take(reader, spec) | merged | head
