"""The routes that embed and rerank, beside a chat model on one port."""

import json

import numpy as np
import pytest

from mlcspec import Engine
from mlcspec.engine.setup.options import EngineOptions
from mlcspec.server.catalog import Entry
from serving import built, service

TEXTS = ["The cat sat.", "Unbelievably long words", "a " * 300]


def encoder(name, **options):
    folder, _ = built(f"../encoders/{name}")
    return Entry(EngineOptions(model=folder, device="cpu", **options), (name,))


def test_the_official_client_gets_the_engines_vectors():
    folder, library = built()
    shared = {"overrides": "context_window_size=4096"}  # as one flag gives it to every model
    chat = Entry(EngineOptions(model=folder, model_lib=library, device="cpu"), ("chat",))
    with service(chat, bert := encoder("bert", **shared)) as (server, _):
        card = server.client.models.retrieve("bert")
        reply = server.client.embeddings.create(model="bert", input=TEXTS)
        floats = server.client.embeddings.create(model="bert", input=TEXTS, encoding_format="float")
        with Engine(bert.options.model, "cpu") as engine:
            for each in (reply, floats):
                assert np.array_equal([row.embedding for row in each.data], engine.embed(TEXTS))
            assert (card.task, card.max_model_len) == ("embed", engine.core.context_size)
            tokens = engine.tokenize(TEXTS[1])
        assert server.client.models.retrieve("bert") == card and reply.model == "bert"
        assert server.metrics("bert")["prompt_tokens_total"] == 2 * reply.usage.prompt_tokens

        def call(path, **body):
            return json.loads(server.fetch(path, {"model": "bert"} | body).text)

        raw = np.array(call("/v1/embeddings", input=TEXTS, normalize=False)["data"][0]["embedding"])
        assert np.linalg.norm(raw) > 1.1
        np.testing.assert_allclose(raw / np.linalg.norm(raw), reply.data[0].embedding, atol=1e-6)
        assert call("/tokenize", prompt=TEXTS[1])["tokens"] == tokens
        bare = call("/tokenize", prompt=TEXTS[1], add_special_tokens=False)["tokens"]
        assert bare == tokens[1:-1]
        assert call("/detokenize", tokens=bare)["prompt"] == TEXTS[1].lower()
        assert "embeds texts" in call("/v1/completions", prompt="a")["error"]["message"]
        messages = [{"role": "user", "content": "a"}]
        assert "embeds texts" in call("/tokenize", messages=messages)["error"]["message"]
        assert "writes text" in call("/v1/embeddings", model="chat", input="a")["error"]["message"]


@pytest.mark.families
def test_a_reranker_answers_under_each_of_its_paths():
    body = {"query": "cat", "documents": TEXTS, "top_n": 2}
    with service(entry := encoder("bert_reranker")) as (server, _):
        paths = ("/v1/rerank", "/v2/rerank", "/rerank")
        replies = [json.loads(server.fetch(path, body).text)["results"] for path in paths]
    with Engine(entry.options.model, "cpu") as engine:
        best = engine.rerank("cat", TEXTS)[:2]
    for results in replies:
        assert [(each["index"], each["relevance_score"]) for each in results] == best
