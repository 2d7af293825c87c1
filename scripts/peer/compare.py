"""mlcspec beside llama.cpp on the same weights at 4 bits, prompt by prompt."""

import argparse
import json
import math
import os
import subprocess
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import numpy as np

from mlcspec import Engine
from mlcspec.bench.prompts import BUILT_IN, read_questions
from mlcspec.host.cpu import default_threads
from mlcspec.host.files import cache_dir, replacing

HERE = Path(__file__).parent
SETTLE_SECONDS = 0.25  # lets the other engine's threads go idle
WINDOW = 512


class Peer:
    def __init__(self, python: str, model: str) -> None:
        gguf = cache_dir() / "llama.cpp" / f"{model.replace('/', '--')}.gguf"
        if not gguf.exists():
            with replacing(gguf) as partial:
                subprocess.run([python, HERE / "to_gguf.py", model, partial], check=True)
        self._process = subprocess.Popen(
            [python, HERE / "llama_cpp_worker.py", gguf],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"THREADS": str(default_threads())},
            text=True,
        )

    def ask(self, **job: object) -> dict[str, float] | float:
        print(json.dumps(job), file=self._process.stdin, flush=True)
        answer = json.loads(self._process.stdout.readline())
        time.sleep(SETTLE_SECONDS)
        return answer


def compare_decoding(engine: Engine, peer: Peer, prompts: Path, new_tokens: int) -> None:
    def forget_draft(loop) -> None:  # each run's draft reads the prompt anew, on the clock
        loop.slots.draft_has_read[:] = False

    runs = {"plain": (False, 0), "speculative": (True, 0), "speculative at 0.7": (True, 0.7)}
    rates, identical = defaultdict(list), True
    for turn, question in enumerate(read_questions(prompts)):
        tokens, answers = engine.tokenize(question.messages), {}
        order = ["llama.cpp", *runs]
        for name in order[:: 1 if turn % 2 else -1]:
            if name == "llama.cpp":
                rates[name].append(peer.ask(time=tokens, new_tokens=new_tokens)["decode"])
                continue
            engine.core.worker.call(forget_draft)
            settings = dict(zip(("speculative", "temperature"), runs[name], strict=True))
            output = engine.generate(
                tokens, max_tokens=new_tokens, ignore_eos=True, seed=turn, **settings
            )
            rates[name].append(output.usage.decode_tokens_per_s)
            answers[name] = output.token_ids
        identical &= answers["plain"] == answers["speculative"]
        print(f"{len(tokens):5} tokens:", *(f"{n} {rates[n][-1]:.1f} " for n in order), flush=True)
    for name in runs:
        for base in ("llama.cpp", "plain")[: 1 if name == "plain" else 2]:
            report(f"Decoding, {name} / {base}", rates[name], rates[base])
    print("Greedy answers with and without speculation:", "identical" if identical else "DIFFERENT")


def compare_prefill(engine: Engine, peer: Peer, tokens: list[int]) -> None:
    ours, theirs = [], []
    for _ in range(3):
        engine.core.reset()
        ours.append(engine.generate(tokens, max_tokens=1).usage.prefill_tokens_per_s)
        theirs.append(peer.ask(time=tokens, new_tokens=2)["prefill"])
    report(f"Prefill of {len(tokens)} tokens / llama.cpp", ours, theirs)


def compare_perplexity(engine: Engine, peer: Peer, tokens: list[int]) -> None:
    ours = theirs = count = 0
    for start in range(0, len(tokens) - 1, WINDOW):
        window = tokens[start : start + WINDOW]
        logits = engine.eval(window[:-1], logits_all=True).astype(float)
        ours += (np.logaddexp.reduce(logits, 1) - logits[range(len(logits)), window[1:]]).sum()
        theirs += peer.ask(score=window)
        count += len(logits)
    ours, theirs = math.exp(ours / count), math.exp(theirs / count)
    print(f"Perplexity on {count} tokens: {ours:.3f}, llama.cpp {theirs:.3f}")


def report(name: str, ours: list[float], theirs: list[float]) -> None:
    ratio = median(a / b for a, b in zip(ours, theirs, strict=True))
    print(
        f"{name}: {ratio:.2f}x ({median(ours):.1f} and {median(theirs):.1f} tokens/s)", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser("scripts/compare_llama_cpp", description=__doc__)
    parser.add_argument("python", help=argparse.SUPPRESS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="a SmolLM2")
    parser.add_argument("--model-lib", help="such as one compiled with --arch avx2")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or ''")
    parser.add_argument("--prompts", type=Path, default=BUILT_IN)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument(
        "--perplexity", type=Path, metavar="TEXT", help="score a text; time nothing"
    )
    args = parser.parse_args()

    peer = Peer(args.python, args.model)
    drafts = [args.draft] if args.draft and not args.perplexity else []
    with Engine(args.model, "cpu", model_lib=args.model_lib, additional_models=drafts) as engine:
        if args.perplexity:
            compare_perplexity(
                engine, peer, engine.tokenize(args.perplexity.read_text("utf-8-sig"))
            )
            return
        peer.ask(time=[1] * 8, new_tokens=8)  # pages its weights in
        compare_decoding(engine, peer, args.prompts, args.new_tokens)
        compare_prefill(engine, peer, engine.tokenize(BUILT_IN.read_text("utf-8"))[:WINDOW])


main()
