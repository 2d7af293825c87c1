"""Models in the formats that keep a checkpoint's codes, with segments and permuted inputs."""

import pytest
from coded import EVERY_FORMAT, Q4_K, Q6_K, ActOrder, coded, converted
from drafting import GREEDY, TREE, bits, script, with_tokenizer
from published import FAMILIES

from hardware import GPUS
from mlcspec import Engine
from support import VECTORS

TOKENS = list(range(40, 180))  # enough rows for the widest tiles
# The shared expert comes last, in two pieces of floats. The MTP layer's stacks are permuted.
EXPERTS = {
    r"mtp.*experts": [ActOrder()],
    "experts_gate_up": [Q4_K] * 10 + ["float16"],
    "experts_down": [Q6_K] * 5 + [4.25],
}


@pytest.fixture(scope="module")
def model(request, tmp_path_factory):
    """Its folder, and the logits of a q0f32 model that has the same weights."""
    folder, plan, new = VECTORS / "target", EVERY_FORMAT, tmp_path_factory.mktemp
    if request.param == "experts":
        folder, plan = with_tokenizer(FAMILIES / "qwen3_5_moe", new("source")), EXPERTS
    checkpoint = coded(folder, plan)
    kept, floats = (converted(checkpoint, name, new(name), folder) for name in ("native", "q0f32"))
    with Engine(floats, "cpu", speculative_mode="disable") as engine:
        return kept, engine.eval(TOKENS, logits_all=True)


@pytest.mark.slow_on("cuda")
@pytest.mark.slow_on("vulkan")
@pytest.mark.slow_on("opencl", "dense")
@pytest.mark.parametrize(
    ("device", "model"),
    [
        ("cpu", "dense"),
        *(pytest.param(*gpu.values, "dense", marks=gpu.marks) for gpu in GPUS),
        pytest.param("cpu", "experts", marks=pytest.mark.families),
        pytest.param("opencl", "experts", marks=pytest.mark.gpu),  # the GPUs share their routing
    ],
    indirect=True,
)
def test_it_runs_right_and_a_position_has_the_same_bits_among_any_rows(device, model):
    folder, expected = model
    with Engine(folder, device, overrides=TREE, kv_cache_dtype="float16") as engine:
        every = engine.eval(TOKENS, logits_all=True)
        errors = (every - expected).std(axis=1) / expected.std()  # only activations are rounded
        assert sorted(errors)[len(errors) // 2] < 0.05 and errors.max() < 0.3
        for rows in (1, 2, 5, 9, 33):
            engine.core.reset()
            engine.eval(TOKENS[: 40 - rows])
            assert engine.eval(TOKENS[:40]).tobytes() == every[39].tobytes()

        prompts, settings = [TOKENS[:20], TOKENS[1:9]], GREEDY | {"max_tokens": 6}
        settings["return_logits"] = True
        alone = [engine.generate(prompt, speculative=False, **settings) for prompt in prompts]
        script(engine, prompts, alone, depth=(2, 2))
        together = engine.generate(prompts, **settings)
    assert [*map(bits, together)] == [*map(bits, alone)] and together[0].usage.accepted_tokens
