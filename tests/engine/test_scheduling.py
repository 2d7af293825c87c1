"""No setting makes the engine hang, and no shortage changes an answer."""

import json
import shutil
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from types import SimpleNamespace

import pytest
from drafting import CHAIN, GREEDY, PROMPTS, SEEDED, TREE, bits, loop_of, tiny
from hypothesis import given, settings
from hypothesis import strategies as st

from mlcspec import Engine, MlcspecError, Output
from mlcspec.engine.prefixes import disk_cache
from mlcspec.engine.slots import Slots
from mlcspec.errors import EngineStoppedError
from mlcspec.runtime.rows import Namespace
from serving import PATIENCE_S
from support import VECTORS

REQUEST = {"max_tokens": 30, "return_logits": True, **SEEDED}


@pytest.fixture(scope="module")
def expected(plain):
    return [bits(plain.generate(prompt, **REQUEST)) for prompt in PROMPTS]


def run_together(engine, asks):
    """Each (prompt, settings) gets a list of all that it was sent. They arrive in one round."""
    core, inboxes = engine.core, [SimpleQueue() for _ in asks]
    requests = [
        core.request(prompt, core.sampling(**settings), inbox.put)
        for (prompt, settings), inbox in zip(asks, inboxes, strict=True)
    ]
    core.worker.call(lambda loop: loop.scheduler.waiting.extend(requests))
    results = [[inbox.get(timeout=PATIENCE_S)] for inbox in inboxes]
    for sent, inbox in zip(results, inboxes, strict=True):
        while isinstance(sent[-1], Output) and not sent[-1].finish_reason:
            sent.append(inbox.get(timeout=PATIENCE_S))
    return results


def whole(pieces):
    output = Output()
    for piece in pieces:
        output.extend(piece)
    return output


@pytest.mark.parametrize("draft", ["target", "eagle", "medusa"])
@pytest.mark.parametrize(
    "overrides",
    [
        {"max_num_sequence": 1, "spec_draft_length": 8},
        {"prefill_chunk_size": 1, "spec_draft_length": 8},
        {"spec_draft_length": 7, "spec_tree_width": 12, "spec_tree_nodes": 300},
    ],
    ids=["one-sequence", "one-row-chunks", "huge-tree"],
)
def test_awkward_settings_finish(unquantized, expected, draft, overrides):
    with tiny(unquantized[draft], **overrides) as engine:
        assert [*map(bits, engine.generate(PROMPTS[:3], **REQUEST))] == expected[:3]


@pytest.mark.parametrize("draft", ["target", "eagle3"])
def test_a_small_pool_makes_requests_wait_and_recompute(unquantized, expected, draft):
    with tiny(unquantized[draft], max_total_seq_length=104, **TREE) as engine:
        assert [*map(bits, engine.generate(PROMPTS, **REQUEST))] == expected
        assert engine.core.stats.preemptions and engine.core.stats.kv_in_use == 0


def test_the_longest_draft_that_can_be_asked_for():
    with tiny(mode="lookup", spec_draft_length=1023, context_window_size=1200) as engine:
        output = engine.generate([5] * 100, max_tokens=1100, logit_bias={5: 100}, **GREEDY)
    assert output.token_ids == [5] * 1100 and output.usage.verify_rounds == 5


