"""Which KV cache a model gets, and what an int8 one keeps."""

import ctypes
import math

import numpy as np
import pytest
from drafting import SEEDED, TREE, Recorder, bits, heads_of, loop_of
from published import FAMILIES, answers, expected

from checkpoints import load
from mlcspec import Engine, MlcspecError
from mlcspec.artifact.quant_config import QuantConfig
from mlcspec.engine.prefixes import disk_cache
from mlcspec.stages.compile import kv_dtype_for
from serving import built
from support import VECTORS

TEXT = [position * 7 % 251 for position in range(200)]


def start(quantization="q4", device="cpu", **more):
    more |= {"quantization": quantization, "calibration": "none", "speculative_mode": "disable"}
    return Engine(VECTORS / "target", device, **more)


def dtypes(engine):
    loop = loop_of(engine)
    return [model.library.kv_cache_dtype for model in (loop.target, *heads_of(loop))]


def test_auto_follows_the_weights_or_a_given_library():
    with start() as engine:
        assert dtypes(engine) == ["int8"]
    folder, library = built()
    with Engine(folder, "cpu", model_lib=library) as engine:
        assert dtypes(engine) == ["float16"]
    with pytest.raises(MlcspecError, match=r"cache of float16, not int8.* --kv-cache-dtype int8"):
        Engine(folder, "cpu", model_lib=library, kv_cache_dtype="int8")
    with pytest.raises(MlcspecError, match=r"kv_cache_dtype.*int8"):
        Engine(folder, kv_cache_dtype="fp8")


@pytest.mark.parametrize(("family", "dtype"), [("qwen3", "int8"), ("qwen2", "float16")])
def test_keys_with_a_bias_stay_floats_unless_int8_is_asked_for(family, dtype):
    spec, weights = load(FAMILIES / family).spec, QuantConfig.find("q4")
    assert [kv_dtype_for(asked, spec, weights) for asked in ("auto", "int8")] == [dtype, "int8"]


def test_prefixes_on_disk_keep_their_scales(device, tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "SECONDS_A_ROUND", 60)
    with start(device=device, prefix_cache_dir=tmp_path) as engine:
        first = answers(engine, TEXT, SEEDED)
    with start(device=device, prefix_cache_dir=tmp_path) as engine:
        again = answers(engine, TEXT, SEEDED)
    assert bits(again) == bits(first) and again.usage.cached_tokens == 192


@pytest.mark.faults
def test_it_is_close_to_float16_and_shares_no_prefix_with_it(tmp_path):
    logits = []
    for dtype in ("int8", "float16"):
        with start("q0f32", kv_cache_dtype=dtype, prefix_cache_dir=tmp_path) as engine:
            assert not answers(engine, TEXT, SEEDED).usage.cached_tokens
            logits.append(engine.eval(TEXT, logits_all=True))
    assert 0 < np.linalg.norm(logits[0] - logits[1]) < 0.03 * np.linalg.norm(logits[1])


@pytest.mark.families
def test_an_assistant_reads_its_targets_kind_of_cache_through_windows_and_shared_layers(serve):
    """Alone, its quantized weights would mean int8, and its float target's float16."""
    tokens, draft = expected("gemma4")["tokens"].tolist(), [FAMILIES / "gemma4_assistant"]
    guesses = []
    for asked, dtype in (("auto", "float16"), ("int8", "int8")):
        with serve("gemma4", "cpu", TREE, additional_models=draft, kv_cache_dtype=asked) as engine:
            assert dtypes(engine) == [dtype, dtype]
            for cache in loop_of(engine).target.caches.tensors:  # NaN
                ctypes.memset(cache.data_ptr(), 0xFF, 4 * math.prod(cache.shape))
            loop_of(engine).drafters.append(recorder := Recorder())
            drafted = answers(engine, tokens, SEEDED)
            engine.core.reset()
            assert bits(drafted) == bits(answers(engine, tokens, SEEDED, speculative=False))
            guesses.append(next(iter(recorder.rounds.values())))
    best = max(guesses[0], key=guesses[0].get)
    assert guesses[1][best] == pytest.approx(guesses[0][best], rel=0.1)
