"""What to use in place of vLLM's and llama.cpp's flags, where a likeness of spelling misleads."""

from mlcspec.engine.setup.overrides import Overrides

_OVERRIDES = {
    "context_window_size": "--max-model-len --ctx-size -c --context-length",
    "max_num_sequence": "--max-num-seqs --parallel -np --max-batch-size",
    "prefill_chunk_size": "--max-num-batched-tokens --batch-size --ubatch-size -b -ub",
    "spec_draft_length": "--num-speculative-tokens --draft-max --draft --draft-n",
    "threads": "-t",
}
_FLAGS = {
    "--additional-models DRAFT": "--speculative-model --speculative-config --model-draft -md",
    "--device, which runs the whole model there": "--n-gpu-layers --gpu-layers -ngl",
    "max_tokens in each request, or in chat --set max_tokens=N": "--max-tokens --n-predict",
    "--quantization": "--dtype",
    "--conv-template": "--chat-template",
    "--prefix-cache-mode": "--enable-prefix-caching --no-enable-prefix-caching",
}


def foreign_flag_advice(flag: str) -> str | None:
    for key in Overrides.model_fields:
        if flag in (f"--{key.replace('_', '-')}", *_OVERRIDES.get(key, "").split()):
            return f'--overrides "{key}=..."'
    return next((ours for ours, theirs in _FLAGS.items() if flag in theirs.split()), None)
