"""Experts, recurrent layers and shared KV, and the drafts that their families come with."""

from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import numpy as np
import pytest
from drafting import CHAIN, GREEDY, SEEDED, TREE, bits, first_token, loop_of, script
from published import FAMILIES, alone, answers, expected

from checkpoints import load
from hardware import KINDS
from mlcspec.artifact.weights import Weights
from mlcspec.engine.speculation.policy import FixedShape
from mlcspec.engine.types import Output
from mlcspec.errors import MlcspecError
from mlcspec.runtime.model import Model
from mlcspec.stages.calibration.observer import Observer

PENALIZED = SEEDED | {"presence_penalty": 2, "repetition_penalty": 3}
SMALL_POOL = 56
# Between them the first two have every kind of mixer, experts, and both drafts.
ON_GPUS = ("qwen3_5_moe", "gemma4", "qwen3_next", "gemma4_unified", "gpt_oss")
NAMES = (*ON_GPUS, "qwen3_moe", "qwen3_5", "gemma4_moe")
CASES = [pytest.param(name, "cpu", marks=pytest.mark.families) for name in NAMES]
CASES += [pytest.param(name, kind, marks=pytest.mark.gpu) for name in ON_GPUS for kind in KINDS]
each_case = pytest.mark.parametrize(("name", "device"), CASES, indirect=["device"])


def first_chain(engine, tokens):
    """The draft's logits by token, for each guess after these tokens. Those not scored are -inf."""
    (drafter,), chain = loop_of(engine).drafters, []
    guess = drafter.expand

    def watched(*arguments):
        project, rows = guess(*arguments)
        scored, logits = project(rows), np.full(259, -np.inf)
        ids = scored.columns.ids
        logits[ids[ids >= 0]] = scored.queue.download(scored.tensor, 0)[ids >= 0]
        chain.append(logits)
        return project, rows

    if drafter.model.spec.eagle.clusters:  # which are used only where a wait is free
        drafter.looks_ahead = False
    drafter.expand = watched
    engine.generate(tokens[:-1], max_tokens=5, logits_processor=first_token(tokens), **GREEDY)
    return chain[:3]


@each_case
def test_logits_agree_with_transformers(serve, name, device):
    reference = expected(name)
    tokens = reference["tokens"].tolist()
    with serve(name, device, CHAIN) as engine:
        if "chain_logits" in reference:
            assert engine.core.speculative_mode == "mtp"
            chain = first_chain(engine, tokens)
            np.testing.assert_allclose(chain, reference["chain_logits"][:, :259], atol=2e-2, rtol=0)
        logits = engine.eval(tokens, logits_all=True)
    np.testing.assert_allclose(logits, reference["logits"], atol=2e-2, rtol=0)


def check_exactness(engine, name, samplings):
    """The engine has SMALL_POOL slots. Scripted guesses, some right, join the draft's own."""
    tokens, loop = expected(name)["tokens"].tolist(), loop_of(engine)
    prompts = [tokens[:12], tokens[:12], tokens[:9] + tokens[40:44], tokens[50:51], tokens[60:67]]
    own_drafters, sweeps = loop.drafters, [(256, 4, 1), (7, 3, 3), (1, 2, 2)]
    for sampling, (chunk, height, width) in zip(samplings, sweeps, strict=False):
        plain = alone(engine, prompts, sampling)
        loop.scheduler.prefill_chunk, loop.policy = chunk, FixedShape(height, width, 10)
        script(engine, prompts, plain, depth=(0, 3), decoys=max(width - 1, 1))
        loop.drafters = [*own_drafters, *loop.drafters]
        outputs = [*answers(engine, prompts, sampling), answers(engine, prompts[4], sampling)]
        assert [*map(bits, outputs)] == [*map(bits, [*plain, plain[4]])]
        usages = [output.usage for output in outputs]
        assert 0 < sum(u.accepted_tokens for u in usages) < sum(u.drafted_tokens for u in usages)
        assert usages[1].cached_tokens == 11
        loop.scheduler.prefill_chunk = 256
    assert engine.core.stats.preemptions and not engine.core.stats.kv_in_use


@each_case
def test_drafts_batches_chunks_hits_and_preemption_change_no_bit(serve, name, device):
    samplings = [GREEDY, PENALIZED, SEEDED][: 3 if device == "cpu" else 2]
    with serve(name, device, TREE | {"max_total_seq_length": SMALL_POOL}) as engine:
        check_exactness(engine, name, samplings)


