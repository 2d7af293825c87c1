"""Engines on the tiny checkpoints of the families that have experts, recurrence or shared KV."""

from functools import cache

import pytest
from drafting import TREE, with_tokenizer
from safetensors.numpy import load_file

from mlcspec import Engine
from mlcspec.stages.convert_weight import convert_weight
from mlcspec.stages.gen_config import gen_config
from support import VECTORS

FAMILIES = VECTORS.parent / "families"


def expected(name):
    return load_file(FAMILIES / name / "expected.safetensors")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A folder that can be served, by the family's name."""

    @cache
    def find(name):
        folder = tmp_path_factory.mktemp(name)
        if not name.endswith("_assistant"):
            return with_tokenizer(FAMILIES / name, folder)
        convert_weight(FAMILIES / name, "q0f32", folder)
        target = find(name.removesuffix("_assistant"))
        gen_config(FAMILIES / name, "q0f32", folder, base_model=str(target))
        return folder

    return find


@pytest.fixture(scope="session")
def serve(checkpoint):
    """Each with the draft that it is published with."""

    def start(name, device="cpu", overrides=TREE, **settings):
        if (FAMILIES / f"{name}_assistant").exists():
            settings.setdefault("additional_models", [checkpoint(f"{name}_assistant")])
        settings.setdefault("quantization", "q0f32")
        return Engine(checkpoint(name), device, overrides=overrides, **settings)

    return start


def answers(engine, prompts, sampling, max_tokens=12, **more):
    return engine.generate(prompts, max_tokens=max_tokens, return_logits=True, **sampling, **more)


def alone(engine, prompts, sampling, max_tokens=12):
    """With no batch, no draft and nothing cached, then or afterwards."""
    outputs = []
    for prompt in prompts:
        engine.core.reset()
        outputs.append(answers(engine, prompt, sampling, max_tokens, speculative=False))
    engine.core.reset()
    return outputs
