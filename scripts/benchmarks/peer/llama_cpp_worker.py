"""Runs llama.cpp in its own environment: llama_cpp_worker.py MODEL.gguf

Answers each JSON line with another, so that the caller can alternate it with mlcspec.
{"time": tokens, "new_tokens": n} gives greedy speeds; {"logits": tokens, "into": path} saves those.
{"append": tokens} gives the seconds to prefill them after those appended before.
"""

import json
import os
import sys
import time
from functools import cache

import llama_cpp
import numpy as np


@cache
def load(logits_all: bool) -> llama_cpp.Llama:
    if not logits_all:
        print(llama_cpp.llama_print_system_info().decode(), file=sys.stderr)
    threads = int(os.environ["THREADS"])
    return llama_cpp.Llama(
        sys.argv[1],
        n_ctx=512 if logits_all else int(os.environ["CONTEXT"]),
        n_threads=threads,
        n_threads_batch=threads,
        flash_attn=True,  # llama.cpp's default; the binding's is off, and slower
        logits_all=logits_all,
        verbose=False,
    )


def speeds(prompt: list[int], new_tokens: int) -> dict[str, float]:
    model = load(False)

    def next_token(tokens: list[int]) -> int:  # with no Python sampling chain in the way
        model.eval(tokens)
        logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
        return int(np.ctypeslib.as_array(logits, (model.n_vocab(),)).argmax())

    model.reset()
    start = time.perf_counter()
    token = next_token(prompt)
    prefilled = time.perf_counter()
    for _ in range(new_tokens - 1):
        token = next_token([token])
    return {
        "prefill": len(prompt) / (prefilled - start),
        "decode": (new_tokens - 1) / (time.perf_counter() - prefilled),
    }


def append(tokens: list[int]) -> float:
    model, start = load(False), time.perf_counter()
    model.eval(tokens)
    return time.perf_counter() - start


def save_logits(tokens: list[int], path: str) -> None:
    model = load(True)
    model.reset()
    model.eval(tokens)
    np.save(path, model.scores[: len(tokens)])


for job in map(json.loads, sys.stdin):
    if "logits" in job:
        answer = save_logits(job["logits"], job["into"])
    elif "append" in job:
        answer = {"seconds": append(job["append"])}
    else:
        answer = speeds(job["time"], job["new_tokens"])
    print(json.dumps(answer), flush=True)
