"""Relax graphs and TIR kernels, built into one library."""

import mlcspec.ffi  # noqa: F401
