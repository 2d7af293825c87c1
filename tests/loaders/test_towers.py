"""Reading towers, from checkpoints and from the mmproj files that llama.cpp made of them."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from adapters import adapter_for, save_adapter
from checkpoints import read, save
from gguf_families import GEMMA3
from gguf_files import converted, write
from mlcspec import MlcspecError, loaders
from mlcspec.artifact.config import ChatConfig
from mlcspec.engine.preprocessor import Preprocessor
from mlcspec.errors import RequestError
from mlcspec.loaders.files.source import Source
from mlcspec.loaders.gguf.model import GgufModel
from mlcspec.loaders.gguf.naming import mmproj_for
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
    loader = TowerLoader.of_mmproj(TOWERS / f"mmproj-{name}.gguf", model, text)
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
