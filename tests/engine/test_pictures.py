"""Models that see give transformers' logits, and a picture changes nothing about exactness."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from drafting import CHAIN, GREEDY, TREE, Scripted, bits, loop_of
from safetensors.numpy import load_file
from seeing import BOTH, PROMPTS, TALL, WIDE, alone, row_token, run, start, tokens_of

from mlcspec import MlcspecError
from mlcspec.engine import image_encoder
from mlcspec.engine.prefixes import disk_cache
from mlcspec.engine.setup import cache_sizes
from mlcspec.engine.sharing import Share
from mlcspec.engine.types import Sampling
from mlcspec.runtime.tower import Tower
from mlcspec.stages.convert_weight import convert_weight
from mlcspec.stages.gen_config import gen_config
from support import TOWERS

NAMES = ["idefics3", "qwen3_5", "gemma3", "gemma4", "gemma4_small", "gemma4_unified"]
TOLERANCE, PLAINLY_WRONG = 0.05, 0.25
slow = pytest.mark.families


def error(engine, name):
    expected = load_file(TOWERS / name / "expected.safetensors")
    assert tokens_of(engine, BOTH) == expected["tokens"].tolist()
    engine.core.reset()
    (output,) = run(engine, [BOTH], Sampling(max_tokens=0), evaluate="all")
    columns = expected["logits"].shape[1]
    return np.abs(np.stack(output.logits)[:, :columns] - expected["logits"]).max()


@pytest.fixture(scope="module", params=[pytest.param(name, marks=slow) for name in NAMES])
def seeing(request):
    with start(request.param) as engine:
        assert loop_of(engine).images.tower is None
        yield request.param, engine, alone(engine)


@pytest.fixture
def views(monkeypatch):
    """Those that a tower has been given."""
    seen, encode = [], Tower.encode
    monkeypatch.setattr(Tower, "encode", lambda *given: seen.append(given) or encode(*given))
    return seen


def test_every_device_gives_the_logits_of_transformers_in_any_batch(device):
    """This family has the most in its kernels: a window, and rows that see past it both ways."""
    with start("gemma3", device) as engine:
        assert error(engine, "gemma3") < TOLERANCE
        expected = alone(engine, PROMPTS[1::2])
        engine.core.reset()
        assert [*map(bits, run(engine, PROMPTS[1::2]))] == expected


def test_the_logits_are_those_of_transformers(seeing):
    name, engine, _ = seeing
    assert error(engine, name) < TOLERANCE


def test_leaving_out_m_rope_or_the_attention_both_ways_is_noticed(seeing, monkeypatch):
    name, engine, _ = seeing
    changes = {
        "qwen3_5": [{"mrope_section": None}, {"mrope_section": (6, 0, 0)}],
        "gemma3": [{"both_ways": "none"}, {"both_ways": "sliding"}],
        "gemma4": [{"both_ways": "none"}, {"both_ways": "all"}],
        "gemma4_unified": [{"both_ways": "none"}, {"both_ways": "all"}],
        "gemma4_small": [{"pad_id": 0}],
        "idefics3": [{"mean": (0.5, 0.5, 0.5)}],
    }
    images = loop_of(engine).images
    for change in changes[name]:
        monkeypatch.setattr(images, "vision", replace(engine.core.config.vision, **change))
        assert error(engine, name) > PLAINLY_WRONG, change


@pytest.mark.parametrize("chunk", [1, 7, 256])
def test_any_batch_and_any_chunking_give_the_same_bits(seeing, monkeypatch, chunk):
    _, engine, expected = seeing
    monkeypatch.setattr(loop_of(engine).scheduler, "prefill_chunk", chunk)
    monkeypatch.setattr(loop_of(engine).images.tower._library, "max_rows", 4 * chunk + 9)
    engine.core.reset()
    assert [*map(bits, run(engine, PROMPTS))] == expected


def test_a_second_question_is_a_cache_hit_and_another_picture_is_not(seeing, views):
    _, engine, expected = seeing
    engine.core.reset()
    run(engine, [BOTH])
    views.clear()
    again, question = (run(engine, [PROMPTS[index]])[0] for index in (0, 3))
    assert again.usage.cached_tokens == again.usage.prompt_tokens - 1
    (moved,) = run(engine, [("Other words first. ", *BOTH)])
    assert not views and moved.usage.cached_tokens <= 1  # its BOS
    (twin,) = run(engine, [PROMPTS[1]])
    assert views and twin.usage.cached_tokens <= tokens_of(engine, BOTH).index(row_token(engine))
    assert [*map(bits, (again, twin, question))] == [expected[index] for index in (0, 1, 3)]
    assert expected[0] != expected[1]


def test_a_second_question_runs_no_row_of_the_picture_however_long_the_first_was(seeing):
    """A recurrent model needs a snapshot where the picture ends."""
    _, engine, _ = seeing
    first, second = ((WIDE, text) for text in ("What does it show, and in what colours?", "Who?"))
    (expected,) = alone(engine, [second])
    alone(engine, [first])
    (output,) = run(engine, [second])
    assert row_token(engine) not in tokens_of(engine, second)[output.usage.cached_tokens :]
    assert bits(output) == expected


def test_callers_do_not_share_a_towers_output(seeing, views):
    _, engine, _ = seeing
    run(engine, [BOTH])
    views.clear()
    run(engine, [BOTH], engine.core.sampling(max_tokens=1, cache_salt="another"))
    assert views


def test_a_cached_prefix_may_end_inside_a_picture(seeing):
    name, engine, expected = seeing
    engine.core.reset()
    run(engine, [BOTH])
    kept, slots = tokens_of(engine, BOTH).index(row_token(engine)) + 2, loop_of(engine).slots
    while slots.cached > kept:
        slots._freed.append(slots._evict())
    slots._freed.sort()
    (output,) = run(engine, [BOTH])
    assert bits(output) == expected[0]
    assert output.usage.cached_tokens == kept or name == "qwen3_5"  # which needs a snapshot


def test_preemption_changes_nothing(seeing):
    name, engine, _ = seeing
    sampling = engine.core.sampling(max_tokens=40, return_logits=True, **GREEDY)
    expected = [bits(*run(engine, [prompt], sampling)) for prompt in PROMPTS[:2]]
    slots = 2 * len(tokens_of(engine, BOTH)) + 24
    with start(
        name, prefix_cache_mode="disable", overrides={"max_total_seq_length": slots}
    ) as tight:
        assert [*map(bits, run(tight, PROMPTS[:2], sampling))] == expected
        assert tight.core.stats.preemptions


def test_draft_trees_go_on_after_a_picture(seeing):
    name, engine, expected = seeing
    texts = [
        tokens_of(engine, p) + answer for p, (answer, _) in zip(PROMPTS, expected, strict=True)
    ]
    with start(name, speculative_mode="lookup", overrides=TREE) as drafting:
        for prompt, text, answer in zip(PROMPTS, texts, expected, strict=True):
            loop_of(drafting).drafters = [Scripted([text], depth=(1, 3))]
            (output,) = run(drafting, [prompt])
            assert bits(output) == answer and output.usage.accepted_tokens


def test_a_draft_that_cannot_see_skips_the_pictures_rows(seeing, tmp_path):
    name, engine, expected = seeing
    convert_weight(TOWERS / name, "q0f32", tmp_path)
    gen_config(TOWERS / name, "q0f32", tmp_path)
    options = {"speculative_mode": "small_draft", "additional_models": [tmp_path]}
    with start(name, overrides=TREE, **options) as drafting:
        draft, read = loop_of(drafting).drafters[0].model, []
        draft.forward = lambda rows: read.append([*rows.tokens]) or type(draft).forward(draft, rows)
        run(drafting, [BOTH])
        outputs = run(drafting, PROMPTS)
    assert [*map(bits, outputs)] == expected
    assert any("draft" in output.guessed_by for output in (*outputs[:2], outputs[3]))
    assert read[0][:-1] == [t for t in tokens_of(engine, BOTH) if t != row_token(engine)]


@slow
def test_a_head_drafts_from_the_states_of_a_picture(unquantized):
    with start("idefics3") as engine:
        expected = alone(engine)
    options = {"speculative_mode": "eagle", "additional_models": [unquantized["eagle"]]}
    with start("idefics3", overrides=TREE | {"spec_tree_width": 12}, **options) as engine:
        outputs = run(engine, PROMPTS)
    assert [*map(bits, outputs)] == expected
    assert any("draft" in output.guessed_by for output in (*outputs[:2], outputs[3]))


@slow
def test_files_on_disk_are_keyed_by_the_picture(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "SECONDS_A_ROUND", 60)
    with start("gemma4", prefix_cache_dir=tmp_path) as engine:
        expected = alone(engine, PROMPTS[1:2])
        shutil.rmtree(tmp_path)
        expected += alone(engine, PROMPTS[:1])
    with start("gemma4", prefix_cache_dir=tmp_path) as engine:
        outputs = [run(engine, [prompt])[0] for prompt in (PROMPTS[1], BOTH)]
    assert [*map(bits, outputs)] == expected
    assert [output.usage.cached_tokens for output in outputs] == [0, 128]


@slow
def test_a_small_pool_of_windows_changes_nothing(monkeypatch):
    prompts, results = [("Much text. " * 40, *BOTH, *BOTH), BOTH], []
    for spare in (4096, 0):
        monkeypatch.setattr(cache_sizes, "SPARE_WINDOW_SLOTS", spare)
        with start("gemma4", overrides={"max_num_sequence": 2}) as engine:
            results.append([*map(bits, run(engine, prompts))])
            pool, full = (cache.shape[1] for cache in loop_of(engine).target.caches.tensors)
            assert (pool < full) == (not spare)
    assert results[0] == results[1]


@slow
def test_a_quantized_tower_stays_near_and_exact():
    with start("idefics3", quantization="q8", speculative_mode="lookup", overrides=CHAIN) as engine:
        assert error(engine, "idefics3") < 2 * PLAINLY_WRONG  # the language model is rounded too
        expected = alone(engine)
        engine.core.reset()
        assert [*map(bits, run(engine, PROMPTS))] == expected


def test_a_damaged_tower_fails_only_the_request_that_needs_it(tmp_path):
    convert_weight(TOWERS / "gemma3", "q0f32", tmp_path)
    gen_config(TOWERS / "gemma3", "q0f32", tmp_path)
    sound = (path := tmp_path / "tower.safetensors").read_bytes()
    path.write_bytes(sound[:-1] + bytes([sound[-1] ^ 1]))
    with start(tmp_path) as engine:
        with pytest.raises(MlcspecError, match=r"damaged.*--tower-only"):
            run(engine, [BOTH])
        assert engine.generate("Text", max_tokens=2, **GREEDY).usage.completion_tokens == 2
        path.write_bytes(sound)
        assert error(engine, "gemma3") < TOLERANCE


def test_a_tower_reserves_its_memory_at_the_first_picture(monkeypatch):
    sizes = []
    monkeypatch.setattr(Share, "reserve_extra", lambda share, device, size: sizes.append(size))
    with start("gemma3") as engine:
        run(engine, [("No picture",)])
        assert not sizes
        with monkeypatch.context() as full, pytest.raises(MlcspecError, match="no room for"):
            full.setattr(engine.core.device, "free_bytes", lambda: 0)
            run(engine, [BOTH])
        run(engine, PROMPTS)
        size = loop_of(engine).images.tower._library.weight_bytes
        assert sizes == [sizes[0], 0, sizes[0]] and sizes[0] > size


def test_a_request_may_be_cancelled_while_its_tower_runs(monkeypatch):
    monkeypatch.setattr(image_encoder, "SECONDS_A_ROUND", 0)
    with start("gemma3") as engine:
        core, encode, replies = engine.core, Tower.encode, []
        expected = alone(engine, [BOTH])
        core.reset()
        tokens, sampling = tokens_of(engine, BOTH), core.sampling(max_tokens=5)
        request = core.request(tokens, sampling, replies.append, pictures=[WIDE, TALL])
        monkeypatch.setattr(Tower, "encode", lambda *given: core.cancel(request) or encode(*given))
        core.submit(request)
        assert [*map(bits, run(engine, [BOTH]))] == expected
        assert not replies and not core.stats.kv_in_use


@slow
def test_image_max_tokens_shrinks_a_picture_and_changes_the_fingerprint():
    found = []
    for most in (None, 12):
        with start("qwen3_5", image_max_tokens=most) as engine:
            rows = tokens_of(engine, [WIDE]).count(row_token(engine))
            assert run(engine, [[WIDE]])[0].token_ids
            found.append((rows, engine.core.fingerprint()))
    assert [rows for rows, _ in found] == [40, 8] and found[0][1] != found[1][1]
