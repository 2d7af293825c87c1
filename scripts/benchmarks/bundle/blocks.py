"""Whole rounds with a block draft under the budget. Its guesses are right at a scripted rate."""

import math
import random
from contextlib import contextmanager
from copy import deepcopy
from statistics import mean

from bundle.bench import ACCEPTANCE
from bundle.random_model import write_model
from bundle.results import RATE
from mlcspec import Engine

RATES = ACCEPTANCE, 0.0


def engine_for(device, target, draft, tokens, libraries=(None, None)):
    """With no lookup and no prefix cache, so that no answer is drafted from an earlier one."""
    return Engine(
        target,
        device,
        model_lib=libraries[0],
        additional_models=[(draft, libraries[1])],
        speculative_mode="dflash",
        prefix_cache_mode="disable",
        overrides={"context_window_size": tokens + 1, "max_total_seq_length": 2 * tokens + 128},
    )


@contextmanager
def scripted(engine, text, rate):
    """The draft runs at its real cost, and then each guess is replaced. The budget starts anew.

    The draft claims ACCEPTANCE for every guess, whatever the `rate`.
    """
    loop, chance = engine.core.worker.call(lambda loop: loop), random.Random(0)
    (drafter,), unused = loop.drafters, deepcopy(loop.policy)

    def grow(frontier, candidates, policy):
        (node,) = frontier
        right = text[len(node.request.tokens) + node.depth]
        token = right if chance.random() < rate else right ^ 1
        return type(drafter).grow(drafter, frontier, [([token], [math.log(ACCEPTANCE)])], policy)

    drafter.grow = grow
    yield
    loop.policy = unused


def write_models(shape, folder):
    """Returns the folders of the target and its draft."""
    models = folder / "target", folder / "dflash"
    for spec, model in zip(shape.with_blocks, models, strict=True):
        if not model.exists():
            write_model(spec, model)
    return models


def prompt_of(shape, length):
    return random.Random(0).choices(range(shape.with_blocks[0].vocab_size), k=length)


def measure(results, shape, folder):
    """The bundle's section."""
    models, prompt = write_models(shape, folder), prompt_of(shape, shape.contexts[0])
    settings = {"max_tokens": 4 * shape.answer, "ignore_eos": True, "seed": 0}
    with engine_for(results.engine, *models, len(prompt) + settings["max_tokens"]) as engine:
        _, plain = (engine.generate(prompt, speculative=False, **settings) for _ in range(2))
        results.add("blocks", "DFlash's target alone", plain.usage.decode_tokens_per_s, RATE)
        for rate in RATES:
            # The first answer makes the graphs, and teaches the budget.
            with scripted(engine, prompt + plain.token_ids, rate):
                _, *outputs = (engine.generate(prompt, **settings) for _ in range(4))
            assert all(each.token_ids == plain.token_ids for each in outputs), "An answer changed."
            name, usages = f"DFlash, {rate:.0%} right by script", [each.usage for each in outputs]
            results.add("blocks", name, mean(u.decode_tokens_per_s for u in usages), RATE)
            gains = ((usage.completion_tokens - 1) / usage.verify_rounds for usage in usages)
            results.add("blocks", name, mean(gains), "tokens/round")
