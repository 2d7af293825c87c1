"""Engines on the tiny checkpoints, and drafters that tests can steer."""

import random
import shutil
from dataclasses import dataclass, field

from mlcspec import Engine
from support import VECTORS

GREEDY = {"temperature": 0, "ignore_eos": True}
SEEDED = {"temperature": 0.9, "seed": 7, "ignore_eos": True}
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


@dataclass
class Scripted:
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


@dataclass
class Recorder:
    """Notes what the drafters before it proposed: text -> {path: confidence}."""

    rounds: dict = field(default_factory=dict)

    def propose(self, roots, policy):
        for root in roots:
            tree = {path_of(node): node.confidence for node in root.descendants()}
            self.rounds[tuple(root.request.tokens)] = tree


def path_of(node):
    return (*path_of(node.parent), node.token) if node.parent else ()


def script(engine, prompts, answers, **settings):
    """Replace the engine's drafters by one that knows these answers."""
    texts = [engine.tokenize(p) + a.token_ids for p, a in zip(prompts, answers, strict=True)]
    loop_of(engine).drafters = [Scripted(texts, **settings)]
