"""SmolLM2-135M-Instruct, against transformers and against itself."""

import numpy as np
import pytest
from drafting import CHAIN, bits

from mlcspec import Engine
from mlcspec.bench.perplexity import measure

pytestmark = pytest.mark.real_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [{"role": "user", "content": "What is the capital of France? Then name three rivers."}]
ESSAY = (
    "Canals carried coal to the mills long before the railways came, and many of them survive. "
    "Today volunteers dredge the locks each spring, while holidaymakers steer narrow boats past "
    "warehouses that have become flats.\n\ndef mean(values):\n    return sum(values) / len(values)"
)


def test_the_default_4_bits_are_far_closer_than_plain_ones():
    def divergence(quantization):
        with Engine(MODEL, "cpu", quantization=quantization, speculative_mode="disable") as engine:
            return measure(ESSAY, 512, engine, floats).kl_divergence

    with Engine(MODEL, "cpu", quantization="q0bf16", speculative_mode="disable") as floats:
        assert divergence(None) < 0.4 * divergence("q4f16_1")


def test_agreement_with_transformers_and_exactness_under_its_4_bit_copy():
    import torch
    from transformers import AutoModelForCausalLM

    draft = {"additional_models": [MODEL], "calibration": "none", "overrides": CHAIN}
    with Engine(MODEL, "cpu", quantization="q0bf16", **draft) as engine:
        for sampling in ({"temperature": 0.7, "seed": 1}, {"temperature": 0}):
            settings = {"max_tokens": 48, "return_logits": True, **sampling}
            output = engine.generate(CHAT, **settings)
            assert bits(output) == bits(engine.generate(CHAT, speculative=False, **settings))
        prompt = engine.tokenize(CHAT)
        logits = engine.eval(prompt + output.token_ids, logits_all=True)
    assert "Paris" in output.text and output.usage.accepted_tokens

    reference = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    with torch.no_grad():
        expected = reference(torch.tensor([prompt + output.token_ids])).logits[0].numpy()
    assert expected[len(prompt) - 1 : -1].argmax(1).tolist() == output.token_ids
    np.testing.assert_allclose(logits, expected, atol=0.1, rtol=0)  # the KV cache is float16
