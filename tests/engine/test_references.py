"""Compiled libraries against the reference implementations' outputs."""

import numpy as np
import pytest
from drafting import (
    GREEDY,
    TREE,
    Recorder,
    bits,
    first_token,
    loop_of,
    path_of,
    script,
    tiny,
    with_tokenizer,
)
from safetensors.numpy import load_file

from mlcspec import Engine
from mlcspec.runtime.rows import Rows
from support import VECTORS

EXPECTED = load_file(VECTORS / "expected.safetensors")
TOKENS = EXPECTED["tokens"].tolist()
FAMILIES = [  # test_layer_kinds.py has the others
    folder
    for folder in sorted((VECTORS.parent / "families").iterdir())
    if not folder.name.startswith(("qwen3_5", "qwen3_moe", "qwen3_next", "gemma4", "gpt_oss"))
]


def test_target_logits(device):
    with tiny(device=device, mode="disable") as engine:
        logits = engine.eval(TOKENS, logits_all=True)
        assert logits.dtype == np.float32
        np.testing.assert_allclose(logits, EXPECTED["target.logits"], atol=1e-2, rtol=0)
        assert engine.eval(TOKENS).tobytes() == logits[-1].tobytes()
        loop_of(engine).target.library.fast_paths = ()  # the plain kernels may round otherwise
        engine.core.reset()
        plain = engine.eval(TOKENS, logits_all=True)
        np.testing.assert_allclose(plain, EXPECTED["target.logits"], atol=1e-2, rtol=0)
        assert engine.eval(TOKENS).tobytes() == plain[-1].tobytes()


@pytest.mark.parametrize("name", ["eagle", "eagle3", "medusa"])
def test_head_logits(device, unquantized, name):
    def rows_of(tokens):
        rows = Rows()
        place = rows.share(range(len(tokens)))
        for position, token in enumerate(tokens):
            rows.add(token, place, position + 1)
        return rows

    def head_logits(loop):
        target, head, shortlist = loop.target, loop.drafters[0].model, loop.drafters[0].shortlist
        target.forward(rows_of(TOKENS))
        columns, picks = shortlist.columns([]), range(8 if name == "medusa" else 47)
        if name == "medusa":
            states = head.head_states(range(40, 48))
            logits = [head.logits(states, k, picks, columns) for k in range(len(states))]
        else:
            states = head.draft_forward(rows_of(TOKENS[1:]), head.read_features(picks), picks)
            logits = [head.logits(states, picks, columns)]
        return np.squeeze([[each.row(row) for row in picks] for each in logits])

    with tiny(unquantized[name], device, spec_draft_length=1) as engine:
        logits = engine.core.worker.call(head_logits)
    np.testing.assert_allclose(logits, EXPECTED[f"{name}.logits"], atol=3e-2, rtol=0)


def first_tree(engine):
    """The paths that are verified under the root TOKENS[47]."""
    policy, trees = loop_of(engine).policy, []
    select = policy.select
    policy.select = lambda roots: trees.append(select(roots)) or trees[-1]
    engine.generate(TOKENS[:47], max_tokens=8, logits_processor=first_token(TOKENS[:48]), **GREEDY)
    return [path_of(node) for node in trees[0]]


@pytest.mark.parametrize("name", ["eagle", "eagle3"])
def test_eagle_chains_and_trees(device, unquantized, name):
    with tiny(unquantized[name], device, spec_draft_length=4) as engine:
        loop_of(engine).drafters.append(recorder := Recorder())
        chain = first_tree(engine)
    assert chain == [tuple(EXPECTED[f"{name}.chain_tokens"][:depth]) for depth in range(1, 5)]
    logits = EXPECTED[f"{name}.chain_logits"].astype(float)
    confidences = [recorder.rounds[tuple(TOKENS)][path] for path in chain]
    if name == "eagle":  # EAGLE-3's columns are not token ids
        best = logits[range(4), chain[-1]]
        np.testing.assert_allclose(
            np.log(confidences), best - np.logaddexp.reduce(logits, 1), atol=3e-2
        )

    shape = {"spec_draft_length": 3, "spec_tree_width": 4, "spec_tree_nodes": 12}
    with tiny(unquantized[name], device, **shape) as engine:
        tree = first_tree(engine)
    paths = [()]
    for token, parent in zip(
        EXPECTED[f"{name}.tree_tokens"][1:], EXPECTED[f"{name}.tree_parents"][1:], strict=True
    ):
        paths.append((*paths[parent], token))
    assert sorted(tree) == sorted(paths[1:])


def test_medusa_tree_is_the_most_probable_rank_paths(unquantized):
    with tiny(
        unquantized["medusa"], spec_draft_length=9, spec_tree_width=3, spec_tree_nodes=30
    ) as engine:
        tree = first_tree(engine)
    logits = EXPECTED["medusa.logits"][:, -2].astype(float)
    logprobs = (logits - np.logaddexp.reduce(logits, 1, keepdims=True))[:, :259]
    level, scores = {(): 0.0}, {}
    for head in logprobs:
        level = {(*p, t): s + head[t] for p, s in level.items() for t in np.argsort(-head)[:3]}
        scores |= level
    assert sorted(tree) == sorted(sorted(scores, key=scores.get)[-29:])


@pytest.mark.parametrize("folder", FAMILIES, ids=lambda folder: folder.name)
@pytest.mark.families
def test_families_agree_with_transformers(device, folder, tmp_path):
    with_tokenizer(folder, tmp_path)
    expected = load_file(folder / "expected.safetensors")
    tokens = expected["tokens"].tolist()
    with Engine(tmp_path, device, quantization="q0f32", overrides=TREE) as engine:
        logits = engine.eval(tokens, logits_all=True)
        limit = 2e-2 if device == "cuda" else 1e-2  # tensor cores round queries to float16
        np.testing.assert_allclose(logits, expected["logits"], atol=limit, rtol=0)
        # Windows, caps and norms must also hold in trees.
        settings = {"max_tokens": 12, "return_logits": True, **GREEDY}
        alone = engine.generate(tokens, speculative=False, **settings)
        script(engine, [tokens], [alone], depth=(1, 2), decoys=1)
        drafted = engine.generate(tokens, **settings)
        assert bits(drafted) == bits(alone) and drafted.usage.accepted_tokens
