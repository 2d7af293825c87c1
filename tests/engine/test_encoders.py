"""Embedding and reranking, against sentence-transformers' results on tiny models."""

import gc
import json
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from drafting import loop_of

from mlcspec import Engine, MlcspecError, RequestError
from mlcspec.engine.encoding.job import embedding_job
from mlcspec.engine.encoding.loop import PoolingRequest
from support import ENCODERS, VECTORS

NAMES = sorted(folder.name for folder in ENCODERS.iterdir())


def expected(name):
    return json.loads((ENCODERS / name / "expected.json").read_text())


def cosines(ours, theirs):
    lengths = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
    return (ours * theirs).sum(1) / lengths


@pytest.fixture(scope="module")
def bert():
    with Engine(ENCODERS / "bert", "cpu") as engine:
        yield engine


@pytest.fixture(scope="module")
def modernbert():
    with Engine(ENCODERS / "modernbert", "cpu", quantization="q0f16") as engine:
        yield engine


@pytest.mark.families
@pytest.mark.parametrize("name", NAMES)
def test_results_are_those_of_sentence_transformers(name):
    theirs = expected(name)
    with Engine(ENCODERS / name, "cpu", quantization="q0f16") as engine:
        texts = theirs["texts"]
        for query, scores in zip(theirs.get("queries", ()), theirs.get("scores", ()), strict=True):
            ranked = engine.rerank(query, texts)
            assert [scores[each.index] for each in ranked] == sorted(scores, reverse=True)
            np.testing.assert_allclose([score for _, score in sorted(ranked)], scores, atol=2e-3)
            assert engine.rerank(query, texts[2:3])[0].score == dict(ranked)[2]
        if engine.core.config.spec.task == "embed":
            np.testing.assert_allclose(engine.embed(texts), theirs["vectors"], atol=2e-3)
            queries = engine.embed(texts, prompt_name="query")
            np.testing.assert_allclose(queries, theirs["query_vectors"], atol=2e-3)


def test_the_default_precision_keeps_the_cosine(bert):
    theirs = expected("bert")
    assert bert.core.config.quantization == "q8"
    assert cosines(bert.embed(theirs["texts"]), theirs["vectors"]).min() > 0.999


def test_a_vector_has_the_same_bits_in_any_batch_and_from_any_thread(bert):
    texts = [expected("bert")["texts"][-1][start:][: 3 * start] for start in range(30)]
    alone = np.stack([*map(bert.embed, texts)])
    assert bert.embed(texts).tobytes() == alone.tobytes()
    assert bert.embed(texts[::-1])[::-1].tobytes() == alone.tobytes()
    with ThreadPoolExecutor(3) as pool:
        together = np.concatenate([*pool.map(bert.embed, (texts[:9], texts[9:11], texts[11:]))])
    assert together.tobytes() == alone.tobytes()


@pytest.mark.families
def test_windows_and_texts_of_several_passes_keep_their_bits_on_every_device(device):
    theirs = expected("modernbert")
    texts = theirs["texts"] if device == "cpu" else theirs["texts"][:4]
    with Engine(ENCODERS / "modernbert", device) as engine:
        batched = engine.embed(texts)
        assert cosines(batched, theirs["vectors"][: len(texts)]).min() > 0.997
        assert engine.embed(texts[1]).tobytes() == batched[1].tobytes()
        loop_of(engine).target.library.max_rows = 37
        assert engine.embed(texts).tobytes() == batched.tobytes()


def test_prompts_token_ids_and_dimensions(bert):
    text, plain = "where is the pier?", bert.embed("where is the pier?")
    assert plain.shape == (48,) and bert.embed([]).shape == (0, 48)
    for name, prompt in (("query", "query: "), ("document", "passage: ")):
        prompted = bert.embed(prompt + text)
        assert np.array_equal(bert.embed(text, prompt_name=name), prompted)
        assert np.array_equal(bert.embed(text, prompt=prompt), prompted)
    ids = bert.tokenize(text)
    assert np.array_equal(bert.embed([ids, ids[1:-1]]), [plain, plain])
    assert np.array_equal(bert.embed(np.array(ids)), plain)
    short = bert.embed(text, dimensions=5)
    np.testing.assert_allclose(short, plain[:5] / np.linalg.norm(plain[:5]), 1e-5)


