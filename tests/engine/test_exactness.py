"""A request's tokens and logits depend on the request and its seed alone."""

import ctypes
import math

import pytest
from drafting import (
    CHAIN,
    GREEDY,
    PROMPTS,
    SEEDED,
    TREE,
    WAYS,
    Machine,
    Recorder,
    Scripted,
    bits,
    heads_of,
    loop_of,
    script,
    tiny,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from hardware import uses_stand_in
from mlcspec.engine.drafters.base import Drafter
from mlcspec.engine.speculation.policy import FixedShape
from mlcspec.engine.types import Output
from mlcspec.runtime.fingerprint import kernel_set

SAMPLINGS = [GREEDY, SEEDED, SEEDED | {"top_p": 0.8, "top_k": 40}]
BIG_TREE = {"spec_draft_length": 8, "spec_tree_nodes": 64}


def answers(engine, prompts, sampling, max_tokens=24, **more):
    return engine.generate(prompts, max_tokens=max_tokens, return_logits=True, **sampling, **more)


@pytest.fixture(scope="module")
def solo(device):
    """Each prompt's answer from a plain engine that runs nothing else and caches nothing."""
    slow = device == "vulkan" or (device == "cuda" and uses_stand_in())
    prompts = PROMPTS[:3] if slow else PROMPTS
    with tiny(device=device, mode="disable") as engine:
        results = []
        for sampling in SAMPLINGS:
            results.append([])
            for prompt in prompts:
                engine.core.reset()
                results[-1].append(bits(answers(engine, prompt, sampling)))
        return results


@pytest.mark.parametrize("shape", [CHAIN, TREE, {}], ids=["chain", "tree", "budget"])
@pytest.mark.parametrize("draft", [None, "target", "eagle", "eagle3", "medusa"])
def test_every_mode_equals_plain(device, solo, unquantized, draft, shape):
    source = unquantized.get(draft) if draft != "target" else draft
    with tiny(source, device, **shape) as engine:
        if not shape:  # on a real clock, drafting for so small a model might never pay
            Machine(engine, draft_share=0.01)
        usages, sources = [], set()
        for sampling, expected in zip(SAMPLINGS, solo, strict=True):
            prompts = PROMPTS[: len(expected)]
            outputs = [answers(engine, prompts[1], sampling), *answers(engine, prompts, sampling)]
            assert [*map(bits, outputs)] == [expected[1], *expected]
            usages += [output.usage for output in outputs]
            sources.update(*(output.guessed_by for output in outputs))
        assert engine.core.stats.kv_in_use == 0
    assert 0 < sum(u.accepted_tokens for u in usages) < sum(u.drafted_tokens for u in usages)
    assert ("draft" in sources) == bool(draft)


@pytest.mark.parametrize("draft", ["target", "eagle", "medusa"])
def test_every_way_of_sampling_equals_plain_when_all_are_in_one_batch(device, unquantized, draft):
    """Guesses come from a draft that sends all its steps at once, and from one that knows."""
    with tiny(unquantized[draft], device, **TREE) as engine:
        core, loop = engine.core, loop_of(engine)
        alone = [
            engine.generate([index, 9], max_tokens=12, speculative=False, **way)
            for index, way in enumerate(WAYS.values())
        ]
        loop.drafters[0].looks_ahead = True
        texts = [[index, 9, *output.token_ids] for index, output in enumerate(alone)]
        loop.drafters.append(Scripted(texts, depth=(1, 3), decoys=1))
        together, requests = [Output() for _ in WAYS], []
        for text, way, output in zip(texts, WAYS.values(), together, strict=True):
            sampling = core.sampling(max_tokens=12, **way)
            requests.append(core.request(text[:2], sampling, output.extend))
        core.submit(*requests)
        while not core.worker.call(lambda loop: loop.scheduler.idle):
            pass
        assert core.stats.kv_in_use == 0
    assert [(o.token_ids, o.logprobs) for o in together] == [
        (o.token_ids, o.logprobs) for o in alone
    ]
    assert all(output.usage.accepted_tokens for output in together)
    assert any("draft" in output.guessed_by for output in together)


def test_a_prediction_changes_nothing_whether_right_or_wrong(device, solo):
    with tiny(device=device, **TREE) as engine:
        for sampling, (_, expected, *_) in zip(SAMPLINGS, solo, strict=True):
            prediction = [*expected[0][:9], 1, 2, 3, *expected[0][11:]]
            output = answers(engine, PROMPTS[1], sampling, prediction=prediction)
            assert bits(output) == expected
            assert output.usage.accepted_prediction_tokens > 10
            assert output.usage.rejected_prediction_tokens


@pytest.fixture(scope="module", params=["q0f32", "q4"])
def steerable(request, device):
    with tiny(device=device, quantization=request.param, **BIG_TREE) as engine:
        yield engine


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(
    prompts=st.lists(
        st.lists(st.integers(0, 258), min_size=1, max_size=80), min_size=1, max_size=8
    ),
    sampling=st.sampled_from(SAMPLINGS),
    chunk=st.integers(1, 90),
    threads=st.integers(1, 3),
    decoys=st.integers(1, 3),
    seed=st.integers(0, 1000),
)
def test_random_batches_and_trees(steerable, prompts, sampling, chunk, threads, decoys, seed):
    engine, core = steerable, steerable.core
    prompts = [[index, *prompt] for index, prompt in enumerate(prompts)]  # none continues another

    def configure(chunk, threads):
        core.reset()
        loop_of(engine).scheduler.prefill_chunk = chunk
        core.worker.call(lambda loop: core.device.enter_thread(threads))

    configure(256, None)
    expected = [answers(engine, prompt, sampling, 16, speculative=False) for prompt in prompts]
    configure(chunk, threads)
    script(engine, prompts, expected, depth=(1, 5), decoys=decoys, seed=seed)
    outputs = answers(engine, prompts, sampling, 16)
    assert [*map(bits, outputs)] == [*map(bits, expected)]
    usages = [output.usage for output in outputs]
    assert 0 < sum(u.accepted_tokens for u in usages) < sum(u.drafted_tokens for u in usages)


@pytest.mark.parametrize("quantization", ["q4", "q4f16_1", "q8f16_1", "q0f16", "q0bf16", "q0f32"])
def test_one_position_among_any_rows_and_as_a_tree_node(device, quantization):
    tokens = list(range(40, 90))
    with tiny(device=device, quantization=quantization, **BIG_TREE) as engine:
        every = engine.eval(tokens, logits_all=True)
        for rows in (1, 2, 5, 9, 33):
            engine.core.reset()
            engine.eval(tokens[:-rows])
            assert engine.eval(tokens).tobytes() == every[-1].tobytes()

        prompts = [tokens, tokens[1:9]]
        alone = [answers(engine, prompt, GREEDY, 6, speculative=False) for prompt in prompts]
        script(engine, prompts, alone, depth=(2, 2))
        together = answers(engine, prompts, GREEDY, 6)
    assert [*map(bits, together)] == [*map(bits, alone)] and together[0].usage.accepted_tokens


@pytest.mark.parametrize(("quantization", "draft"), [("q4", "eagle3"), ("q8f16_1", None)])
def test_each_set_of_kernels_is_exact_however_it_is_launched(
    device, unquantized, quantization, draft
):
    """The head's own proposals must be the same too. Scripted ones see to it that some are kept."""
    prompt = list(range(40, 180))  # enough rows for the widest tiles
    with tiny(unquantized.get(draft), device, quantization, **CHAIN) as engine:
        loop, results = loop_of(engine), {}
        models = {model: model.library.fast_paths for model in (loop.target, *heads_of(loop))}
        own, offered, plains = loop.drafters, loop.target.library.fast_paths, {}
        assert offered or device == "cpu"
        for left_out in dict.fromkeys([(), offered, *zip(offered, strict=True)]):
            for model, paths in models.items():
                model.library.fast_paths = tuple(path for path in paths if path not in left_out)
            if (kernels := kernel_set(loop.target.library.fast_paths)) not in plains:
                engine.core.reset()
                plains[kernels] = answers(engine, prompt, SEEDED, 10, speculative=False)
            engine.core.reset()
            script(engine, [prompt], [plain := plains[kernels]], depth=(1, 2), decoys=0)
            loop.drafters = [*own, recorder := Recorder(), *loop.drafters]
            output = answers(engine, prompt, SEEDED, 10)
            assert bits(output) == bits(plain) and output.usage.accepted_tokens
            assert recorder.rounds == results.setdefault(kernels, recorder.rounds)
            assert not draft or all(recorder.rounds.values())


def test_a_thousand_tokens_drafted_by_the_targets_own_4_bit_copy(plain):
    request = {"max_tokens": 1024, "temperature": 0, "top_p": 0, "seed": 42, "ignore_eos": True}
    with tiny("target", context_window_size=1100, **CHAIN) as engine:
        drafted = engine.generate("Once", return_logits=True, **request)
    assert bits(drafted) == bits(plain.generate("Once", return_logits=True, **request))
    assert 100 < drafted.usage.accepted_tokens < drafted.usage.drafted_tokens


@pytest.mark.parametrize("draft", ["target", "eagle", "eagle3", "medusa"])
@pytest.mark.parametrize("sampling", [GREEDY, SEEDED], ids=["greedy", "seeded"])
def test_proposals_after_partial_acceptance_equal_those_from_scratch(
    plain, unquantized, draft, sampling
):
    prompt = plain.tokenize("A wrong convention only lowers acceptance.")
    text = prompt + plain.generate(prompt, max_tokens=40, **sampling).token_ids
    with tiny(unquantized[draft], **TREE) as engine:
        loop, running, fresh = loop_of(engine), Recorder(), Recorder()
        (drafter,) = loop.drafters
        loop.policy = FixedShape(3, 3, 100)
        loop.drafters = [drafter, running, Scripted([text], depth=(0, 3))]
        assert engine.generate(prompt, max_tokens=40, **sampling).usage.accepted_tokens > 15

        # With no drafts before that round, the drafter reads the whole text at once.
        class From(Drafter):
            def __init__(self, length):
                self.length = length

            def propose(self, roots, policy):
                if len(roots[0].request.tokens) == self.length:
                    drafter.propose(roots, policy)
                    fresh.propose(roots, policy)

        for turn, committed in enumerate(running.rounds):
            loop.drafters = [From(len(committed))]
            if turn % 3:  # otherwise warm, from the prefix cache
                engine.core.reset()
            engine.generate(prompt, max_tokens=40, **sampling)
        assert fresh.rounds == running.rounds and len(fresh.rounds) > 8


def test_free_slots_full_of_nan_change_nothing(plain, unquantized):
    prompts = ["The first prompt", "The first prompt", "The first promp!"]
    expected = [answers(plain, prompt, SEEDED) for prompt in prompts]
    with tiny(unquantized["eagle"], max_total_seq_length=300, **TREE) as engine:
        loop = loop_of(engine)
        for tensor in (
            *loop.target.caches.tensors,
            *loop.drafters[0].model.caches.tensors,
            loop.target.caches.features,
        ):
            ctypes.memset(tensor.data_ptr(), 0xFF, 4 * math.prod(tensor.shape))
        outputs = [answers(engine, prompt, SEEDED) for prompt in prompts]
    assert [*map(bits, outputs)] == [*map(bits, expected)]
    assert "draft" in {source for output in outputs for source in output.guessed_by}
    length = outputs[0].usage.prompt_tokens
    assert [output.usage.cached_tokens for output in outputs] == [0, length - 1, length - 1]
