"""Fixtures for tests of the stages, and of what an engine makes of their results."""

import json
import platform
import shutil
import sys
import types
from dataclasses import replace

import pytest

from mlcspec.artifact.library import Manifest
from mlcspec.host.files import replacing
from mlcspec.loaders.files import hub
from mlcspec.loaders.files.address import HubError
from mlcspec.stages.convert_weight import convert_weight
from mlcspec.stages.gen_config import gen_config
from support import VECTORS


@pytest.fixture(autouse=True)
def hub_models(monkeypatch):
    """Stands in for the hub: ids map to folders. Downloads are listed under "fetched"."""
    models = {"fetched": []}

    def list_files(address):
        if address.repo not in models:
            raise HubError(f"{address} is gated.", address)
        return "commit", {path.name: "hash" for path in models[address.repo].iterdir()}

    def download(address, commit, name):
        models["fetched"].append(name)
        return models[address.repo] / name

    monkeypatch.setattr(hub, "list_files", list_files)
    monkeypatch.setattr(hub, "download", download)
    monkeypatch.setattr(hub, "cached", lambda *_: None)
    return models


@pytest.fixture
def copy_of(tmp_path):
    def copy(name, new_name=None):
        return shutil.copytree(VECTORS / name, tmp_path / (new_name or name))

    return copy


@pytest.fixture
def edit():
    def update(path, **changes):
        path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))

    return update


@pytest.fixture
def converted(tmp_path):
    def convert(source, quantization="q0f16", **options):
        output = tmp_path / "dist" / source.name
        convert_weight(source, quantization, output)
        gen_config(source, quantization, output, **options)
        return output

    return convert


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """An empty cache, and a compiler that writes only the manifest. Lists what it built."""
    built = []

    def compile_model(spec, quant_config, device, output, kv_cache_dtype, **options):
        built.append(output)
        name = quant_config.default.name
        manifest = Manifest(spec, name, device, platform.machine(), (), (), 1, ())
        manifest = replace(
            manifest, exceptions=quant_config.override_names, kv_cache_dtype=kv_cache_dtype
        )
        with replacing(output) as temporary:
            manifest.append_to(temporary)

    compiler = types.SimpleNamespace(compile_model=compile_model)
    monkeypatch.setitem(sys.modules, "mlcspec.compiler.build", compiler)
    monkeypatch.setattr(
        "mlcspec.stages.convert_weight.calibrate", lambda *_: ()
    )  # it runs a library
    monkeypatch.setenv("MLCSPEC_HOME", str(tmp_path / "home"))
    return built
