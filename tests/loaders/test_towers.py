"""Reading towers, from checkpoints and from the mmproj files that llama.cpp made of them."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest

from adapters import adapter_for, save_adapter
from checkpoints import read, save
from gguf_families import GEMMA3, QWEN35
from gguf_files import converted, write
from mlcspec import MlcspecError, loaders
from mlcspec.artifact.config import ChatConfig
from mlcspec.engine.preprocessor import Preprocessor
from mlcspec.errors import RequestError
from mlcspec.loaders.files.source import Source
from mlcspec.loaders.gguf.header import read_file
from mlcspec.loaders.gguf.model import GgufModel
from mlcspec.loaders.gguf.naming import mmproj_for
from mlcspec.loaders.gguf.ollama_tower import tower_inside
from mlcspec.loaders.lora.adapted import find_model
from mlcspec.loaders.towers.loading import TowerLoader
from mlcspec.stages.convert_weight import add_tower, convert_weight
from mlcspec.stages.gen_config import gen_config
from mlcspec.stages.prepare import convert
from mlcspec.text.prompts.chat_tokenizer import ChatTokenizer
from support import TOWERS, VECTORS

# With what an mmproj file does not hold.
LOST = {
    "idefics3": {},
    "qwen3_5": {"least_pixels": 2**16, "most_pixels": 2**24},
    "gemma3": {"row_token": "<pad>"},
    "gemma4": {"most_pixels": 280 * 36, "pad_id": 0},
    "gemma4_small": {"most_pixels": 280 * 36, "pad_id": 0},
    "gemma4_unified": {"most_pixels": 280 * 36, "pad_id": 0},
}
# What Ollama's converter made of the published names, in turn.
OLLAMA = {
    "gemma3": {
        r".*vision_tower\.vision_model(\.embeddings)?": "v",
        r".*multi_modal_projector": "mm",
        r"encoder\.layers": "blk",
        r"self_attn\.out_proj": "attn_output",
        r"self_attn\.(.)_proj": r"attn_\1",
        "projection_weight": "projection.weight",
    },
    "qwen3_5": {
        r"model\.visual": "v",
        r"patch_embed\.proj": "patch_embed",
        "blocks": "blk",
        r"attn\.qkv": "attn_qkv",
        r"attn\.proj": "attn_out",
    },
}


def assert_same(ours, theirs):
    assert ours.spec == theirs.spec
    for name, tensor in theirs.tensors.items():
        np.testing.assert_allclose(ours.tensors[name].floats(), tensor.floats(), 1e-5, 1e-6, name)


@pytest.mark.parametrize("name", LOST)
def test_an_mmproj_file_gives_the_tower_of_its_checkpoint(name):
    source = Source.find(TOWERS / name)
    metadata = {"general.architecture": "a", "a.rope.dimension_sections": np.array([3, 2, 1, 0])}
    model, text = GgufModel("model", metadata, {}), loaders.describe(source).spec
    file = GgufModel(name, *read_file(TOWERS / f"mmproj-{name}.gguf", name))
    loader = TowerLoader.of_mmproj(file, model, text)
    assert_same(loader.checkpoint(loader.mmproj.arrays(), name), loaders.load_tower(source))
    expected = replace(loaders.describe_vision(source), **LOST[name])
    np.testing.assert_allclose(
        [loader.vision.mean, loader.vision.std], [expected.mean, expected.std]
    )
    assert replace(loader.vision, mean=expected.mean, std=expected.std) == expected


def test_a_gguf_model_takes_the_mmproj_beside_it_if_that_fits(tmp_path, caplog):
    keys = GEMMA3 | {"attention.sliding_window_pattern": [True, False]}
    path = write(tmp_path / "tiny-F32.gguf", *converted(TOWERS / "gemma3", "gemma3", keys))
    assert convert(path, None).config.vision is None
    shutil.copyfile(TOWERS / "mmproj-qwen3_5.gguf", mmproj := tmp_path / "mmproj-F32.gguf")
    assert convert(path, None).config.vision is None and "qwen3vl_merger" in caplog.text
    shutil.copyfile(TOWERS / "mmproj-gemma3.gguf", mmproj)
    model = convert(path, None)
    assert model.config.vision.both_ways == "all" and (model.folder / "tower.safetensors").exists()


def as_ollama_stores_it(name):
    tensors = {}
    for key, tensor in read(TOWERS / name)[1].items():
        for published, own in OLLAMA[name].items():
            key = re.sub(published, own, key)
        tensor = tensor.astype(np.float32) + key.endswith("emb_norm.weight")
        if "attn_qkv" in key:
            keys = (key.replace("qkv", part) for part in "qkv")
            tensors |= zip(keys, np.split(tensor, 3), strict=True)
        elif key.startswith(("v.", "mm.")):
            tensors[key] = tensor.reshape(-1, *tensor.shape[2:]) if tensor.ndim == 5 else tensor
    return tensors


@pytest.mark.parametrize("name", OLLAMA)
def test_a_tower_inside_one_of_ollamas_files_is_that_of_its_checkpoint(tmp_path, name):
    sizes = {"block_count": 2, "embedding_length": 24, "attention.head_count": 2, "patch_size": 2}
    if name == "gemma3":
        architecture, keys = name, GEMMA3 | {"attention.sliding_window_pattern": [True, False]}
        sizes |= {"image_size": 16, "projector.scale_factor": 2}
    else:
        architecture, keys = "qwen35", QWEN35 | {"full_attention_interval": 2}
    keys |= {f"vision.{key}": size for key, size in sizes.items()}
    metadata, tensors = converted(TOWERS / name, architecture, keys)
    path = write(tmp_path / "tiny.gguf", metadata, tensors | as_ollama_stores_it(name))
    assert_same(*(loaders.load_tower(Source.find(each)) for each in (path, TOWERS / name)))


def test_ollamas_gemma_4_has_the_names_of_an_mmproj_file():
    metadata, tensors = read_file(TOWERS / "mmproj-gemma4_small.gguf", "mmproj")
    keys = {key.replace("clip.", "gemma4."): value for key, value in metadata.items()}
    keys |= {"general.architecture": "gemma4", "gemma4.embedding_length": 40}
    for key in ("projector_type", "projection_dim", "image_size", "image_mean", "image_std"):
        del keys[f"gemma4.vision.{key}"]
    model = GgufModel("model", keys, tensors | {"v.clamp_data": tensors["v.blk.0.ln1.weight"]})
    source = Source.find(TOWERS / "gemma4_small")
    loader = TowerLoader.of_mmproj(tower_inside(model), model, loaders.describe(source).spec)
    assert_same(loader.checkpoint(loader.mmproj.arrays(), "model"), loaders.load_tower(source))


@pytest.mark.parametrize(
    ("beside", "chosen"),
    [
        (["mmproj-F32.gguf", "mmproj-F16.gguf"], 1),
        (["mmproj-model-f16.gguf", "mmproj-Qwen3.5-4B-Q8_0.gguf"], 1),
        (["Qwen3.5-4B.mmproj-f16.gguf", "mmproj-Qwen3.6-4B-f16.gguf"], 0),
        (["mmproj-Qwen3.6-4B-BF16.gguf", "Qwen3.5-4B-Q8_0.gguf"], None),
    ],
)
def test_another_models_mmproj_is_never_taken(beside, chosen):
    found = mmproj_for("Qwen3.5-4B-Q4_K_M.gguf", beside)
    assert found == (None if chosen is None else beside[chosen])


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("config.json", {"vision_config": {"hidden_size": 64, "patch_size": 2}}, "do not match"),
        ("preprocessor_config.json", {"do_rescale": False}, "do_rescale = false"),
    ],
)
def test_a_tower_that_cannot_be_read_leaves_text_and_says_why(
    tmp_path, caplog, file, change, cause
):
    path = shutil.copytree(TOWERS / "qwen3_5", tmp_path / "model") / file
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert convert(path.parent, None, "q0f32").config.vision is None
    assert "no images" in caplog.text and cause in caplog.text


def test_an_adapter_changes_the_tower_too(tmp_path):
    settings, tensors, merged = adapter_for(base := TOWERS / "gemma3")
    adapted = loaders.load_tower(find_model(save_adapter(tmp_path / "lora", settings, tensors)))
    expected = loaders.load_tower(Source.find(save(tmp_path / "merged", read(base)[0], merged)))
    assert_same(adapted, expected)
    with pytest.raises(AssertionError):
        assert_same(adapted, loaders.load_tower(Source.find(base)))


def test_a_folder_with_no_tower_says_how_to_add_one(tmp_path):
    source, config_path = TOWERS / "gemma3", tmp_path / "mlc-chat-config.json"
    convert_weight(source, "q8", tmp_path)
    whole, tower = gen_config(source, "q8", tmp_path), tmp_path / "tower.safetensors"
    expected, weights = tower.read_bytes(), (tmp_path / "weights.safetensors").stat()
    tower.unlink()
    config_path.write_bytes(whole.model_copy(update={"vision": None, "top_k": 5}).to_json())

    config = convert(tmp_path, None).config
    model = Preprocessor("mine", config, ChatTokenizer.open(tmp_path, config), 99)
    with pytest.raises(RequestError, match=f"convert_weight {source} --tower-only -o"):
        model.picture_tokens()
    for other, cause in ((VECTORS / "target", "no vision tower"), (TOWERS / "qwen3_5", "not of")):
        with pytest.raises(MlcspecError, match=cause):
            add_tower(other, tmp_path)
    add_tower(source, tmp_path)
    assert ChatConfig.open(tmp_path) == whole.model_copy(update={"top_k": 5})
    assert tower.read_bytes() == expected
    assert (tmp_path / "weights.safetensors").stat().st_mtime_ns == weights.st_mtime_ns
