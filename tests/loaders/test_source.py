import errno
import os
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants, errors

from checkpoints import load, read, refusal, save
from mlcspec import loaders
from mlcspec.loaders.source import Source
from support import VECTORS

CONFIG, TENSORS = read(VECTORS / "target")
SPEC = load(VECTORS / "target").spec
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


class Hub:
    """Stands in for the hub: one repository, and a cache with the real one's links."""

    def __init__(self, folder, monkeypatch):
        self.files = shutil.copytree(VECTORS / "target", folder / "remote")
        self.cache = folder / "cache" / "models--maker--model"
        self.commit, self.failure, self.downloads = "a" * 40, None, []
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(self.cache.parent))
        monkeypatch.setattr(huggingface_hub, "model_info", self.model_info)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", self.download)

    def model_info(self, repo, timeout):
        if self.failure:
            raise self.failure
        siblings = [SimpleNamespace(rfilename=path.name) for path in self.files.iterdir()]
        return SimpleNamespace(sha=self.commit, siblings=siblings)

    def download(self, repo, name):
        if self.failure:
            raise self.failure
        self.downloads.append(name)
        link, branch = self.cache / "snapshots" / self.commit / name, self.cache / "refs" / "main"
        for path in (link, branch):
            path.parent.mkdir(parents=True, exist_ok=True)
        branch.write_text(self.commit)
        link.symlink_to(shutil.copy(self.files / name, self.cache / f"blob{len(self.downloads)}"))
        return str(link)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    return Hub(tmp_path, monkeypatch)


def http_error(kind, status):
    return kind("", response=SimpleNamespace(status_code=status, headers={}, request=None))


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
        ({"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}, "gpt_oss"),
        ({"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, "mistral4"),
    ],
)
def test_an_unknown_type_is_refused_from_its_config_alone(hub, read, change, named):
    save(hub.files, CONFIG | change, TENSORS)
    message = refusal(read, Source.find("maker/model"))
    assert f"a {named} model, which is not supported" in message
    assert "gemma2, gemma3, gemma3_text, granite, llama, ministral3, mistral, mistral3" in message
    assert hub.downloads == ["config.json"]


def test_a_head_on_the_hub_is_described_by_its_tensors(hub):
    save(hub.files, *read(VECTORS / "eagle"))
    assert loaders.describe(Source.find("maker/model")).spec.kind == "eagle"


def test_without_a_network_the_cached_copy_serves(hub):
    online = Source.find("maker/model")
    loaders.describe(online)
    hub.failure = ConnectionError()
    assert "cached copy is incomplete" in refusal(load, "maker/model")
    hub.failure = None
    loaders.load(online)
    hub.failure = ConnectionError()
    assert load("maker/model").spec == SPEC
    assert Source.find("maker/model").fingerprint() == online.fingerprint()
    assert load(online.file("config.json")).spec == SPEC  # a link into the cache's blobs


@pytest.mark.parametrize(
    ("failure", "named"),
    [
        (http_error(errors.GatedRepoError, 403), "is gated"),
        (http_error(errors.RepositoryNotFoundError, 401), "Check the spelling"),
        (http_error(errors.HfHubHTTPError, 503), "answered 503"),
        (ConnectionError(), "Check the network"),
        (OSError(errno.ENOSPC, "No space left on device"), "No space left"),
    ],
)
def test_hub_failures_are_named(hub, failure, named):
    found = Source.find("maker/model")
    hub.failure = failure
    assert named in refusal(Source.find, "maker/model")
    assert named in refusal(loaders.load, found)


def test_the_fingerprint_follows_the_model(hub):
    def fingerprints():
        return Source.find(hub.files).fingerprint(), Source.find("maker/model").fingerprint()

    before = fingerprints()
    (hub.files / "server.log").write_text("started")
    assert fingerprints() == before
    os.utime(hub.files / "model.safetensors", (0, 0))
    hub.commit = "b" * 40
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