@pytest.fixture(
    scope="module",
    params=[("target", "radix"), ("eagle3", "disk"), ("eagle", "disable")],
    ids="-".join,
)
def crowded(request, unquantized, tmp_path_factory):
    draft, cache = request.param
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(disk_cache, "BLOCK", 3)
        patch.setattr(disk_cache, "SHORTEST", 3)
        with Engine(
            VECTORS / "target",
            "cpu",
            quantization="q0f32",
            additional_models=[unquantized[draft]],
            prefix_cache_mode="disable" if cache == "disable" else "radix",
            prefix_cache_dir=tmp_path_factory.mktemp("prefixes") if cache == "disk" else None,
            overrides={"max_total_seq_length": 40, **TREE},
        ) as engine:
            yield engine, cache


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(
    asks=st.lists(
        st.tuples(
            st.lists(st.integers(0, 1), min_size=1, max_size=20), st.integers(0, 20), st.booleans()
        ),
        min_size=3,
        max_size=6,
    ),
    chunk=st.integers(1, 9),
)
def test_shared_prefixes_and_scored_prompts_in_a_crowded_pool(plain, crowded, asks, chunk):
    engine, cache = crowded
    asks = [(p, REQUEST | {"max_tokens": n, "prompt_logprobs": scored}) for p, n, scored in asks]
    loop_of(engine).scheduler.prefill_chunk = chunk
    outputs = map(whole, run_together(engine, asks))
    for (prompt, request), output in zip(asks, outputs, strict=True):
        alone, usage = plain.generate(prompt, **request), output.usage
        assert (bits(output), output.prompt_logprobs) == (bits(alone), alone.prompt_logprobs)
        assert usage.verify_rounds + usage.accepted_tokens == max(usage.completion_tokens - 1, 0)
        assert cache != "disable" or not usage.cached_tokens
    slots = loop_of(engine).slots
    assert slots.in_use == 0 and bool(slots.cached) == (cache != "disable")


@pytest.mark.faults
def test_closing_frees_the_models():
    engine = tiny("eagle", **TREE)
    engine.generate("abc", max_tokens=8, **SEEDED)
    models = [
        weakref.ref(model) for model in (loop_of(engine).target, loop_of(engine).drafters[0].model)
    ]
    engine.close()
    assert [model() for model in models] == [None, None]


def test_threads_share_an_engine(expected):
    with tiny("target") as engine, ThreadPoolExecutor(8) as pool:
        assert [
            *pool.map(lambda prompt: bits(engine.generate(prompt, **REQUEST)), PROMPTS)
        ] == expected


def test_a_second_turn_and_a_growing_eval_compute_only_new_tokens():
    with tiny("target") as engine:
        first = engine.generate(list(range(50)), max_tokens=10, **SEEDED)
        turn = [*range(50), *first.token_ids, 1, 2, 3]
        warm = engine.generate(turn, **REQUEST)
        engine.core.reset()
        cold = engine.generate(turn, **REQUEST)
        assert bits(warm) == bits(cold)
        assert warm.usage.cached_tokens in (59, 60) and cold.usage.cached_tokens == 0

        for extra, logits_all, computed in (([7, 8], False, 2), ([7, 8, 9], True, 66)):
            before = engine.core.stats.prefill_tokens
            engine.eval(turn + extra, logits_all=logits_all)
            assert engine.core.stats.prefill_tokens - before == computed


def test_closing_a_stream_frees_its_slots(plain):
    stream = plain.stream("abc", max_tokens=1000, **SEEDED)
    next(stream)
    stream.close()
    loop = loop_of(plain)
    assert loop.scheduler.idle and loop.slots.in_use == 0


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda engine: 1 / 0, ZeroDivisionError, "division"),
        (lambda engine: sys.exit(3), MlcspecError, r"ended by SystemExit\(3\)"),
        (lambda engine: engine.eval([1]), MlcspecError, "cannot call the engine"),
    ],
    ids=["raises", "exits", "calls-its-engine"],
)
def test_a_failing_request_ends_alone(unquantized, expected, mistake, error, message):
    def process(tokens, logits):
        return mistake(engine) if len(tokens) == 5 else logits  # BOS, the prompt and 3 more

    with tiny(unquantized["target"], **CHAIN) as engine:
        sound, broken = run_together(
            engine, [(PROMPTS[3], REQUEST), (PROMPTS[0], REQUEST | {"logits_processor": process})]
        )
        assert loop_of(engine).slots.in_use == 0
    assert bits(whole(sound)) == expected[3]
    assert whole(broken[:-1]).token_ids == expected[0][0][:3]  # though it failed inside a round
    with pytest.raises(error, match=message):
        raise broken[-1]


