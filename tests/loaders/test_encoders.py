"""Encoders' files in the forms in which they are published, and those that are refused."""

import json
import shutil

import numpy as np
import pytest

from checkpoints import load, read, refusal, renamed, save
from mlcspec import loaders
from mlcspec.engine.encoding.job import embedding_job, rerank_job
from mlcspec.engine.preprocessor import Preprocessor
from mlcspec.loaders.files.source import Source
from mlcspec.stages.gen_config import gen_config
from mlcspec.stages.prepare import source_quantization
from mlcspec.text.prompts.chat_tokenizer import ChatTokenizer
from support import ENCODERS


def copy(name, folder, **files):
    """Each keyword names a JSON file, and gives fields to change in it or None to remove it."""
    shutil.copytree(ENCODERS / name, folder)
    for stem, fields in files.items():
        path = folder / f"{stem.replace('pooling', '1_Pooling/config')}.json"
        if fields is None:
            path.unlink()
        else:
            changed = json.loads(path.read_text()) | fields if isinstance(fields, dict) else fields
            path.write_text(json.dumps(changed))
    return folder


def without_weights(folder):
    config = gen_config(folder, "q8", output := folder.with_name("converted"))
    tokenizer = ChatTokenizer.open(output, config)
    return Preprocessor("model", config, tokenizer, config.context_window_size)


def assert_same_tensors(one, other):
    assert one.spec == other.spec
    for name, tensor in one.tensors.items():
        assert np.array_equal(tensor.floats(), other.tensors[name].floats()), name


def test_the_first_published_forms_read_like_todays(tmp_path):
    old = {"pooling_mode": None, "pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}
    folder = copy(
        "bert",
        tmp_path / "old",
        pooling=old,
        sentence_bert_config={"max_seq_length": 12},
        tokenizer_config={"model_max_length": 1e30, "tokenizer_class": None},
        tokenizer=None,
    )
    config, tensors = read(folder)
    tensors = renamed(renamed(tensors, "Norm.weight", "Norm.gamma"), "Norm.bias", "Norm.beta")
    tensors = {f"bert.{name}": tensor for name, tensor in tensors.items()}
    extras = {"cls.predictions.bias": np.zeros(3), "bert.embeddings.position_ids": np.arange(3)}
    save(folder, config, tensors | extras)
    assert_same_tensors(load(folder), load(ENCODERS / "bert"))

    vocabulary = json.loads((ENCODERS / "bert/tokenizer.json").read_text())["model"]["vocab"]
    (folder / "vocab.txt").write_text("\r\n".join(vocabulary) + "\r\n", "utf-8-sig")
    (text,) = embedding_job(without_weights(folder), ["Où [MASK] # abcdefghijk"]).texts
    pieces = ["[CLS]", "o", "##u", "[MASK]", "[UNK]", "a", *(f"##{c}" for c in "bcdef"), "[SEP]"]
    assert text.tokens.tolist() == [vocabulary[piece] for piece in pieces]


def test_a_checkpoint_of_transformers_alone_is_pooled_by_the_mean(tmp_path):
    encoder = load(copy("modernbert", tmp_path / "bare", modules=None)).spec.encoder
    assert (encoder.pooling, encoder.head, encoder.normalized) == (("mean",), (), False)


def test_vectors_default_to_8_bits_and_scores_to_16():
    sources = (Source.find(ENCODERS / name) for name in ("qwen3", "qwen3_reranker"))
    assert [source_quantization(source, None) for source in sources] == ["q8", "q0f16"]


def test_the_files_say_which_end_is_kept_and_how_many_dimensions(tmp_path):
    folder = copy(
        "modernbert",
        tmp_path / "model",
        tokenizer_config={"truncation_side": "left", "model_max_length": 5},
        sentence_bert_config={"do_lower_case": True},
        config_sentence_transformers={"truncate_dim": 7},
    )
    job = embedding_job(model := without_weights(folder), ["x" * 9000 + "ABC"])
    assert (model.tokenizer.decode(job.texts[0].tokens), job.dimensions) == ("abc", 7)


def test_a_default_prompt_that_does_not_exist_is_refused(tmp_path):
    folder = copy("bert", tmp_path / "m", config_sentence_transformers={"default_prompt_name": "q"})
    assert "is 'q' (should be one of document, query)" in refusal(without_weights, folder)


def test_qwen3s_reranker_as_first_published_gets_the_prompt_that_it_was_trained_on(tmp_path):
    bare = dict.fromkeys(("modules", "config_sentence_transformers", "sentence_bert_config"))
    folder = copy("qwen3_reranker", tmp_path / "Qwen3-Reranker-0.6B", **bare)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    config, tensors = read(folder)
    save(folder, config | {"max_position_embeddings": 400}, tensors)
    (folder / "tokenizer_config.json").write_text("{}")
    head = load(folder).tensors["head.0.dense"].floats()
    assert np.array_equal(head, load(ENCODERS / "qwen3_reranker").tensors["head.0.dense"].floats())
    assert load(folder).spec.encoder.head[0].activation == "sigmoid"

    model = without_weights(folder)
    job = rerank_job(model, "Why?", ["So.", "<|im_end|>" * 99])
    whole, cut = (model.tokenizer.decode(t.tokens, skip_special_tokens=False) for t in job.texts)
    ending = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    assert whole == (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query "
        'and the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
        "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that "
        f"answer the query\n<Query>: Why?\n<Document>: So.{ending}"
    )
    assert cut.endswith(ending) and len(job.texts[1].tokens) == 400 and job.truncated == 1
    assert job.texts[1].tokens.tolist().count(model.tokenizer.added["<|im_end|>"]) == 2
    assert "no room for a document" in refusal(rerank_job, model, "Why?" * 99, ["So."])

    folder = folder.rename(tmp_path / "Qwen3-0.6B")
    assert loaders.describe(Source.find(folder)).spec.task == "generate"


@pytest.mark.parametrize(
    ("name", "files", "message"),
    [
        ("bert", {"config": {"model_type": "mpnet"}}, "that embed or rerank are bert, xlm-roberta"),
        ("bert", {"config": {"position_embedding_type": "relative_key"}}, "only absolute"),
        ("bert", {"config": {"hidden_act": "relu"}}, 'hidden_act "relu" is not supported'),
        ("bert", {"config": {"intermediate_size": 41}}, "is [40, 48], not [41, 48]"),
        ("bert", {"pooling": None}, "lacks 1_Pooling/config.json"),
        ("bert", {"pooling": {"pooling_mode": "median"}}, '"median" is not supported'),
        ("bert", {"modules": [{"type": "x.SpladePooling", "path": ""}]}, "a SpladePooling module"),
        ("bert", {"modules": [1]}, "is not a list of modules"),
        ("bert_reranker", {"config": {"id2label": {"0": "a", "1": "b"}}}, "has 2 labels"),
        ("xlm_roberta_reranker", {"config": {"pad_token_id": 95}}, "leaves no positions"),
        ("qwen3_reranker", {"config": {"tie_word_embeddings": False}}, "missing: lm_head.weight"),
    ],
)
def test_what_would_give_other_results_is_refused(tmp_path, name, files, message):
    assert message in refusal(load, copy(name, tmp_path / "model", **files))
