"""Engines on the tiny checkpoints, and drafters that tests can steer."""

import random
import shutil
from dataclasses import dataclass, field

from mlcspec import Engine
from mlcspec.engine.drafters.base import Drafter
from mlcspec.engine.speculation.budget import Budget
from mlcspec.engine.speculation.costs import KNOTS
from support import VECTORS

GREEDY = {"temperature": 0, "ignore_eos": True}
SEEDED = {"temperature": 0.9, "seed": 7, "ignore_eos": True}
PENALTIES = {"presence_penalty": 0.7, "frequency_penalty": 0.4, "repetition_penalty": 1.4}
WAYS = {  # of sampling, all of which the device does
    "temperature": SEEDED | {"logprobs": 3},
    "cuts": SEEDED | {"temperature": 1.6, "top_k": 12, "top_p": 0.7, "min_p": 0.1},
    "penalties": GREEDY | PENALTIES | {"logit_bias": {101: 2}, "logprobs": 0},
    "window": SEEDED | PENALTIES | {"repeat_last_n": 3, "top_p": 0.8},
    "grammar": SEEDED | PENALTIES | {"regex": "([a-h][0-9]{2}){20}", "top_k": 4},
    "min_tokens": SEEDED | {"min_tokens": 10, "stop_token_ids": [7], "logit_bias": {7: 99}},
}
CHAIN = {"spec_draft_length": 4}
TREE = {"spec_draft_length": 4, "spec_tree_width": 3, "spec_tree_nodes": 14}
PROMPTS = [
    "a",
    "one two one two one",
    "Grüße, 世界! " * 4,
    "x" * 70,
    *(f"No. {n}" for n in range(4)),
]


def tiny(draft=None, device="cpu", quantization="q0f32", mode="auto", **overrides):
    """`draft` names a folder of the vectors. Unconverted, it is served at 4 bits."""
    return Engine(
        VECTORS / "target",
        device,
        quantization=quantization,
        calibration="none",  # the kernels are the same, and some suites have no compiler
        additional_models=[VECTORS / draft] if draft else [],
        speculative_mode=mode,
        overrides=overrides,
    )


def with_tokenizer(family, folder):
    """A copy of a family's checkpoint that can be served."""
    for path in (*(VECTORS / "target").glob("[tc][oh]*"), *family.iterdir()):
        shutil.copyfile(path, folder / path.name)
    return folder


def loop_of(engine):
    """Safe to alter while the engine is idle."""
    return engine.core.worker.call(lambda loop: loop)


def bits(output):
    return output.token_ids, [row.tobytes() for row in output.logits]


@dataclass(eq=False)
class Scripted(Drafter):
    """Knows the answers. Hides each down a random branch, among wrong guesses, to any depth."""

    texts: list = field(default_factory=list)  # prompt and answer, as token ids
    depth: tuple = (0, 4)
    decoys: int = 2
    seed: int = 0

    def __post_init__(self):
        self.random = random.Random(self.seed)

    def propose(self, roots, policy):
        for node in roots:
            known = node.request.tokens
            ahead = next(text for text in self.texts if text[: len(known)] == known)[len(known) :]
            depth = self.random.randint(*self.depth)
            for level, right in enumerate(ahead[: depth + 1]):
                if not node.can_grow:
                    break
                tokens = [(right + step) % 259 for step in range(level == depth, self.decoys + 1)]
                self.random.shuffle(tokens)
                for token in tokens:
                    node.child(token).chance = 1.0
                    if token != right and node.depth + 2 < node.request.remaining:
                        node.child(token).child(right).chance = 1.0  # right, under a wrong parent
                node = node.children.get(right)


@dataclass(eq=False)
class Recorder(Drafter):
    """Notes what the drafters before it proposed: text -> {path: confidence}."""

    rounds: dict = field(default_factory=dict)

    def propose(self, roots, policy):
        for root in roots:
            tree = {path_of(node): node.confidence for node in root.descendants()}
            self.rounds[tuple(root.request.tokens)] = tree


def path_of(node):
    return tuple(step.token for step in node.path())


def heads_of(loop):
    return [drafter.model for drafter in loop.drafters if hasattr(drafter, "model")]


def dictate(text):
    """A logits processor under which prompt and answer make up `text`."""

    def process(tokens, logits):
        logits[text[len(tokens)]] += 1000
        return logits

    return process


def first_token(text):
    """A logits processor under which an answer starts with the last of `text`. No draft sees it."""
    return lambda tokens, logits: dictate(text)(tokens, logits) if tokens == text[:-1] else logits


def pass_time(rows):
    return max(1 + 0.02 * (rows - 1), 0.19 * rows)


class Machine:
    """Puts an engine's budget on a fake clock, where a target's one-row pass takes a second."""

    def __init__(self, engine, draft_share=0.1, pass_time=pass_time):
        self.now, self.slowness, self.pass_time, self.engine = 0.0, 1.0, pass_time, engine
        loop = loop_of(engine)
        verify, draft = ({n: share * pass_time(n) for n in KNOTS} for share in (1, draft_share))
        loop.policy = Budget(verify, lambda: self.now, draft=draft)
        self.charge(loop.target, "forward", 1)
        for model in heads_of(loop):
            step = {"llama": "forward", "medusa": "project", "dflash": "block_forward"}
            step = step.get(model.spec.kind, "draft_forward")
            self.charge(model, step, draft_share)

    def charge(self, model, method, share):
        def timed(rows, *more):
            count = len(more[0] if method == "project" else rows)
            count *= more[0] if method == "block_forward" else 1
            self.now += self.slowness * share * self.pass_time(count)
            return getattr(type(model), method)(model, rows, *more)

        setattr(model, method, timed)

    def speed_up(self, prompts, **settings):
        """(plain time / speculative time, the speculative output)"""
        times, outputs = [], []
        for speculative in (False, True):
            self.engine.core.reset()
            start = self.now
            outputs.append(self.engine.generate(prompts, speculative=speculative, **settings))
            times.append(self.now - start)
        assert [o.token_ids for o in outputs[0]] == [o.token_ids for o in outputs[1]]
        return times[0] / times[1], outputs[1]


def script(engine, prompts, answers, **settings):
    """Replace the engine's drafters by one that knows these answers."""
    texts = [engine.tokenize(p) + a.token_ids for p, a in zip(prompts, answers, strict=True)]
    loop_of(engine).drafters = [Scripted(texts, **settings)]
