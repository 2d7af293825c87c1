"""Checkpoints as they are published, turned into a validated spec and named tensors."""

from mlcspec.loaders.loading import describe, load
from mlcspec.loaders.mlc import mlc_quantization

__all__ = ["describe", "load", "mlc_quantization"]
