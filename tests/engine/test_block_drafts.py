"""Block drafts against their authors' code. A wrong convention would only lower acceptance."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
from drafting import (
    GREEDY,
    SEEDED,
    TREE,
    Machine,
    Recorder,
    bits,
    dictate,
    heads_of,
    loop_of,
    with_tokenizer,
)
from safetensors.numpy import load_file

from checkpoints import FAMILIES, read, save, save_torch
from mlcspec import Engine
from mlcspec.engine.speculation.timing import chain_of
from mlcspec.runtime.block_draft import Block
from mlcspec.stages.convert_weight import convert_weight
from mlcspec.stages.gen_config import gen_config
from support import VECTORS

DRAFTS = VECTORS.parent / "drafts"
TOKENS = load_file(VECTORS / "expected.safetensors")["tokens"].tolist()
TRAINED = load_file(DRAFTS / "trained" / "expected.safetensors")
PROMPTS, ANSWERS = TRAINED["prompts"].tolist(), TRAINED["answers"].tolist()
TOLERANCE = 0.05


@pytest.fixture
def serve(tmp_path):
    """An engine with an unquantized draft."""

    @contextmanager
    def start(source, device="cpu", family=None, kv_cache_dtype="auto", **overrides):
        target = VECTORS / "target"
        if family := family or ("gemma4" * source.name.endswith("gemma")):
            (folder := tmp_path / family).mkdir(exist_ok=True)
            target = with_tokenizer(FAMILIES / family, folder)
        convert_weight(source, "q0f32", draft := tmp_path / f"{source.name}-q0f32")
        gen_config(source, "q0f32", draft, standalone=False)
        options = {"quantization": "q0f32", "additional_models": [draft], "overrides": overrides}
        with Engine(target, device, kv_cache_dtype=kv_cache_dtype, **options) as engine:
            yield engine

    return start


def errors(engine, name):
    """The largest difference from the authors' results in each round, along their own guesses."""
    expected = load_file(DRAFTS / name / "expected.safetensors")

    def round_errors(loop):
        model, columns = loop.drafters[0].model, loop.drafters[0].shortlist.columns([])
        block, rows, known = model.block, chain_of(len(TOKENS)), 0
        rows.tokens = TOKENS
        loop.target.forward(rows)
        for turn, anchor in enumerate(expected["anchors"].tolist()):
            model.read_context(range(known, anchor), range(known, anchor))
            states = model.block_forward(
                [Block(TOKENS[anchor], range(known := anchor))], block.size
            )
            picks, scored = range(block.first_guess, block.size), range(block.guesses)
            before = [TOKENS[anchor], *expected["guesses"][turn, :-1].tolist()]
            logits = model.logits(states, picks, columns)
            if block.transition:
                logits = model.after_tokens(logits, scored, states, picks, before)
            ours, theirs = np.stack([*map(logits.row, scored)]), expected["logits"][turn]
            if block.transition and block.transition.candidates:  # dflash gives only chances
                ours[:, 259:] = -np.inf
                ours, theirs = (x - x.max(axis=1, keepdims=True) for x in (ours, theirs))
                ours, theirs = np.maximum(ours, -100), np.maximum(theirs, -100)
            error = np.abs(ours - theirs)[np.isfinite(theirs)].max()
            if "confidence" in expected:
                odds = model.queue.download(model.confidence(states, picks, before).tensor)[:, 0]
                sure = expected["confidence"][turn].astype(float)
                error = max(error, np.abs(odds - np.log(sure / (1 - sure))).max())
            model.draws.clear()
            yield error

    return np.array(engine.core.worker.call(lambda loop: [*round_errors(loop)]))


def check_against_authors(serve, name, device):
    expected = load_file(DRAFTS / name / "expected.safetensors")
    with serve(DRAFTS / name, device, spec_draft_length=expected["guesses"].shape[1]) as engine:
        assert errors(engine, name).max() < TOLERANCE
        if device != "cpu":
            return
        loop_of(engine).drafters.append(recorder := Recorder())
        settings = {"max_tokens": len(TOKENS) - 2, "logits_processor": [dictate(TOKENS)]}
        engine.generate(TOKENS[:2], **settings, **GREEDY)
    for turn, anchor in enumerate(expected["anchors"]):
        chain = recorder.rounds[tuple(TOKENS[: anchor + 1])]
        assert max(chain, key=len) == tuple(expected["guesses"][turn])
        if "confidence" in expected:  # it is pooled with a small probability
            beyond_half = np.array([*chain.values()]) - expected["confidence"][turn] / 2
            assert (beyond_half > -0.01).all() and np.median(beyond_half) < 0.15


