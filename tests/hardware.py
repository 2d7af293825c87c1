"""Which GPUs the tests can use. Under MLCSPEC_REQUIRE_DEVICES=1, as in CI, a lack is a failure."""

import inspect
import os
import subprocess
import sys
from collections import Counter, defaultdict
from functools import cache, wraps
from pathlib import Path

import pytest

from mlcspec.errors import MlcspecError
from mlcspec.host import nvidia

try:
    import cuda_stand_in
except ModuleNotFoundError:  # the GPU bundle goes without
    cuda_stand_in = None

# With no GPU, software drivers run the first two, and the stand-in runs CUDA.
KINDS = os.environ.get("MLCSPEC_TEST_DEVICES", "opencl,vulkan,cuda").split(",")
GPUS = [pytest.param(kind, marks=pytest.mark.gpu) for kind in KINDS]


def required(get, *arguments):
    try:
        return get(*arguments)
    except MlcspecError as error:
        give_up = pytest.fail if os.environ.get("MLCSPEC_REQUIRE_DEVICES") == "1" else pytest.skip
        give_up(str(error))


def usable(kind):
    from mlcspec.runtime.discovery import open_device

    if kind == "cuda" and uses_stand_in():
        required(cuda_stand_in.plug_in)
    required(open_device, kind)
    return kind


@cache
def uses_stand_in():
    try:
        return not nvidia.cards()
    except MlcspecError:
        return cuda_stand_in is not None


def prepare_for(test):
    """Only a test on CUDA gets the stand-in. Any other has the real NVRTC, as do its processes."""
    parameters = _parameters(test)
    if "cuda" in (parameters.get("device"), parameters.get("gpu")) and uses_stand_in():
        required(cuda_stand_in.plug_in)
    elif cuda_stand_in:
        cuda_stand_in.unplug()


def in_turn(tests):
    """A covering design: each value of each of a test's parameters meets every kind of GPU.

    Each combination of values still runs, but on one kind alone where that is enough.

    Vulkan's software driver is the slowest, and above the kernels it runs OpenCL's code. So beside
    OpenCL it takes only the first case in each of the engine's files.
    """
    cases = defaultdict(lambda: defaultdict(dict))  # by test, then kind, then values
    left_out, on_vulkan = set(), {}
    for test in tests:
        kind = _parameters(test).get("device")
        if kind == "vulkan" and "opencl" in KINDS and test.path.parent.name == "engine":
            if on_vulkan.setdefault(test.path, test) is not test:
                left_out.add(test)
        elif kind in KINDS:
            values = ((k, repr(v)) for k, v in _parameters(test).items() if k != "device")
            cases[test.path, test.originalname][kind].setdefault(frozenset(values), []).append(test)
    for by_kind in cases.values():
        for kind, chosen in _covers(by_kind).items():
            left_out.update(*(same for case, same in by_kind[kind].items() if case not in chosen))
    return [test for test in tests if test not in left_out]


def _covers(by_kind):
    """Greedily, the case with the most new values; among equals, one that has not run yet."""
    chosen, runs = {kind: [] for kind in by_kind}, Counter()
    for kind, cases in by_kind.items():
        unmet = set().union(*cases)
        while unmet or not chosen[kind]:
            _, case = max(((len(unmet & c), -runs[c], -i), c) for i, c in enumerate(cases))
            chosen[kind].append(case)
            runs[case] += 1
            unmet -= case
    for case in dict.fromkeys(case for cases in by_kind.values() for case in cases):
        if not runs[case]:
            kinds = [kind for kind in by_kind if case in by_kind[kind]]
            min((chosen[kind] for kind in kinds), key=len).append(case)
    return chosen


def _parameters(test):
    return test.callspec.params if hasattr(test, "callspec") else {}


def apart(*cards):
    """Runs the test in a process of its own, since a fault lasts as long as the process."""

    def decorate(test):
        @wraps(test)
        def run(**values):
            module = f"__import__('runpy').run_path({inspect.getfile(test)!r})"
            found = f"{module}[{test.__name__!r}].__wrapped__"
            command = [sys.executable, "-c", f"{found}(**{values!r})"]
            environment = os.environ | required(cuda_stand_in.environment, *cards)
            subprocess.run(command, env=environment, cwd=Path(__file__).parent, check=True)

        return run

    return decorate
