"""A small draft in a long text. The tiny model's context is 256, so its excerpts are short."""

import numpy as np
import pytest
from drafting import CHAIN, GREEDY, SEEDED, TREE, Recorder, loop_of, tiny

from mlcspec.engine.drafters.excerpts import ExcerptSizes

SIZES = ExcerptSizes(256)
TEXT = np.random.default_rng(0).integers(0, 256, 900).tolist()


@pytest.fixture(scope="module")
def engine(unquantized):
    with tiny(unquantized["target"], context_window_size=1100, **CHAIN) as engine:
        yield engine


@pytest.fixture
def passes(engine, monkeypatch):
    """The draft's, each as a list of (token, position, how many slots it sees)."""
    engine.core.reset()
    model, passes = loop_of(engine).drafters[0].model, []

    def forward(rows):
        seen = rows.arrays()[0][:, 2::2].sum(1).tolist()
        passes.append([*zip(rows.tokens, rows.positions, seen, strict=True)])
        return type(model).forward(model, rows)

    monkeypatch.setattr(model, "forward", forward)
    return passes


@pytest.mark.parametrize("context", [64, 256, 2048, 8192])
def test_the_latest_part_always_lies_after_the_start_and_inside_the_drafts_context(context):
    sizes = ExcerptSizes(context)
    for length in filter(sizes.is_long, range(4 * context)):
        end = length - sizes.laps(length) * sizes.lap
        assert sizes.start <= end - sizes.recent and end < context


def test_it_reads_the_start_and_the_latest_part_and_guesses_from_those(engine, passes):
    loop = loop_of(engine)
    loop.drafters.append(recorder := Recorder())
    length = SIZES.start + SIZES.recent + 2 * SIZES.lap  # here the two parts nearly meet
    text = TEXT[:length] + engine.generate(TEXT[:length], max_tokens=4, **GREEDY).token_ids[:1]
    loop.drafters.pop()
    tokens, positions, seen = zip(*passes[0], strict=True)
    assert [*tokens] == text[: SIZES.start] + text[-SIZES.recent :]
    assert [*seen] == [*range(1, len(tokens) + 1)]
    assert [*positions] == [*range(SIZES.start), *range(SIZES.start + 1, len(tokens) + 1)]
    assert passes[1] == [(*min(recorder.rounds[tuple(text)], key=len), *[len(tokens) + 1] * 2)]


def test_it_reads_each_token_about_once_and_goes_on_for_laps(engine, passes, plain):
    output = engine.generate(TEXT[:500], max_tokens=400, **SEEDED)
    assert output.token_ids == plain.generate(TEXT[:500], max_tokens=400, **SEEDED).token_ids
    assert all(any(output.guessed_by[first : first + 100]) for first in range(0, 400, 100))
    assert max(position for rows in passes for _, position, _ in rows) < SIZES.context + 4
    assert max(seen for rows in passes for *_, seen in rows) <= SIZES.start + 2 * SIZES.recent + 4
    laps = SIZES.laps(900) - SIZES.laps(500)
    assert sum(len(rows) > 5 for rows in passes) == 1 + laps == 3


def test_the_next_turn_reads_only_what_is_new(engine, passes):
    text = TEXT[:500] + engine.generate(TEXT[:500], max_tokens=8, **GREEDY).token_ids
    passes.clear()
    engine.generate(text + TEXT[:20], max_tokens=4, **GREEDY)
    assert 20 < len(passes[0]) < 26 and passes[0][-1][2] > SIZES.start + SIZES.recent + 20


def test_requests_in_different_laps_share_slots_without_reading_them_by_turns(engine, passes):
    last = max(length for length in range(900) if SIZES.laps(length) == 2)
    engine.generate([TEXT[: last - 20], TEXT[: last + 1]], max_tokens=16, **GREEDY)
    assert sum(map(len, passes)) < 2 * (SIZES.start + SIZES.recent + 16 * 5)


def test_a_tree_on_every_device_equals_plain(device, unquantized):
    with tiny(unquantized["target"], device, context_window_size=300, **TREE) as engine:
        output = engine.generate(TEXT[:250], max_tokens=24, **SEEDED)
        alone = engine.generate(TEXT[:250], max_tokens=24, speculative=False, **SEEDED)
    assert output.token_ids == alone.token_ids and any(output.guessed_by[8:])