@pytest.mark.parametrize("sound_calls", [0, 2])
def test_a_failing_drafter_is_dropped_with_a_warning(
    unquantized, expected, caplog, planted_crash, sound_calls
):
    with tiny(unquantized["target"], **TREE) as engine:
        (drafter,) = loop_of(engine).drafters
        calls = iter([drafter.expand] * sound_calls)
        drafter.expand = lambda *arguments: next(calls)(*arguments)
        assert [*map(bits, engine.generate(PROMPTS[:2], **REQUEST))] == expected[:2]
        assert loop_of(engine).slots.in_use == 0
    assert caplog.text.count("without the drafter SmallDraft") == 1


def test_a_dead_engine_fails_every_request():
    with tiny(max_num_sequence=1) as engine:
        loop_of(engine).target.forward = None
        with pytest.raises(EngineStoppedError, match="after an error"):
            engine.generate(PROMPTS)
        assert not engine.core.alive
        with pytest.raises(EngineStoppedError):
            engine.generate("later")


def test_only_an_explicit_pool_is_refused_for_its_size(monkeypatch):
    with pytest.raises(MlcspecError, match=r"max_total_seq_length=2000000000 needs .* GiB, but"):
        tiny(max_total_seq_length=2_000_000_000)
    monkeypatch.setattr("mlcspec.runtime.cpu.Cpu.free_bytes", lambda self: 133 << 20)
    with tiny("target", gpu_memory_utilization=1) as engine:
        assert 64 < engine.core.stats.kv_capacity < 8 * 256
        assert engine.generate("a", max_tokens=5, **SEEDED).usage.completion_tokens == 5
    with pytest.raises(MlcspecError, match="too little memory"):
        tiny(gpu_memory_utilization=0.5)


@settings(deadline=None, derandomize=True, database=None)
@given(
    st.lists(
        st.tuples(
            st.lists(st.integers(0, 1), min_size=1, max_size=6), st.booleans(), st.integers(0, 3)
        )
    )
)
def test_a_cached_slot_always_holds_its_own_prefix(steps):
    slots, contents, held = Slots(14, cache_prefixes=True), {}, []
    for tokens, look_up, keep in steps:
        while held and (len(held) > keep or slots.available < len(tokens)):
            slots.release(held.pop(0)[1])
        table = list(slots.match(tokens, Namespace()) if look_up else [])
        slots.hold(table)
        for end in range(len(table), len(tokens)):
            table.append(slots.take())
            contents[table[-1]] = tokens[: end + 1]
        slots.publish(filled(tokens, table))
        held.append((tokens, table))
        for text, table in held:
            assert [contents[slot] for slot in table] == [text[: n + 1] for n in range(len(text))]
    for _, table in held:
        slots.release(table)
    assert slots.available == slots.capacity


def filled(tokens, slots):
    fields = {"computed": len(slots), "namespace": Namespace(), "images": ()}
    return SimpleNamespace(tokens=tokens, slots=slots, **fields)


def test_by_default_a_conversation_may_fill_the_models_context(unquantized, tmp_path):
    shutil.copytree(unquantized["target"], tmp_path, dirs_exist_ok=True)
    config = tmp_path / "mlc-chat-config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"context_window_size": 70_000}))
    with Engine(tmp_path, "cpu", speculative_mode="disable") as engine:
        assert engine.core.context_size == 70_000


def test_cached_prefixes_take_new_memory_only_as_texts_grow():
    slots, highest = Slots(1000, cache_prefixes=True, ample=30), []
    for number, length in enumerate([10] * 10 + [100] + [10] * 30):
        table = [slots.take() for _ in range(length)]
        slots.publish(filled([number] * length, table))
        slots.release(table)
        highest.append(max(table))
    assert (max(highest[:10]), max(highest)) == (29, 199)
