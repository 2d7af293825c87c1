"""SmolLM2-135M-Instruct, against transformers and against itself."""

import numpy as np
import pytest
from drafting import CHAIN, bits

from mlcspec import Engine

pytestmark = pytest.mark.real_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [{"role": "user", "content": "What is the capital of France? Then name three rivers."}]


def test_agreement_with_transformers_and_exactness_under_its_4_bit_copy():
    import torch
    from transformers import AutoModelForCausalLM

    with Engine(
        MODEL, "cpu", quantization="q0bf16", additional_models=[MODEL], overrides=CHAIN
    ) as engine:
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
