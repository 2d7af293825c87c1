"""Which GPUs the tests can use. Under MLCSPEC_REQUIRE_DEVICES=1, as in CI, a lack is a failure."""

import os

import pytest

from mlcspec.errors import MlcspecError

# Software drivers stand in for the first two. CUDA needs a card, so it is tested only where named.
KINDS = os.environ.get("MLCSPEC_TEST_DEVICES", "opencl,vulkan").split(",")
GPUS = [pytest.param(kind, marks=pytest.mark.gpu) for kind in KINDS]


def required(get, *arguments):
    try:
        return get(*arguments)
    except MlcspecError as error:
        give_up = pytest.fail if os.environ.get("MLCSPEC_REQUIRE_DEVICES") == "1" else pytest.skip
        give_up(str(error))


def usable(kind):
    from mlcspec.runtime.device import open_device

    required(open_device, kind)
    return kind
