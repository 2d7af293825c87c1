"""Each type of block, against the gguf package."""

import tracemalloc

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from checkpoints import refusal
from mlcspec.loaders.arrays import CoarseArray, CodedMatrix
from mlcspec.loaders.gguf.blocks import as_matrix
from mlcspec.loaders.gguf.header import StoredTensor

KEPT = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "MXFP4"]


def random_matrix(name, rows=24):
    weights, size = gguf.GGML_QUANT_SIZES[Type[name]]
    data = np.random.default_rng(0).integers(256, size=(rows, 512 // weights * size), dtype="u1")
    return as_matrix(StoredTensor(Type[name], (rows, 512), data), "w", "it"), data


@pytest.mark.parametrize("name", [*KEPT, "Q2_K", "IQ4_XS", "IQ2_XXS", "F16", "BF16"])
def test_any_rows_of_any_bytes_are_the_packages_weights(name):
    matrix, data = random_matrix(name)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(data, Type[name])
    assert isinstance(matrix, CodedMatrix) == (name in KEPT)
    assert isinstance(matrix, CoarseArray) == (name not in (*KEPT, "F16", "BF16"))
    order, finite = np.arange(24)[::-1], np.isfinite(expected)
    assert finite.mean() > 0.8
    np.testing.assert_array_equal(matrix.astype(np.float32)[finite], expected[finite])
    chosen, finite = matrix[2:][order[2:]][3:9].astype(np.float32), finite[order[3:9]]
    np.testing.assert_array_equal(chosen[finite], expected[order[3:9]][finite])
    assert matrix[5:5].astype(np.float32).shape == (0, 512)


def test_reordering_rows_reads_none():
    matrix, data = random_matrix("Q6_K", rows=4096)
    tracemalloc.start()
    matrix[np.arange(4096)[::-1]][:2].read()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < data.nbytes / 10


@pytest.mark.parametrize("name", ["Q8_K", "Q1_0", "I32"])
def test_a_type_that_cannot_be_widened_is_named(name):
    assert f"w is stored as {name}" in refusal(random_matrix, name)