def test_a_long_text_is_cut_without_being_tokenized_whole(bert):
    start = "a b " * 39
    # Were the end looked at, it would be refused.
    job = embedding_job(bert.core, [start, " " * 9000 + start * 9000 + "\ud800"])
    assert (job.prompt_tokens, job.truncated) == (160, 1)
    assert np.array_equal(job.texts[0].tokens, job.texts[1].tokens)
    with pytest.raises(RequestError, match="1,048,576 characters make only 1 tokens"):
        embedding_job(bert.core, ["a" + " " * 2**20 + "b"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda engine: engine.embed("a", prompt_name="title"), "Use one of document, query"),
        (lambda engine: engine.embed("a", dimensions=49), "from 1 to 48"),
        (lambda engine: engine.embed(["a", [1]]), "all be texts"),
        (lambda engine: engine.embed(None), "all be texts"),
        (lambda engine: engine.embed([[9999]]), "check_embedding_ctx_length=False"),
        (lambda engine: engine.embed("\ud800"), "surrogate"),
        (lambda engine: engine.rerank("a", ["b"]), "embeds texts.*a model that reranks"),
        (lambda engine: engine.generate("a"), "embeds texts.*a model that writes text"),
        (lambda engine: engine.eval([1]), "embeds texts"),
    ],
)
def test_mistakes_are_named(bert, call, message):
    with pytest.raises(RequestError, match=message):
        call(bert)


def test_options_that_an_encoder_cannot_honour_are_refused():
    with pytest.raises(MlcspecError, match="only 96 positions"):
        Engine(ENCODERS / "bert", "cpu", overrides="context_window_size=97")
    with pytest.raises(MlcspecError, match="neither draft nor have a draft"):
        Engine(ENCODERS / "bert", "cpu", additional_models=[VECTORS / "medusa"])


def rounds_until_done(engine, first, second):
    """The second arrives after the first's first round. Then the first is cancelled."""

    def run(loop):
        earlier, later = (PoolingRequest(embedding_job(engine.core, x)) for x in (first, second))
        loop.scheduler.waiting.append(earlier)
        loop.step()
        loop.scheduler.waiting.append(later)
        rounds = 0
        while not later.future.done():
            loop.step()
            rounds += 1
        assert earlier.future.cancel()
        loop.step()
        assert loop.scheduler.idle
        return rounds, later.future.result()

    return engine.core.worker.call(run)


def test_a_query_joins_the_next_pass_of_a_long_batch(bert):
    rounds, vectors = rounds_until_done(bert, ["a long document " * 5] * 100, ["a query"])
    assert rounds == 2 + 3  # a pass takes a round for each layer, and one to pool
    assert vectors.tobytes() == bert.embed(["a query"]).tobytes()


@pytest.mark.families
def test_a_query_passes_a_long_document(modernbert):
    document = expected("modernbert")["texts"][-1]
    rounds, vectors = rounds_until_done(modernbert, [document], ["a query"])
    assert rounds <= 2 * 3
    alone = [modernbert.embed(text) for text in (document, "a query")]
    assert np.array_equal(vectors[0], alone[1])
    assert np.array_equal(modernbert.embed([document, *["a query"] * 99])[:2], alone)


def test_closing_fails_the_work_and_frees_the_model_at_once():
    engine = Engine(ENCODERS / "bert", "cpu")
    library = weakref.ref(loop_of(engine).target.library)
    job = embedding_job(engine.core, ["a long document " * 5] * 100)
    request = PoolingRequest(job)

    def start_and_close(loop):
        loop.scheduler.waiting.append(request)
        loop.step()
        engine.core.worker.close()

    gc.disable()
    try:
        engine.core.worker.call(start_and_close)
        engine.close()
        assert library() is None
    finally:
        gc.enable()
    with pytest.raises(MlcspecError, match="closed"):
        request.future.result()
