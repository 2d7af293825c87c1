"""Checkpoints as they are published, turned into a validated spec and named tensors."""

from mlcspec.loaders.files.mlc import mlc_quantization
from mlcspec.loaders.loading import describe, describe_tower, describe_vision, load, load_tower
from mlcspec.loaders.quantized.methods import has_integer_codes

__all__ = [
    "describe",
    "describe_tower",
    "describe_vision",
    "has_integer_codes",
    "load",
    "load_tower",
    "mlc_quantization",
]
