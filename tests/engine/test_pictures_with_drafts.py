"""Every kind of draft goes on after a picture, and changes no bit."""

import json
import re
import shutil

import numpy as np
import pytest
from drafting import GREEDY, Recorder, bits, heads_of, loop_of
from seeing import BOTH, PROMPTS, alone, row_token, run, start, tokens_of

from checkpoints import FAMILIES, read, save
from mlcspec.stages.convert_weight import convert_weight
from mlcspec.stages.gen_config import gen_config
from support import TOWERS, VECTORS

pytestmark = pytest.mark.families
DRAFTS = VECTORS.parent / "drafts"
WIDE_TREE = {"spec_draft_length": 2, "spec_tree_width": 32, "spec_tree_nodes": 40}  # some are right


def with_tower(name, folder):
    """The family's model, which has drafts, with the tower of the one that sees."""
    (config, tensors), (seeing, own) = read(FAMILIES / name), read(TOWERS / name)
    config["vision_config"], width = seeing["vision_config"], config["text_config"]["hidden_size"]
    config["text_config"]["use_bidirectional_attention"] = "vision" if name == "gemma4" else None
    for key in filter(re.compile("visual|vision").search, own):
        is_last = re.search("merger.linear_fc2|embedding_projection", key)
        tensors[key] = own[key][:width] if is_last else own[key]
    return save(shutil.copytree(TOWERS / name, folder), config, tensors)


def converted(source, folder):
    convert_weight(source, "q0f32", folder)
    gen_config(source, "q0f32", folder, standalone=False)
    return folder


def check(engine):
    """Its drafter guesses in every round, and is sometimes right after a picture."""
    loop, recorder = loop_of(engine), Recorder()
    (drafter,), loop.drafters = loop.drafters, []
    expected = alone(engine)
    loop.drafters = [drafter, recorder]
    assert alone(engine) == expected
    engine.core.reset()
    for _ in ("first", "from the cache"):
        outputs = run(engine, PROMPTS)
        assert [*map(bits, outputs)] == expected
        assert any("draft" in output.guessed_by for output in (*outputs[:2], outputs[3]))
    assert drafter in loop.drafters and all(recorder.rounds.values())


@pytest.mark.parametrize(
    ("name", "draft"),
    [
        ("qwen3_5", None),  # its MTP layer
        ("qwen3_5", DRAFTS / "dflash_gemma"),
        ("gemma4", FAMILIES / "gemma4_assistant"),
    ],
    ids=["mtp", "dflash", "assistant"],
)
def test_a_head_goes_on_after_a_picture(tmp_path, name, draft):
    drafts = [converted(draft, tmp_path / "draft")] if draft else []
    options = {"speculative_mode": "auto", "additional_models": drafts, "overrides": WIDE_TREE}
    with start(with_tower(name, tmp_path / "model"), **options) as engine:
        check(engine)


def test_a_draft_with_another_tokenizer_reads_the_text_around_a_picture(tmp_path):
    source = shutil.copytree(TOWERS / "qwen3_5", tmp_path / "source")
    fields = json.loads((source / "tokenizer.json").read_bytes())
    vocab = fields["model"]["vocab"]
    vocab["L"], vocab["W"] = vocab["W"], vocab["L"]
    (source / "tokenizer.json").write_text(json.dumps(fields))
    drafts = [converted(source, tmp_path / "draft")]
    options = {"speculative_mode": "small_draft", "additional_models": drafts}
    with start("qwen3_5", overrides=WIDE_TREE, **options) as engine:
        (drafter,), read_by_draft = loop_of(engine).drafters, []
        forward = drafter.model.forward
        drafter.model.forward = lambda rows: read_by_draft.append([*rows.tokens]) or forward(rows)
        run(engine, [BOTH])
        swapped = {vocab["L"]: vocab["W"], vocab["W"]: vocab["L"]}
        text = [swapped.get(t, t) for t in tokens_of(engine, BOTH) if t != row_token(engine)]
        assert read_by_draft[0][:-1] == text
        check(engine)


def passes_of(model, monkeypatch):
    """The embeddings and the rotations that its library's forward function gets, by pass."""
    passes, call = [], model.call

    def watched(function, x, *inputs, rows=0):
        if function.endswith("forward"):
            angles = next(a for a in inputs if isinstance(a, np.ndarray) and a.dtype == np.float32)
            passes.append((x if isinstance(x, np.ndarray) else None, angles.copy()))
        return call(function, x, *inputs, rows=rows)

    monkeypatch.setattr(model, "call", watched)
    return passes


def test_an_mtp_layer_takes_a_pictures_embeddings_and_positions(tmp_path, monkeypatch):
    """As in vLLM, a row has its own token's embedding and the position of the one before."""
    options = {"speculative_mode": "mtp", "overrides": {"spec_draft_length": 2}}
    with start(with_tower("qwen3_5", tmp_path / "model"), **options) as engine:
        loop = loop_of(engine)
        target, head = (passes_of(model, monkeypatch) for model in (loop.target, *heads_of(loop)))
        run(engine, [BOTH], engine.core.sampling(max_tokens=5, **GREEDY))
    (embeddings, angles), (_, verified) = target[:2]
    np.testing.assert_array_equal(head[0][1], angles)
    np.testing.assert_array_equal(head[0][0][:-1], embeddings[1:])
    np.testing.assert_array_equal(head[1][1], verified[:1])  # a guess, which stands at the root


@pytest.mark.parametrize("is_remembered", [True, False])
def test_an_mtp_layer_catches_up_on_a_cached_picture(tmp_path, monkeypatch, is_remembered):
    """The tower does not run again for the sake of a draft."""
    options = {"speculative_mode": "mtp", "overrides": {"spec_draft_length": 2}}
    with start(with_tower("qwen3_5", tmp_path / "model"), **options) as engine:
        loop, settings = loop_of(engine), {"max_tokens": 5, "return_logits": True} | GREEDY
        (plain,) = run(engine, [BOTH], engine.core.sampling(speculative=False, **settings))
        if not is_remembered:
            loop.images.forget()
        monkeypatch.setattr(loop.images.tower, "encode", None)
        head = passes_of(*heads_of(loop), monkeypatch)
        (output,) = run(engine, [BOTH], engine.core.sampling(**settings))
    assert bits(output) == bits(plain) and output.usage.drafted_tokens
    assert (head[0][0] is not None) == is_remembered
