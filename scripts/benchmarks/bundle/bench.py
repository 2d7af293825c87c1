"""An engine on random weights, driven as a user would, except that its guesses are scripted."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

import numpy as np

from mlcspec import Engine
from mlcspec.engine.drafters.base import Drafter, ModelDrafter
from mlcspec.engine.speculation.policy import FixedShape

ACCEPTANCE = 0.8
WARM_UP_ROUNDS = 3  # a pass is captured in a graph the second time that its shape occurs


@dataclass
class Script(Drafter):
    """Overwrites a head's chain, at its real cost, so that each token is right at a set rate."""

    text: list
    chance: random.Random

    def propose(self, roots, policy):
        for root in roots:
            ahead = self.text[len(root.request.tokens) :]
            for node, right in zip(list(root.descendants()), ahead, strict=False):
                node.token = right if self.chance.random() < ACCEPTANCE else right ^ 1
                node.parent.children = {node.token: node}


@dataclass
class WrongGuesses(Drafter):
    """A chain that costs nothing to draft, and all but never is accepted."""

    length: int

    def propose(self, roots, policy):
        for node in roots:
            for token in range(self.length):
                node = node.child(token)


@dataclass
class EachRound(Drafter):
    action: Callable

    def propose(self, roots, policy):
        self.action()


class Bench:
    def __init__(self, device, shape, target, head=None):
        """`target` and `head` are converted folders."""
        self.shape, self._chance = shape, random.Random(0)
        room = 8 * shape.answer + max(shape.rows)
        context = max(shape.contexts) + shape.contexts[0] + room
        # Every prompt stays in the prefix cache, so that only one measurement waits for it.
        batch = (max(shape.requests) + 8) * (shape.contexts[0] + shape.answer)
        slots = context + sum(shape.contexts) + batch
        sizes = {"context_window_size": context, "max_total_seq_length": slots}
        self.engine = Engine(
            target,
            device,
            additional_models=[head] if head else [],
            speculative_mode="auto" if head else "disable",
            overrides=sizes | {"max_num_sequence": max(shape.requests)},
        )
        self.loop = self.engine.core.worker.call(lambda loop: loop)  # ours while it is idle
        self.head = [each for each in self.loop.drafters if isinstance(each, ModelDrafter)]

    def prompt(self, length, index=0):
        """No two share a prefix."""
        generator = np.random.default_rng([length, index])
        return generator.integers(0, self.shape.target.vocab_size, length).tolist()

    def generate(self, prompts, tokens, drafters=(), guesses=0, **sampling):
        self.loop.drafters, self.loop.policy = drafters, FixedShape(guesses, 1, guesses + 1)
        settings = {"max_tokens": tokens, "ignore_eos": True, "speculative": bool(drafters)}
        return self.engine.generate(prompts, **settings, **{"seed": 0} | sampling)

    def prefill_seconds(self, prompt):
        """Up to the first token."""
        start = time.perf_counter()
        self.generate([prompt], 1)
        return time.perf_counter() - start

    def decode_rate(self, prompts, **sampling):
        """Tokens a second, of all the requests together."""
        self.generate(prompts, 1 + WARM_UP_ROUNDS, **sampling)  # also caches the prompts
        outputs = self.generate(prompts, self.shape.answer, **sampling)
        tokens = sum(output.usage.completion_tokens - 1 for output in outputs)
        return tokens / max(output.usage.decode_s for output in outputs)

    def run_rounds(self, prompts, drafters, guesses, action):
        """Call `action(0)` before the first round that counts, and `action(n)` after the nth."""
        turns = iter(range(-WARM_UP_ROUNDS, 1 << 30))

        def each_round():
            if 0 <= (turn := next(turns)) <= self.shape.rounds:
                action(turn)

        # Toward an answer's end, a head drafts fewer tokens.
        tokens = WARM_UP_ROUNDS + self.shape.rounds + 3 + (guesses if drafters is self.head else 0)
        self.generate(prompts, tokens, [EachRound(each_round), *drafters], guesses)

    def pass_seconds(self, prompt, rows):
        """Verifying a chain, from building its rows to having its tokens on the host."""
        totals, stats = [], self.engine.core.stats
        drafters = [WrongGuesses(rows - 1)]
        self.run_rounds([prompt], drafters, rows - 1, lambda turn: totals.append(stats.verify_s))
        return median(np.diff(totals).tolist())

    def scripted(self, prompt, plain, guesses):
        """The usage of an answer that the head drafts. `plain` is that answer's token ids."""
        drafters = [*self.head, Script(prompt + plain, self._chance)]
        (output,) = self.generate([prompt], len(plain), drafters, guesses)
        assert output.token_ids == plain, f"With {guesses} guesses the answer changed."
        assert output.usage.accepted_tokens, f"None of {guesses} guesses was ever accepted."
        return output.usage
