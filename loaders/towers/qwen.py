"""The tower of Qwen3.5 and its successors."""

import math

from mlcspec.loaders.encoders.family import Reader
from mlcspec.loaders.families.decoder import Taken
from mlcspec.loaders.families.rope import rope_key
from mlcspec.loaders.towers.family import TowerFamily, as_patch_matrix, floats, made, take_layers
from mlcspec.spec.encoder import Dense
from mlcspec.spec.layers import Rope
from mlcspec.spec.model import Decoder, ModelSpec
from mlcspec.spec.vision import Patches, Vision

_LAYER: dict[str, tuple[str, ...]] = {
    "attention_norm": ("norm1",),
    "qkv": ("attn.qkv",),
    "attention_out": ("attn.proj",),
    "mlp_norm": ("norm2",),
    "up": ("mlp.linear_fc1",),
    "down": ("mlp.linear_fc2",),
}
_MERGER = {"final_norm": "norm", "head.0.dense": "linear_fc1", "head.1.dense": "linear_fc2"}


class Qwen35(TowerFamily):
    defaults = {
        "depth": 27,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_heads": 16,
        "patch_size": 16,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
        "num_position_embeddings": 2304,
    }
    modules = r"visual\."

    def vision(self) -> Vision:
        processor, text = self.processor, self.whole.section("text_config")
        areas, rope = processor.section("size"), text.section(rope_key(text))
        least = processor.number("min_pixels", areas.number("shortest_edge", 2**16))
        most = processor.number("max_pixels", areas.number("longest_edge", 2**24))
        stated = rope.numbers("mrope_section", 3) if rope.has("mrope_section") else (11, 11, 10)
        time, height, width = map(int, stated)
        cell, pixels = self.patch * self.config.size("spatial_merge_size"), self.pixels()
        if most < max(least, cell**2):
            processor.reject("size", "allows no picture")
        self.whole.check()
        return Vision(
            cell=cell,
            resizing="bounded",
            least_pixels=int(least),
            most_pixels=int(most),
            written="<|vision_start|><|image_pad|><|vision_end|>",
            placeholder="<|image_pad|>",
            row_token="<|image_pad|>",
            mrope_section=(time, height, width),
            **pixels,
        )

    def spec(self) -> ModelSpec:
        config, merge = self.config, self.config.size("spatial_merge_size")
        rope = Rope(config.section("rope_parameters").number("rope_theta", 1e4))
        layers = (self.biased_layer(config.size("num_heads"), rope),) * config.size("depth")
        grid = math.isqrt(config.size("num_position_embeddings"))
        decoder = Decoder(layers, 1e-6, layer_norm=True)
        patches = Patches(self.patch, merge, "join", grid)
        return self.tower(decoder, patches, Dense(self.hidden * merge**2, "gelu"))

    def take(self, reader: Reader, spec: ModelSpec) -> Taken:
        """A picture is repeated for each time of the convolution, so their kernels add up."""
        size, hidden, patch = self.config.size, self.hidden, self.patch
        shape = hidden, 3, size("temporal_patch_size"), patch, patch
        positions = floats(reader, "pos_embed.weight", size("num_position_embeddings"), hidden)
        taken = made(
            patches=as_patch_matrix(floats(reader, "patch_embed.proj.weight", *shape).sum(axis=2)),
            patches_bias=floats(reader, "patch_embed.proj.bias", hidden),
            patch_positions=positions.ravel(),
        )
        for name, module in _MERGER.items():
            taken |= reader.take(name, f"merger.{module}")
        is_split = "blocks.0.attn.q.weight" in reader.tensors  # in Ollama's files
        layer = _LAYER | ({"qkv": ("attn.q", "attn.k", "attn.v")} if is_split else {})
        return taken | take_layers(reader, spec, "blocks", layer)
