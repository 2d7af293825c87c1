"""Which cases of a kernel's test run where. Each compiles a library, and that takes seconds."""

import pytest

from hardware import GPUS
from mlcspec.host.cpu import CPU_FEATURES, host_features

SLOW = pytest.mark.faults


def on_every_device(names, quick=(), cpu_only=()):
    """Parametrizes `device` and `name`. The default selection has only the CPU's `quick` ones."""
    cases = [pytest.param("cpu", name, marks=() if name in quick else SLOW) for name in names]
    for gpu in GPUS:
        cases += [pytest.param(*gpu.values, n, marks=gpu.marks) for n in names if n not in cpu_only]
    return pytest.mark.parametrize(("device", "name"), cases, indirect=["device"])


def cpu_path(path):
    """As an `arch`."""
    if not host_features() >= set(CPU_FEATURES[path]):
        pytest.skip(f"this CPU cannot run the {path} path")
    return [path]