@pytest.mark.families
def test_gpt_oss_keeps_its_experts_as_they_are_published(serve, checkpoint):
    source, reference = load(checkpoint("gpt_oss")), expected("gpt_oss")
    overrides = TREE | {"max_total_seq_length": SMALL_POOL}
    with serve("gpt_oss", "cpu", overrides, quantization=None) as engine:
        check_exactness(engine, "gpt_oss", [SEEDED, PENALIZED])
        logits = engine.eval(reference["tokens"][:40].tolist(), logits_all=True)
        weights = Weights.open(engine.core.folder)
    assert np.median(np.abs(logits - reference["logits"][:40])) < 0.02  # inputs are rounded
    for matrix in ("layers.0.experts_gate_up", "layers.1.experts_down"):
        assert weights.quant_config.of(matrix).name == "mxfp4"
        stored, original = weights.matrix(matrix), source.tensors[matrix].floats()
        if "gate_up" in matrix:
            stored = stored.reshape(5, -1, 2, 32, 32).swapaxes(1, 2).reshape(original.shape)
        np.testing.assert_array_equal(stored, original)


@pytest.mark.families
@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4"])
def test_calibrated_at_4_bits(serve, checkpoint, name):
    """Calibration sees what the model would, though it runs a layer at a time, at 6 bits."""
    source, reference = load(checkpoint(name)), expected(name)
    tokens = reference["tokens"].tolist()
    observer = Observer(source, [tokens[::-1], tokens], ThreadPoolExecutor(1))
    output = "embedding" if source.spec.tied_embeddings else "output"
    *_, last = ([*observer.inputs(index)] for index in range(len(source.spec.layers)))
    states = np.concatenate([batch[output] for batch in last])[len(tokens) :]
    logits = states @ source.tensors[output].floats().T
    if cap := source.spec.logit_cap:
        logits = cap * np.tanh(logits / cap)
    assert np.median(np.abs(logits - reference["logits"])) < 0.1

    drafts = [FAMILIES / "gemma4_assistant"] if name == "gemma4" else []
    overrides = TREE | {"max_total_seq_length": SMALL_POOL}
    with serve(name, "cpu", overrides, quantization=None, additional_models=drafts) as engine:
        check_exactness(engine, name, [SEEDED, PENALIZED])
        weights = Weights.open(engine.core.folder)
    for matrix, shape in source.spec.matrices().items():
        original, kind = source.tensors[matrix].floats(), weights.quant_config.of(matrix)
        stored = weights.matrix(matrix)
        if shape.gated:
            stored = stored.reshape(shape.stack, -1, 2, 32, stored.shape[1]).swapaxes(1, 2)
        stored = stored.reshape(-1, stored.shape[-1])[: len(original), : original.shape[1]]
        assert np.linalg.norm(stored - original) < 3 / 2**kind.bits * np.linalg.norm(original)
        assert (kind.bits == 16) == matrix.endswith(("router", "state_gates"))


@pytest.mark.families
@pytest.mark.parametrize("name", ON_GPUS[:2])
def test_several_choices_read_their_prompt_once_and_are_each_as_if_alone(serve, name):
    prompt = expected(name)["tokens"][:50].tolist()
    with serve(name) as engine:
        core = engine.core
        sampling = core.sampling(max_tokens=10, return_logits=True, **SEEDED)

        def answer(*choices):
            core.reset()
            inbox, outputs = SimpleQueue(), [Output(index) for index in range(len(choices))]
            requests = [
                core.request(prompt, sampling, inbox.put, index=index, choice=choice)
                for index, choice in enumerate(choices)
            ]
            for piece in engine._run(requests, inbox):
                outputs[piece.index].extend(piece)
            return outputs

        together = answer(0, 1, 2)
        assert [*map(bits, together)] == [bits(*answer(choice)) for choice in range(3)]
    assert len({tuple(output.token_ids) for output in together}) == 3
    assert [output.usage.cached_tokens for output in together] == [0, 49, 49]


@pytest.mark.families
def test_which_draft_is_used(serve, checkpoint):
    for mode, drafters in (("mtp", ["EagleDrafter"]), ("disable", []), ("lookup", ["Lookup"])):
        with serve("qwen3_5_moe", overrides={}, speculative_mode=mode) as engine:
            assert [type(drafter).__name__ for drafter in loop_of(engine).drafters] == drafters
    with serve("qwen3_5_moe", overrides={}) as engine:
        assert len(loop_of(engine).drafters) == 3 and engine.core.speculative_mode == "mtp"
    with pytest.raises(MlcspecError, match="has no MTP layer"):
        serve("gemma4", additional_models=[], speculative_mode="mtp")
    with pytest.raises(MlcspecError, match="this model's has another shape"):
        serve("gemma4_moe", additional_models=[checkpoint("gemma4_assistant")])
    with pytest.raises(MlcspecError, match="is a Gemma 4 assistant, which drafts for a model"):
        serve("gemma4_assistant")


@pytest.mark.families
def test_the_sweep_that_times_rows_varies_their_tokens(serve, monkeypatch):
    passes, forward = [], Model.forward
    monkeypatch.setattr(Model, "forward", lambda *a: passes.append(a[1].tokens) or forward(*a))
    serve("qwen3_5_moe", overrides={}).close()
    swept = [tokens for tokens in passes if len(tokens) == 4]
    assert swept and all(len(set(tokens)) == 4 for tokens in swept)
