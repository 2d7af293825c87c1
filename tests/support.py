"""Helpers shared by the test suites."""

from pathlib import Path

VECTORS = Path(__file__).parent / "data" / "vectors"