@pytest.mark.families
@pytest.mark.parametrize("name", ["dflash2", "dspark"])
def test_logits_and_chains_agree_with_the_authors(serve, device, name):
    check_against_authors(serve, name, device)


@pytest.mark.families
@pytest.mark.parametrize(
    "name",
    ["dflash", "dflash_gemma", "dspark_gemma"]
    + [f"speculators_{method}" for method in ("dflash", "dflash2", "dspark")],
)
def test_every_other_layout_agrees_with_its_authors(serve, name):
    check_against_authors(serve, name, "cpu")


@pytest.mark.families
@pytest.mark.parametrize(
    ("name", "mistake"),
    [
        ("dflash", {"causal": True}),
        ("dflash", {"causal_in_window": False}),
        ("dflash", {"window": 8}),
        ("dflash2", {"causal_in_window": True}),
        ("dflash2", {"window_from_anchor": True}),
        ("speculators_dflash", {"window_from_anchor": False}),
        ("dspark", {"mask_token": 281}),
    ],
)
def test_the_comparison_notices_what_a_row_wrongly_sees(serve, name, mistake):
    with serve(DRAFTS / name, spec_draft_length=2) as engine:
        model = loop_of(engine).drafters[0].model
        model.block = replace(model.block, **mistake)
        assert errors(engine, name)[1:].min() > TOLERANCE


@pytest.mark.families
@pytest.mark.parametrize("tap", [0, 1])
def test_the_comparison_notices_a_shifted_tap(serve, tap):
    with serve(DRAFTS / "dflash", spec_draft_length=2) as engine:
        target = loop_of(engine).target
        taps = [layer - (index == tap) for index, layer in enumerate(target.caches.taps)]
        target.caches.tap_indices = target.device.indices(taps)
        assert errors(engine, "dflash").min() > TOLERANCE


@pytest.mark.families
@pytest.mark.parametrize("missing", ["layers.0.attention_conv", "layers.1.mlp_conv"])
def test_the_comparison_notices_a_missing_convolution(serve, tmp_path, missing):
    config, tensors = read(DRAFTS / "dflash2")
    tensors[f"{missing}.kernel_projection.weight"][:] = 0
    tensors[f"{missing}.base_kernel"][:] = np.arange(3)[:, None] == 0  # it passes each row on
    with serve(save(tmp_path / "changed", config, tensors), spec_draft_length=2) as engine:
        assert errors(engine, "dflash2").min() > TOLERANCE


@pytest.mark.families
def test_a_masks_own_embedding_replaces_its_tokens(serve, tmp_path):
    """The config names a wrong token, and the file holds the row of the right one."""
    config, tensors = read(DRAFTS / "dflash2")
    row = read(VECTORS / "target")[1]["model.embed_tokens.weight"][280]
    config["dflash_config"]["mask_token_id"] = 281
    folder = save(tmp_path / "changed", config, tensors)
    save_torch({"embedding": row}, folder / "mask_embedding.pt")
    with serve(folder, spec_draft_length=2) as engine:
        assert errors(engine, "dflash2").max() < TOLERANCE


def test_a_trained_draft_gets_the_tokens_a_round_of_its_authors_loop(serve):
    with serve(DRAFTS / "trained", spec_draft_length=7) as engine:
        outputs = engine.generate(PROMPTS, max_tokens=len(ANSWERS[0]), **GREEDY)
    assert [output.token_ids for output in outputs] == ANSWERS
    theirs = TRAINED["rounds"].sum()
    assert np.size(ANSWERS) / theirs > 2.5
    assert theirs / sum(output.usage.verify_rounds for output in outputs) >= 0.9


def answers(engine, prompts, sampling, max_tokens=16, **more):
    outputs = engine.generate(
        prompts, max_tokens=max_tokens, return_logits=True, **sampling, **more
    )
    return [*map(bits, outputs)], {source for each in outputs for source in each.guessed_by}


