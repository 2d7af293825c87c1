"""Import this before TVM.

tvm_ffi imports torch wherever it is installed, which costs seconds and hundreds of megabytes.
"""

import sys

_hide_torch = "torch" not in sys.modules
if _hide_torch:
    sys.modules["torch"] = None  # type: ignore[assignment]  # importing it raises ImportError
try:
    import tvm_ffi  # noqa: F401
finally:
    if _hide_torch:
        del sys.modules["torch"]
