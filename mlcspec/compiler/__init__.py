"""Relax graphs and TIR kernels, built into one library."""

from mlcspec.host.ffi import import_without_torch

import_without_torch("tvm")
