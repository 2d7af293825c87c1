import json
import logging
import shutil
from dataclasses import replace

import pytest
from drafting import tiny

from mlcspec.engine.setup.pairing import foreign_tokenizer, resolve_mode
from mlcspec.errors import MlcspecError
from mlcspec.stages.prepare import prepare
from mlcspec.stages.published_drafts import DRAFTS, target_of
from support import VECTORS

MODES = {"target": "small_draft", "eagle": "eagle", "eagle3": "eagle", "medusa": "medusa"}


@pytest.fixture
def model(builds, caplog):
    """A tiny model's artifact, with changes to what its spec says."""
    caplog.set_level(logging.WARNING, "mlcspec")

    def load(name, **changes):
        artifact = prepare(VECTORS / name, None, "cpu", "q0f16")
        return configured(artifact, spec=replace(artifact.config.spec, **changes))

    return load


def configured(artifact, **changes):
    return replace(artifact, config=artifact.config.model_copy(update=changes))


@pytest.fixture
def retokenized(model, tmp_path):
    """The target, with a change to its tokenizer.json."""

    def make(change):
        target = model("target")
        fields = json.loads((target.folder / "tokenizer.json").read_bytes())
        change(fields)
        folder = tmp_path / change.__name__
        folder.mkdir()
        (folder / "tokenizer.json").write_text(json.dumps(fields))
        return replace(target, folder=folder)

    return make


@pytest.mark.parametrize(("draft", "mode"), MODES.items())
def test_a_draft_is_recognised_and_other_kinds_refused(model, draft, mode, caplog):
    pair = model("target"), model(draft)
    assert resolve_mode(*pair, "auto") == resolve_mode(*pair, mode) == mode
    assert not caplog.messages
    for other in set(MODES.values()) - {mode}:
        with pytest.raises(
            MlcspecError, match=f"{other} cannot use. Pass --speculative-mode {mode}"
        ):
            resolve_mode(*pair, other)


def test_without_a_draft(model, caplog):
    target = model("target")
    modes = [resolve_mode(target, None, mode) for mode in ("auto", "lookup", "disable")]
    assert modes == ["lookup", "lookup", "disable"] and not caplog.messages
    for mode in MODES.values():
        with pytest.raises(MlcspecError, match="--additional-models"):
            resolve_mode(target, None, mode)


@pytest.mark.parametrize(
    ("name", "draft"),
    [
        ("Qwen/Qwen3-4B", "z-lab/Qwen3-4B-DFlash-b16"),
        ("unsloth/Qwen3.8-27B-GGUF:Q4_K_M", "z-lab/Qwen3.8-27B-DFlash2"),
        ("/models/Qwen3-8B-AWQ/", "z-lab/Qwen3-8B-DFlash-b16"),
        ("/hub/models--openai--gpt-oss-20b/snapshots/0a1b", "z-lab/gpt-oss-20b-DFlash"),
        ("Qwen/Qwen3-4B-Base", None),
        ("Qwen/Qwen3-4B-Instruct-2507", None),
    ],
)
def test_without_a_draft_a_published_one_is_named(model, caplog, name, draft):
    target = replace(model("target"), name=name)
    caplog.clear()
    caplog.set_level(logging.INFO, "mlcspec")
    modes = [resolve_mode(target, None, mode) for mode in ("auto", "lookup", "disable")]
    assert modes == ["lookup", "lookup", "disable"]
    flags = [message.partition("add: ")[2] for message in caplog.messages]
    assert flags == [f"--additional-models {draft}"] * bool(draft)


def test_a_published_draft_is_known_to_be_its_targets():
    assert all(target_of(name) == target for target, names in DRAFTS.items() for name in names)
    assert target_of("/hub/models--z-lab--Qwen3-8B-DFlash-b16/snapshots/0a1b") == "Qwen/Qwen3-8B"
    assert target_of("me/Qwen3-8B-DFlash-b16-tuned") is None


@pytest.mark.parametrize("mode", ["disable", "lookup"])
def test_an_unused_draft_gets_a_warning_and_is_never_opened(mode, caplog):
    with tiny("no-such-draft", mode=mode) as engine:
        assert engine.core.speculative_mode == mode
    assert "no-such-draft will not be used" in caplog.text


@pytest.mark.parametrize("head", ["eagle", "eagle3", "medusa"])
def test_a_head_as_the_main_model_gets_the_right_command(model, head):
    with pytest.raises(MlcspecError, match=rf"mlcspec serve \S+ --additional-models .*{head}$"):
        resolve_mode(model(head), None, "disable")
    with pytest.raises(MlcspecError, match=rf"serve .*target --additional-models .*{head}$"):
        resolve_mode(model(head), model("target"), "auto")


