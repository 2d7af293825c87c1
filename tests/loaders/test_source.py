import errno
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest

from checkpoints import load, read, refusal, save
from mlcspec import loaders
from mlcspec.loaders.files.source import Source
from support import VECTORS

CONFIG, TENSORS = read(VECTORS / "target")
SPEC = load(VECTORS / "target").spec
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


def test_paths_as_people_type_them(tmp_path, monkeypatch):
    shutil.copytree(VECTORS / "target", tmp_path / "mes modèles")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for name in ("~/mes modèles/", "./mes modèles", "mes modèles/config.json"):
        assert load(name).spec == SPEC
    assert "Give the model's folder" in refusal(load, "mes modèles/model.safetensors")
    assert "no config.json" in refusal(load, "~")
    for missing in ("nothing", "./dist/model", "~nobody-at-all/model", "x" * 300):
        assert "does not exist" in refusal(load, missing)


def test_a_misspelt_folder_is_not_looked_up_on_the_hub(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "maker").mkdir()
    assert "does not exist" in refusal(load, "maker/model")
    assert load("HF://maker/model").spec == SPEC


def test_only_what_is_needed_is_downloaded(hub):
    save(hub.files, CONFIG, TENSORS, "pytorch_model.bin")
    assert loaders.describe(Source.find("maker/model")).spec == SPEC
    assert hub.downloads == ["config.json"]
    assert load("maker/model").spec == SPEC
    assert hub.downloads == ["config.json", "model.safetensors"]


def test_mistakes_are_found_before_the_long_download(hub):
    (hub.files / "model.safetensors").unlink()
    save(hub.files, CONFIG | {"model_type": "mixtral"}, TENSORS, shards=2)
    assert "mixtral" in refusal(load, "maker/model")
    assert "whole language model" in refusal(load, "maker/model", "eagle")
    assert hub.downloads == ["config.json", "model.safetensors.index.json"]


@pytest.mark.parametrize("read", [loaders.load, loaders.describe])
@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "mixtral"}, "mixtral"),
        ({"model_type": None, "architectures": ["FalconForCausalLM"]}, "falcon"),
        ({"model_type": "gpt2", "num_hidden_layers": None}, "gpt2"),
        ({"model_type": "dbrx", "quantization_config": {"quant_method": "hqq"}}, "dbrx"),
        ({"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, "mistral4"),
    ],
)
def test_an_unknown_type_is_refused_from_its_config_alone(hub, read, change, named):
    save(hub.files, CONFIG | change, TENSORS)
    message = refusal(read, Source.find("maker/model"))
    assert f"a {named} model, which is not supported" in message
    assert "gpt_oss, granite, idefics3, llama, ministral3, mistral, mistral3" in message
    assert hub.downloads == ["config.json"]


def test_a_head_on_the_hub_is_described_by_its_tensors(hub):
    save(hub.files, *read(VECTORS / "eagle"))
    assert loaders.describe(Source.find("maker/model")).spec.kind == "eagle"


def test_without_a_network_the_cached_copy_serves(hub):
    online = Source.find("maker/model")
    loaders.describe(online)
    hub.unplug()
    assert "cached copy is incomplete" in refusal(load, "maker/model")
    hub.plug_in()
    loaders.load(online)
    hub.unplug()
    assert load("maker/model").spec == SPEC
    assert load(online.file("config.json")).spec == SPEC  # a link into the cache's blobs


