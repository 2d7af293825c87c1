"""The sampling kernels, against the definition in artifact/sampling.py worked out in float64."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from mlcspec.artifact.layout import PADDING_ID, TILE
from mlcspec.artifact.library import NO_TOKEN
from mlcspec.artifact.sampling import DRAW_FIELDS
from mlcspec.compiler.ops import SampleArgs
from mlcspec.engine.sampling.noise import gumbel, noise_key
from mlcspec.engine.sampling.on_host import draw_token
from mlcspec.runtime.draws import Draw, Draws
from mlcspec.runtime.logits import Columns, DeviceLogits
from mlcspec.runtime.queue import Queue

WIDTH = 4992  # two chunks of a GPU's, and part of a third
CUTS = [
    {},
    {"top_k": 40},
    {"top_k": 700},  # more than a block has threads
    {"top_k": 10**6},
    {"top_p": 0.8},
    {"top_p": 0.1},
    {"top_k": 20, "top_p": 0.6},
    {"span": 1.5},
    {"top_k": 300, "top_p": 0.9, "span": 2.0},
]


@pytest.fixture(scope="module")
def sample(build, device):
    """(logits, ids, a (row, draw) for each) -> (what was drawn, their places)"""
    arguments = [("float32", "rows", "columns"), ("int32", "tiles"), ("int32", "outputs")]
    arguments += [("int32", "count", DRAW_FIELDS), ("int32", "listed"), ("int32", "words")]

    def body(ops, *given):
        ops.sample(SampleArgs(*given[:4]), *given[4:])
        return given[3]

    call = build(device, {"sample": (arguments, body)})
    library = SimpleNamespace(samples=True, function=lambda name: lambda *x: call(name, *x))
    draws = Draws(queue := Queue(call.device), 2048)

    def sample(logits, ids, wanted, out_tiles=None):
        ids = np.int32(ids)
        tiles = np.arange(len(ids) // TILE) if out_tiles is None else out_tiles
        columns = Columns(ids.reshape(-1, TILE), call.device.upload(ids), np.int32(tiles))
        places = [draws.add(draw, row) for row, draw in wanted]
        tensor = call.device.upload(np.float32(logits))
        draws.run(DeviceLogits(queue, library, tensor, len(logits), columns))
        return draws.read(), places

    return sample


def chances(scores, draw):
    """Of each column, after the cuts. Those that are ruled out have the score -inf."""
    weights = np.exp((scores - scores.max()) / draw.temperature)
    order = np.argsort(-scores)
    higher = np.searchsorted(-scores[order], -scores)  # how many score higher
    weights[higher >= (draw.top_k or np.inf)] = 0
    ahead = np.append(0, weights[order].cumsum())[higher]
    weights[(ahead >= draw.top_p * weights.sum()) | (scores < scores.max() - draw.span)] = 0
    return weights / weights.sum()


def first_token(scores, ids, draw):
    scores = np.where(ids >= 0, scores, -np.inf).astype(float)
    if draw.temperature:
        noisy = scores + draw.temperature * gumbel(ids, draw.key)
        scores = np.where(chances(scores, draw) > 0, noisy, -np.inf)
    return ids[scores.argmax()]


def edits_of(tokens, *values):
    return np.column_stack([np.int32(tokens), np.float32(values).T.copy().view(np.int32)])


def mask_of(allowed):
    return np.packbits(allowed, bitorder="little").view(np.int32)


@pytest.fixture(scope="module")
def ids():
    rng = np.random.default_rng(0)
    ids = np.sort(rng.permutation(100_000)[:WIDTH])
    ids[rng.permutation(WIDTH)[:500]], ids[-20:] = NO_TOKEN, PADDING_ID
    return ids


def test_the_first_token_is_the_best_under_the_hosts_noise_that_the_cuts_leave(sample, ids):
    rng = np.random.default_rng(1)
    logits = np.float32(rng.standard_normal((4, WIDTH)) * [[0.01], [1], [4], [1]])
    logits[3], logits[:, ids < 0] = logits[3].round(1), 50  # ties pass or fail together
    wanted = [
        (row, Draw(1, temperature, noise_key(row, 0, index), **cuts))
        for row in range(4)
        for index, cuts in enumerate(CUTS)
        for temperature in (0.6, 1.7)
    ]
    drawn, places = sample(logits, ids, wanted)
    expected = [first_token(logits[row], ids, draw) for row, draw in wanted]
    assert [*map(drawn.token, places)] == expected

    by_token = np.full((4, 100_000), -np.inf, np.float32)
    by_token[:, ids[ids >= 0]] = logits[:, ids >= 0]
    every = np.ones(100_000, bool)
    assert [draw_token(by_token[r].copy(), d, every) for r, d in wanted[::5]] == expected[::5]

    for (row, draw), place in [*zip(wanted, places, strict=True)][::17]:
        alone, (at,) = sample(logits[row : row + 1], ids, [(0, draw)])
        assert alone.candidates(at, 1) == drawn.candidates(place, 1)


def test_further_tokens_follow_in_order_with_their_log_softmax(sample, ids):
    logits = 3 * np.random.default_rng(2).standard_normal((1, WIDTH)).astype(np.float32)
    logits[:, -20:] = 50
    draws = [Draw(10, t, noise_key(0, 0, n), asked=7) for n, t in enumerate([0, 0.01, 1, 50])]
    for draw in draws:
        # With no temperature, the columns that lack a token count in the softmax.
        own = np.where(ids == NO_TOKEN, PADDING_ID, ids) if draw.temperature else ids
        drawn, (place,) = sample(logits, own, [(0, draw)])
        noisy = logits[0] + draw.temperature * gumbel(ids, draw.key)
        best = [column for column in np.argsort(-noisy) if ids[column] >= 0][:10]
        tokens, logprobs = drawn.candidates(place, 10)
        assert tokens == ids[best].tolist()
        expected = noisy[best] - np.logaddexp.reduce(noisy[own > PADDING_ID])
        np.testing.assert_allclose(logprobs, expected, atol=1e-4 * (1 + draw.temperature))
        assert (drawn.logit(place), drawn.asked(place, 10)) == (logits[0, best[0]], logits[0, 7])

    drawn, (place,) = sample(logits, ids, [(0, replace(draws[2], top_k=4))])
    best = ids[np.argsort(np.where(ids < 0, np.inf, -logits[0]))[:4]]
    assert sorted(drawn.candidates(place, 10)[0]) == [NO_TOKEN] * 6 + sorted(best)


def test_edits_and_masks_come_before_the_cuts_on_any_output_tiles(sample, ids):
    rng, tiles = np.random.default_rng(3), np.arange(0, WIDTH // TILE, 2)
    own_ids = ids.reshape(-1, TILE)[tiles].ravel()
    logits = np.float32(2 * rng.standard_normal((1, len(own_ids))))
    tokens = rng.permutation(ids[ids >= 0])[:3000]  # half of them have no column

    def random_edits(tokens):
        return edits_of(
            tokens, *rng.uniform([[-3], [0.5], [-2]], [[3], [2], [2]], (3, len(tokens)))
        )

    shared, wanted, expected = random_edits(tokens[:2000]), [], []
    for index, cuts in enumerate(CUTS * 2):
        allowed, own = rng.random(90_016) < 0.5, random_edits(tokens[1500:])
        draw = Draw(1, 0.8 * (index > 0), noise_key(1, 0, index), edits=shared, **cuts)
        scores = logits[0].astype(float)
        if index % 2:
            draw.own_edits, draw.mask = own, mask_of(allowed)
        by_token = {e[0]: e[1:].view(np.float32) for e in (*shared, *own[: index % 2 * len(own)])}
        for column in np.flatnonzero(np.isin(own_ids, [*by_token])):
            bias, factor, penalty = by_token[own_ids[column]]
            biased = scores[column] + bias
            scores[column] = (biased / factor if biased > 0 else biased * factor) - penalty
        if index % 2:
            scores[~np.isin(own_ids, np.flatnonzero(allowed))] = -np.inf
        wanted.append((0, draw))
        expected.append(first_token(scores, own_ids, draw))
    drawn, places = sample(logits, ids, wanted, tiles)
    assert [*map(drawn.token, places)] == expected
    assert [*map(drawn.logit, places)] == [logits[0, own_ids == token] for token in expected]


def test_ties_take_the_lowest_id_and_short_lists_are_filled(sample):
    ids = np.full(4096, NO_TOKEN)
    ids[[3, 40, 104, 3000]] = [3, 40, 104, 3000]
    logits = np.zeros((3, 4096))
    logits[0, [40, 104, 3000]], logits[1], logits[2, 3] = 1, np.nan, np.inf
    warm = Draw(6, 1.0, top_k=3, top_p=0.5)
    nothing = replace(warm, mask=mask_of(np.zeros(4096, bool)))
    coldest = Draw(1, 1e-20, top_k=2, top_p=1e-20, span=0.0)
    wanted = [(0, Draw(6)), (1, Draw(6)), (1, warm), (0, nothing), (2, Draw(1, 1.0)), (0, coldest)]
    drawn, places = sample(logits, ids, wanted)
    found = [drawn.candidates(at, d.count)[0] for at, (_, d) in zip(places, wanted, strict=True)]
    assert found == [[40, 104, 3000, 3, NO_TOKEN, NO_TOKEN], *[[NO_TOKEN] * 6] * 3, [3], [40]]


@pytest.mark.parametrize("cuts", [{}, {"top_k": 6, "top_p": 0.8}, {"span": 0.9}], ids=str)
def test_samples_follow_the_float64_distribution(sample, device, cuts):
    logits, count = np.log(np.arange(1.0, 33)) * 4, 4000 if device == "cpu" else 500
    wanted = [(0, Draw(1, 0.7, noise_key(seed, 0, 0), **cuts)) for seed in range(count)]
    drawn, places = sample([logits], np.arange(32), wanted)
    seen = np.bincount([*map(drawn.token, places)], minlength=32)
    expected = count * chances(logits, wanted[0][1])
    assert not seen[expected == 0].any()
    seen, expected = (np.append(x[:-7].sum(), x[-7:]) for x in (seen, expected))
    assert ((seen - expected) ** 2 / expected.clip(1)).sum() < 24.3  # chi-square, p = 0.001
