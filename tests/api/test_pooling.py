"""The requests and replies of the routes that embed and rerank. They need no weights."""

import base64

import numpy as np
import pytest

from mlcspec.api.pooling.embeddings import EmbeddingsBody
from mlcspec.api.pooling.rerank import RerankBody
from mlcspec.engine.preprocessor import Preprocessor
from mlcspec.errors import ContextLengthError, RequestError
from mlcspec.stages.gen_config import gen_config
from mlcspec.text.prompts.chat_tokenizer import ChatTokenizer
from support import ENCODERS


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    def opened(name):
        config = gen_config(ENCODERS / name, "q8", folder := tmp_path_factory.mktemp(name))
        return Preprocessor(name, config, ChatTokenizer.open(folder, config), 12)

    return {EmbeddingsBody: opened("bert"), RerankBody: opened("bert_reranker")}


@pytest.fixture
def job(models):
    return lambda kind, **fields: kind.parse(fields).job(models[kind])


def tokens(job):
    return [text.tokens.tolist() for text in job.texts]


def test_each_form_of_input_and_of_a_prompts_name(job):
    (ids,) = tokens(job(EmbeddingsBody, input="ab"))
    for given in (["ab"], ids, [ids]):
        assert tokens(job(EmbeddingsBody, input=given)) == [ids]
    prompted = tokens(job(EmbeddingsBody, input="query: ab"))
    ways = {"prompt_name": "query", "input_type": "search_query", "task": "retrieval.query"}
    for name, value in (ways | {"prompt": "query: ", "instruction": "query: "}).items():
        assert tokens(job(EmbeddingsBody, input="ab", **{name: value})) == prompted


def test_other_servers_settings_are_honoured(job):
    assert job(EmbeddingsBody, input="a", output_dimension=3).dimensions == 3
    assert not job(EmbeddingsBody, input="a", normalized=False).normalize
    usual = {"add_special_tokens": True, "embed_dtype": "float32", "truncate_prompt_tokens": 12}
    assert job(EmbeddingsBody, input="a", **usual).normalize
    pairs = {"query": "q", "documents": ["a " * 50]}
    assert RerankBody.parse(pairs | {"top_k": 1}).top_n == 1
    assert job(RerankBody, **pairs, max_tokens_per_doc=4096).prompt_tokens == 12


def test_usage_shows_what_was_cut_and_base64_holds_float32(models):
    fields = {"input": ["a", "a " * 50], "encoding_format": "base64"}
    body, model = EmbeddingsBody.parse(fields), models[EmbeddingsBody]
    reply = body.reply(model, body.job(model), vectors := np.float32([[1, 2], [3, 0.1]]))
    assert reply["usage"] == {"prompt_tokens": 15, "total_tokens": 15, "truncated_inputs": 1}
    assert base64.b64decode(reply["data"][1]["embedding"]) == vectors[1].tobytes()
    with pytest.raises(ContextLengthError, match="1 of the inputs have more than the model's 12"):
        EmbeddingsBody.parse(fields | {"truncate": False}).job(model)


def test_documents_come_back_best_first_and_equals_in_order(models):
    fields = {"query": "q", "documents": ["a", {"text": "b"}, "c", "d"], "top_n": 3}
    model, scores = models[RerankBody], np.float32([[0.5], [0.75], [0.25], [0.5]])
    body = RerankBody.parse(fields)
    reply = body.reply(model, body.job(model), scores)
    assert reply["usage"] == {"prompt_tokens": 20, "total_tokens": 20}
    assert reply["results"] == [
        {"index": index, "relevance_score": score, "document": {"text": text}}
        for index, score, text in ((1, 0.75, "b"), (0, 0.5, "a"), (3, 0.5, "d"))
    ]
    body = RerankBody.parse(fields | {"return_documents": False})
    assert "document" not in body.reply(model, body.job(model), scores)["results"][0]


@pytest.mark.parametrize(
    ("kind", "fields", "param"),
    [
        (EmbeddingsBody, {}, "input"),
        (EmbeddingsBody, {"input": []}, "input"),
        (EmbeddingsBody, {"input": ["a"] * 2049}, "input"),
        (EmbeddingsBody, {"input": 5}, "input"),
        (EmbeddingsBody, {"input": [{"image": "a"}]}, "input"),
        (EmbeddingsBody, {"input": [1, 2.5]}, "input"),
        (EmbeddingsBody, {"input": [[-1]]}, "input"),
        (EmbeddingsBody, {"input": "a", "dimensions": 0}, "dimensions"),
        (EmbeddingsBody, {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        (EmbeddingsBody, {"input": "a", "truncate_prompt_tokens": 5}, "truncate_prompt_tokens"),
        (EmbeddingsBody, {"input": "a", "add_special_tokens": False}, "add_special_tokens"),
        (EmbeddingsBody, {"input": "a", "embed_dtype": "float16"}, "embed_dtype"),
        (EmbeddingsBody, {"input": "a", "task": "clustering"}, "task"),
        (EmbeddingsBody, {"input": [5], "prompt_name": "query"}, "input"),
        (RerankBody, {"query": "q", "documents": ["a"], "activation": False}, "activation"),
        (RerankBody, {"query": "q" * 4097, "documents": ["a"] * 2048}, "query"),
        (RerankBody, {"documents": ["a"]}, "query"),
        (RerankBody, {"query": "q", "documents": "a"}, "documents"),
        (RerankBody, {"query": "q", "documents": [{"image": "a"}]}, "documents"),
        (RerankBody, {"query": "q", "documents": ["a"], "top_n": -1}, "top_n"),
    ],
)
def test_a_mistake_names_its_field(job, kind, fields, param):
    with pytest.raises(RequestError) as refusal:
        job(kind, **fields)
    assert refusal.value.param == param
