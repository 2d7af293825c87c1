"""Prefixes on disk, which outlive the process. Those in memory are in engine/slots.py."""
