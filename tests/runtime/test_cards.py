"""Old, new, integrated and failing NVIDIA cards, as the stand-in plays them."""

import gc
import os
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from drafting import GREEDY, loop_of, tiny

from cuda_stand_in import LATE_COPIES, Card
from hardware import apart, required
from mlcspec.artifact.library import Manifest, cache_shapes
from mlcspec.compiler.gpu import machine_code
from mlcspec.engine.setup import model_files
from mlcspec.engine.speculation.timing import pass_seconds
from mlcspec.errors import EngineStoppedError, MlcspecError
from mlcspec.host import gpus, nvidia
from mlcspec.runtime.discovery import open_device
from mlcspec.runtime.gpu.base import Hardware
from mlcspec.runtime.library import Library
from mlcspec.runtime.model import Model
from mlcspec.runtime.rows import Rows
from mlcspec.stages.prepare import prepare
from support import VECTORS

pytestmark = pytest.mark.gpu


def let_auto_see_the_cards():
    gpus.DEVICE_FILES = [__file__]


def answers(engine):
    return engine.generate("a", max_tokens=3, **GREEDY).usage.completion_tokens == 3


def write_out_of_bounds(model, forward=Model.forward):
    rows = Rows()
    rows.add(0, rows.share([-1000]), 1)
    with pytest.raises((MlcspecError, RuntimeError), match=r"(?i)illegal"):
        model.queue.download(forward(model, rows))


@apart(Card(61), Card(90), Card(130))
def test_a_library_is_built_for_the_chosen_card_alone():
    built, with_library = [], model_files.with_library
    model_files.with_library = lambda *given: built.append(with_library(*given)) or built[-1]
    let_auto_see_the_cards()
    for request, label, arch in [("auto", "cuda:1", "sm_90"), ("cuda:2", "cuda:2", "sm_130")]:
        with tiny(device=request, mode="disable") as engine:
            assert engine.core.device.label == label and answers(engine)
        assert Manifest.read(built[-1].library).arch == (arch,)
    assert nvidia.default_archs() == [90, 130]  # what `compile` builds for


@pytest.mark.parametrize("compiler", [machine_code.nvrtc, machine_code.nvcc])
def test_a_card_that_the_compiler_does_not_know_gets_an_earlier_ones_code(compiler):
    report = required(compiler)('extern "C" __global__ void nothing() {}', [85, 990]).report
    built = sorted(int(line.split("sm_")[1][:-1]) for line in report.splitlines() if "sm_" in line)
    assert len(built) == 2 and built[0] == 80 and 90 <= built[1] < 990


@apart(Card())
def test_a_kernels_fault_fails_the_requests_and_spares_the_process():
    idle, engine = (tiny(device="cuda", mode="disable") for _ in range(2))
    assert answers(engine)
    engine.core.worker.call(lambda loop: write_out_of_bounds(loop.target))
    with pytest.raises(EngineStoppedError, match=r"(?i)illegal"):
        answers(engine)
    engine.close(), idle.close()
    del engine, idle
    gc.collect()
    with pytest.raises(MlcspecError, match="does not work"):
        open_device("cuda")


@apart(Card(), Card())
def test_auto_goes_on_to_the_next_card_after_a_kernels_fault():
    def forward(model, rows, working=Model.forward):
        if model.device.label == "cuda":
            write_out_of_bounds(model)
        return working(model, rows)

    Model.forward = forward
    let_auto_see_the_cards()
    with tiny(device="auto", mode="disable") as engine:
        gc.collect()
        assert engine.core.device.label == "cuda:1" and answers(engine)


@apart(Card(memory=1 << 20), Card(memory=1 << 30))
def test_each_card_reports_its_own_memory():
    small, large = open_device("cuda:0"), open_device("cuda:1")
    assert small.free_bytes() <= 1 << 20 < large.free_bytes()


@apart(Card())
def test_closing_an_engine_frees_a_healthy_card():
    with tiny(device="cuda", mode="disable", max_total_seq_length=100_000) as engine:
        device, pool = (
            engine.core.device,
            sum(map(np.prod, cache_shapes(loop_of(engine).target.spec, 100_000))),
        )
        before = device.free_bytes()
    assert device.free_bytes() >= before + 4 * pool


@apart(Card(memory=1 << 20, integrated=True), Card(memory=1 << 20))
def test_an_integrated_card_has_the_hosts_available_memory():
    integrated, discrete = open_device("cuda:0"), open_device("cuda:1")
    psutil.virtual_memory = lambda: SimpleNamespace(available=5 << 30)
    assert (integrated.hardware, integrated.free_bytes()) == (Hardware.INTEGRATED, 5 << 30)
    assert discrete.hardware == Hardware.DISCRETE and discrete.free_bytes() <= 1 << 20


@apart(Card())
def test_a_copy_that_runs_late_still_reads_what_was_uploaded():
    os.environ[LATE_COPIES] = "1"
    device, tensors = open_device("cuda"), []
    for value, send in enumerate([device.upload, device.place, device.upload, device.upload]):
        tensors.append(send(source := np.full(100, value, np.int32)))
        source[:] = -1
    assert [device.download(tensor).tolist() for tensor in tensors] == [[n] * 100 for n in range(4)]
    assert not device._sources, "a download ends the wait"


@apart(Card())
def test_passes_of_every_size_stay_within_the_recorded_workspace():
    device, target = open_device("cuda"), prepare(VECTORS / "target", None, "cuda", "q0f32")
    library = Library(device, target.library, target.weights.tensors)
    model = Model(library, library.max_rows)
    columns = model.columns(model.column_ids(np.ones(model.output_size, bool)))
    before = device.free_bytes()
    for count in (1, 8, 30, model.max_rows) * 2:
        pass_seconds(model, columns, count)
    layouts = model.queue._launch._layouts._known.values()
    inputs = sum({each.buffer.data_ptr(): 4 * each.buffer.shape[0] for each in layouts}.values())
    recorded = device.workspace_bytes(target.manifest)
    assert recorded / 3 < before - device.free_bytes() - inputs <= recorded