@pytest.mark.parametrize(
    "shape",
    [TREE, {}, pytest.param(TREE | {"kv_cache_dtype": "int8"}, marks=pytest.mark.families)],
    ids=["tree", "budget", "int8"],
)
def test_a_block_draft_changes_no_bit(serve, device, shape):
    prompts = PROMPTS[: 6 if device == "cpu" else 2]
    with serve(DRAFTS / "trained", device, **shape) as engine:
        if not shape:  # on a real clock, drafting for so small a model might never pay
            Machine(engine, draft_share=0.01)
        for sampling in (
            GREEDY,
            SEEDED | {"temperature": 0.2, "top_k": 20, "presence_penalty": 0.1},
        ):
            expected, _ = answers(engine, prompts, sampling, speculative=False)
            alone, sources = answers(engine, prompts[:1], sampling)
            assert alone == expected[:1] and "draft" in sources
            assert answers(engine, prompts, sampling)[0] == expected
        assert engine.core.stats.kv_in_use == 0


@pytest.mark.families
@pytest.mark.parametrize(
    ("name", "family"),
    [("dspark", None), ("dflash", None), ("dflash_gemma", "qwen3_5"), ("dspark_gemma", "gemma4")],
)
def test_neither_a_batch_nor_the_prefix_cache_nor_preemption_changes_a_guess(serve, name, family):
    """The target is recurrent, in one case, and has a sliding-window pool in another."""
    prompts, shape = [TOKENS[:20], TOKENS[:25], TOKENS[5:30]], {"spec_draft_length": 4}
    shape |= {"spec_tree_width": 32, "max_total_seq_length": 160}  # so that some are accepted
    with serve(DRAFTS / name, family=family, **shape) as engine:
        loop, alone, crowded = loop_of(engine), Recorder(), Recorder()
        (drafter,) = loop.drafters
        expected, _ = answers(engine, prompts, SEEDED, 45, speculative=False)
        loop.drafters = [drafter, alone]
        for prompt, answer in zip(prompts, expected, strict=True):
            engine.core.reset()
            drafted, sources = answers(engine, [prompt], SEEDED, 45)
            assert drafted == [answer] and "draft" in sources
        loop.drafters, before = [drafter, crowded], engine.core.stats.preemptions
        assert answers(engine, prompts, SEEDED, 45)[0] == expected
        assert engine.core.stats.preemptions > before
    both = alone.rounds.keys() & crowded.rounds.keys()
    assert len(both) > 20 and all(alone.rounds[text] == crowded.rounds[text] for text in both)


def sizes_chosen(engine, pass_time):
    """The rows of the blocks that the budget runs, on a machine with that cost of rows."""
    machine, model, sizes = Machine(engine, 0.2, pass_time), heads_of(loop_of(engine))[0], []
    run = model.block_forward
    model.block_forward = lambda blocks, size: sizes.append(size) or run(blocks, size)
    speed_up, _ = machine.speed_up(PROMPTS[:1], max_tokens=48, **GREEDY)
    assert speed_up > 1.2
    return set(sizes)


def test_the_budget_shortens_blocks_where_rows_are_dear(serve):
    with serve(DRAFTS / "trained") as engine:
        assert sizes_chosen(engine, lambda rows: 1 + 0.002 * (rows - 1)) == {8}
        assert 4 in sizes_chosen(engine, lambda rows: 1 + 0.25 * (rows - 1))


def test_probes_of_a_wrong_block_draft_take_about_a_hundredth_of_the_time(serve):
    wrong = dictate(np.random.default_rng(0).permutation(256))
    settings = {"max_tokens": 200, "logits_processor": wrong, **GREEDY}
    with serve(DRAFTS / "trained") as engine:
        machine = Machine(engine, 0.15, lambda rows: 0.9 + 0.1 * rows)
        _, *later = (machine.speed_up(["a"], **settings)[0] for _ in range(5))
    assert 0.987 < np.mean(later) < 1


def test_lookup_goes_on_where_a_block_ends(serve):
    with serve(DRAFTS / "trained") as engine:
        Machine(engine, 0.01, lambda rows: 1 + 0.002 * (rows - 1))
        output = engine.generate(PROMPTS[0], max_tokens=48, prediction=ANSWERS[0], **GREEDY)
    assert output.token_ids == ANSWERS[0] and {"draft", "lookup"} <= {*output.guessed_by}
    assert output.usage.verify_rounds < 48 / 8
