"""The OpenCL kernels under Oclgrind, a simulator that reports races and invalid accesses."""

import dataclasses
import functools
import shutil
import subprocess
import sys
from array import array
from pathlib import Path

import numpy as np
import pytest
from drafting import with_tokenizer
from published import FAMILIES

from hardware import required, usable
from mlcspec.artifact.quant_config import QuantConfig
from mlcspec.artifact.weights import Weights
from mlcspec.errors import MlcspecError
from mlcspec.runtime.caches.base import CacheSizes
from mlcspec.runtime.discovery import open_device
from mlcspec.runtime.draws import Draw
from mlcspec.runtime.library import Library
from mlcspec.runtime.model import Model
from mlcspec.runtime.rows import Namespace, Rows
from mlcspec.stages.prepare import prepare
from support import VECTORS, edit_library

pytestmark = pytest.mark.gpu


def passes(kind, folder, library, counts, lacking_slots=0, sampled=True):
    """The last row's logits, after a pass of each count of rows on one growing text."""
    model = Model(
        Library(open_device(kind), Path(library), Weights.open(Path(folder)).tensors),
        sum(counts) - lacking_slots,
        taps=[1],
    )
    ids, seen, logits = model.column_ids(np.ones(model.output_size, bool)), 0, []
    for count in counts:
        rows = Rows()
        shared = rows.share(range(seen + count))
        for slot in range(seen, seen := seen + count):
            rows.add(3 * slot, shared, slot, branch=[slot])
        hidden, picks = model.forward(rows), range(count)[-3:]
        whole = model.project(hidden, picks, model.columns(ids))
        listed = model.project(hidden, picks, model.columns(ids, np.array([8, 0, 3])))
        logits.append(whole.row(-1))
    edits, mask = np.int32([[3, 0, 1 << 30, 0]]), np.int32([-2] * 9)
    if sampled:
        model.draws.best(listed, [Draw(3, 0.7, (1, 2), 9, 0.5, 2.0, mask, edits, edits)])
        model.tokens([~0])
    return np.array(logits)


class Prompt:
    tokens, slots, computed = list(range(9)), array("i", range(9)), 0
    namespace, cache_breakpoint, images = Namespace(), 0, ()


def tree_pass(kind, folder, library):
    """The states of a prompt and of a tree on its end, whose second branch replays a row."""
    model = Model(
        Library(open_device(kind), Path(library), Weights.open(Path(folder)).tensors),
        12,
        sizes=CacheSizes(sequences=1, draft_tokens=3),
    )
    model.caches.hybrid.resume(prompt := Prompt(), 0)
    rows = Rows()
    shared = rows.share(prompt.slots, prompt)
    for position, token in enumerate(prompt.tokens):
        rows.add(token, shared, position + 1)
    for branch in ([9], [9, 10], [9, 11]):
        rows.add(branch[-1], shared, len(prompt.slots), branch)
    return model.device.download(model.forward(rows))


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    """The tiny target's weights, and a library for its first layer. The others only repeat it."""
    from mlcspec.compiler.build import compile_model

    @functools.cache
    def build(kind, quantization):
        target = prepare(VECTORS / "target", None, "cpu", quantization)
        spec, library = target.config.spec, tmp_path_factory.mktemp("one_layer") / "model.so"
        spec = dataclasses.replace(
            spec, decoder=dataclasses.replace(spec.decoder, layers=spec.layers[:1])
        )
        mixed = target.config.exceptions.items()
        quant_config = QuantConfig.find(
            quantization, {n: q for n, q in mixed if n in spec.tensors()}
        )
        compile_model(spec, quant_config, kind, library)
        return str(target.folder), str(library)

    return build


def find_oclgrind():
    if not (program := shutil.which("oclgrind")):
        raise MlcspecError("Oclgrind is missing. On Debian: `apt install oclgrind`.")
    return program


def simulate(tmp_path, *arguments, run=passes):
    """Oclgrind's complaints, and what `run` returns under it."""
    log, logits = tmp_path / "log", tmp_path / "logits.npy"
    program = f"""
import runpy, numpy
test = runpy.run_path({__file__!r})
assert "Oclgrind" in test["open_device"]("opencl").name
numpy.save({str(logits)!r}, test[{run.__name__!r}]("opencl", *{arguments!r}))
"""
    checks = ["--data-races", "--check-api", "--max-errors", "5", "--num-threads", "1"]
    command = [required(find_oclgrind), *checks, "--log", log, sys.executable, "-c", program]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True)
    return log.read_text(), np.load(logits)


@pytest.mark.parametrize("quantization", ["q4", "q0f16"])
def test_no_kernel_races_or_leaves_its_memory(one_layer, tmp_path, quantization):
    counts = [70, 1, 5]
    files = one_layer("opencl", quantization)
    complaints, logits = simulate(tmp_path, *files, counts)
    assert not complaints, complaints
    expected = passes(usable("opencl"), *files, counts)  # the CPU rounds q4's inputs otherwise
    np.testing.assert_allclose(logits, expected, atol=0.03 * expected.std())


def test_nor_do_those_of_experts_and_recurrent_layers(tmp_path):
    folder = with_tokenizer(FAMILIES / "qwen3_5_moe", tmp_path)
    simulated, real = (prepare(folder, None, kind, "q0f32") for kind in ("opencl", "cpu"))
    files = str(simulated.folder), str(simulated.library)
    complaints, states = simulate(tmp_path, *files, run=tree_pass)
    assert not complaints, complaints
    np.testing.assert_allclose(states, tree_pass("cpu", real.folder, real.library), atol=1e-2)


def test_a_planted_race_is_found(one_layer, tmp_path):
    folder, library = one_layer("opencl", "q4")
    barrier, racy = b"barrier(CLK_LOCAL_MEM_FENCE);", tmp_path / "racy.so"
    edit_library(Path(library), barrier, b";".ljust(len(barrier)), racy)
    # Without barriers, sampling's loops would never end.
    assert "data race at local memory" in simulate(tmp_path, folder, str(racy), [1], 0, False)[0]


def test_a_write_past_the_cache_is_found(one_layer, tmp_path):
    assert "Invalid write" in simulate(tmp_path, *one_layer("opencl", "q4"), [2], 1)[0]
