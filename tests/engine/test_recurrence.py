"""Recurrent states in the engine: snapshots, their limits, and a recurrent model as a draft."""

import json
import random
import shutil

import numpy as np
import pytest
from drafting import CHAIN, GREEDY, SEEDED, TREE, bits, loop_of, script
from published import alone, answers, expected
from safetensors.numpy import save_file

from mlcspec import Engine
from mlcspec.artifact.recurrence import ENTRY, LOAD, STORE
from mlcspec.engine.setup import cache_sizes as room
from mlcspec.errors import MlcspecError
from mlcspec.loaders.files.safetensors_file import read_safetensors
from mlcspec.runtime.caches.recurrent import RecurrentStates
from mlcspec.runtime.cpu import Cpu
from mlcspec.stages.convert_weight import convert_weight
from mlcspec.stages.gen_config import gen_config

pytestmark = pytest.mark.families

NAME = "qwen3_5_moe"
TOKENS = expected(NAME)["tokens"].tolist()


@pytest.fixture(autouse=True)
def walks_keep_apart(monkeypatch):
    """Or their order, which a device is free to choose, would matter."""
    inputs = RecurrentStates.inputs

    def checked(memory, rows):
        walks, steps = inputs(memory, rows)
        for fields in ([LOAD, STORE], [ENTRY]):
            own = (np.unique(steps.items[first : first + count, fields]) for first, count in walks)
            touched = [index for indices in own for index in indices if index >= 0]
            written = [index for index in touched if index in steps.items[:, fields[-1]]]
            assert len(written) == len(set(written))  # two may start from a state that stays
        return walks, steps

    monkeypatch.setattr(RecurrentStates, "inputs", checked)


def test_a_hit_is_cut_back_to_the_deepest_snapshot(serve):
    fork = [*TOKENS[:270], 1, 2, 3]
    with serve(NAME) as engine:
        (first,) = alone(engine, [TOKENS], SEEDED)
        hits = [
            (TOKENS, 0),
            (TOKENS, 299),
            ([*TOKENS, *first.token_ids, 5], None),  # the next turn
            ([*TOKENS[:-3], 7, 8], 284),  # a template has rewritten how the answer opened
            (fork, 256),  # a landmark
            ([*TOKENS[:270], 9, 9], 270),  # where the last one parted
            (TOKENS[:200], 0),
        ]
        plain = alone(engine, [prompt for prompt, _ in hits], SEEDED)
        for (prompt, cached), wanted in zip(hits, plain, strict=True):
            output = answers(engine, prompt, SEEDED)
            assert bits(output) == bits(wanted)
            # An answer's last round may have left some tokens to be replayed.
            assert output.usage.cached_tokens in (range(307, 312) if cached is None else [cached])

        every = engine.eval(TOKENS[:40], logits_all=True)
        assert engine.eval(TOKENS[:40]).tobytes() == every[-1].tobytes()


@pytest.mark.parametrize("mode", ["radix", "disable"])
def test_few_states_and_records_change_no_bit(serve, monkeypatch, mode):
    monkeypatch.setattr(room, "SNAPSHOTS", 2)
    monkeypatch.setattr(room, "DRAFT_TOKENS", 7)
    chance = random.Random(0)
    prompts = [[*TOKENS[: chance.randrange(40)], n] for n in range(10)]
    overrides = TREE | {"max_num_sequence": 3, "prefill_chunk_size": 40}
    with serve(NAME, overrides=overrides, prefix_cache_mode=mode) as engine:
        plain = alone(engine, prompts, GREEDY)
        script(engine, prompts, plain)
        outputs = answers(engine, prompts * 2, GREEDY)
        engine.core.reset()
        memory = loop_of(engine).target.caches.hybrid.kinds[0]
        assert memory.max_draft_tokens == 7 and len(memory._free_states) == 3 + 2 * (
            mode == "radix"
        )
    assert [*map(bits, outputs)] == [*map(bits, plain * 2)]
    assert sum(output.usage.accepted_tokens for output in outputs) > 20
    assert any(output.usage.cached_tokens for output in outputs) == (mode == "radix")


def as_a_draft(source, folder, order):
    """Converted, with its byte tokens in another order."""

    shutil.copytree(source, source := folder / "source")
    fields = json.loads((source / "tokenizer.json").read_bytes())
    vocab = fields["model"]["vocab"]
    fields["model"]["vocab"] = {text: order[n] if n < 256 else n for text, n in vocab.items()}
    (source / "tokenizer.json").write_text(json.dumps(fields))
    tensors = {n: t.copy() for n, t in read_safetensors(source / "model.safetensors").items()}
    for name in ("model.language_model.embed_tokens.weight", "lm_head.weight"):
        tensors[name][order] = tensors[name][:256].copy()
    save_file(tensors, source / "model.safetensors")
    for stage in (convert_weight, gen_config):
        stage(source, "q0f32", folder / "converted")
    return folder / "converted"


@pytest.mark.parametrize("step", [1, -1], ids=["same tokens", "other tokens"])
def test_as_its_own_small_draft_it_is_always_right(serve, checkpoint, tmp_path, step):
    """So the draft's state too follows the text, whatever it guessed and however it was paused."""
    draft = as_a_draft(checkpoint(NAME), tmp_path, list(range(256))[::step])
    prompts = ["The same start, one", "The same start, two", "x"]
    for shape in (CHAIN, TREE | {"max_total_seq_length": 70}):
        with serve(NAME, overrides=shape, additional_models=[draft]) as engine:
            plain = alone(engine, prompts, GREEDY, 26)
            outputs = answers(engine, prompts, GREEDY, 26)
            loop_of(engine).drafters[0].looks_ahead = True  # its rows then lack their tokens
            outputs += answers(engine, prompts, GREEDY, 26)
            assert [*map(bits, outputs)] == [*map(bits, plain)] * 2
            for usage in (output.usage for output in outputs):
                assert usage.accepted_tokens
                assert shape != CHAIN or usage.accepted_tokens == usage.drafted_tokens
            assert shape == CHAIN or engine.core.stats.preemptions


def test_requests_give_way_to_their_states_unless_they_were_asked_for(checkpoint, monkeypatch):
    state_bytes = 4 * 2 * (32 * 32 + 3 * 96)
    with Engine(checkpoint(NAME), "cpu", quantization="q0f32", mode="server") as engine:
        assert engine.core.max_requests == 128
        spec = engine.core.config.spec
    planned = room.plan_cache_sizes([spec], 128, False, 2 * 20 * state_bytes, 2**40)
    assert (planned.sequences, planned.snapshots) == (17, 2)
    assert room.plan_cache_sizes([spec], 8, False, 2**30, 12 * state_bytes).snapshots == 3

    monkeypatch.setattr(Cpu, "free_bytes", lambda cpu: 400 << 20)
    with pytest.raises(MlcspecError, match="of recurrent states for max_num_sequence=60000"):
        Engine(checkpoint(NAME), "cpu", quantization="q0f32", overrides="max_num_sequence=60000")


def test_its_prefixes_stay_off_the_disk(serve, tmp_path, caplog):
    with serve(NAME, prefix_cache_dir=tmp_path) as engine:
        engine.eval(TOKENS)
    assert "--prefix-cache-dir has no effect" in caplog.text
    assert not any(path.is_file() for path in tmp_path.rglob("*"))
