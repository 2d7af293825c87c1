"""Checkpoints as they are published, turned into a validated spec and named tensors."""
