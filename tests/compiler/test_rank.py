import numpy as np
import pytest

from mlcspec.artifact.layout import PADDING_ID
from mlcspec.artifact.library import NO_TOKEN
from mlcspec.compiler.ops import shape_of
from mlcspec.engine.noise import gumbel, noise_key


@pytest.fixture(scope="module")
def rank(build, device):
    signature = [("float32", "rows", "columns"), ("int32", "columns"), ("int32", "rows", 3)]

    def body(ops, logits, ids, noise, places):
        return ops.rank(logits, ids, noise, shape_of(places)[0])

    call = build(device, {"rank": ([*signature, ("int32", "ranked")], body)})

    def rank(logits, ids, temperatures, keys, count):
        noise = np.column_stack([np.float32(temperatures).view(np.uint32), np.uint32(keys)])
        arrays = (
            np.float32(logits),
            np.int32(ids),
            noise.view(np.int32),
            np.zeros(count, np.int32),
        )
        best = call("rank", *arrays)
        return best[..., 0], best.view(np.float32)[..., 1]

    return rank


def test_ranks_follow_the_hosts_noise(rank):
    rng = np.random.default_rng(0)
    ids = np.sort(rng.permutation(100_000)[:4992])
    ids[rng.permutation(4992)[:500]], ids[-20:] = NO_TOKEN, PADDING_ID
    logits = 3 * rng.standard_normal((9, 4992)).astype(np.float32)
    logits[:, -20:] = 50
    temperatures, keys = [0, 0, 0.01, 0.3, 0.7, 1, 1, 2, 50], rng.integers(2**32, size=(9, 2))
    tokens, logprobs = rank(logits, ids, temperatures, keys, 10)
    for row in range(9):
        scores = logits[row, :-20] + temperatures[row] * gumbel(ids[:-20], keys[row])
        best = [c for c in np.argsort(-scores) if ids[c] >= 0][:10]
        assert tokens[row].tolist() == ids[best].tolist()
        expected = scores[best] - np.logaddexp.reduce(scores)
        np.testing.assert_allclose(logprobs[row], expected, atol=1e-4 * (1 + temperatures[row]))
        alone = rank(
            logits[row : row + 1], ids, temperatures[row : row + 1], keys[row : row + 1], 1
        )
        assert alone[0][0, 0] == tokens[row, 0]


def test_ties_take_the_lowest_id_and_short_lists_are_filled(rank):
    ids = np.full(1024, NO_TOKEN)
    ids[[3, 40, 41, 900]] = [3, 40, 41, 900]
    logits = np.zeros((2, 1024))
    logits[0, [40, 41, 900]], logits[1] = 1, np.nan
    tokens, _ = rank(logits, ids, [0, 0], np.zeros((2, 2)), 6)
    assert tokens.tolist() == [[40, 41, 900, 3, NO_TOKEN, NO_TOKEN], [NO_TOKEN] * 6]


def test_sampling_has_the_targets_distribution(rank):
    chances, ids = np.array([0.1, 0.2, 0.3, 0.4]), [0, 1, 2, 3] + [PADDING_ID] * 28
    logits = np.tile(np.pad(np.log(chances), (0, 28)), (200, 1))
    keys = np.reshape([noise_key(seed, 0, 0) for seed in range(20_000)], (100, 200, 2))
    picks = np.concatenate([rank(logits, ids, np.ones(200), batch, 1)[0][:, 0] for batch in keys])
    expected = 20_000 * chances
    assert ((np.bincount(picks) - expected) ** 2 / expected).sum() < 16.3  # chi-square, p = 0.001
