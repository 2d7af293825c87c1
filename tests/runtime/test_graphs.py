"""CUDA's graphs, and which fast paths each card takes."""

import gc
from unittest.mock import Mock

import numpy as np
import pytest
from drafting import SEEDED, bits, loop_of, tiny

import cuda_stand_in
from cuda_stand_in import Card
from hardware import apart, usable
from mlcspec.artifact.library import GRAPHS, OVERLAP, TENSOR_CORES
from mlcspec.runtime.gpu import graphs, inputs
from mlcspec.runtime.model import Model
from mlcspec.runtime.rows import Rows

pytestmark = pytest.mark.gpu
ARCHS = (75, 86, 90)


@pytest.fixture(scope="module", params=["cuda"])
def device(request, cache_home):
    return usable(request.param)


@pytest.fixture
def model(device):
    with tiny(device=device, quantization="q4", mode="disable") as engine:
        target = loop_of(engine).target
    assert GRAPHS in target.library.fast_paths
    return target


def forward(model, tokens):
    rows = Rows()
    place = rows.share(range(len(tokens)))
    for position, token in enumerate(tokens):
        rows.add(token, place, position + 1)
    with model.queue.together():
        return model.forward(rows)


def states(model, tokens):
    return model.queue.download(forward(model, tokens)).tobytes()


def test_a_replayed_result_outlasts_the_programs_that_read_it(model):
    columns = model.columns(model.column_ids(np.ones(model.output_size, bool)))

    def logits(tokens):
        hidden, found = forward(model, tokens), []
        for row in range(3):
            with model.queue.together():
                model.embed(tokens)  # as large as `hidden`, so it could take its buffer
                projected = model.project(hidden, [row], columns)
            found.append(projected.row(0).tobytes())
        return found

    texts = [[token, 7, 9] for token in range(4)]
    replayed = [*map(logits, texts)]
    model.library.fast_paths = tuple({*model.library.fast_paths} - {GRAPHS})
    assert replayed == [*map(logits, texts)]


def test_rows_that_are_scored_in_several_chunks_keep_their_logits_and_draws(device):
    """The first chunk is in a graph, and the others reuse its buffers before the draws are read."""
    settings = SEEDED | {"max_tokens": 3, "top_p": 0.8, "return_logits": True, "logprobs": 2}
    with tiny(device=device, quantization="q4", mode="disable") as engine:
        answers = []
        for most in (Model.max_scored, 1):
            loop_of(engine).target.max_scored = most
            outputs = engine.generate([[1], [2], [3]], **settings)
            answers.append([(bits(output), output.logprobs) for output in outputs])
    assert answers[0] == answers[1]


def test_graphs_that_were_dropped_or_saw_an_earlier_cache_are_captured_again(model, monkeypatch):
    monkeypatch.setattr(inputs, "MOST_SHAPES", 2)
    texts = [[1], [1], [2, 3], [2, 3], [4, 5, 6], [4, 5, 6], [1], [1]]
    first = [states(model, text) for text in texts]
    model = Model(model.library, 8)
    gc.collect()
    assert [states(model, text) for text in reversed(texts)] == first[::-1]
    assert first[0] == first[1] == first[-1]


@pytest.mark.parametrize(
    ("call", "left"),
    [
        ("cuGraphAddDependencies", (TENSOR_CORES, GRAPHS)),
        ("cuGraphInstantiate", (TENSOR_CORES,)),
    ],
)
def test_a_capture_that_fails_costs_a_fast_path_and_no_pass(model, monkeypatch, caplog, call, left):
    failure = Mock(__name__=call, return_value=(graphs.driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY,))
    monkeypatch.setattr(graphs.driver, call, failure)
    model.library.fast_paths = (TENSOR_CORES, GRAPHS, OVERLAP)
    assert len({states(model, [5, 6]) for _ in range(6)}) == 1
    assert model.library.fast_paths == left and f"{call} failed" in caplog.text


@apart(*map(Card, ARCHS))
def test_each_card_takes_the_paths_that_it_has_and_that_are_chosen():
    for index, arch in enumerate(ARCHS):
        check_launches(f"cuda:{index}", arch)


def check_launches(device, arch):
    with tiny(device=device, quantization="q4", mode="disable") as engine:
        model = loop_of(engine).target
    offered = {75: (GRAPHS,), 86: (TENSOR_CORES, GRAPHS), 90: (TENSOR_CORES, GRAPHS, OVERLAP)}[arch]
    assert model.library.fast_paths == offered
    for paths in [offered, offered[:-1], (GRAPHS,), ()]:
        model = Model(model.library, 16)
        model.library.fast_paths, before = paths, cuda_stand_in.counters()
        for _ in range(3):
            states(model, [1, 2])
        after = cuda_stand_in.counters()
        assert after.graph_launches - before.graph_launches == 2 * (GRAPHS in paths)
        overlapped = after.programmatic_launches > before.programmatic_launches
        assert overlapped == (OVERLAP in paths)
        assert (after.mma_calls > before.mma_calls) == (TENSOR_CORES in paths)
        # Seven for each layer, and one more since its heads are padded. Then the embedding, its
        # quantization, attention's plan and the final norm.
        assert after.kernel_launches - before.kernel_launches == 3 * (8 * 8 + 4)
