"""The self-check's comparison with the CPU, against kernels that are wrong in every batch."""

import logging
import os
import re
import tempfile
from dataclasses import replace

import pytest
import tvm_ffi
from spoiling import spoil

from hardware import usable
from mlcspec import Engine, MlcspecError
from mlcspec.compiler.build import compile_model
from mlcspec.compiler.gpu.ops import GpuOps
from mlcspec.engine import checkup
from mlcspec.engine.devices import self_check
from mlcspec.engine.devices.reference import _MappedCpu
from mlcspec.runtime.cpu import Cpu
from mlcspec.runtime.discovery import open_device
from mlcspec.runtime.draws import Draws
from mlcspec.runtime.library import Library
from mlcspec.stages.prepare import prepare
from mlcspec.stages.quantization.seeded import random_weights
from support import VECTORS

pytestmark = pytest.mark.usefixtures("no_cached_checks")


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """The CPU plays a GPU: its library holds another, and it has a fast path."""
    target = prepare(VECTORS / "target", None, "cpu", "q4f16_1")
    library = tmp_path_factory.mktemp("library") / "target.so"
    compile_model(target.config.spec, "q4f16_1", "cpu", library, with_cpu_library=True)

    def start():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Cpu, "fast_paths", lambda self, manifest: ("levers",))
            with Engine(target.folder, "cpu", model_lib=library) as engine:
                return engine.core.fast_paths

    return start


def is_checked(device):
    return not isinstance(device, _MappedCpu)


def halve(states):
    states[:, ::2] = 0


@pytest.mark.faults
def test_a_fast_path_that_is_always_wrong_is_dropped(start, monkeypatch):
    spoil(monkeypatch, lambda m, rows: is_checked(m.device) and m.library.fast_paths, halve)
    assert start() == ()


@pytest.mark.faults
def test_a_device_that_is_always_wrong_is_refused_then_and_later(start, monkeypatch):
    for is_wrong in (True, False):
        spoil(monkeypatch, lambda model, rows, on=is_wrong: on and is_checked(model.device), halve)
        with pytest.raises(MlcspecError, match=r"far from the CPU.*doctor --check"):
            start()


@pytest.mark.faults
def test_a_sampler_with_the_wrong_noise_is_refused(start, monkeypatch):
    add = Draws.add

    def add_wrongly(draws, draw, row):
        is_wrong = is_checked(draws._queue.device)
        return add(draws, replace(draw, key=(7, 7)) if is_wrong else draw, row)

    monkeypatch.setattr(Draws, "add", add_wrongly)
    with pytest.raises(MlcspecError, match="far from the CPU"):
        start()


@pytest.mark.faults
def test_a_temporary_folder_that_forbids_running_code(start, monkeypatch, tmp_path):
    def load_module(path, load=tvm_ffi.load_module):
        if os.path.realpath(path).startswith(str(tmp_path)):
            raise RuntimeError("failed to map segment from shared object")  # as under noexec
        return load(path)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(tvm_ffi, "load_module", load_module)
    assert start() == ("levers",)


@pytest.mark.gpu
@pytest.mark.parametrize("window", [0, 512], ids=["sound", "planted"])
def test_attention_that_forgets_the_start_of_a_long_context(monkeypatch, tmp_path, caplog, window):
    attention = GpuOps.attention

    def forgetful(ops, args, read_by):
        return attention(ops, args._replace(shape=replace(args.shape, window=window)), read_by)

    monkeypatch.setattr(GpuOps, "attention", forgetful)
    monkeypatch.setattr(self_check, "GPU_ROW_COUNTS", (1, 7))
    decoder = checkup.SEEDED.decoder
    spec = replace(checkup.SEEDED, decoder=replace(decoder, layers=decoder.layers[:1]))
    device, tensors = open_device(usable("vulkan")), random_weights(spec)
    compile_model(spec, "q4", device.kind, path := tmp_path / "a.so", with_cpu_library=True)
    with caplog.at_level(logging.INFO):
        result = self_check.check(Library(device, path, tensors), tensors)
    assert result == self_check.CheckResult(is_wrong=bool(window), met_the_cpu=True)
    assert bool(re.search("off the CPU's results by", caplog.text)) == bool(window)