@pytest.mark.parametrize("head", ["eagle", "eagle3", "medusa"])
def test_a_head_for_another_width_or_vocabulary(model, head):
    with pytest.raises(MlcspecError, match="64 wide, and the model's are 96"):
        resolve_mode(model("target", hidden_size=96), model(head), "auto")
    with pytest.raises(MlcspecError, match="288 tokens, and the model has 320"):
        resolve_mode(model("target", vocab_size=320), model(head), "auto")


def test_an_eagle3_head_may_be_narrower_than_its_target(model):
    assert resolve_mode(model("target"), model("eagle3", hidden_size=32), "auto") == "eagle"


def test_eagle3_feature_layers_outside_the_target(model):
    target, eagle = model("target"), model("eagle3").config.spec.eagle
    head = model("eagle3", eagle=replace(eagle, feature_layers=(2, 16, 29)))
    with pytest.raises(MlcspecError, match="layers 2, 16, 29, and the model has 8"):
        resolve_mode(target, head, "auto")
    shallow = model(
        "target", decoder=replace(target.config.spec.decoder, layers=target.config.spec.layers[:2])
    )
    with pytest.raises(MlcspecError, match="the model has 2 layers"):
        resolve_mode(shallow, model("eagle3"), "auto")


def test_embeddings_may_be_padded_differently(model):
    pair = model("target"), model("target", vocab_size=320)
    assert resolve_mode(*pair, "auto") == resolve_mode(*pair[::-1], "auto") == "small_draft"


def swap_letters(fields):
    vocab = fields["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]


def swap_special_tokens(fields):
    first, second = fields["added_tokens"][1:]
    first["content"], second["content"] = second["content"], first["content"]


def drop_last_special_token(fields):
    fields["added_tokens"].pop()


def keep_last_special_token_spare(fields):
    fields["added_tokens"][-1]["content"] = "<|reserved_special_token_4|>"


def replace_special_tokens_with_a_word(fields):
    fields["added_tokens"] = []
    fields["model"]["vocab"]["ab"] = 256


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (swap_letters, "token 64 is 'a' in the target and 'b' in the draft"),
        (swap_special_tokens, "token 257 is '</s>' in the target"),
        (replace_special_tokens_with_a_word, "token 256 is '<s>' in the target and 'ab'"),
    ],
)
def test_another_vocabulary_is_noted_by_its_first_token(model, retokenized, caplog, change, cause):
    pair = model("target"), retokenized(change)
    assert resolve_mode(*pair, "auto") == "small_draft" and foreign_tokenizer(*pair)
    assert "tokenizers of" in caplog.text and cause in caplog.text


@pytest.mark.parametrize("change", [drop_last_special_token, keep_last_special_token_spare])
def test_trailing_special_tokens_may_differ(model, retokenized, change):
    pair = model("target"), retokenized(change)
    assert foreign_tokenizer(*pair) is foreign_tokenizer(*pair[::-1]) is None


def test_a_heads_copy_of_the_tokenizer_is_compared_too(model, retokenized):
    head = model("eagle")
    shutil.copy(retokenized(swap_letters).folder / "tokenizer.json", head.folder)
    with pytest.raises(MlcspecError, match="token 64"):
        resolve_mode(model("target"), head, "auto")


@pytest.mark.parametrize(
    ("name", "warned"),
    [
        ("meta-llama/Llama-2-7b-chat-hf", False),
        ("dist/llama_2_7B_chat/", False),
        ("mlc-ai/Llama-2-7b-chat-hf-q4f16_1-MLC", False),
        ("hub/models--meta-llama--Llama-2-7b-chat-hf/snapshots/f5db02", False),
        ("meta-llama/Llama-2-7b-hf", True),
        ("lmsys/vicuna-7b-v1.3", True),
    ],
)
def test_a_head_made_for_a_model_of_another_name(model, name, warned, caplog):
    head = configured(model("medusa"), base_model="meta-llama/Llama-2-7b-chat-hf")
    assert resolve_mode(replace(model("target"), name=name), head, "auto") == "medusa"
    assert ("its base model is meta-llama/Llama-2-7b-chat-hf" in caplog.text) == warned


def test_a_head_with_another_embedding(model, caplog):
    head = model("eagle")
    sample = [value * 1.1 for value in head.weights.embedding_sample]
    head = replace(head, weights=replace(head.weights, embedding_sample=sample))
    assert resolve_mode(model("target"), head, "auto") == "eagle"
    assert "copy of the embedding differs" in caplog.text
