"""Devices, and compiled models running on them."""

from mlcspec.host.ffi import import_without_torch

import_without_torch("tvm_ffi")
