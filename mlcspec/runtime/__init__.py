"""Devices, and compiled models running on them."""

import mlcspec.ffi  # noqa: F401
