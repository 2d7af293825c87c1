"""A draft that does not pay must not look like one that never loaded."""

import logging
import re

import pytest
from drafting import CHAIN, GREEDY, PROMPTS, Machine, tiny


@pytest.fixture
def logged(caplog):
    caplog.set_level(logging.INFO, "mlcspec")
    return lambda start: [message for message in caplog.messages if message.startswith(start)]


@pytest.mark.parametrize("shape", [CHAIN, {}], ids=["chain", "budget"])
def test_start_up_names_the_draft_its_method_and_its_cost(logged, unquantized, shape):
    tiny(unquantized["eagle3"], **shape).close()
    (line,) = logged("Drafting with")
    named = re.escape(f"{unquantized['eagle3']}, an EAGLE-3 head (--speculative-mode eagle).")
    assert float(re.search(rf"{named} A step takes [\d.,]+ ms, or ([\d.]+) of", line)[1]) > 0


@pytest.mark.parametrize(
    ("draft", "share", "prompts", "tokens", "reason"),
    [
        (
            "eagle",
            0.2,
            ["a"],
            100,
            r"first guess seems to be right \d+% of the time, .* it takes 2\d%",
        ),
        ("target", 1.5, ["a"], 30, r"take 1\.\d\d times as long as decoding one"),
        ("target", 0.2, ["ab" * 100], 6, r"as long as decoding 8 tokens, which the 5 or so"),
        ("target", 0.2, PROMPTS[4:] * 2, 30, "with 8 requests decoding together"),
    ],
    ids=["seldom right", "too slow", "short answer", "crowded"],
)
def test_the_log_says_once_why_a_draft_rests(
    logged, unquantized, draft, share, prompts, tokens, reason
):
    with tiny(unquantized[draft]) as engine:
        Machine(engine, share)
        for _ in range(2):
            engine.core.reset()
            engine.generate(prompts, max_tokens=tokens, **GREEDY)
    assert sum(bool(re.search(reason, line)) for line in logged("The draft is resting")) == 1


def test_nothing_is_said_of_a_draft_that_pays_or_of_none(logged, unquantized):
    with tiny(unquantized["target"]) as engine:
        Machine(engine, 0.01)
        engine.generate("a", max_tokens=60, **GREEDY)
    with tiny() as engine:
        engine.generate(PROMPTS, max_tokens=20, **GREEDY)
    assert not logged("The draft is resting") and len(logged("Drafting with")) == 1
