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
# Its software driver is the slowest, and above the kernels it runs OpenCL's code.
ON_VULKAN = ("test_exactness.py", "test_references.py", "test_waits.py")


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

    Each combination of values still runs, but on one kind alone where that is enough. The engine's
    tests are slow, and add no kernels to the compiler's, so they are thinned further.
    """
    tests = [test for test in tests if not _is_slow(test)]
    cases = defaultdict(lambda: defaultdict(dict))  # by test, then kind, then values
    for test in tests:
        if (kind := _parameters(test).get("device")) in KINDS:
            values = ((k, repr(v)) for k, v in _parameters(test).items() if k != "device")
            cases[test.path, test.originalname][kind].setdefault(frozenset(values), []).append(test)
    left_out, files = set(), set()
    for (path, _), by_kind in cases.items():
        if path.parent.name == "engine" and by_kind.keys() == {"opencl", "vulkan", "cuda"}:
            covers = _thinned(by_kind, with_vulkan=path.name in ON_VULKAN and path not in files)
            files.add(path)
        else:
            covers = _covers(by_kind)
        for kind, chosen in covers.items():
            left_out.update(*(same for case, same in by_kind[kind].items() if case not in chosen))
    return [test for test in tests if test not in left_out]


def _is_slow(test):
    given = [*_parameters(test).values()]
    return any(
        kind in given and (not values or any(value in given for value in values))
        for kind, *values in (mark.args for mark in test.iter_markers("slow_on"))
    )


def _thinned(by_kind, with_vulkan):
    """OpenCL and CUDA take turns at the cases that both would run, and Vulkan gets one at most."""
    chosen = _covers({kind: by_kind[kind] for kind in ("opencl", "cuda")})
    both = [case for case in chosen["opencl"] if case in chosen["cuda"]]
    for turn, case in enumerate(both if len(both) > 1 else ()):
        chosen["opencl" if turn % 2 else "cuda"].remove(case)
    return chosen | {"vulkan": [*by_kind["vulkan"]][:with_vulkan]}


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
