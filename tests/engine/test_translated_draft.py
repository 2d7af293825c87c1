"""A draft with another tokenizer: the tiny model, with its ids shuffled or with merges added."""

import json
import shutil
from itertools import product

import numpy as np
import pytest
from drafting import (
    CHAIN,
    GREEDY,
    PROMPTS,
    SEEDED,
    TREE,
    Machine,
    Recorder,
    bits,
    dictate,
    loop_of,
    tiny,
)
from safetensors.numpy import load_file, save_file

from mlcspec import Engine
from mlcspec.engine.drafters.retokenized import tokens_of
from mlcspec.stages.convert_weight import convert_weight
from mlcspec.stages.gen_config import gen_config
from support import VECTORS

REQUEST = {"max_tokens": 24, "return_logits": True}


def variant(folder, order=range(256), merges=()):
    """Converted. Its token n is the tiny model's order[n], so it writes the same text."""
    shutil.copytree(VECTORS / "target", source := folder / "source")
    fields = json.loads((source / "tokenizer.json").read_bytes())
    texts = sorted(vocab := fields["model"]["vocab"], key=vocab.get)
    texts = [texts[old] for old in order] + [token["content"] for token in fields["added_tokens"]]
    texts += map("".join, merges)
    fields["model"] |= {"vocab": {text: n for n, text in enumerate(texts)}, "merges": merges}
    (source / "tokenizer.json").write_text(json.dumps(fields))
    tensors = load_file(source / "model.safetensors")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[name] = np.concatenate([tensors[name][list(order)], tensors[name][256:]])
    save_file(tensors, source / "model.safetensors")
    for stage in (convert_weight, gen_config):
        stage(source, "q0f32", folder / "converted")
    return folder / "converted"


@pytest.fixture(scope="module")
def reversed_ids(tmp_path_factory):
    return variant(tmp_path_factory.mktemp("reversed"), order=range(255, -1, -1))


@pytest.mark.parametrize(
    "overrides", [TREE, {}, TREE | {"max_total_seq_length": 104}], ids=["tree", "budget", "crowded"]
)
def test_it_equals_plain_and_leaks_no_slot(device, reversed_ids, overrides):
    with tiny(reversed_ids, device, mode="small_draft", **overrides) as engine:
        if not overrides:
            Machine(engine, draft_share=0.01)
        for sampling in (GREEDY, SEEDED):
            alone = engine.generate(PROMPTS[1:4], speculative=False, **REQUEST, **sampling)
            outputs = engine.generate(PROMPTS[1:4], **REQUEST, **sampling)
            assert [*map(bits, outputs)] == [*map(bits, alone)]
            assert sum(output.usage.accepted_tokens for output in outputs) > 25
        stream = engine.stream("cancelled", max_tokens=90, **GREEDY)
        next(stream), next(stream), stream.close()
        engine.core.reset()
        loop = loop_of(engine)
        assert loop.slots.in_use == loop.drafters[0].slots.in_use == 0


def test_the_target_under_other_ids_is_always_right(reversed_ids, caplog):
    with tiny(reversed_ids, **CHAIN) as engine:
        (drafter,) = loop_of(engine).drafters
        for looks_ahead, sampling in product([False, True], [GREEDY, SEEDED]):
            drafter.looks_ahead = looks_ahead
            usage = engine.generate("Grüße<s>", max_tokens=41, **sampling).usage
            assert usage.accepted_tokens == usage.drafted_tokens == 32
        assert drafter.slots.in_use == 0
    assert "Drafts will pass through text" in caplog.text


@pytest.fixture(scope="module")
def merging(tmp_path_factory):
    target = variant(tmp_path_factory.mktemp("ab"), merges=[["a", "b"], ["ab", "c"]])
    draft = variant(tmp_path_factory.mktemp("cd"), merges=[["d", "e"], ["de", "f"]])
    sizes = {"spec_draft_length": 6}
    with Engine(target, "cpu", additional_models=[draft], overrides=sizes) as engine:
        yield engine


def test_guesses_are_split_as_the_target_splits_them(merging, monkeypatch):
    text, (drafter,) = "x abc def abx abc def abc", loop_of(merging).drafters
    grow, aliases = drafter.grow, {token: alias for alias, token in drafter._token_of.items()}
    tokens, consumed = merging.tokenize(text), []

    def knowing(nodes, candidates, policy):
        (node,), tokenizer = nodes, drafter._tokenizer
        written = merging.detokenize(node.request.tokens)
        consumed.append(drafter._texts[node.request].tokens == tokenizer.encode(written))
        rest = text[len(written) + len(drafter._runs[node].text) :] + "."
        return grow(nodes, [([aliases[tokens_of(tokenizer, rest.encode())[0]]], [0.0])], policy)

    monkeypatch.setattr(drafter, "grow", knowing)
    settings = {"max_tokens": len(tokens) - 1, "logits_processor": dictate(tokens), **GREEDY}
    usage = merging.generate(tokens[:1], **settings).usage
    assert all(consumed) and usage.verify_rounds <= 3 < 13 <= usage.accepted_tokens


def test_proposals_are_the_same_however_the_text_arrived(merging, monkeypatch):
    """The draft's last tokens merge as "def" is written, so their slots must be filled again."""
    tokens, loop = merging.tokenize("x def defdef abc de f"), loop_of(merging)
    (drafter,), running, fresh = loop.drafters, Recorder(), Recorder()
    settings = {"logits_processor": dictate([*tokens, *[1] * 20]), **GREEDY}
    monkeypatch.setattr(loop, "drafters", [drafter, running])
    merging.generate(tokens[:1], max_tokens=len(tokens) + 10, **settings)
    loop.drafters = [drafter, fresh]
    texts = [text for text in running.rounds if len(text) <= len(tokens)]
    for turn, text in enumerate(texts):
        if turn % 2:  # otherwise from the draft's prefix cache
            merging.core.reset()
        merging.generate(list(text[:-1]), max_tokens=12, **settings)
        assert fresh.rounds[text] == running.rounds[text]
    assert len(texts) > 10


def test_it_goes_on_past_its_own_context_from_the_start_and_the_latest_part(reversed_ids, plain):
    prompt = np.random.default_rng(0).integers(97, 123, 500).tolist()
    with tiny(reversed_ids, mode="small_draft", context_window_size=800, **CHAIN) as engine:
        output = engine.generate(prompt, max_tokens=200, **SEEDED)
        engine.core.reset()
        assert loop_of(engine).drafters[0].slots.in_use == 0
    assert output.token_ids == plain.generate(prompt, max_tokens=200, **SEEDED).token_ids
    assert any(output.guessed_by[:50]) and any(output.guessed_by[150:])
