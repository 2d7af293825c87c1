"""Memory on a GPU, and its driver's failures."""

from dataclasses import replace

import numpy as np
import pytest

from mlcspec import Engine
from mlcspec.compiler.build import BACKENDS, compile_model
from mlcspec.compiler.gpu.ops import GpuOps
from mlcspec.errors import MlcspecError
from mlcspec.runtime.discovery import open_device
from mlcspec.runtime.library import Library
from mlcspec.runtime.model import Model
from mlcspec.runtime.rows import Rows
from mlcspec.stages.prepare import prepare
from support import VECTORS, edit_library


def test_uploads_reuse_buffers_but_never_one_in_use(gpu, monkeypatch):
    device, rng = open_device(gpu), np.random.default_rng(0)
    arrays = [rng.random((3, size), np.float32) for size in (0, 1, 5, 5, 5, 400, 500_000)]
    held = [device.upload(array) for array in arrays]
    for array in arrays:
        device.upload(-array)
    monkeypatch.setattr(device, "allocate", None)
    for array, tensor in zip(arrays, held, strict=True):
        np.testing.assert_array_equal(device.download(device.upload(-array)), -array)
        np.testing.assert_array_equal(device.download(tensor), array)
        np.testing.assert_array_equal(device.download(tensor, 2), array[2])


def test_too_large_a_buffer_is_an_error_and_the_device_lives_on(gpu):
    device = open_device(gpu)
    with pytest.raises(MlcspecError, match=r"no room.*at most"):
        device.allocate((device.max_buffer_bytes,), "int32")
    device.max_buffer_bytes = None  # leave it to the driver
    with pytest.raises(MlcspecError, match=r"(?si)no room.*(allocating|out of memory)"):
        device.allocate((1 << 20, 1 << 20), "int32")
    assert device.download(device.upload(np.int32([7]))) == [7]


@pytest.mark.gpu
@pytest.mark.parametrize("gpu", ["opencl", "vulkan"], indirect=True)  # CUDA's are built ahead
def test_a_kernel_that_does_not_build_shows_the_drivers_log(gpu, tmp_path):
    target = prepare(VECTORS / "target", None, gpu, "q4")
    broken = edit_library(target.library, b"fma(", b"fmz(", tmp_path / "broken.so")
    model = Model(Library(open_device(gpu), broken, target.weights.tensors), 1)
    with pytest.raises(MlcspecError, match=r"(?s)build.*embed.*fmz"):
        model.embed([1])


@pytest.mark.slow_on("cuda")
def test_matrices_over_the_buffer_limit_are_split(gpu, monkeypatch, tmp_path):
    target, whole_backend = prepare(VECTORS / "target", None, gpu, "q4"), BACKENDS[gpu]

    def small_backend(arch):
        backend = whole_backend(arch)
        dialect = replace(backend.ops.dialect, max_buffer_bytes=5400)
        return replace(backend, ops=GpuOps(dialect))

    monkeypatch.setitem(BACKENDS, gpu, small_backend)
    inputs, split = (target.config.spec, target.config.quant_config), tmp_path / "split.so"
    compile_model(*inputs, gpu, split, kv_cache_dtype=target.manifest.kv_cache_dtype)
    parts = [part.tensor for part in prepare(target.folder, split, gpu).manifest.parts]
    assert [*map(parts.count, ["embedding", "layers.0.gate_up", "output"])] == [3, 2, 3]

    def listed_logits(library):
        model, rows = Model(Library(open_device(gpu), library, target.weights.tensors), 4), Rows()
        for slot, token in enumerate([127, 128, 287]):
            rows.add(token, rows.share([slot]), 1)
        columns = model.columns(model.column_ids(np.ones(288, bool)), np.array([8, 0, 3, 4]))
        return model.device.download(model.project(model.forward(rows), range(3), columns).tensor)

    def evaluated(library):
        with Engine(target.folder, model_lib=library, speculative_mode="disable") as engine:
            assert engine.core.device.kind == gpu  # auto follows the library
            return engine.eval(list(range(0, 288, 13)), logits_all=True)

    for logits in (listed_logits, evaluated):
        assert logits(split).tobytes() == logits(target.library).tobytes()
