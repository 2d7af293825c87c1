"""Devices, and compiled models running on them."""