@pytest.mark.parametrize(
    ("spelling", "eps"),
    [
        ("https://huggingface.co/maker/model/tree/v1", 0.25),
        ("https://www.huggingface.co/maker/model/tree/v1/?library=transformers#use", 0.25),
        ("https://hf.co/maker/model/blob/v1/config.json", 0.25),
        ("huggingface.co/maker/model/tree/refs%2Fpr%2F1", 0.25),
        ("https://huggingface.co/maker/model/tree/refs/pr/1", 0.25),
        ("https://huggingface.co/maker/model/commit/{commit}", 0.25),
        ("HF://maker/model@v1", 0.25),
        ("hf://maker/model@{commit}", 0.25),
        ("maker/model@refs/pr/1", 0.25),
        ("https://huggingface.co/maker/model/tree/main", 0.5),
        ("https://huggingface.co/maker/model.git", 0.5),
        ("maker/model@main", 0.5),
    ],
)
def test_revisions_and_addresses(hub, spelling, eps):
    save(hub.files, CONFIG | {"rms_norm_eps": 0.25}, TENSORS)
    hub.tags["v1"] = hub.tags["refs/pr/1"] = commit = hub.commit()
    save(hub.files, CONFIG | {"rms_norm_eps": 0.5}, TENSORS)
    name = spelling.format(commit=commit)
    for _ in ("online", "offline"):
        source = Source.find(Source.find(Path(name)).name)  # as a suggested command would
        assert loaders.describe(source).spec.decoder.norm_eps == eps
        assert (source.name == "maker/model") == (eps == 0.5)
        hub.unplug()


def test_addresses_that_name_no_model(hub):
    assert "has no branch, tag or commit v9" in refusal(load, "HF://maker/model@v9")
    assert "part of a repository" in refusal(load, "https://hf.co/maker/model/tree/main/onnx")


def test_a_push_during_a_download_does_not_mix_two_commits(hub):
    def push(name):
        if "00001-of" in name:
            save(hub.files, CONFIG, {key: 2 * value for key, value in TENSORS.items()}, shards=2)

    (hub.files / "model.safetensors").unlink()
    save(hub.files, CONFIG, TENSORS, shards=2)
    hub.after_download = push
    for _ in ("online", "offline"):
        fetched = read("maker/model")[1]
        assert all(np.array_equal(fetched[name], TENSORS[name]) for name in TENSORS)
        hub.unplug()
    assert len(hub.commits) == 1 and hub.commit() and len(hub.commits) == 2


@pytest.mark.parametrize(
    ("failure", "named"),
    [
        ((403, "GatedRepo"), "is gated"),
        ((401, "RepoNotFound"), "Check the spelling"),
        ((400, ""), "answered 400"),
        (None, "Check the network"),
    ],
)
def test_hub_failures_are_named(hub, failure, named):
    found = Source.find("maker/model")
    hub.failure = failure or hub.unplug()
    assert named in refusal(Source.find, "maker/model")
    assert named in refusal(loaders.load, found)


def test_a_full_hub_cache_is_named(hub, monkeypatch):
    def download(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert "No space left on device. Make room" in refusal(load, "maker/model")


def test_the_fingerprint_follows_the_model(hub):
    def fingerprints():
        return Source.find(hub.files).fingerprint(), Source.find("maker/model").fingerprint()

    before = fingerprints()
    (hub.files / "README.md").write_text("A better card.")
    assert fingerprints() == before
    (hub.files / "model.safetensors").write_text("other weights")
    assert set(fingerprints()).isdisjoint(before)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_broken_downloads_are_named(tmp_path, name):
    folder = save(tmp_path, CONFIG, TENSORS, name, shards=2)
    first, second = sorted(folder.glob("*-of-*"))
    whole = second.read_bytes()
    for size in (0, 5, 100, len(whole) - 30):
        second.write_bytes(whole[:size])
        assert f"{second.name} is truncated" in refusal(load, folder)
    second.write_text(POINTER)
    assert f"{second.name} is a Git LFS pointer" in refusal(load, folder)
    second.write_bytes(first.read_bytes())
    assert "No shard" in refusal(load, folder)
    second.unlink()
    assert f"lacks {second.name}" in refusal(load, folder)
    (folder / f"{name}.index.json").write_text("{}")
    assert "no weight_map" in refusal(load, folder)
    (folder / f"{name}.index.json").unlink()
    assert "not their index.json" in refusal(load, folder)
    first.unlink()
    assert "has no weights" in refusal(load, folder)


def test_a_clone_without_lfs_can_still_be_described(tmp_path):
    (save(tmp_path, CONFIG, TENSORS) / "model.safetensors").write_text(POINTER)
    assert loaders.describe(Source.find(tmp_path)).spec == SPEC
