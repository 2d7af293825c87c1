"""Which device a request gets, and what is said when it cannot be had."""

import re
from types import SimpleNamespace

import pytest

from hardware import usable
from mlcspec.errors import MlcspecError
from mlcspec.runtime import discovery
from mlcspec.runtime.device import open_device
from mlcspec.runtime.gpu.base import Adapter, Hardware
from support import VECTORS

CHAT = ("chat", VECTORS / "target", "--prompt", "Hi", "--device")


def pretend(monkeypatch, **kinds):
    """A machine with these (name, hardware) adapters of each kind. "broken" ones do not open."""

    def gpu(kind, found):
        def open_one(index):
            if found[index][0] == "broken":
                raise MlcspecError("It is on fire.")
            return SimpleNamespace(kind=kind, name=found[index][0])

        def adapters():
            if not found:
                raise MlcspecError("No driver.")
            return [Adapter(name, "1.0", hardware, 256, 1 << 15) for name, hardware in found]

        open_one.kind, open_one.adapters = kind, adapters
        return open_one

    gpus = {kind: gpu(kind, kinds.get(kind, [])) for kind in discovery.GPUS}
    monkeypatch.setattr(discovery, "GPUS", gpus)
    monkeypatch.setattr(discovery, "DEVICE_FILES", [__file__])


def test_auto_takes_the_first_real_gpu_that_works(monkeypatch, caplog):
    software, broken = ("software", Hardware.SOFTWARE), ("broken", Hardware.DISCRETE)
    pretend(monkeypatch, cuda=[broken], vulkan=[software], opencl=[broken, ("small", 1)])
    assert open_device("auto").name == "small"
    assert "cuda:0. It is on fire" in caplog.text
    pretend(monkeypatch, vulkan=[software], opencl=[broken, software])
    assert open_device("auto").kind == "cpu"


def test_auto_asks_no_driver_where_there_is_no_gpu(monkeypatch, tmp_path):
    pretend(monkeypatch, cuda=[("card", Hardware.DISCRETE)])
    monkeypatch.setattr(discovery, "DEVICE_FILES", [f"{tmp_path}/nvidia*"])
    assert open_device("auto").kind == "cpu"


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:-1", "opencl:a", "cpu:1", "", "cuda:0:0"])
def test_unknown_devices(name):
    with pytest.raises(MlcspecError, match="cuda, vulkan, opencl"):
        open_device(name)


def test_an_index_names_a_device(gpu):
    assert open_device(f"{gpu}:0").name == open_device(gpu).name
    with pytest.raises(MlcspecError, match=f"no {gpu}:99. This machine has {gpu}:0"):
        open_device(f"{gpu}:99")


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["opencl", "vulkan"])
def test_software_drivers_are_known_as_such(kind):
    for adapter in discovery.GPUS[usable(kind)].adapters():
        if "PoCL" in adapter.driver or "llvmpipe" in adapter.name:
            assert adapter.hardware == Hardware.SOFTWARE


@pytest.mark.gpu
def test_a_missing_driver_or_compiler_is_an_error_that_names_the_fix(mlcspec, tmp_path):
    usable("opencl"), usable("vulkan")
    (none := tmp_path / "none").mkdir()
    bare = {"OCL_ICD_VENDORS": none, "VK_ICD_FILENAMES": none / "x", "CUDA_VISIBLE_DEVICES": ""}
    fixes = {"opencl": "pocl-opencl-icd", "vulkan": "mesa-vulkan-drivers", "cuda": "nvidia-smi"}
    report = mlcspec("doctor", **bare)
    for kind, fix in fixes.items():
        assert fix in mlcspec(*CHAT, kind, status=1, **bare)
        assert re.search(rf"{kind} +unusable .*{fix}", report)
    assert re.search(r"auto +ok +cpu", report)
    for compiler, message in [("no-such-compiler", "apt install g++"), ("false", "opencl.cc")]:
        assert message in mlcspec(*CHAT, "opencl", status=1, CXX=compiler, MLCSPEC_HOME=none)


def test_doctor_needs_no_compiler(mlcspec, tmp_path):
    report = mlcspec("doctor", CXX="no-such-compiler", MLCSPEC_HOME=tmp_path)
    assert re.search(r"cpu +ok", report) and re.search(r"c\+\+ +unusable .*install g\+\+", report)


def test_doctor_lists_a_working_device(mlcspec, gpu):
    assert re.search(rf"{gpu}:0 +ok +{re.escape(open_device(gpu).name)}", mlcspec("doctor"))
