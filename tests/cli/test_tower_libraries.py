"""After `compile` or `pull`, a picture needs no compiler."""

import shutil

import pytest
from seeing import BOTH, run, start

from mlcspec.artifact.library import Manifest
from mlcspec.stages.convert_weight import convert_weight
from mlcspec.stages.gen_config import gen_config
from mlcspec.stages.prepare import compile_inputs, tower_library
from support import TOWERS

pytestmark = pytest.mark.families
SOURCE = TOWERS / "idefics3"


def test_compile_puts_the_towers_library_inside_the_models(mlcspec, tmp_path, monkeypatch):
    for stage in (convert_weight, gen_config):
        stage(SOURCE, "q0f32", folder := tmp_path / "model")
    mlcspec("compile", folder, "--device", "cpu", "-o", library := tmp_path / "model.so")
    of_checkpoint = tower_library(SOURCE, None, compile_inputs(SOURCE, "q0f32"), "cpu", ())
    assert Manifest.tower_library_in(library) == of_checkpoint != b""
    with start("idefics3") as engine:
        (expected,) = run(engine, [BOTH])
    monkeypatch.setattr("mlcspec.stages.tower.cached_library", None)
    with start(folder, model_lib=shutil.move(library, tmp_path / "moved.so")) as engine:
        assert run(engine, [BOTH])[0].token_ids == expected.token_ids


def test_pull_compiles_the_tower(mlcspec, monkeypatch):
    names = []
    monkeypatch.setattr("mlcspec.stages.tower.cached_library", lambda name, *_: names.append(name))
    mlcspec("pull", SOURCE, "--quantization", "q0f32", "--device", "cpu")
    assert names == [f"the tower of {SOURCE}"]
