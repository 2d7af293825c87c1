"""TVM imports torch wherever it is installed, which costs seconds and hundreds of megabytes."""

import importlib
import sys


def import_without_torch(name: str) -> None:
    hide = "torch" not in sys.modules
    if hide:
        sys.modules["torch"] = None  # type: ignore[assignment]  # importing it raises ImportError
    try:
        importlib.import_module(name)
    finally:
        if hide:
            del sys.modules["torch"]
